// Turns dot products into softmax weights: the softcap, ALiBi, masks and the exponential. Both
// softmax kernels change scores only through `Scoring::adjust`.
#pragma once

#include <limits>

#include "../problem.h"
#include "elements.h"

namespace attnmux::ATTNMUX_ISA {

constexpr float kLog2e = 1.44269504088896341f;
constexpr float kLn2 = 0.693147180559945309f;
constexpr float kInfinity = std::numeric_limits<float>::infinity();
// A row's highest score before it has seen a key. It is finite, so that -inf minus it is not NaN.
constexpr float kNoScore = std::numeric_limits<float>::lowest();

// Gives 2^f on [-1/2, 1/2], by minimax polynomials. The relative error is 1e-4 for bfloat16
// results, and 1e-7 for others.
template <class T>
ALWAYS_INLINE Vec exp2_near_zero(Vec f) {
  Vec y;
  if constexpr (kIsBFloat16<T>) {
    y = multiply_add(f, splat(0.0550089319f), splat(0.242210959f));
    y = multiply_add(f, y, splat(0.693282927f));
  } else {
    y = multiply_add(f, splat(0.00132647276f), splat(0.00967151265f));
    y = multiply_add(f, y, splat(0.0555073374f));
    y = multiply_add(f, y, splat(0.240222421f));
    y = multiply_add(f, y, splat(0.693146978f));
  }
  return multiply_add(f, y, splat(1));
}

// Gives 2^x for x <= 0. It is exactly 1 at 0 and exactly 0 from -127 down, and NaN stays NaN.
template <class T>
ALWAYS_INLINE Vec exp2(Vec x) {
#ifdef ATTNMUX_HAS_TIMES_EXP2
  const Vec whole = nearest_whole(x);
  return times_exp2(exp2_near_zero<T>(x - whole), whole);
#else
  // Adding this rounds to an integer and leaves it, biased as an exponent, in the low bits.
  const Vec rounder = splat(0x1.8p23f + 127);
  x = larger(splat(-127), x);
  const Vec rounded = x + rounder;
  return exp2_near_zero<T>(x - (rounded - rounder)) * Vec(Bits(rounded) << 23);
#endif
}

// Rounds two vectors of weights to one vector of bfloat16 pairs. It is the rounded weights that are
// added to `total`, so that they still sum to one after the division.
template <int kRun = kLanes>
ALWAYS_INLINE Vec paired_weights(Vec first, Vec second, Vec& total) {
  const Vec pairs = round_to_pairs<kRun>(first, second);
  total = pair_dot(pairs, Vec(Bits{} + 0x3f803f80), total);
  return pairs;
}

ALWAYS_INLINE Vec tanh(Vec x) {
  const Vec magnitude = absolute(x), e = exp2<Float32>(magnitude * (-2 * kLog2e));
  const Vec far = Vec(Bits((1 - e) / (1 + e)) | (Bits(x) & 0x80000000));
  // Near zero that quotient loses its digits, and a large softcap would magnify the loss.
  const Vec square = x * x;
  Vec series = multiply_add(square, splat(62.f / 2835), splat(-17.f / 315));
  series = multiply_add(square, series, splat(2.f / 15));
  series = multiply_add(square, series, splat(-1.f / 3));
  return magnitude < 0.3f ? multiply_add(x * square, series, x) : far;
}

// What a query row's scores need: its visible keys, ALiBi's terms, and RowCursor's `bias`.
struct Query {
  Range keys;
  Index position;
  float slope, bias;
};

// Walks the rows of one KV head of a sequence: row = token * group + head in group.
class RowCursor {
 public:
  RowCursor(const Problem& p, Index sequence, Index kv_head, Index row)
      : p_(p),
        sequence_(p.sequences[sequence]),
        kv_head_(kv_head),
        group_(p.group()),
        token_(row / group_),
        member_(row % group_) {}

  void next() {
    if (++member_ == group_) member_ = 0, ++token_;
  }

  Index token() const { return sequence_.query_start + token_; }
  Index head() const { return kv_head_ * group_ + member_; }
  Index kv_head() const { return kv_head_; }
  // The row's number among the rows of all the sequence's KV heads.
  Index number() const { return (kv_head_ * sequence_.query_len + token_) * group_ + member_; }

  Query query() const {
    return {{p_.key_lo[token()], p_.key_hi[token()]},
            sequence_.kv_len - sequence_.query_len + token_,
            p_.alibi_slopes ? p_.alibi_slopes[head()] : 0,
            p_.softcap != 0 ? bias() : 0};
  }

  // The query's score with the offset that a quantised cache took out of every key. All of a row's
  // scores lack the same amount, so it matters only to a softcap, to sinks and to the LSE.
  float bias() const {
    if (!p_.k.offset) return 0;
    float q[kMaxHeadDim];
    read_row(p_.dtype, p_.q.row(token(), head()), q);
    const float* const offset = p_.k.offset + kv_head_ * p_.k.dim;
    double sum = 0;
    for (Index d = 0; d < p_.k.dim; ++d) sum += double(q[d]) * offset[d];
    return float(sum * p_.scale);
  }

 private:
  const Problem& p_;
  const Sequence& sequence_;
  const Index kv_head_, group_;
  Index token_, member_;
};

// The Query of each lane of a vector of scores. A lane that is not set sees no key.
struct QueryLanes {
  Ints key_lo{}, key_hi{}, position{};
  Vec slope{}, bias{};

  void set(int lane, const Query& query) {
    key_lo[lane] = std::int32_t(query.keys.begin);
    key_hi[lane] = std::int32_t(query.keys.end);
    position[lane] = std::int32_t(query.position);
    slope[lane] = query.slope;
    bias[lane] = query.bias;
  }

  QueryLanes within(Range keys) const {
    const Ints begin = Ints{} + std::int32_t(keys.begin), end = Ints{} + std::int32_t(keys.end);
    return {key_lo > begin ? key_lo : begin, key_hi < end ? key_hi : end, position, slope, bias};
  }
};

// The keys that any row of a tile sees, and those that all of them see and so need no mask.
struct Visibility {
  Range any{kMaxLength, 0}, all{0, kMaxLength};

  void add(Range keys) {
    all = overlap(all, keys);
    if (!keys.empty()) any = {std::min(any.begin, keys.begin), std::max(any.end, keys.end)};
  }
  bool needs_mask(Range keys) const { return keys.begin < all.begin || keys.end > all.end; }
};

// Applies the score modifiers and the mask. Scores are `shaped` if there is a softcap or ALiBi.
// Otherwise they stay raw dot products, and the scale becomes part of `to_log2`, as does the scale
// of an fp8 cache's keys.
class Scoring {
 public:
  Scoring(const Problem& p, Index kv_head)
      : scale_(p.scale * p.k.scale_of(kv_head)),
        softcap_(p.softcap),
        shaped_(p.softcap != 0 || p.alibi_slopes) {}

  bool shaped() const { return shaped_; }
  float to_log2() const { return shaped_ ? kLog2e : scale_ * kLog2e; }

  ALWAYS_INLINE Vec adjust(Vec score, Ints key, const QueryLanes& q) const {
    if (shaped_) {
      score = softcap_ != 0 ? softcap_ * tanh((score * scale_ + q.bias) * (1 / softcap_))
                            : score * scale_;
      score -= q.slope * absolute(__builtin_convertvector(q.position - key, Vec));
    }
    const Ints visible = (key >= q.key_lo) & (key < q.key_hi);
    return visible ? score : splat(-kInfinity);
  }

 private:
  float scale_, softcap_;
  bool shaped_;
};

}  // namespace attnmux::ATTNMUX_ISA
