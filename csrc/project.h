// MLA's absorbed projections: out[t, h] = x[t, h] @ weights[h], for few tokens and large weights.
#pragma once

#include "tensors.h"

namespace attnmux {

struct Kernels;

struct Projection {
  Dtype dtype;
  Rows x, out;
  Rows weights;  // [heads, x.dim, out.dim], so its "tokens" are the heads.
};

void project(const Projection& p, const Kernels& kernels, int max_threads);

}  // namespace attnmux
