// The builds of the kernels that this CPU can run.
#pragma once

#include <vector>

#include "kernel_table.h"

namespace attnmux {

struct InstructionSet {
  const char* name;
  const Kernels* kernels;
};

// Fastest first.
const std::vector<InstructionSet>& instruction_sets();

}  // namespace attnmux
