// Cuts a problem into tasks for the threads, and lists the merges that its split keys need.
#pragma once

#include <vector>

#include "kernel_table.h"

namespace attnmux {

struct Schedule {
  std::vector<Task> tasks;  // The costliest comes first.
  std::vector<Merge> merges;
  std::vector<Sharer> sharers;  // Tasks point into this.
  Index partial_floats = 0;
  int threads = 1;
};

Schedule make_schedule(const Problem& p, const Kernels& kernels, int max_threads);

}  // namespace attnmux
