// The linear family: linear attention by the delta rule or the additive one, and the causal
// convolution before it.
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
  // For each token, the slot that takes the state after it, or -1. A sequence's last token has one.
  const Index* targets;
  // Null, or each token's parent among its sequence's tokens, with -1 for the source. In a sequence
  // that branches, every token has a target.
  const Index* parents;

  // Whether token t starts from another state than that of the token before it.
  bool branches_at(const StateSequence& s, Index t) const {
    return parents && parents[t] != t - s.query_start - 1;
  }
  Index parent_slot(const StateSequence& s, Index t) const {
    return parents[t] < 0 ? s.source : targets[s.query_start + parents[t]];
  }
};

// One value head's state: float32 [key_dim, value_dim].
struct State {
  char* data;
  Index key_stride, value_stride;
};

struct LinearProblem : StatePlan {
  Dtype dtype;
  Rows q, k, v, out;
  float* g;  // [tokens, value heads], or with a channel gate [tokens, value heads, key_dim].
  const float* beta;  // [tokens, value heads]
  State states;
  Index slots, slot_stride, head_stride;
  float scale;
  bool l2norm, additive, channel_gate;

  Index group() const { return v.heads / k.heads; }
  float* gates_of(Index token, Index head) const {
    return g + (token * v.heads + head) * (channel_gate ? k.dim : 1);
  }
  float beta_of(Index token, Index head) const { return beta[token * v.heads + head]; }
  State state(Index slot, Index head) const {
    return {states.data + slot * slot_stride + head * head_stride, states.key_stride,
            states.value_stride};
  }
};

struct LinearTask {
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
  bool silu;
};

void attend_linear(const LinearProblem& p, const Kernels& kernels, int max_threads);
void convolve(const ConvProblem& p, const Kernels& kernels, int max_threads);

}  // namespace attnmux
