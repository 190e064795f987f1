// Linear attention for many tokens (prefill), where arithmetic is the limit.
//
// Let S be the state before a chunk, D[i][j] the decay from token j to token i, and a[i] the decay
// from S to token i. A decay scales the key channels, all alike or each by its own gate. With ' for
// a transpose:
//
//   u[i]   = beta[i] (v[i] - S'(a[i] k[i]) - sum over j < i of k[i].(D[i][j] k[j]) u[j])
//   out[i] = S'(a[i] q[i]) + sum over j <= i of q[i].(D[i][j] k[j]) u[j]
//   next S = a[last] S + sum over j of (D[last][j] k[j]) u[j]'
//
// The additive rule has u[i] = beta[i] v[i]. So S meets a chunk in three matrix products or in two,
// and a short chunk keeps the sums over j cheap. A chunk ends early at a token whose state is kept.
#pragma once

#include <numeric>

#include "../threads.h"
#include "linear_weights.h"
#include "prefetch.h"

namespace attnmux::ATTNMUX_ISA {

// With kInPairs, S'q is multiplied as pairs of bfloat16. That affects only the output, which is
// bfloat16 anyway, and the state keeps float32's precision.
template <bool kInPairs>
class ChunkedLinear {
 public:
  ChunkedLinear(const LinearProblem& p, const LinearTask& task, Scratch& scratch)
      : p_(p),
        task_(task),
        weights_(p, task.heads.begin / p.group(), scratch),
        key_dim_(weights_.key_dim),
        key_stride_(weights_.stride),
        value_vectors_(ceil_div(p.v.dim, kLanes)),
        panels_(ceil_div(value_vectors_, kTileVectors)),
        states_(scratch.take<Vec>(task.heads.size() * panels_ * key_dim_ * kTileVectors)),
        state_pairs_(scratch.take<Vec>(kInPairs ? key_dim_ / 2 * kTileVectors : 0)),
        rows_(scratch.take<Vec>(kChunkTokens * value_vectors_)) {}

  void run(Following<LinearTask> following) {
    const StateSequence& s = *task_.sequence;
    for (Index head = task_.heads.begin; head < task_.heads.end; ++head) {
      move_state(s.source, head, Direction::in);
    }
    for (Range tokens = chunk_from(s.query_start, s), next; !tokens.empty(); tokens = next) {
      next = chunk_from(tokens.end, s);
      const LinearTask* const coming = next.empty() ? following.claim() : &task_;
      const Range coming_tokens = coming && next.empty()
                                      ? chunk_from(coming->sequence->query_start, *coming->sequence)
                                      : next;
      const Index target = p_.targets[tokens.end - 1];
      weights_.read_keys(tokens);
      for (Index i = 0; i < task_.heads.size(); ++i) {
        const Index head = task_.heads.begin + i;
        Stretch stretches[5 * kChunkTokens + 2];
        Stretch* end = list_rows(p_.out, tokens, head, stretches);
        if (target >= 0 && target != s.source) *end++ = whole_state(p_, target, head);
        if (coming) end = list_inputs(*coming, coming_tokens, i, end);
        const Index products = (p_.additive ? 2 : 3) * panels_;
        Lookahead ahead(stretches, end - stretches, products * key_dim_ * tokens.size());
        advance(head, tokens, ahead);
        if (target >= 0) move_state(target, head, Direction::out);
      }
    }
  }

 private:
  using Tile = Vec[kTileVectors];

  // A narrow panel takes more rows at once, to have enough independent sums.
  template <int kVectors>
  static constexpr int kColumns = kLanes >= 8 && 8 * kVectors <= kAccumulators ? 8 : 4;

  Range chunk_from(Index first, const StateSequence& s) const {
    Range tokens = overlap({first, first + kChunkTokens}, s.tokens());
    for (Index t = tokens.begin; t < tokens.end; ++t) {
      if (p_.targets[t] >= 0) tokens.end = t + 1;
    }
    return tokens;
  }

  // Value channels are independent, so a state is kept as panels of them, each of which fits L1.
  Range vectors_of(Index panel) const { return piece({0, value_vectors_}, panel, panels_); }
  Vec* panel_of(Index head, Index panel) const {
    return states_ + ((head - task_.heads.begin) * panels_ + panel) * key_dim_ * kTileVectors;
  }

  enum class Direction { in, out };

  // Copies between a slot and the panels, in the order of the slot's memory. Slot -1 holds zeros.
  void move_state(Index slot, Index head, Direction direction) const {
    Vec* mine = panel_of(head, 0);
    if (direction == Direction::in && (slot < 0 || key_dim_ > p_.k.dim)) {
      std::fill(mine, panel_of(head + 1, 0), Vec{});
    }
    if (slot < 0) return;
    Index places[kMaxHeadDim / kLanes];  // Where each vector of a row is in the panels.
    for (Index panel = 0; panel < panels_; ++panel) {
      const Range vectors = vectors_of(panel);
      std::iota(places + vectors.begin, places + vectors.end, panel * key_dim_ * kTileVectors);
    }
    const State state = p_.state(slot, head);
    if (is_by_columns(p_)) {
      for (Index v = 0; v < value_vectors_; ++v) {
        move_columns(state.data + v * kLanes * state.value_stride, mine + places[v], direction);
      }
      return;
    }
    for (Index d = 0; d < p_.k.dim; ++d, mine += kTileVectors) {
      const Row row = state_row(p_, state, d);
      for (Index v = 0, count = value_vectors_; v < count; ++v) {
        if (direction == Direction::in) {
          mine[places[v]] = read_floats<Float32>(row, v * kLanes);
        } else {
          write_floats<Float32>(row, v * kLanes, mine[places[v]]);
        }
      }
    }
  }

  // Moves one vector's value channels of a transposed state, a square at a time.
  void move_columns(char* columns, Vec* panel, Direction direction) const {
    const Index stride = p_.states.value_stride;
    for (Index d = 0; d < key_dim_; d += kLanes, columns += sizeof(Vec)) {
      Vec square[kLanes];
      if (direction == Direction::in) {
        UNROLL for (int i = 0; i < kLanes; ++i) square[i] = load(columns + i * stride);
        transpose(square);
        UNROLL for (int i = 0; i < kLanes; ++i) panel[(d + i) * kTileVectors] = square[i];
      } else {
        UNROLL for (int i = 0; i < kLanes; ++i) square[i] = panel[(d + i) * kTileVectors];
        transpose(square);
        UNROLL for (int i = 0; i < kLanes; ++i) store(columns + i * stride, square[i]);
      }
    }
  }

  void advance(Index head, Range tokens, Lookahead& ahead) {
    const auto row = [&](Index i) { return reinterpret_cast<float*>(rows_ + i * value_vectors_); };
    weights_.read_gates(head, tokens);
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

  // Lists what a task's head number `i` reads for a chunk, to prefetch it.
  Stretch* list_inputs(const LinearTask& task, Range tokens, Index i, Stretch* to) const {
    const StateSequence& s = *task.sequence;
    const Index head = task.heads.begin + i;
    if (head >= task.heads.end) return to;
    if (tokens.begin == s.query_start && s.source >= 0) *to++ = whole_state(p_, s.source, head);
    if (i == 0)
      to = list_rows(p_.q, tokens, head / p_.group(),
                     list_rows(p_.k, tokens, head / p_.group(), to));
    for (Index t = tokens.begin; p_.channel_gate && t < tokens.end; ++t) {
      *to++ = {reinterpret_cast<const char*>(p_.gates_of(t, head)), p_.k.dim * kBytes<Float32>};
    }
    return list_rows(p_.v, tokens, head, to);
  }

  template <int kVectors = kTileVectors>
  void update_panel(Vec* state, Range vectors, Index count, Lookahead& ahead) {
    if constexpr (kVectors > 1) {
      if (vectors.size() < kVectors)
        return update_panel<kVectors - 1>(state, vectors, count, ahead);
    }
    Tile updates[kChunkTokens], outputs[kChunkTokens];
    if (!p_.additive) recall<Float32, kVectors>(weights_.keys.rows, state, count, updates, ahead);
    if constexpr (kInPairs) {
      for (Index d = 0; d < key_dim_ / 2; ++d) {
        const Vec* const rows = state + 2 * d * kTileVectors;
        UNROLL for (int v = 0; v < kVectors; ++v) {
          state_pairs_[d * kTileVectors + v] =
              round_to_pairs<kLanes>(rows[v], rows[kTileVectors + v]);
        }
      }
      recall<BFloat16, kVectors>(weights_.queries.rows, state_pairs_, count, outputs, ahead);
    } else {
      recall<Float32, kVectors>(weights_.queries.rows, state, count, outputs, ahead);
    }
    Vec* const rows = rows_ + vectors.begin;
    p_.additive ? solve<false, kVectors>(rows, count, updates, outputs)
                : solve<true, kVectors>(rows, count, updates, outputs);
    add_updates<kVectors>(state, count, updates, ahead);
  }

  // Computes S'x for each row x, which is a key or a query.
  template <class T, int kVectors>
  [[gnu::noinline]] void recall(const float* rows, const Vec* state, Index count, Tile* answers,
                                Lookahead& ahead) const {
    constexpr int kRows = kColumns<kVectors>;
    for (Index i = 0; i < count; i += kRows) {
      Vec sums[kRows][kVectors];
      ahead.step(kRows * key_dim_);
      multiply<T>(rows + i * key_stride_, key_stride_, 1, state, key_dim_ / kPerOperand<T>, sums);
      UNROLL for (int c = 0; c < kRows; ++c) {
        UNROLL for (int v = 0; v < kVectors; ++v) answers[i + c][v] = sums[c][v];
      }
    }
  }

  // Fills `updates` with u, and replaces each token's values by its outputs. `answers` has S'q, and
  // for the delta rule `updates` has S'k.
  template <bool kDelta, int kVectors>
  [[gnu::noinline]] void solve(Vec* row, Index count, Tile* updates, const Tile* answers) const {
    const auto& w = weights_;
    for (Index i = 0; i < count; ++i, row += value_vectors_) {
      Vec update[kVectors], out[kVectors];
      UNROLL for (int v = 0; v < kVectors; ++v) {
        update[v] = w.beta[i] * (kDelta ? row[v] - w.keys.factors[i] * updates[i][v] : row[v]);
        out[v] = w.queries.factors[i] * answers[i][v];
      }
      for (Index j = 0; j < i; ++j) {
        UNROLL for (int v = 0; v < kVectors; ++v) {
          if (kDelta)
            update[v] = multiply_add(splat(w.into_update[i][j]), updates[j][v], update[v]);
          out[v] = multiply_add(splat(w.into_output[i][j]), updates[j][v], out[v]);
        }
      }
      UNROLL for (int v = 0; v < kVectors; ++v) {
        updates[i][v] = update[v];
        row[v] = multiply_add(splat(w.into_output[i][i]), update[v], out[v]);
      }
    }
  }

  template <int kVectors>
  [[gnu::noinline]] void add_updates(Vec* state, Index count, Tile* updates,
                                     Lookahead& ahead) const {
    constexpr int kRows = kColumns<kVectors>;
    for (Index j = 0; j < count; ++j) {
      UNROLL for (int v = 0; v < kVectors; ++v) updates[j][v] *= weights_.last_keys.factors[j];
    }
    const float *const keys = weights_.last_keys.rows, *const decays = weights_.state_decays;
    for (Index d = 0; d < key_dim_; d += kRows) {
      ahead.step(kRows * count);
      Vec sums[kRows][kVectors];
      multiply<Float32>(keys + d, 1, key_stride_, updates[0], count, sums);
      UNROLL for (int c = 0; c < kRows; ++c, state += kTileVectors) {
        const Vec decay = splat(decays[d + c]);
        UNROLL for (int v = 0; v < kVectors; ++v) state[v] =
            multiply_add(state[v], decay, sums[c][v]);
      }
    }
  }

  const LinearProblem& p_;
  const LinearTask& task_;
  ChunkWeights<kInPairs> weights_;
  const Index key_dim_, key_stride_, value_vectors_, panels_;
  Vec* const states_;  // [head][panel][key channel][kTileVectors]
  Vec* const state_pairs_;
  Vec* const rows_;  // [token][vector]: one head's values, and then its outputs.
};

}  // namespace attnmux::ATTNMUX_ISA
