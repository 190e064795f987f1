// Linear attention one token at a time (decode, and speculative steps), where memory is the limit.
//
// A head's state is read from memory once and updated where it lies, while the next head's is
// fetched.
#pragma once

#include "linear_inputs.h"
#include "prefetch.h"
#include "scratch.h"

namespace attnmux::ATTNMUX_ISA {

class RecurrentLinear {
 public:
  RecurrentLinear(const LinearProblem& p, const LinearTask& task, Scratch& scratch)
      : p_(p),
        task_(task),
        padded_(round_up(p.v.dim, kLanes)),
        by_rows_(p.states.value_stride == kFloat && p.v.dim == padded_),
        by_columns_(is_by_columns(p)),
        staged_(scratch.take<char>(by_rows_ || by_columns_ ? 0 : p.k.dim * padded_ * kFloat)) {}

  void run() {
    const StateSequence& s = *task_.sequence;
    for (Index head = task_.heads.begin; head < task_.heads.end; ++head) {
      const bool fetch = s.source >= 0 && head + 1 < task_.heads.end;
      const Stretch next = whole_state(p_, std::max<Index>(s.source, 0), head + 1);
      Lookahead ahead(&next, fetch, s.query_len * steps());
      Index from = s.source, kept = s.query_start;
      for (Index t = s.query_start; t < s.tokens().end; ++t) {
        // A state that is not kept lies meanwhile in the slot of the next one that is.
        while (kept < t || p_.targets[kept] < 0) ++kept;
        const Index to = p_.targets[kept];
        if (p_.branches_at(s, t)) from = p_.parent_slot(s, t);
        if (from < 0) clear(p_.state(from = to, head));
        read_token(t, head);
        advance(p_.state(from, head), p_.state(to, head), ahead);
        write_row(p_.dtype, out_, p_.out.row(t, head));
        from = to;
      }
    }
  }

 private:
  static constexpr Index kFloat = sizeof(float);
  static constexpr int kVectors = 4;

  Index steps() const {
    const Index passes = p_.additive ? 1 : 2;
    return by_columns_ && !by_rows_ ? passes * p_.v.dim * p_.k.dim / kLanes / kLanes
                                    : passes * p_.k.dim * ceil_div(padded_, kVectors * kLanes);
  }

  void clear(const State& state) const {
    for (Index d = 0; d < p_.k.dim; ++d) {
      for (Index c = 0; c < p_.v.dim; c += kLanes) {
        write_floats<Float32>(state_row(p_, state, d), c, Vec{});
      }
    }
  }

  void read_token(Index t, Index head) {
    read_direction(p_, p_.q.row(t, head / p_.group()), p_.scale, q_);
    read_direction(p_, p_.k.row(t, head / p_.group()), 1, k_);
    read_row(p_.dtype, p_.v.row(t, head), v_);
    beta_ = p_.beta_of(t, head);
    if (p_.channel_gate) {
      read_channel_decays(p_, t, head, decays_);
    } else {
      const Vec decay = decay_of(splat(*p_.gates_of(t, head)));
      for (Index d = 0; d < p_.k.dim; d += kLanes) store(decays_ + d, decay);
    }
    for (Index d = 0; d < p_.k.dim; d += kLanes)
      store(decayed_k_ + d, load(k_ + d) * load(decays_ + d));
  }

  void advance(const State& from, const State& to, Lookahead& ahead) {
    if (by_rows_) return by_rows<kVectors>(from, to, 0, ahead);
    if (by_columns_) return by_columns(from, to, ahead);
    const State copy{staged_, padded_ * kFloat, kFloat};
    const auto floats = [&](Index d) { return reinterpret_cast<float*>(staged_) + d * padded_; };
    for (Index d = 0; d < p_.k.dim; ++d)
      read_row(Dtype::float32, state_row(p_, from, d), floats(d));
    by_rows<kVectors>(copy, copy, 0, ahead);
    for (Index d = 0; d < p_.k.dim; ++d) write_row(Dtype::float32, floats(d), state_row(p_, to, d));
  }

  // Gives u = beta (v - recalled), for some value channels. The delta rule recalls S'(decay k), in
  // a pass of its own over the state, and the additive rule recalls nothing.
  ALWAYS_INLINE Vec correction(Index column, Vec recalled) const {
    return beta_ * (load(v_ + column) - recalled);
  }

  // For a state whose value channels are contiguous. It takes the columns from `column` on, kCount
  // vectors at a time and then fewer.
  template <int kCount>
  void by_rows(State from, State to, Index column, Lookahead& shared_ahead) {
    Lookahead ahead = shared_ahead;  // A copy stays in registers, as no store can alias it.
    const Index key_dim = p_.k.dim, recalled_dim = p_.additive ? 0 : key_dim;
    for (; column + kCount * kLanes <= padded_; column += kCount * kLanes) {
      Vec update[kCount]{}, out[kCount]{};
      for (Index d = 0; d < recalled_dim; ++d) {
        ahead.step();
        const char* const row = from.data + d * from.key_stride + column * kFloat;
        UNROLL for (int v = 0; v < kCount; ++v) {
          update[v] = multiply_add(load(row + v * sizeof(Vec)), splat(decayed_k_[d]), update[v]);
        }
      }
      UNROLL for (int v = 0; v < kCount; ++v) update[v] =
          correction(column + v * kLanes, update[v]);
      for (Index d = 0; d < key_dim; ++d) {
        ahead.step();
        const Index offset = d * from.key_stride + column * kFloat;
        const Vec k = splat(k_[d]), q = splat(q_[d]), decay = splat(decays_[d]);
        UNROLL for (int v = 0; v < kCount; ++v) {
          const Vec next =
              multiply_add(k, update[v], decay * load(from.data + offset + v * sizeof(Vec)));
          store(to.data + offset + v * sizeof(Vec), next);
          out[v] = multiply_add(next, q, out[v]);
        }
      }
      UNROLL for (int v = 0; v < kCount; ++v) store(out_ + column + v * kLanes, out[v]);
    }
    shared_ahead = ahead;
    if constexpr (kCount > 1) by_rows<kCount / 2>(from, to, column, shared_ahead);
  }

  // For an engine's transposed state, whose key channels are contiguous.
  void by_columns(State from, State to, Lookahead& shared_ahead) {
    Lookahead ahead = shared_ahead;
    const Index key_dim = p_.k.dim, stride = from.value_stride;
    const Index recalled_dim = p_.additive ? 0 : key_dim;
    for (Index column = 0; column < padded_; column += kLanes) {
      Vec recalled[kLanes]{}, out[kLanes]{};
      for (Index d = 0; d < recalled_dim; d += kLanes) {
        ahead.step();
        const char* const first = from.data + column * stride + d * kFloat;
        UNROLL for (int i = 0; i < kLanes; ++i) {
          recalled[i] = multiply_add(load(first + i * stride), load(decayed_k_ + d), recalled[i]);
        }
      }
      float update[kLanes];
      store(update, correction(column, sum_each(recalled)));
      for (Index d = 0; d < key_dim; d += kLanes) {
        ahead.step();
        const Index first = column * stride + d * kFloat;
        const Vec k = load(k_ + d), q = load(q_ + d), decay = load(decays_ + d);
        UNROLL for (int i = 0; i < kLanes; ++i) {
          const Vec next =
              multiply_add(k, splat(update[i]), decay * load(from.data + first + i * stride));
          store(to.data + first + i * stride, next);
          out[i] = multiply_add(next, q, out[i]);
        }
      }
      store(out_ + column, sum_each(out));
    }
    shared_ahead = ahead;
  }

  const LinearProblem& p_;
  const LinearTask& task_;
  const Index padded_;
  const bool by_rows_, by_columns_;
  char* const staged_;  // A state of any other strides or size is copied here.
  alignas(kCacheLine) float q_[kMaxHeadDim], k_[kMaxHeadDim], v_[kMaxHeadDim], out_[kMaxHeadDim];
  float decays_[kMaxHeadDim], decayed_k_[kMaxHeadDim], beta_;
};

}  // namespace attnmux::ATTNMUX_ISA
