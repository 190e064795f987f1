// The entry point of softmax attention. It validates a Problem, cuts it into tasks (schedule.h),
// and runs those on up to `max_threads` threads with one instruction set's kernels.
#pragma once

#include "problem.h"

namespace attnmux {

struct Kernels;

void attend(const Problem& p, const Kernels& kernels, int max_threads);
// For a problem that has been validated already.
void attend_checked(const Problem& p, const Kernels& kernels, int max_threads);

}  // namespace attnmux
