// The kernel of the causal convolution, with any SiLU. A task takes some channels of all sequences.
#pragma once

#include "../linear.h"
#include "prefetch.h"
#include "scratch.h"
#include "softmax.h"

namespace attnmux::ATTNMUX_ISA {

ALWAYS_INLINE Vec silu(Vec x) {
  const Vec small = exp2<Float32>(absolute(x) * -kLog2e);
  return (x < 0 ? x * small : x) / (1 + small);
}

class Convolution {
 public:
  Convolution(const ConvProblem& p, Range channels, Scratch& scratch)
      : p_(p),
        channels_(channels),
        width_(p.weight.heads),
        stride_(round_up(channels.size(), kLanes)),
        weights_(scratch.take<float>(width_ * stride_)),
        inputs_(scratch.take<float>(width_ * stride_)),
        bias_(scratch.take<float>(stride_)),
        out_(scratch.take<float>(stride_)) {}

  void run() {
    for (Index i = 0; i < width_; ++i) {
      read_row(p_.dtype, mine(p_.weight, 0, i), weights_ + i * stride_);
    }
    std::fill_n(bias_, stride_, 0.f);
    if (p_.bias.data) read_row(p_.dtype, mine(p_.bias, 0, 0), bias_);
    for (Index i = 0; i < p_.sequence_count; ++i) run_sequence(p_.sequences[i]);
  }

 private:
  static constexpr Index kTokensAhead = 4;

  Row mine(const Rows& rows, Index token, Index head) const {
    return {rows.at(token, head) + channels_.begin * rows.dim_stride, channels_.size(),
            rows.dim_stride};
  }

  // The last `width` inputs lie in a ring buffer. Number 0 is the oldest input of the state.
  float* input(Index number) const { return inputs_ + number % width_ * stride_; }

  // Puts a slot's inputs before a sequence's token `n`. Slot -1 holds zeros.
  void read_state(Index slot, Index n) {
    if (slot < 0) std::fill_n(inputs_, width_ * stride_, 0.f);
    for (Index i = 0; slot >= 0 && i < width_ - 1; ++i) {
      read_row(p_.dtype, mine(p_.states, slot, i), input(n + i));
    }
  }

  void run_sequence(const StateSequence& s) {
    read_state(s.source, 0);
    for (Index n = 0; n < s.query_len; ++n) {
      const Index t = s.query_start + n, later = std::min(t + kTokensAhead, p_.x.tokens - 1);
      for (const Rows* rows : {&p_.x, &p_.out}) {
        const Stretch row{mine(*rows, later, 0).data, channels_.size() * element_bytes(p_.dtype)};
        Lookahead(&row, 1, 1).step();
      }
      if (p_.branches_at(s, t)) read_state(p_.parent_slot(s, t), n);
      read_row(p_.dtype, mine(p_.x, t, 0), input(n + width_ - 1));
      convolve(n);
      write_row(p_.dtype, out_, mine(p_.out, t, 0));
      for (Index i = 0; p_.targets[t] >= 0 && i < width_ - 1; ++i) {
        write_row(p_.dtype, input(n + 1 + i), mine(p_.states, p_.targets[t], i));
      }
    }
  }

  void convolve(Index oldest) const {
    float* const out = out_;
    const Index count = stride_;
    for (Index i = 0; i < width_; ++i) {
      const float *const x = input(oldest + i), *const weight = weights_ + i * count;
      const float* const sums = i == 0 ? bias_ : out;
      for (Index c = 0; c < count; c += kLanes) {
        store(out + c, multiply_add(load(x + c), load(weight + c), load(sums + c)));
      }
    }
    if (!p_.silu) return;
    for (Index c = 0; c < count; c += kLanes) store(out + c, silu(load(out + c)));
  }

  const ConvProblem& p_;
  const Range channels_;
  const Index width_, stride_;
  float* const weights_;
  float* const inputs_;
  float* const bias_;
  float* const out_;
};

}  // namespace attnmux::ATTNMUX_ISA
