// Reading queries, keys and states, for both kernels of the delta rule.
#pragma once

#include <cmath>

#include "../linear.h"
#include "elements.h"

namespace attnmux::ATTNMUX_ISA {

// Reads a query or a key as floats, padded to a whole vector. It is normalised if the problem says
// so, and multiplied by `factor`. Returns what it was multiplied by in all.
inline float read_direction(const DeltaProblem& p, Row row, float factor, float* to) {
  read_row(p.dtype, row, to);
  if (p.l2norm) {
    Vec squares{};
    for (Index d = 0; d < row.dim; d += kLanes) {
      squares = multiply_add(load(to + d), load(to + d), squares);
    }
    factor /= std::sqrt(sum_of(squares) + 1e-6f);
  }
  for (Index d = 0; d < row.dim; d += kLanes) store(to + d, load(to + d) * factor);
  return factor;
}

inline Row state_row(const DeltaProblem& p, const State& state, Index key_channel) {
  return {state.data + key_channel * state.key_stride, p.v.dim, state.value_stride};
}

}  // namespace attnmux::ATTNMUX_ISA
