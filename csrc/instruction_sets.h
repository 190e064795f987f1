// The kernels are built once for each instruction set. This lists the builds that this CPU can run.
#pragma once

#include <vector>

#include "kernel_table.h"

namespace attnmux {

struct InstructionSet {
  const char* name;
  const Kernels* kernels;
};

// The one with the most instructions comes first.
const std::vector<InstructionSet>& instruction_sets();

// CPUs with the same instructions read memory best in different ways.
extern const bool is_zen5_or_later, is_intel;

}  // namespace attnmux
