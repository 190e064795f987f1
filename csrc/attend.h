// Runs softmax attention on up to `max_threads` threads.
#pragma once

#include "problem.h"

namespace attnmux {

struct Kernels;

void attend(const Problem& p, const Kernels& kernels, int max_threads);
void attend_checked(const Problem& p, const Kernels& kernels, int max_threads);

}  // namespace attnmux
