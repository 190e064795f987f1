// Checks a problem and runs it on up to `max_threads` threads.
#pragma once

#include "task.h"

namespace attnmux {

void attend(const Problem& p, const Kernels& kernels, int max_threads);

}  // namespace attnmux
