// Flash attention for many rows (prefill), where arithmetic is the limit.
//
// Query rows lie in the lanes, so both products are "broadcast an operand of K or V, multiply by a
// few vectors", and softmax needs no reduction across lanes. A block of K and V is staged once as
// operands and then serves every tile of the task.
#pragma once

#include "formats.h"
#include "key_block.h"
#include "results.h"
#include "scratch.h"
#include "tile.h"

namespace attnmux::ATTNMUX_ISA {

template <class T>
class WideKernel {
 public:
  static Index task_rows(const Problem& p) {
    const Index row_bytes = (ceil_div(p.k.dim, kPerOperand<T>) + p.v.dim) * Index(sizeof(float));
    return std::clamp<Index>(kTaskKilobytes * 1024 / row_bytes / kTileRows, 1, 16) * kTileRows;
  }

  WideKernel(const Problem& p, const Task& task, Scratch& scratch)
      : p_(p),
        task_(task),
        scoring_(p, task.heads.begin),
        depth_(ceil_div(p.k.dim, kPerOperand<T>)),
        q_depth_(round_up(depth_, kLanes)),
        value_dim_(round_up(p.v.dim, kLanes)),
        staged_once_(!kPaired<T> && p.values_are_keys()),
        k_stride_(staged_once_ ? spread_stride(depth_) : q_depth_),
        v_stride_(staged_once_ ? k_stride_
                               : spread_stride(round_up(value_dim_, kPerOperand<T> * kLanes))),
        tile_count_(ceil_div(task.rows.size(), kTileRows)),
        tiles_(scratch.take<Tile>(tile_count_)),
        queries_(scratch.take<Vec>(tile_count_ * q_depth_ * kTileVectors)),
        values_(scratch.take<Vec>(tile_count_ * value_dim_ * kTileVectors)),
        scores_(scratch.take<Vec>(kBlockKeys * kTileVectors)),
        k_(scratch.take<float>(kBlockKeys * k_stride_)),
        v_(staged_once_ ? k_ : scratch.take<float>(kBlockKeys / kPerOperand<T> * v_stride_)),
        finished_(scratch.take<float>(kLanes * value_dim_)) {}

  void run(float* partials) {
    KeyBlock block;
    block.locate(p_, task_.sequence, block_from(task_.keys.begin, task_.keys));
    Lookahead(p_, block, task_.heads, 1).step();
    for (Index t = 0; t < tile_count_; ++t) start_tile(t);
    while (!block.keys.empty()) {
      const Range keys = block.keys;
      p_.k.format == Format::plain ? stage<T, false>(block) : stage<Decoded<T>, true>(block);
      block.locate(p_, task_.sequence, block_from(keys.end, task_.keys));
      Lookahead ahead(p_, block, task_.heads, tile_count_ * kBlockKeys / 8);
      for (Index t = 0; t < tile_count_; ++t) {
        const Range seen = overlap(tiles_[t].visibility.any, keys);
        if (!seen.empty()) update_tile(tiles_[t], seen, ahead);
      }
    }
    for (Index t = 0; t < tile_count_; ++t) finish_tile(tiles_[t], partials);
  }

 private:
  struct Tile {
    QueryLanes lanes[kTileVectors];
    Vec top[kTileVectors], total[kTileVectors];
    Vec* queries;  // [operand of the head][kTileVectors]
    Vec* values;   // [channel of V][kTileVectors]
    Range rows;
    Visibility visibility;
  };

  void start_tile(Index t) {
    Tile& tile = tiles_[t] = Tile{};
    const Index first = task_.rows.begin + t * kTileRows;
    tile.rows = {first, std::min(first + kTileRows, task_.rows.end)};
    tile.queries = queries_ + t * q_depth_ * kTileVectors;
    tile.values = values_ + t * value_dim_ * kTileVectors;
    std::fill_n(tile.values, value_dim_ * kTileVectors, Vec{});
    for (Index v = 0; v * kLanes < tile.rows.size(); ++v) {
      tile.top[v] = splat(kNoScore);
      Row rows[kLanes];
      for (int lane = 0; lane < kLanes; ++lane) {
        // Spare lanes repeat the last row.
        const Index row = std::min(first + v * kLanes + lane, tile.rows.end - 1);
        const Query query = query_of(p_, task_.sequence, task_.heads.begin, row);
        tile.lanes[v].set(lane, query);
        tile.visibility.add(overlap(query.keys, task_.keys));
        rows[lane] = p_.q.row(query.token, query.head);
        // A short prompt's time goes partly to fetching its queries and its output's cache lines.
        const Index later = std::min(query.token + kTileRows / p_.group(), p_.q.tokens - 1);
        prefetch(p_.q.at(later, query.head), p_.q.dim * kBytes<T>);
        prefetch(p_.out.at(query.token, query.head), p_.out.dim * kBytes<T>);
      }
      rows_to_lanes<T>(rows, depth_, tile.queries + v);
    }
  }

  // Key j lands in row j % kBlockKeys. The register tiles reach a little past the block's keys, and
  // find zeros there.
  template <class E, bool kQuantised>
  void stage(const KeyBlock& block) {
    const Index first = block.keys.begin % kBlockKeys, end = first + block.keys.size();
    [[maybe_unused]] float buffers[2][kQuantised ? kRowFloats : 1];
    const auto row = [&](char* const* addresses, const Pages& pages, Index j) {
      if (j < first || j >= end) return Row{nullptr, 0, 0};
      char* const stored = addresses[j - first] + task_.heads.begin * pages.head_stride;
      if constexpr (kQuantised) {
        // A scaled row is decoded whole, also where only its beginning is the value.
        const Pages& whole = has_scaled_rows(pages.format) ? p_.k : pages;
        return decoded<T>(whole, stored, block.exponents(j - first), buffers[j % 2]);
      }
      return Row{stored, pages.dim, pages.dim_stride};
    };
    const Range padded{first / kMaxColumns * kMaxColumns, round_up(end, kMaxColumns)};
    for (Index j = padded.begin; j < padded.end; ++j) {
      copy_operands<E>(row(block.k, p_.k, j), depth_, k_ + j * k_stride_);
    }
    if (staged_once_) return;
    for (Index j = padded.begin; j < padded.end; j += kPerOperand<T>) {
      float* const to = v_ + j / kPerOperand<T> * v_stride_;
      if constexpr (kPaired<T>) {
        const Row even = row(block.v, p_.v, j), odd = row(block.v, p_.v, j + 1);
        for (Index d = 0, dim = value_dim_; d < dim; d += 2 * kLanes) {
          const Shorts low = read_stored<E, Shorts>(even, d), high = read_stored<E, Shorts>(odd, d);
          store(to + d, pair_up<0>(low, high));
          store(to + d + kLanes, pair_up<kLanes>(low, high));
        }
      } else {
        copy_operands<E>(row(block.v, p_.v, j), value_dim_, to);
      }
    }
  }

  template <int kVectors = kTileVectors>
  void update_tile(Tile& tile, Range keys, Lookahead& ahead) {
    if constexpr (kVectors > 1) {
      if (tile.rows.size() <= (kVectors - 1) * kLanes) {
        return update_tile<kVectors - 1>(tile, keys, ahead);
      }
    }
    constexpr int kColumns = kVectors <= 2 && 4 * kVectors < kAccumulators ? kMaxColumns : 4;
    keys = {keys.begin / kColumns * kColumns, round_up(keys.end, kColumns)};
    Vec top[kVectors], decay[kVectors];
    score<kColumns>(tile, keys, top, ahead);
    if (scoring_.shaped() || tile.visibility.needs_mask(keys)) adjust(tile, keys, top);
    weigh(tile, keys.size(), top, decay);
    add_values<kColumns>(tile, keys, decay);
  }

  // `top` becomes the largest score so far.
  template <int kColumns, int kVectors>
  [[gnu::noinline]] void score(const Tile& tile, Range keys, Vec (&top)[kVectors],
                               Lookahead& ahead) {
    const float* const k = k_ + keys.begin % kBlockKeys * k_stride_;
    Vec* const scores = scores_;
    Vec largest[kVectors];
    UNROLL for (int v = 0; v < kVectors; ++v) largest[v] = tile.top[v];
    for (Index j = 0; j < keys.size(); j += kColumns) {
      ahead.step();
      Vec sums[kColumns][kVectors];
      multiply<T>(k + j * k_stride_, k_stride_, 1, tile.queries, depth_, sums);
      UNROLL for (int c = 0; c < kColumns; ++c) {
        UNROLL for (int v = 0; v < kVectors; ++v) {
          scores[(j + c) * kTileVectors + v] = sums[c][v];
          largest[v] = larger(sums[c][v], largest[v]);
        }
      }
    }
    UNROLL for (int v = 0; v < kVectors; ++v) top[v] = largest[v];
  }

  template <int kVectors>
  [[gnu::noinline]] void adjust(const Tile& tile, Range keys, Vec (&top)[kVectors]) {
    const Scoring scoring = scoring_;
    for (int v = 0; v < kVectors; ++v) {
      const QueryLanes lanes = tile.lanes[v].within(task_.keys);
      Vec *score = scores_ + v, largest = tile.top[v];
      Ints key = Ints{} + std::int32_t(keys.begin);
      for (Index left = keys.size(); left > 0; --left, key += 1, score += kTileVectors) {
        largest = larger(*score = scoring.adjust(*score, key, lanes), largest);
      }
      top[v] = largest;
    }
  }

  // Turns scores into operands in place. `decay` is what earlier weights shrink by.
  template <int kVectors>
  [[gnu::noinline]] void weigh(Tile& tile, Index count, const Vec (&new_top)[kVectors],
                               Vec (&decay)[kVectors]) {
    Vec* const scores = scores_;
    const Vec to_log2 = splat(scoring_.to_log2());
    Vec top[kVectors], total[kVectors];
    UNROLL for (int v = 0; v < kVectors; ++v) top[v] = new_top[v], total[v] = Vec{};
    for (Index j = 0; j < count; j += 2) {
      UNROLL for (int v = 0; v < kVectors; ++v) {
        Vec* const score = scores + j * kTileVectors + v;
        const Vec even = exp2<T>((score[0] - top[v]) * to_log2);
        const Vec odd = exp2<T>((score[kTileVectors] - top[v]) * to_log2);
        if constexpr (kPaired<T>) {
          scores[j / 2 * kTileVectors + v] = paired_weights(even, odd, total[v]);
        } else {
          score[0] = even;
          score[kTileVectors] = odd;
          total[v] += even + odd;
        }
      }
    }
    UNROLL for (int v = 0; v < kVectors; ++v) {
      decay[v] = exp2<T>((tile.top[v] - top[v]) * to_log2);
      tile.total[v] = multiply_add(tile.total[v], decay[v], total[v]);
      tile.top[v] = top[v];
    }
  }

  template <int kColumns, int kVectors>
  [[gnu::noinline]] void add_values(const Tile& tile, Range keys, const Vec (&decay)[kVectors]) {
    const float* const v_rows = v_ + keys.begin % kBlockKeys / kPerOperand<T> * v_stride_;
    Vec* values = tile.values;
    for (Index d = 0; d < p_.v.dim; d += kColumns) {
      Vec sums[kColumns][kVectors];
      multiply<T>(v_rows + d, 1, v_stride_, scores_, keys.size() / kPerOperand<T>, sums);
      UNROLL for (int c = 0; c < kColumns; ++c, values += kTileVectors) {
        UNROLL for (int v = 0; v < kVectors; ++v) {
          values[v] = multiply_add(values[v], decay[v], sums[c][v]);
        }
      }
    }
  }

  void finish_tile(const Tile& tile, float* partials) {
    for (Index v = 0; v * kLanes < tile.rows.size(); ++v) {
      for (Index d = 0; d < value_dim_; d += kLanes) {
        Vec square[kLanes];
        UNROLL for (int i = 0; i < kLanes; ++i) square[i] = tile.values[(d + i) * kTileVectors + v];
        transpose(square);
        UNROLL for (int i = 0; i < kLanes; ++i) store(finished_ + i * value_dim_ + d, square[i]);
      }
      const Index first = tile.rows.begin + v * kLanes;
      for (int lane = 0; lane < kLanes && first + lane < tile.rows.end; ++lane) {
        deliver(p_, task_, partials, task_.heads.begin, first + lane,
                {finished_ + lane * value_dim_, tile.top[v][lane], tile.total[v][lane]});
      }
    }
  }

  // A tile of few vectors takes more columns at a time, to keep enough sums in flight.
  static constexpr int kMaxColumns = kLanes < 8 ? 4 : 8;

  const Problem& p_;
  const Task& task_;
  const Scoring scoring_;
  const Index depth_, q_depth_, value_dim_;
  const bool staged_once_;  // The staged keys are the values too.
  const Index k_stride_, v_stride_, tile_count_;
  Tile* const tiles_;
  Vec* const queries_;
  Vec* const values_;
  Vec* const scores_;  // [key][kTileVectors]
  float* const k_;     // [key][operand]
  float* const v_;     // [key, or pair of keys][channel]
  float* const finished_;
};

}  // namespace attnmux::ATTNMUX_ISA
