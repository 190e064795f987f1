// Checks every size and index that the kernels will use, so that they need no checks of their own.
#pragma once

#include <stdexcept>

#include "problem.h"

namespace attnmux {

inline void require(bool holds, const char* what) {
  if (!holds) throw std::invalid_argument(what);
}

inline void require_head_dim(Index dim) {
  require(dim > 0 && dim <= kMaxHeadDim, "head size out of range");
}

void validate_shapes(const Problem& p);
// Checks that every key in a query's range lies inside `keys`.
void validate_plan(const Plan& plan, Index tokens, const Pages& keys);
// Checks the bias, the trees and the shared keys of a problem whose plan has been checked.
void validate_features(const Problem& p);

}  // namespace attnmux
