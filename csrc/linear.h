// The linear family: the gated delta rule, and the causal convolution before it.
#pragma once

#include "tensors.h"

namespace attnmux {

struct Kernels;

struct StateSequence {
  Index query_start, query_len;
  Index source;  // The slot that it starts from, or -1 to start from zeros.

  Range tokens() const { return {query_start, query_start + query_len}; }
};

struct StatePlan {
  const StateSequence* sequences;
  Index sequence_count;
  // For each token, the slot that takes the state after it, or -1. A sequence names a slot either
  // for every token (snapshots) or only for its last.
  const Index* targets;
};

// One value head's state: float32 [key_dim, value_dim].
struct State {
  char* data;
  Index key_stride, value_stride;
};

struct DeltaProblem : StatePlan {
  Dtype dtype;
  Rows q, k, v, out;
  const float* g;  // [tokens, value heads], as is beta.
  const float* beta;
  State states;
  Index slots, slot_stride, head_stride;
  float scale;
  bool l2norm;

  Index group() const { return v.heads / k.heads; }
  State state(Index slot, Index head) const {
    return {states.data + slot * slot_stride + head * head_stride, states.key_stride,
            states.value_stride};
  }
};

struct DeltaTask {
  const StateSequence* sequence;
  Range heads;  // Value heads. In a chunked task they all share one key head.
  bool chunked;
};

struct ConvProblem : StatePlan {
  Dtype dtype;
  Rows x, out;  // [tokens, 1, channels]
  Rows weight;  // [1, width, channels]
  Rows bias;    // [1, 1, channels], or without data.
  Rows states;  // [slots, width - 1, channels]
};

void delta_rule(const DeltaProblem& p, const Kernels& kernels, int max_threads);
void convolve(const ConvProblem& p, const Kernels& kernels, int max_threads);

}  // namespace attnmux
