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

// Zen 5 has the instructions of Zen 4, but reads memory best in another way.
extern const bool is_zen5_or_later;

}  // namespace attnmux
