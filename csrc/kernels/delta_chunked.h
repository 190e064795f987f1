// The delta rule for many tokens (prefill), where arithmetic is the limit.
//
// Let S be the state before a chunk, D[i][j] the decay from token j to token i, and a[i] the decay
// from S to token i. With ' for a transpose:
//
//   u[i]   = beta[i] (v[i] - a[i] S'k[i] - sum over j < i of D[i][j] (k[i].k[j]) u[j])
//   out[i] = a[i] S'q[i] + sum over j <= i of D[i][j] (q[i].k[j]) u[j]
//   next S = a[last] S + sum over j of D[last][j] k[j] u[j]'
//
// So S meets a chunk in three matrix products, and a short chunk keeps the sums over j cheap.
// Decays are running products, never quotients or differences of logarithms, which is stable for
// any gate.
#pragma once

#include <numeric>

#include "../threads.h"
#include "delta_inputs.h"
#include "prefetch.h"
#include "scratch.h"
#include "tile.h"

namespace attnmux::ATTNMUX_ISA {

// With kInPairs, S'q is multiplied as pairs of bfloat16. That affects only the output, which is
// bfloat16 anyway, and the state keeps float32's precision.
template <bool kInPairs>
class ChunkedDelta {
 public:
  ChunkedDelta(const DeltaProblem& p, const DeltaTask& task, Scratch& scratch)
      : p_(p),
        task_(task),
        key_head_(task.heads.begin / p.group()),
        key_dim_(round_up(p.k.dim, kLanes)),
        key_stride_(spread_stride(p.k.dim)),
        value_vectors_(ceil_div(p.v.dim, kLanes)),
        panels_(ceil_div(value_vectors_, kTileVectors)),
        states_(scratch.take<Vec>(task.heads.size() * panels_ * key_dim_ * kTileVectors)),
        k_(scratch.take<float>(kTokens * key_stride_)),
        q_(scratch.take<float>(kTokens * key_stride_)),
        q_pairs_(scratch.take<float>(kInPairs ? kTokens * key_stride_ : 0)),
        state_pairs_(scratch.take<Vec>(kInPairs ? key_dim_ / 2 * kTileVectors : 0)),
        k_in_lanes_(scratch.take<Vec>(key_dim_ * kTokenVectors)),
        rows_(scratch.take<Vec>(kTokens * value_vectors_)) {}

  void run(Following<DeltaTask> following) {
    const StateSequence& s = *task_.sequence;
    move_states(s.source, Direction::in);
    for (Index first = s.query_start; first < s.tokens().end; first += kTokens) {
      const Range tokens = chunk_from(first, s);
      const DeltaTask* const coming = tokens.end < s.tokens().end ? &task_ : following.claim();
      read_keys(tokens);
      for (Index i = 0; i < task_.heads.size(); ++i) {
        Stretch stretches[4 * kTokens + 1];
        Stretch* end = list_rows(p_.out, tokens, task_.heads.begin + i, stretches);
        if (coming)
          end = list_inputs(*coming, coming == &task_ ? tokens.end : coming->sequence->query_start,
                            i, end);
        Lookahead ahead(stretches, end - stretches, 3 * panels_ * key_dim_ * tokens.size());
        advance(task_.heads.begin + i, tokens, ahead);
      }
    }
    move_states(p_.targets[s.tokens().end - 1], Direction::out);
  }

 private:
  static constexpr Index kTokens = 16;
  static constexpr int kTokenVectors = kTokens / kLanes;
  static constexpr int kColumns = 4;
  using Square = float[kTokens][kTokens];

  static Range chunk_from(Index first, const StateSequence& s) {
    return overlap({first, first + kTokens}, s.tokens());
  }

  // Value channels are independent, so a state is kept as panels of them, each of which fits L1.
  Range vectors_of(Index panel) const { return piece({0, value_vectors_}, panel, panels_); }
  Vec* panel_of(Index head, Index panel) const {
    return states_ + ((head - task_.heads.begin) * panels_ + panel) * key_dim_ * kTileVectors;
  }

  enum class Direction { in, out };

  // Copies between a slot and the panels, in the order of the slot's memory. Slot -1 holds zeros.
  void move_states(Index slot, Direction direction) const {
    if (direction == Direction::in && (slot < 0 || key_dim_ > p_.k.dim)) {
      std::fill(states_, panel_of(task_.heads.end, 0), Vec{});
    }
    Index places[kMaxHeadDim / kLanes];  // Where each vector of a row is in the panels.
    for (Index panel = 0; panel < panels_; ++panel) {
      const Range vectors = vectors_of(panel);
      std::iota(places + vectors.begin, places + vectors.end, panel * key_dim_ * kTileVectors);
    }
    for (Index head = task_.heads.begin; slot >= 0 && head < task_.heads.end; ++head) {
      Vec* mine = panel_of(head, 0);
      for (Index d = 0; d < p_.k.dim; ++d, mine += kTileVectors) {
        const Row row = state_row(p_, p_.state(slot, head), d);
        for (Index v = 0, count = value_vectors_; v < count; ++v) {
          if (direction == Direction::in) {
            mine[places[v]] = read_floats<Float32>(row, v * kLanes);
          } else {
            write_floats<Float32>(row, v * kLanes, mine[places[v]]);
          }
        }
      }
    }
  }

  void read_keys(Range tokens) {
    const Index count = tokens.size();
    for (Index i = 0; i < count; ++i) {
      read_direction(p_, p_.k.row(tokens.begin + i, key_head_), 1, k_ + i * key_stride_);
      const Row q = p_.q.row(tokens.begin + i, key_head_);
      q_factors_[i] = read_direction(p_, q, p_.scale, q_ + i * key_stride_);
      if constexpr (kInPairs) copy_operands<BFloat16>(q, key_dim_ / 2, q_pairs_ + i * key_stride_);
    }
    for (float* rows : {k_, q_, kInPairs ? q_pairs_ : q_}) {
      std::fill(rows + count * key_stride_, rows + kTokens * key_stride_, 0.f);
    }
    for (int v = 0; v < kTokenVectors; ++v) {
      Row rows[kLanes];
      for (int lane = 0; lane < kLanes; ++lane) {
        rows[lane] = {reinterpret_cast<char*>(k_ + (v * kLanes + lane) * key_stride_), key_dim_, 4};
      }
      rows_to_lanes<Float32, kTokenVectors>(rows, key_dim_, k_in_lanes_ + v);
    }
    dot_with_keys(k_, count, k_dot_k_);
    dot_with_keys(q_, count, q_dot_k_);
  }

  void dot_with_keys(const float* rows, Index count, Square& dots) const {
    constexpr int kRows = kAccumulators / kTokenVectors > 8 ? 8 : kAccumulators / kTokenVectors;
    for (Index i = 0; i < count; i += kRows) {
      Vec sums[kRows][kTokenVectors];
      multiply<Float32, kTokenVectors>(rows + i * key_stride_, key_stride_, 1, k_in_lanes_,
                                       key_dim_, sums);
      UNROLL for (int r = 0; r < kRows; ++r) {
        UNROLL for (int v = 0; v < kTokenVectors; ++v) store(&dots[i + r][v * kLanes], sums[r][v]);
      }
    }
  }

  void read_gates(Index head, Range tokens) {
    float reach = 1;
    std::fill_n(to_last_, kTokens, 0.f);
    for (Index i = 0; i < tokens.size(); ++i) {
      const Index at = (tokens.begin + i) * p_.v.heads + head;
      const float decay = std::exp(p_.g[at]), beta = beta_[i] = p_.beta[at];
      from_state_[i] = reach *= decay;
      for (Index j = 0; j < kTokens; ++j) {
        to_last_[j] = j == i ? 1 : to_last_[j] * decay;
        into_update_[i][j] = -beta * to_last_[j] * k_dot_k_[i][j];
        into_output_[i][j] = to_last_[j] * q_dot_k_[i][j];
      }
    }
  }

  void advance(Index head, Range tokens, Lookahead& ahead) {
    const auto row = [&](Index i) { return reinterpret_cast<float*>(rows_ + i * value_vectors_); };
    read_gates(head, tokens);
    for (Index i = 0; i < tokens.size(); ++i) {
      read_row(p_.dtype, p_.v.row(tokens.begin + i, head), row(i));
    }
    for (Index panel = 0; panel < panels_; ++panel) {
      update_panel(panel_of(head, panel), vectors_of(panel), tokens.size(), ahead);
    }
    for (Index i = 0; i < tokens.size(); ++i) {
      write_row(p_.dtype, row(i), p_.out.row(tokens.begin + i, head));
    }
  }

  // Lists rows to prefetch. They lie a whole token apart, which the hardware does not follow.
  Stretch* list_rows(const Rows& rows, Range tokens, Index head, Stretch* to) const {
    for (Index t = tokens.begin; t < tokens.end; ++t)
      *to++ = {rows.at(t, head), rows.dim * element_bytes(p_.dtype)};
    return to;
  }

  // Lists what a task's head number `i` reads for the chunk that begins at `first`, to prefetch it.
  Stretch* list_inputs(const DeltaTask& task, Index first, Index i, Stretch* to) const {
    const StateSequence& s = *task.sequence;
    const Range tokens = chunk_from(first, s);
    const Index head = task.heads.begin + i;
    if (head >= task.heads.end) return to;
    if (first == s.query_start && s.source >= 0)
      *to++ = {p_.state(s.source, head).data, p_.k.dim * p_.v.dim * kBytes<Float32>};
    if (i == 0)
      to = list_rows(p_.q, tokens, head / p_.group(),
                     list_rows(p_.k, tokens, head / p_.group(), to));
    return list_rows(p_.v, tokens, head, to);
  }

  template <int kVectors = kTileVectors>
  void update_panel(Vec* state, Range vectors, Index count, Lookahead& ahead) {
    if constexpr (kVectors > 1) {
      if (vectors.size() < kVectors)
        return update_panel<kVectors - 1>(state, vectors, count, ahead);
    }
    Vec updates[kTokens][kTileVectors], outputs[kTokens][kTileVectors];
    recall<Float32, kVectors>(k_, state, count, updates, ahead);
    if constexpr (kInPairs) {
      for (Index d = 0; d < key_dim_ / 2; ++d) {
        const Vec* const rows = state + 2 * d * kTileVectors;
        UNROLL for (int v = 0; v < kVectors; ++v) {
          state_pairs_[d * kTileVectors + v] =
              round_to_pairs<kLanes>(rows[v], rows[kTileVectors + v]);
        }
      }
      recall<BFloat16, kVectors>(q_pairs_, state_pairs_, count, outputs, ahead);
    } else {
      recall<Float32, kVectors>(q_, state, count, outputs, ahead);
    }
    solve<kVectors>(rows_ + vectors.begin, count, updates, outputs);
    add_updates<kVectors>(state, count, updates, ahead);
  }

  // Computes S'x for each row x, which is a key or a query.
  template <class T, int kVectors>
  [[gnu::noinline]] void recall(const float* rows, const Vec* state, Index count,
                                Vec (*answers)[kTileVectors], Lookahead& ahead) const {
    for (Index i = 0; i < count; i += kColumns) {
      Vec sums[kColumns][kVectors];
      ahead.step(kColumns * key_dim_);
      multiply<T>(rows + i * key_stride_, key_stride_, 1, state, key_dim_ / kPerOperand<T>, sums);
      UNROLL for (int c = 0; c < kColumns; ++c) {
        UNROLL for (int v = 0; v < kVectors; ++v) answers[i + c][v] = sums[c][v];
      }
    }
  }

  // Turns each S'k into u, and replaces each token's values by its outputs. `answers` has S'q.
  template <int kVectors>
  [[gnu::noinline]] void solve(Vec* row, Index count, Vec (*updates)[kTileVectors],
                               const Vec (*answers)[kTileVectors]) const {
    for (Index i = 0; i < count; ++i, row += value_vectors_) {
      Vec update[kVectors], out[kVectors];
      UNROLL for (int v = 0; v < kVectors; ++v) {
        update[v] = beta_[i] * (row[v] - from_state_[i] * updates[i][v]);
        out[v] = from_state_[i] * (kInPairs ? q_factors_[i] : 1) * answers[i][v];
      }
      for (Index j = 0; j < i; ++j) {
        UNROLL for (int v = 0; v < kVectors; ++v) {
          update[v] = multiply_add(splat(into_update_[i][j]), updates[j][v], update[v]);
          out[v] = multiply_add(splat(into_output_[i][j]), updates[j][v], out[v]);
        }
      }
      UNROLL for (int v = 0; v < kVectors; ++v) {
        updates[i][v] = update[v];
        row[v] = multiply_add(splat(into_output_[i][i]), update[v], out[v]);
      }
    }
  }

  template <int kVectors>
  [[gnu::noinline]] void add_updates(Vec* state, Index count, Vec (*updates)[kTileVectors],
                                     Lookahead& ahead) const {
    for (Index j = 0; j < count; ++j) {
      UNROLL for (int v = 0; v < kVectors; ++v) updates[j][v] *= to_last_[j];
    }
    const float* const decay = from_state_ + count - 1;
    for (Index d = 0; d < key_dim_; d += kColumns) {
      ahead.step(kColumns * count);
      Vec sums[kColumns][kVectors];
      multiply<Float32>(k_ + d, 1, key_stride_, updates[0], count, sums);
      UNROLL for (int c = 0; c < kColumns; ++c, state += kTileVectors) {
        UNROLL for (int v = 0; v < kVectors; ++v) {
          state[v] = multiply_add(state[v], splat(*decay), sums[c][v]);
        }
      }
    }
  }

  const DeltaProblem& p_;
  const DeltaTask& task_;
  const Index key_head_, key_dim_, key_stride_, value_vectors_, panels_;
  Vec* const states_;  // [head][panel][key channel][kTileVectors]
  float* const k_;     // [token][key channel], as is q_.
  float* const q_;
  float* const q_pairs_;
  Vec* const state_pairs_;
  Vec* const k_in_lanes_;
  Vec* const rows_;  // [token][vector]: one head's values, and then its outputs.
  alignas(kCacheLine) Square k_dot_k_, q_dot_k_, into_update_, into_output_;
  float beta_[kTokens], q_factors_[kTokens], from_state_[kTokens], to_last_[kTokens];
};

}  // namespace attnmux::ATTNMUX_ISA
