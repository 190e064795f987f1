// Flash attention for few rows (decode), where memory is the limit.
//
// Channels lie in the lanes and K and V are read in place. Up to four rows form a tile that shares
// each load, and one transposing sum turns kLanes dot products into a vector of scores.
#pragma once

#include "formats.h"
#include "key_block.h"
#include "results.h"
#include "scratch.h"

namespace attnmux::ATTNMUX_ISA {

// T is what the cache stores.
template <class T>
class NarrowKernel {
 public:
  NarrowKernel(const Problem& p, const Task& task, Scratch& scratch)
      : p_(p),
        task_(task),
        k_scales_(scales_start<T>(p.k.dim)),
        v_scales_(scales_start<T>(p.v.dim)),
        k_chunks_(ceil_div(p.k.dim, kChunk)),
        v_chunks_(ceil_div(p.v.dim, kChunk)),
        tiles_per_head_(ceil_div(task.rows.size(), kMaxRows)),
        tile_count_(tiles_per_head_ * task.heads.size()),
        tiles_(scratch.take<Tile>(tile_count_)),
        queries_(scratch.take<Vec>(tile_count_ * k_chunks_ * kMaxRows * kOperandVectors)),
        values_(scratch.take<Vec>(tile_count_ * v_chunks_ * kMaxRows * 2)),
        staged_k_(scratch.take<char>(in_place(p.k) ? 0 : kBlockKeys * k_chunks_ * kChunkBytes)),
        staged_v_(scratch.take<char>(in_place(p.v) ? 0 : kBlockKeys * v_chunks_ * kChunkBytes)) {}

  // Works through a block in the order of its memory: one head at a time in HND, and in NHD as
  // many as share the token rows that are being fetched.
  void run(float* partials) {
    const bool token_major = p_.k.token_major();
    const Index block_keys = token_major ? kBlockKeys / 4 : kBlockKeys;
    const Index token_bytes = p_.k.row_bytes + p_.v.row_bytes;
    const Index together = token_major ? std::max<Index>(kTokenFetchBytes / token_bytes, 1) : 1;
    const auto heads_from = [&](Index head) {
      return Range{head, std::min(head + together, task_.heads.end)};
    };
    KeyBlock blocks[2], *block = blocks, *next = blocks + 1;
    block->locate(p_, task_.sequence, block_from(task_.keys.begin, task_.keys, block_keys));
    Lookahead(p_, *block, heads_from(task_.heads.begin), 1).step();
    for (Index t = 0; t < tile_count_; ++t) start_tile(t);
    for (; !block->keys.empty(); std::swap(block, next)) {
      next->locate(p_, task_.sequence, block_from(block->keys.end, task_.keys, block_keys));
      for (Range heads = heads_from(task_.heads.begin); !heads.empty();
           heads = heads_from(heads.end)) {
        const bool last = heads.end == task_.heads.end;
        Lookahead ahead(p_, last ? *next : *block, heads_from(last ? task_.heads.begin : heads.end),
                        heads.size() * steps_per_head(block->keys.size()));
        for (Index head = heads.begin; head < heads.end; ++head) update_head(head, *block, ahead);
      }
    }
    for (Index t = 0; t < tile_count_; ++t) finish_tile(tiles_[t], partials);
  }

 private:
  static constexpr int kMaxRows = 4;
  static constexpr int kOperandVectors = 2 / kPerOperand<T>;  // For one chunk.
  static constexpr Index kChunkBytes = kChunk * kBytes<T>;
  static constexpr float kFactor = kIsFp8<T> ? Fp8::kFactor : 1;
  static constexpr Index kTokenFetchBytes = 4096;
  static constexpr Index kKeysPerStep = 4;  // Of the lookahead, while values are added.

  // Lane i of a vector of scores belongs to row i % slots and to key i / slots.
  static constexpr int slots_for(Index rows) { return rows == 3 ? 4 : int(rows); }
  static constexpr int panel_chunks(Index rows) {
    return std::min(kAccumulators / 2 / slots_for(rows), 4);
  }

  struct Tile {
    QueryLanes lanes;
    Ints key_of_lane;
    Vec top, total;  // A row's total is spread over its lanes.
    Vec* queries;    // [chunk][kMaxRows][kOperandVectors]
    Vec* values;     // [chunk][kMaxRows][2]
    Index head;
    Range rows;
    Visibility visibility;
  };

  // One head's rows for each key of a block.
  struct HeadRows {
    Range keys;
    const char* k[kBlockKeys];
    const char* v[kBlockKeys];
  };

  static bool in_place(const Pages& pages) {
    return kIsInt<T> || (pages.dim_stride == kBytes<T> && pages.dim % kChunk == 0);
  }

  Index steps_per_head(Index keys) const {
    Index steps = 0;
    for (Index t = 0; t < tiles_per_head_; ++t) {
      const Index rows = tiles_[t].rows.size();
      steps += ceil_div(keys * slots_for(rows), kLanes) +
               ceil_div(v_chunks_, panel_chunks(rows)) * ceil_div(keys, kKeysPerStep);
    }
    return steps;
  }

  void start_tile(Index t) {
    Tile& tile = tiles_[t] = Tile{};
    const Index first = task_.rows.begin + t % tiles_per_head_ * kMaxRows;
    tile.head = task_.heads.begin + t / tiles_per_head_;
    tile.rows = {first, std::min(first + kMaxRows, task_.rows.end)};
    tile.top = splat(kNoScore);
    tile.queries = queries_ + t * k_chunks_ * kMaxRows * kOperandVectors;
    tile.values = values_ + t * v_chunks_ * kMaxRows * 2;
    std::fill_n(tile.values, v_chunks_ * kMaxRows * 2, Vec{});
    const int slots = slots_for(tile.rows.size());
    for (int lane = 0; lane < kLanes; ++lane) tile.key_of_lane[lane] = lane / slots;
    for (int r = 0; r < tile.rows.size(); ++r) {
      const Query query = query_of(p_, task_.sequence, tile.head, first + r);
      for (int lane = r; lane < kLanes; lane += slots) tile.lanes.set(lane, query);
      tile.visibility.add(query.keys);
      start_row(p_.q.row(query.token, query.head), tile.queries + r * kOperandVectors);
    }
  }

  // Puts a query's channels in the order in which the keys' come.
  void start_row(Row row, Vec* operands) const {
    if constexpr (kPaired<T>) {
      for (Index c = 0; c < k_chunks_; ++c)
        operands[c * kMaxRows] = read_operands<T>(row, c * kLanes);
    } else {
      float q[kRowFloats];
      store(q + k_chunks_ * kChunk - kLanes, Vec{});
      read_row(p_.dtype, row, q);
      for (Index c = 0; c < k_chunks_; ++c, operands += kMaxRows * 2) {
        operands[0] = load(q + c * kChunk) * kFactor;
        operands[1] = load(q + c * kChunk + kLanes) * kFactor;
        if constexpr (kEvenOdd<T>) deinterleave(operands[0], operands[1]);
      }
    }
  }

  ALWAYS_INLINE void read_key(const char* row, Index chunk, Vec (&to)[kOperandVectors]) const {
    if constexpr (kPaired<T>) {
      to[0] = load(row + chunk * kChunkBytes);
    } else {
      read_chunk<T>(row, chunk, k_scales_, to);
    }
  }

  // Rows that are strided, or end inside a chunk, are copied and padded with zeros first.
  static void find_rows(const Pages& pages, char* const* tokens, Index head, Index count,
                        char* staged, const char** rows) {
    const Index offset = head * pages.head_stride, padded = round_up(pages.dim, kChunk);
    if (in_place(pages)) {
      for (Index j = 0; j < count; ++j) rows[j] = tokens[j] + offset;
      return;
    }
    constexpr Index kVec = sizeof(Vec);
    const Index last = pages.dim * kBytes<T> - kVec;
    for (Index j = 0; j < count; ++j, staged += padded * kBytes<T>) {
      const char* const from = tokens[j] + offset;
      if (pages.dim_stride == kBytes<T> && last >= 0) {
        // Whole vectors, the last one overlapping: a call to memcpy costs more than the row does.
        std::memset(staged + padded * kBytes<T> - kChunkBytes, 0, kChunkBytes);
        for (Index i = 0; i < last; i += kVec) store(staged + i, load(from + i));
        store(staged + last, load(from + last));
      } else {
        gather<T>({tokens[j] + offset, pages.dim, pages.dim_stride}, 0, padded, staged);
      }
      rows[j] = staged;
    }
  }

  void update_head(Index head, const KeyBlock& block, Lookahead& ahead) {
    HeadRows rows;
    rows.keys = block.keys;
    const Index count = block.keys.size();
    find_rows(p_.k, block.k, head, count, staged_k_, rows.k);
    find_rows(p_.v, block.v, head, count, staged_v_, rows.v);
    // The loops take several keys at a time. The spare ones are zeros, and masked.
    alignas(kCacheLine) static constexpr char kZeros[kRowFloats * sizeof(float)]{};
    for (Index j = count; j < round_up(count, kLanes); ++j) rows.k[j] = rows.v[j] = kZeros;
    Tile* const first = tiles_ + (head - task_.heads.begin) * tiles_per_head_;
    for (Index t = 0; t < tiles_per_head_; ++t) update_tile(first[t], rows, ahead);
  }

  template <int kRows = kMaxRows>
  void update_tile(Tile& tile, const HeadRows& rows, Lookahead& ahead) {
    if constexpr (kRows > 1) {
      if (tile.rows.size() < kRows) return update_tile<kRows - 1>(tile, rows, ahead);
    }
    constexpr int kKeys = kLanes / slots_for(kRows);
    const Index padded = round_up(rows.keys.size(), std::max<Index>(kKeys, kKeysPerStep));
    const Index vectors = padded / kKeys;
    Vec scores[kBlockKeys / kKeys];
    score<kRows>(tile, rows, vectors, scores, ahead);
    const Scoring scoring(p_, tile.head);
    if (scoring.shaped() || tile.visibility.needs_mask(rows.keys) || padded > rows.keys.size()) {
      const QueryLanes lanes = tile.lanes.within(rows.keys);
      for (Index i = 0; i < vectors; ++i) {
        const Ints key = tile.key_of_lane + std::int32_t(rows.keys.begin + i * kKeys);
        scores[i] = scoring.adjust(scores[i], key, lanes);
      }
    }
    const Vec decay = weigh<slots_for(kRows)>(tile, vectors, scores, splat(scoring.to_log2()));
    add_values<kRows, panel_chunks(kRows)>(tile, rows, reinterpret_cast<const float*>(scores),
                                           decay, 0, ahead);
  }

  template <int kRows>
  [[gnu::noinline]] void score(const Tile& tile, const HeadRows& rows, Index vectors, Vec* scores,
                               Lookahead& ahead) const {
    constexpr int kSlots = slots_for(kRows), kKeys = kLanes / kSlots;
    for (Index i = 0; i < vectors; ++i) {
      ahead.step();
      Vec dots[kLanes];
      UNROLL for (int lane = 0; lane < kLanes; ++lane) dots[lane] = Vec{};
      const Vec* queries = tile.queries;
      Index chunk = 0;
      do {
        UNROLL for (int j = 0; j < kKeys; ++j) {
          Vec key[kOperandVectors];
          read_key(rows.k[i * kKeys + j], chunk, key);
          UNROLL for (int part = 0; part < kOperandVectors; ++part) {
            UNROLL for (int r = 0; r < kRows; ++r) {
              Vec& dot = dots[j * kSlots + r];
              dot = accumulate<T>(key[part], queries[r * kOperandVectors + part], dot);
            }
          }
        }
        queries += kMaxRows * kOperandVectors;
      } while (++chunk < k_chunks_);
      scores[i] = sum_each(dots);
    }
  }

  // Turns scores into weights in place, and returns what earlier weights shrink by.
  template <int kSlots>
  Vec weigh(Tile& tile, Index vectors, Vec* scores, Vec to_log2) const {
    Vec top = tile.top, total{};
    for (Index i = 0; i < vectors; ++i) top = larger(scores[i], top);
    top = largest_every<kSlots>(top);
    for (Index i = 0; i < vectors; ++i) total += scores[i] = exp2<T>((scores[i] - top) * to_log2);
    const Vec decay = exp2<T>((tile.top - top) * to_log2);
    tile.total = multiply_add(tile.total, decay, total);
    tile.top = top;
    return decay;
  }

  // Takes V's channels from `chunk` on, in panels that fill the registers, then in smaller ones.
  template <int kRows, int kChunks>
  [[gnu::noinline]] void add_values(const Tile& tile, const HeadRows& rows, const float* weights,
                                    Vec decay, Index chunk, Lookahead& ahead) const {
    const Index count = rows.keys.size();
    for (; chunk + kChunks <= v_chunks_; chunk += kChunks) {
      Vec sums[kChunks][kRows][2];
      UNROLL for (int c = 0; c < kChunks; ++c) {
        UNROLL for (int r = 0; r < kRows; ++r) sums[c][r][0] = sums[c][r][1] = Vec{};
      }
      for (Index first = 0; first < count; first += kKeysPerStep) {
        ahead.step();
        UNROLL for (Index j = first; j < first + kKeysPerStep; ++j) {
          UNROLL for (int c = 0; c < kChunks; ++c) {
            Vec value[2];
            read_chunk<T>(rows.v[j], chunk + c, v_scales_, value);
            UNROLL for (int r = 0; r < kRows; ++r) {
              const Vec weight = splat(weights[j * slots_for(kRows) + r]);
              sums[c][r][0] = multiply_add(weight, value[0], sums[c][r][0]);
              sums[c][r][1] = multiply_add(weight, value[1], sums[c][r][1]);
            }
          }
        }
      }
      UNROLL for (int c = 0; c < kChunks; ++c) {
        UNROLL for (int r = 0; r < kRows; ++r) {
          Vec* const values = tile.values + ((chunk + c) * kMaxRows + r) * 2;
          values[0] = multiply_add(values[0], splat(decay[r]), sums[c][r][0]);
          values[1] = multiply_add(values[1], splat(decay[r]), sums[c][r][1]);
        }
      }
    }
    if constexpr (kChunks > 1) {
      if (chunk < v_chunks_)
        add_values<kRows, kChunks / 2>(tile, rows, weights, decay, chunk, ahead);
    }
  }

  void finish_tile(const Tile& tile, float* partials) const {
    const int slots = slots_for(tile.rows.size());
    for (int r = 0; r < tile.rows.size(); ++r) {
      float values[kRowFloats], total = 0;
      for (Index c = 0; c < v_chunks_; ++c) {
        const Vec* const sums = tile.values + (c * kMaxRows + r) * 2;
        Vec first = sums[0] * kFactor, second = sums[1] * kFactor;
        if constexpr (kEvenOdd<T>) interleave(first, second);
        store(values + c * kChunk, first);
        store(values + c * kChunk + kLanes, second);
      }
      for (int lane = r; lane < kLanes; lane += slots) total += tile.total[lane];
      deliver(p_, task_, partials, tile.head, tile.rows.begin + r, {values, tile.top[r], total});
    }
  }

  const Problem& p_;
  const Task& task_;
  const Index k_scales_, v_scales_;
  const Index k_chunks_, v_chunks_, tiles_per_head_, tile_count_;
  Tile* const tiles_;
  Vec* const queries_;
  Vec* const values_;
  char* const staged_k_;
  char* const staged_v_;
};

}  // namespace attnmux::ATTNMUX_ISA
