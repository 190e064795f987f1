// Reading queries, keys, gates and states, for both kernels of linear attention.
#pragma once

#include <cmath>

#include "../linear.h"
#include "elements.h"
#include "prefetch.h"
#include "softmax.h"

namespace attnmux::ATTNMUX_ISA {

// Reads a query or a key as floats, padded to a whole vector. It is normalised if the problem says
// so, and multiplied by `factor`. Returns what it was multiplied by in all.
inline float read_direction(const LinearProblem& p, Row row, float factor, float* to) {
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

ALWAYS_INLINE Vec decay_of(Vec gates) { return exp2<Float32>(gates * kLog2e); }

// Reads the decays of a head that has a gate for each channel, padded to a whole vector.
inline void read_channel_decays(const LinearProblem& p, Index token, Index head, float* to) {
  const Row gates{reinterpret_cast<char*>(p.gates_of(token, head)), p.k.dim, kBytes<Float32>};
  for (Index d = 0; d < gates.dim; d += kLanes) {
    store(to + d, decay_of(read_floats<Float32>(gates, d)));
  }
}

// Whether the states are transposed, as some engines keep them, and made of whole vectors.
inline bool is_by_columns(const LinearProblem& p) {
  return p.states.key_stride == kBytes<Float32> && p.k.dim % kLanes == 0 && p.v.dim % kLanes == 0;
}

// What to prefetch for one head's state. It is exact unless the state has gaps.
inline Stretch whole_state(const LinearProblem& p, Index slot, Index head) {
  return {p.state(slot, head).data, p.k.dim * p.v.dim * kBytes<Float32>};
}

inline Row state_row(const LinearProblem& p, const State& state, Index key_channel) {
  return {state.data + key_channel * state.key_stride, p.v.dim, state.value_stride};
}

}  // namespace attnmux::ATTNMUX_ISA
