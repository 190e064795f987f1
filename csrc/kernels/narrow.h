// The narrow kernel: flash attention for few query rows (decode), where memory is the limit.
//
// K and V are read in place, with channels in the lanes (streamed_rows.h). Up to four query rows
// form a tile that shares each load. A row's `top` is its highest score so far, and its `total` is
// the sum of its weights: FlashAttention's row_max and row_sum.
#pragma once

#include "bias.h"
#include "coded_keys.h"
#include "coded_values.h"
#include "key_block.h"
#include "results.h"

namespace attnmux::ATTNMUX_ISA {

// S is the type that the cache stores. kCoarse says that the results are bfloat16, so that the
// products may be less precise than float32.
template <class S, bool kCoarse>
class NarrowKernel {
 public:
  NarrowKernel(const Problem& p, const Task& task, Scratch& scratch)
      : p_(p),
        task_(task),
        tree_(p, task),
        k_(p.k.dim, p.k.dim_stride, kBlockKeys, scratch),
        v_(p.v.dim, p.v.dim_stride, kBlockKeys, scratch),
        tiles_per_head_(ceil_div(task.rows.size(), kMaxFactors)),
        tile_count_(tiles_per_head_ * task.heads.size()),
        tiles_(scratch.take<Tile>(tile_count_)),
        queries_(scratch.take<Vec>(tile_count_ * k_.factor_vectors())),
        values_(scratch.take<Vec>(tile_count_ * v_.sum_vectors())),
        joined_(scratch.take<JoinedSplits>(joins() ? tile_count_ * kMaxFactors : 0)),
        joined_values_(scratch.take<float>(
            joins() ? tile_count_ * kMaxFactors * round_up(p.v.dim, kLanes) : 0)) {}

  // Works through a block in the order of its memory: one head at a time in HND, and in NHD as
  // many as share the token rows that are being fetched.
  void run(float* partials, Following<Task> following) {
    const Fetch fetch = best_fetch();
    const Index together = std::max<Index>(fetch.bytes / (p_.k.row_bytes + p_.v.row_bytes), 1);
    const auto first_of = [&](Range heads) {
      return Range{heads.begin,
                   heads.begin + ceil_div(heads.size(), ceil_div(heads.size(), together))};
    };
    KeyBlock blocks[2], *block = blocks, *next = blocks + 1;
    block->locate(p_, task_, task_.keys.begin, fetch.keys);
    BlockMemory(p_, *block, first_of(task_.heads)).over(1).step();
    for (Index t = 0; t < tile_count_; ++t) start_tile(t);
    for (bool more = !block->keys.empty(); more; std::swap(block, next)) {
      more = block->keys.end < task_.keys.end;
      const Index head_work = tiles_per_head_ * block->keys.size() * (k_.chunks() + v_.chunks());
      for (Range rest = task_.heads; !rest.empty();) {
        const Range heads = first_of(rest);
        rest.begin = heads.end;
        const Range coming =
            rest.empty() ? next->locate_after(p_, task_, block->keys, following, fetch.keys).heads
                         : rest;
        BlockMemory memory(p_, rest.empty() ? *next : *block, first_of(coming));
        Lookahead ahead = memory.over(heads.size() * head_work);
        for (Index head = heads.begin; head < heads.end; ++head) update_head(head, *block, ahead);
      }
      if (more && block->keys.end % task_.split_keys == 0) {
        for (Index t = 0; t < tile_count_; ++t) finish_split(t, false, partials), clear(tiles_[t]);
      }
    }
    for (Index t = 0; t < tile_count_; ++t) finish_split(t, true, partials);
  }

 private:
  static constexpr bool kCoded = kCoarse && kIsInt<S>, kInPairs = kCoarse && kReadsAsPairs<S>;
  using Keys = std::conditional_t<kCoded, CodedKeys<S>, StreamedRows<S, kInPairs>>;
  using Values = std::conditional_t<kCoded, CodedValues<S>, StreamedRows<S, kInPairs>>;
  using Exact = std::conditional_t<kCoarse, BFloat16, S>;  // The weights' needed precision.

  // A way to prefetch: the keys in a block, and the bytes of each key's K and V to take at a time.
  struct Fetch {
    Index keys, bytes;
  };
  static constexpr Fetch kHeadByHead{kBlockKeys, 0};
  // Fewer bytes leave DRAM's pages too soon, and more overrun the L1 cache.
  static constexpr Fetch kPartsOfTokens{kBlockKeys, 1536};
  // Parts of tokens come up to a third more slowly on Zen 5, and a sixth on Skylake.
  static constexpr Fetch kWholeTokens{kBlockKeys / 2, 16384};
  // Skylake slows down once a fetch takes more than 128 KiB of its L2 cache.
  static constexpr Fetch kWideTokens{kBlockKeys / 4, 8192};
  // Zen 5 does better with shorter blocks than with parts of tokens, by a sixth in float32.
  static constexpr Fetch kWholeWideTokens{kBlockKeys / 4, 65536};

  // The length of a block affects a result's bits, so it must not depend on the task.
  Fetch best_fetch() const {
    const bool adjoin = BlockMemory::heads_adjoin(p_.k) && BlockMemory::heads_adjoin(p_.v);
    if (!(p_.k.token_major() && adjoin)) return kHeadByHead;
    const Index token_bytes = p_.k.heads * (p_.k.row_bytes + p_.v.row_bytes);
    if (kLanes == 16 && is_intel) {
      return 2 * token_bytes > kWideTokens.bytes ? kWideTokens : kWholeTokens;
    }
    if (!fetches_into_l1()) return kPartsOfTokens;
    return token_bytes < kWholeTokens.bytes ? kWholeTokens : kWholeWideTokens;
  }

  // Lane i of a vector of scores belongs to row i % slots and to key i / slots.
  struct Tile {
    QueryLanes lanes;
    Ints key_of_lane;
    Vec top, total;  // A row's total is spread over its lanes.
    Vec *queries, *values;
    Index head;
    Range rows;
    Visibility visibility;
    const char* bias_rows[kMaxFactors];
  };

  // One head's rows for each key of a block.
  struct HeadRows {
    Range keys;
    const char* k[kBlockKeys];
    const char* v[kBlockKeys];
  };

  bool joins() const { return task_.split_keys != kMaxLength; }

  void start_tile(Index t) {
    Tile& tile = tiles_[t] = Tile{};
    const Index first = task_.rows.begin + t % tiles_per_head_ * kMaxFactors;
    tile.head = task_.heads.begin + t / tiles_per_head_;
    tile.rows = {first, std::min(first + kMaxFactors, task_.rows.end)};
    tile.queries = queries_ + t * k_.factor_vectors();
    tile.values = values_ + t * v_.sum_vectors();
    clear(tile);
    const int slots = slots_for(tile.rows.size());
    for (int lane = 0; lane < kLanes; ++lane) tile.key_of_lane[lane] = lane >> slots / 2;
    RowCursor row(p_, task_, tile.head, first);
    for (int r = 0; r < tile.rows.size(); ++r, row.next()) {
      const Query query = row.query();
      for (int lane = r; lane < kLanes; lane += slots) tile.lanes.set(lane, query);
      tile.visibility.add(query.keys);
      if (const Index i = t * kMaxFactors + r; joins())
        joined_[i].start(joined_values_ + i * round_up(p_.v.dim, kLanes), p_.v.dim);
      if (p_.bias.data) tile.bias_rows[r] = row.in(p_.bias);
      with_factors(tile.rows.size(), [&](auto count) {
        k_.template set_factor<count>(tile.queries, r, p_.dtype, row.in(p_.q));
      });
    }
  }

  void clear(Tile& tile) const {
    tile.top = splat(kNoScore), tile.total = Vec{};
    std::fill_n(tile.values, v_.sum_vectors(), Vec{});
  }

  void update_head(Index head, const KeyBlock& block, Lookahead& ahead) {
    HeadRows rows;
    rows.keys = block.keys;
    const Index k_offset = head * p_.k.head_stride, v_offset = head * p_.v.head_stride;
    k_.find(block.keys.size(), rows.k, [&](Index j) { return block.k[j] + k_offset; });
    v_.find(block.keys.size(), rows.v, [&](Index j) { return block.v[j] + v_offset; });
    Tile* const tiles = tiles_ + (head - task_.heads.begin) * tiles_per_head_;
    for (Index t = 0; t < tiles_per_head_; ++t) {
      with_factors(tiles[t].rows.size(),
                   [&](auto count) { update_tile<count>(tiles[t], rows, ahead); });
    }
  }

  template <int kRows>
  void update_tile(Tile& tile, const HeadRows& rows, Lookahead& ahead) {
    constexpr int kKeys = kLanes / slots_for(kRows);
    const BiasRows bias(p_.bias, tile.bias_rows, rows.keys.end);
    const Effect effect = p_.bias.data ? bias.effect_on(kRows, rows.keys) : Effect::none;
    if (effect == Effect::hides) return;
    const Index padded = round_up(rows.keys.size(), Keys::row_multiple(kRows));
    const Index vectors = padded / kKeys;
    Vec scores[kBlockKeys / kKeys];
    k_.template dot<kRows>(tile.queries, rows.k, vectors, scores, ahead);
    const Scoring scoring(p_, tile.head);
    if (tree_.reach(rows.keys)) {
      adjust_in_tree(tile, rows.keys, kKeys, vectors, scores);
    } else if (scoring.shaped() || tile.visibility.needs_mask(rows.keys) ||
               padded > rows.keys.size()) {
      const QueryLanes lanes = tile.lanes.within(rows.keys);
      for (Index i = 0; i < vectors; ++i) {
        const Ints key = tile.key_of_lane + std::int32_t(rows.keys.begin + i * kKeys);
        scores[i] = scoring.adjust(scores[i], key, lanes);
      }
    }
    if (effect == Effect::changes) add_bias<kRows>(bias, rows.keys, scoring, scores);
    const Vec decay = weigh<slots_for(kRows)>(tile, vectors, scores, splat(scoring.to_log2()));
    v_.template add<kRows>(tile.values, reinterpret_cast<const float*>(&decay), rows.v,
                           rows.keys.size(), reinterpret_cast<const float*>(scores), ahead);
  }

  [[gnu::noinline]] void adjust_in_tree(const Tile& tile, Range keys, Index keys_per_vector,
                                        Index vectors, Vec* scores) const {
    const Scoring scoring(p_, tile.head);
    const QueryLanes lanes = tile.lanes.within(keys);
    for (Index i = 0; i < vectors; ++i) {
      const KeyLanes key =
          tree_.of(keys.begin + i * keys_per_vector, keys_per_vector, tile.key_of_lane);
      scores[i] = scoring.adjust(scores[i], key, lanes);
    }
  }

  template <int kRows>
  [[gnu::noinline]] static void add_bias(const BiasRows& bias, Range keys, const Scoring& scoring,
                                         Vec* scores) {
    constexpr int kSlots = slots_for(kRows);
    float rows[kRows][kBlockKeys];
    for (int r = 0; r < kRows; ++r) bias.copy(r, keys, rows[r]);
    const Vec* const end = scores + ceil_div(keys.size() * kSlots, kLanes);
    for (Index j = 0; j < keys.size(); j += kLanes) {
      Vec terms[kSlots] = {};
      UNROLL for (int r = 0; r < kRows; ++r) terms[r] = load(rows[r] + j);
      if constexpr (kSlots == 4) interleave(terms[0], terms[2]), interleave(terms[1], terms[3]);
      UNROLL for (int i = 0; i + 1 < kSlots; i += 2) interleave(terms[i], terms[i + 1]);
      for (int i = 0; i < kSlots && scores != end; ++i, ++scores)
        *scores = scoring.add(*scores, terms[i]);
    }
  }

  // Turns scores into weights in place, and returns the factor that rescales the earlier weights.
  template <int kSlots>
  Vec weigh(Tile& tile, Index vectors, Vec* scores, Vec to_log2) const {
    Vec top = tile.top, total{};
    for (Index i = 0; i < vectors; ++i) top = larger(scores[i], top);
    top = largest_every<kSlots>(top);
    const auto weight = [&](Vec score) { return exp2<Exact>((score - top) * to_log2); };
    if constexpr (kInPairs) {
      for (Index i = 0; i < vectors; i += 2) {
        scores[i / 2] = paired_weights<kSlots>(weight(scores[i]), weight(scores[i + 1]), total);
      }
    } else {
      for (Index i = 0; i < vectors; ++i) total += scores[i] = weight(scores[i]);
    }
    const Vec decay = weight(tile.top);
    tile.total = multiply_add(tile.total, decay, total);
    tile.top = top;
    return decay;
  }

  void finish_split(Index t, bool is_last, float* partials) const {
    const Tile& tile = tiles_[t];
    const int slots = slots_for(tile.rows.size());
    RowCursor row(p_, task_, tile.head, tile.rows.begin);
    for (int r = 0; r < tile.rows.size(); ++r, row.next()) {
      float values[kRowFloats], total = 0;
      v_.get_sum(tile.values, r, values);
      for (int lane = r; lane < kLanes; lane += slots) total += tile.total[lane];
      RowResult result{values, tile.top[r], total};
      if (joins()) {
        JoinedSplits& joined = joined_[t * kMaxFactors + r];
        joined.add(result, p_.v.dim, Scoring(p_, tile.head).to_log2());
        result = {joined.values, joined.top, joined.total};
      }
      if (is_last) deliver(p_, task_, partials, row, result);
    }
  }

  const Problem& p_;
  const Task& task_;
  const TreeKeys tree_;
  const Keys k_;
  const Values v_;
  const Index tiles_per_head_, tile_count_;
  Tile* const tiles_;
  Vec* const queries_;
  Vec* const values_;
  JoinedSplits* const joined_;  // [tile][row]
  float* const joined_values_;
};

}  // namespace attnmux::ATTNMUX_ISA
