// What the chunked kernel needs of a chunk's queries, keys and gates. None of it depends on a
// state.
//
// Decays are running products, never quotients or differences of logarithms, which is stable for
// any gate. A head's gate is a factor of each sum over the key channels, so the heads of a group
// share those sums. A channel's gate lies inside them, so it goes into the keys and queries.
#pragma once

#include "linear_inputs.h"
#include "scratch.h"
#include "tile.h"

namespace attnmux::ATTNMUX_ISA {

constexpr Index kChunkTokens = 16;

// The names in the comments are those of linear_chunked.h. With kInPairs, the queries that meet the
// state are pairs of bfloat16.
template <bool kInPairs>
class ChunkWeights {
 public:
  using Square = float[kChunkTokens][kChunkTokens];

  // Each token has a row of floats, which the token's factor has yet to multiply.
  struct Operands {
    float* rows;
    float factors[kChunkTokens];
  };

  ChunkWeights(const LinearProblem& p, Index key_head, Scratch& scratch)
      : key_dim(round_up(p.k.dim, kLanes)),
        stride(spread_stride(p.k.dim)),
        state_decays(scratch.take<float>(key_dim)),
        p_(p),
        key_head_(key_head),
        k_(take_rows(scratch)),
        q_(take_rows(scratch)),
        k_in_lanes_(scratch.take<Vec>(p.channel_gate ? 0 : key_dim * kTokenVectors)) {
    keys.rows = p.channel_gate ? take_rows(scratch) : k_;
    queries.rows = p.channel_gate || kInPairs ? take_rows(scratch) : q_;
    last_keys.rows = p.channel_gate ? take_rows(scratch) : k_;
  }

  // Begins a chunk, for all the heads of the group.
  void read_keys(Range tokens) {
    const Index count = tokens.size();
    for (Index i = 0; i < count; ++i) {
      read_direction(p_, p_.k.row(tokens.begin + i, key_head_), 1, k_ + i * stride);
      const Row q = p_.q.row(tokens.begin + i, key_head_);
      q_factors_[i] = read_direction(p_, q, p_.scale, q_ + i * stride);
      if constexpr (kInPairs) {
        if (!p_.channel_gate) copy_operands<BFloat16>(q, key_dim / 2, queries.rows + i * stride);
      }
    }
    // Products take whole tiles of rows, and so read past the last token.
    for (float* rows : {k_, q_, keys.rows, queries.rows}) clear(rows, count);
    if (p_.channel_gate) return clear(last_keys.rows, 0);
    for (int v = 0; v < kTokenVectors; ++v) {
      Row rows[kLanes];
      for (int lane = 0; lane < kLanes; ++lane) {
        rows[lane] = {reinterpret_cast<char*>(k_ + (v * kLanes + lane) * stride), key_dim, 4};
      }
      rows_to_lanes<Float32, kTokenVectors>(rows, key_dim, k_in_lanes_ + v);
    }
    if (!p_.additive) dot_with_keys(k_, count, k_dot_k_);
    dot_with_keys(q_, count, q_dot_k_);
  }

  // Fills all that is public, for one head.
  void read_gates(Index head, Range tokens) {
    for (Index i = 0; i < tokens.size(); ++i) beta[i] = p_.beta_of(tokens.begin + i, head);
    p_.channel_gate ? gate_channels(head, tokens) : gate_head(head, tokens);
  }

  const Index key_dim, stride;  // Of the rows, whose channels are padded to whole vectors.
  Operands keys, queries;       // a[i] k[i], and a[i] q[i].
  Operands last_keys;           // D[last][j] k[j].
  float* const state_decays;    // a[last], for each key channel.
  float beta[kChunkTokens];
  alignas(kCacheLine) Square into_update;  // -beta[i] k[i].(D[i][j] k[j]), for j < i.
  Square into_output;                      // q[i].(D[i][j] k[j]), for j <= i.

 private:
  static constexpr int kTokenVectors = kChunkTokens / kLanes;
  static constexpr int kKeysAtOnce = kAccumulators / 2;

  float* take_rows(Scratch& scratch) const { return scratch.take<float>(kChunkTokens * stride); }

  void clear(float* rows, Index first) const {
    std::fill(rows + first * stride, rows + kChunkTokens * stride, 0.f);
  }

  void dot_with_keys(const float* rows, Index count, Square& dots) const {
    constexpr int kRows = kAccumulators / kTokenVectors > 8 ? 8 : kAccumulators / kTokenVectors;
    for (Index i = 0; i < count; i += kRows) {
      Vec sums[kRows][kTokenVectors];
      multiply<Float32, kTokenVectors>(rows + i * stride, stride, 1, k_in_lanes_, key_dim, sums);
      UNROLL for (int r = 0; r < kRows; ++r) {
        UNROLL for (int v = 0; v < kTokenVectors; ++v) store(&dots[i + r][v * kLanes], sums[r][v]);
      }
    }
  }

  void gate_head(Index head, Range tokens) {
    float decays[kChunkTokens]{}, reach = 1;
    for (Index i = 0; i < tokens.size(); ++i) decays[i] = *p_.gates_of(tokens.begin + i, head);
    for (Index i = 0; i < kChunkTokens; i += kLanes) store(decays + i, decay_of(load(decays + i)));
    Vec to_here[kTokenVectors]{};
    for (Index i = 0; i < tokens.size(); ++i) {
      keys.factors[i] = reach *= decays[i];
      queries.factors[i] = kInPairs ? reach * q_factors_[i] : reach;
      UNROLL for (int v = 0; v < kTokenVectors; ++v) {
        const int j = v * kLanes;
        to_here[v] = lane_numbers() + j == int(i) ? splat(1) : to_here[v] * decays[i];
        store(&into_output[i][j], to_here[v] * load(&q_dot_k_[i][j]));
        if (!p_.additive) store(&into_update[i][j], -beta[i] * to_here[v] * load(&k_dot_k_[i][j]));
      }
    }
    UNROLL for (int v = 0; v < kTokenVectors; ++v)
        store(last_keys.factors + v * kLanes, to_here[v]);
    for (Index d = 0; d < key_dim; d += kLanes) store(state_decays + d, splat(reach));
  }

  // Row j of last_keys follows key j from token to token, so that at token i it is D[i][j] k[j].
  [[gnu::noinline]] void gate_channels(Index head, Range tokens) {
    const Index channels = key_dim;
    float* const reaches = state_decays;
    alignas(kCacheLine) float decays[kMaxHeadDim], for_pairs[kInPairs ? kMaxHeadDim : 1];
    std::fill_n(reaches, channels, 1.f);
    for (Index i = 0; i < tokens.size(); ++i) {
      const float *const k = k_ + i * stride, *const q = q_ + i * stride;
      float *const key = keys.rows + i * stride, *const query = queries.rows + i * stride;
      float* const decayed = kInPairs ? for_pairs : query;
      read_channel_decays(p_, tokens.begin + i, head, decays);
      Vec own{};
      for (Index d = 0; d < channels; d += kLanes) {
        const Vec reach = load(reaches + d) * load(decays + d);
        own = multiply_add(load(q + d), load(k + d), own);
        store(reaches + d, reach);
        store(key + d, load(k + d) * reach);
        store(decayed + d, load(q + d) * reach);
      }
      if (kInPairs)
        write_row(Dtype::bfloat16, decayed, {reinterpret_cast<char*>(query), channels, 2});
      for (Index j = 0; j < i; j += kKeysAtOnce) meet_earlier_keys(i, j, decays);
      float* const last = last_keys.rows + i * stride;
      for (Index d = 0; d < channels; d += kLanes) store(last + d, load(k + d));
      into_output[i][i] = sum_of(own);
      keys.factors[i] = queries.factors[i] = last_keys.factors[i] = 1;
    }
  }

  // Decays some keys by token i's gates, and multiplies them by its key and by its query.
  ALWAYS_INLINE void meet_earlier_keys(Index i, Index first, const float* decays) {
    constexpr int kSquares = kAccumulators / kLanes;
    const Index channels = key_dim, step = stride;
    const float *const k = k_ + i * step, *const q = q_ + i * step;
    float* const rows = last_keys.rows + first * step;
    Vec sums[kSquares][kLanes]{};
    const auto add = [&](int n, Vec a, Vec b) {
      sums[n / kLanes][n % kLanes] = multiply_add(a, b, sums[n / kLanes][n % kLanes]);
    };
    for (Index d = 0; d < channels; d += kLanes) {
      const Vec decay = load(decays + d), key = load(k + d), query = load(q + d);
      UNROLL for (int j = 0; j < kKeysAtOnce; ++j) {
        const Vec earlier = load(rows + j * step + d) * decay;
        store(rows + j * step + d, earlier);
        add(j, earlier, key);
        add(kKeysAtOnce + j, earlier, query);
      }
    }
    float dots[kAccumulators];
    UNROLL for (int n = 0; n < kSquares; ++n) store(dots + n * kLanes, sum_each(sums[n]));
    const float strength = -beta[i];
    UNROLL for (int j = 0; j < kKeysAtOnce; ++j) into_update[i][first + j] = strength * dots[j];
    std::copy_n(dots + kKeysAtOnce, kKeysAtOnce, &into_output[i][first]);
  }

  const LinearProblem& p_;
  const Index key_head_;
  float* const k_;  // [token][key channel], as is q_.
  float* const q_;
  Vec* const k_in_lanes_;
  alignas(kCacheLine) Square k_dot_k_, q_dot_k_;
  float q_factors_[kChunkTokens];
};

}  // namespace attnmux::ATTNMUX_ISA
