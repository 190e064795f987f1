// Turns dot products into softmax weights: the softcap, ALiBi, masks and the exponential. Both
// softmax kernels change scores only through `Scoring`.
#pragma once

#include <limits>

#include "../task.h"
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

// What a query row's scores need: its visible keys, ALiBi's terms, RowCursor's `offset`, and the
// step at which a walk of its tree enters it.
struct Query {
  Range keys;
  Index position;
  float slope, offset;
  std::int32_t enter;
};

// Walks the rows of one KV head: row = token * group + head in group. The tokens are those of one
// sequence, or those of `sharers`.
class RowCursor {
 public:
  RowCursor(const Problem& p, Index sequence, const Sharer* sharers, Index kv_head, Index row)
      : p_(p),
        kv_head_(kv_head),
        group_(p.group()),
        sequence_(sequence),
        token_(row / group_),
        member_(row % group_),
        sharer_(sharers ? sharers + token_ : nullptr) {
    if (sharer_) sequence_ = sharer_->sequence, token_ = sharer_->token;
  }

  RowCursor(const Problem& p, const Task& task, Index kv_head, Index row)
      : RowCursor(p, task.sequence, task.sharers, kv_head, row) {}

  void next() {
    if (++member_ < group_) return;
    member_ = 0, ++token_;
    if (sharer_) ++sharer_, sequence_ = sharer_->sequence, token_ = sharer_->token;
  }

  Index token() const { return sequence().query_start + token_; }
  Index head() const { return kv_head_ * group_ + member_; }
  Index kv_head() const { return kv_head_; }

  Row in(const Rows& rows) const {
    const Index place = token() * rows.token_stride + sequence_ * rows.sequence_gap;
    return {rows.data + (place + head() * rows.head_stride), rows.dim, rows.dim_stride};
  }

  const char* in(const Bias& bias) const {
    return bias.data + sequence().batch_index * bias.sequence_stride + head() * bias.head_stride +
           token_ * bias.query_stride;
  }

  // Where the row's record lies among the partial results, given Task::partial.
  Index record(Index partial) const {
    if (sharer_) partial = sharer_->partial + partial * split_floats(p_, sequence());
    const Index number = (kv_head_ * sequence().query_len + token_) * group_ + member_;
    return partial + number * record_floats(p_.v.dim);
  }

  Query query() const {
    const Trees& trees = p_.trees;
    return {{p_.key_lo[token()], p_.key_hi[token()]},
            sequence().old_keys() + (trees.depth ? trees.depth[token()] : token_),
            p_.alibi_slopes ? p_.alibi_slopes[head()] : 0,
            p_.softcap != 0 ? offset() : 0,
            trees.depth ? trees.enter[token()] : 0};
  }

  // The query's score with the offset that a quantised cache took out of every key. All of a row's
  // scores lack the same amount, so it matters only to a softcap, to sinks and to the LSE.
  float offset() const {
    if (!p_.k.offset) return 0;
    float q[kMaxHeadDim];
    read_row(p_.dtype, in(p_.q), q);
    const float* const offsets = p_.k.offset + kv_head_ * p_.k.dim;
    double sum = 0;
    for (Index d = 0; d < p_.k.dim; ++d) sum += double(q[d]) * offsets[d];
    return float(sum * p_.scale);
  }

 private:
  const Sequence& sequence() const { return p_.sequences[sequence_]; }

  const Problem& p_;
  const Index kv_head_, group_;
  Index sequence_, token_, member_;
  const Sharer* sharer_;
};

// The Query of each lane of a vector of scores. A lane that is not set sees no key.
struct QueryLanes {
  Ints key_lo{}, key_hi{}, position{}, enter{};
  Vec slope{}, offset{};

  void set(int lane, const Query& query) {
    key_lo[lane] = std::int32_t(query.keys.begin);
    key_hi[lane] = std::int32_t(query.keys.end);
    position[lane] = std::int32_t(query.position);
    enter[lane] = query.enter;
    slope[lane] = query.slope;
    offset[lane] = query.offset;
  }

  QueryLanes within(Range keys) const {
    const Ints begin = Ints{} + std::int32_t(keys.begin), end = Ints{} + std::int32_t(keys.end);
    return {key_lo > begin ? key_lo : begin,
            key_hi < end ? key_hi : end,
            position,
            enter,
            slope,
            offset};
  }
};

// The key of each lane: its place in the cache, and what a tree says of it. The defaults are those
// of a key that lies on every path.
struct KeyLanes {
  Ints stored, position = stored, enter{}, leave = Ints{} + std::int32_t(kMaxLength);
};

// The keys of a task's sequence that form a tree. There are none if the sequence does not branch.
class TreeKeys {
 public:
  TreeKeys(const Problem& p, const Task& task) : trees_(p.trees) {
    const Sequence& s = p.sequences[task.sequence];
    if (trees_.branches(s) && !task.sharers)
      keys_ = {s.old_keys(), s.kv_len}, first_ = s.query_start;
  }

  bool reach(Range keys) const { return !overlap(keys_, keys).empty(); }

  // One key in every lane.
  ALWAYS_INLINE KeyLanes of(Index key) const {
    const Ints stored = Ints{} + std::int32_t(key);
    if (key < keys_.begin || key >= keys_.end) return {stored};
    const Index token = first_ + key - keys_.begin;
    return {stored, Ints{} + std::int32_t(keys_.begin + trees_.depth[token]),
            Ints{} + trees_.enter[token], Ints{} + trees_.leave[token]};
  }

  // The `count` keys from `first` on, each in the lanes where `key_of_lane` has its number.
  [[gnu::noinline]] KeyLanes of(Index first, Index count, Ints key_of_lane) const {
    KeyLanes lanes{key_of_lane + std::int32_t(first)};
    const Range own = overlap(keys_, {first, first + count});
    for (Index key = own.begin; key < own.end; ++key) {
      const KeyLanes one = of(key);
      const Ints here = lanes.stored == one.stored;
      lanes.position = here ? one.position : lanes.position;
      lanes.enter = here ? one.enter : lanes.enter;
      lanes.leave = here ? one.leave : lanes.leave;
    }
    return lanes;
  }

 private:
  const Trees trees_;
  Range keys_{0, 0};
  Index first_ = 0;
};

// The keys that any row of a tile sees, and those that all of them see and so need no mask.
struct Visibility {
  Range any{kMaxLength, 0}, all{0, kMaxLength};

  void add(Range keys) { all = overlap(all, keys), any = hull(any, keys); }
  bool needs_mask(Range keys) const { return keys.begin < all.begin || keys.end > all.end; }
};

// Applies the score modifiers and the mask. Scores are `shaped` if there is a softcap or ALiBi.
// Without those or an additive bias they stay raw dot products, and the scale becomes part of
// `to_log2`, as does the scale of an fp8 cache's keys.
class Scoring {
 public:
  Scoring(const Problem& p, Index kv_head)
      : scale_(p.scale * p.k.scale_of(kv_head)),
        softcap_(p.softcap),
        shaped_(p.softcap != 0 || p.alibi_slopes),
        scaled_(shaped_ || (p.bias.data && !p.bias.is_mask)),
        before_bias_(scaled_ && !shaped_ ? scale_ : 1) {}

  bool shaped() const { return shaped_; }
  float to_natural() const { return scaled_ ? 1 : scale_; }
  float to_log2() const { return to_natural() * kLog2e; }

  ALWAYS_INLINE Vec adjust(Vec score, Ints key, const QueryLanes& q) const {
    return where((key >= q.key_lo) & (key < q.key_hi), shape(score, key, q));
  }

  ALWAYS_INLINE Vec adjust(Vec score, const KeyLanes& key, const QueryLanes& q) const {
    const Ints on_path = (key.enter <= q.enter) & (q.enter < key.leave);
    return where(on_path & (key.stored >= q.key_lo) & (key.stored < q.key_hi),
                 shape(score, key.position, q));
  }

  // Adds a bias to an adjusted score. What either of them hides stays hidden, also by a NaN.
  ALWAYS_INLINE Vec add(Vec score, Vec term) const {
    return where((score != -kInfinity) & (term != -kInfinity),
                 multiply_add(score, splat(before_bias_), term));
  }

 private:
  ALWAYS_INLINE static Vec where(Ints visible, Vec score) {
    return visible ? score : splat(-kInfinity);
  }

  ALWAYS_INLINE Vec shape(Vec score, Ints position, const QueryLanes& q) const {
    if (!shaped_) return score;
    score = softcap_ != 0 ? softcap_ * tanh((score * scale_ + q.offset) * (1 / softcap_))
                          : score * scale_;
    return score - q.slope * absolute(__builtin_convertvector(q.position - position, Vec));
  }

  float scale_, softcap_;
  bool shaped_, scaled_;
  float before_bias_;
};

}  // namespace attnmux::ATTNMUX_ISA
