// Every size and index that the kernels will use is checked here first.
#pragma once

#include <stdexcept>

#include "problem.h"

namespace attnmux {

inline void require(bool holds, const char* what) {
  if (!holds) throw std::invalid_argument(what);
}

void validate(const Problem& p);

}  // namespace attnmux
