// The wide kernel: flash attention for many query rows (prefill), where arithmetic is the limit.
//
// Query rows lie in the lanes. Both products therefore broadcast one operand of K or V and multiply
// it by a few vectors, and softmax needs no reduction across lanes. Each block of V is staged,
// which means converted to operands in scratch memory, and then serves every tile of the task. So
// is K, unless it is stored as operands already. A lone tile reads such V in place too. `top` and
// `total` are as in narrow.h.
#pragma once

#include "bias.h"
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
        tree_(p, task),
        block_keys_(block_keys(task)),
        depth_(ceil_div(p.k.dim, kPerOperand<T>)),
        q_depth_(round_up(depth_, kLanes)),
        value_dim_(round_up(p.v.dim, kLanes)),
        v_in_place_(kBytes<T> == sizeof(float) && p.v.format == Format::plain &&
                    p.v.dim_stride == kBytes<T> && p.v.dim % kMaxColumns == 0 &&
                    task.rows.size() <= kTileRows),
        staged_once_(!kPaired<T> && !v_in_place_ && p.values_are_keys()),
        k_in_place_(!staged_once_ && kBytes<T> * kPerOperand<T> == sizeof(float) &&
                    p.k.dim_stride == kBytes<T> && p.k.dim % kPerOperand<T> == 0),
        k_stride_(staged_once_ ? spread_stride(depth_) : q_depth_),
        v_stride_(staged_once_ ? k_stride_
                               : spread_stride(round_up(value_dim_, kPerOperand<T> * kLanes))),
        tile_count_(ceil_div(task.rows.size(), kTileRows)),
        tiles_(scratch.take<Tile>(tile_count_)),
        queries_(scratch.take<Vec>(tile_count_ * q_depth_ * kTileVectors)),
        values_(scratch.take<Vec>(tile_count_ * value_dim_ * kTileVectors)),
        scores_(scratch.take<Vec>(block_keys_ * kTileVectors)),
        k_(scratch.take<float>(block_keys_ * k_stride_)),
        v_(staged_once_ ? k_ : scratch.take<float>(block_keys_ / kPerOperand<T> * v_stride_)),
        finished_(scratch.take<float>(kLanes * value_dim_)),
        bias_rows_(scratch.take<const char*>(p.bias.data ? tile_count_ * kTileRows : 0)) {}

  void run(float* partials, Following<Task> following) {
    KeyBlock block;
    block.locate(p_, task_, task_.keys.begin, block_keys_);
    BlockMemory(p_, block, task_.heads).over(1).step();
    for (Index t = 0; t < tile_count_; ++t) describe_tile(t);
    for (Range keys{0, task_.keys.begin}; keys.end < task_.keys.end;) {
      keys = block.keys;
      const Index work = choose_tiles(keys);
      if (work > 0)
        p_.k.format == Format::plain ? stage<T, false>(block) : stage<Decoded<T>, true>(block);
      const Task& coming = block.locate_after(p_, task_, keys, following, block_keys_);
      BlockMemory next(p_, block, {coming.heads.begin, coming.heads.begin + 1});
      Lookahead ahead = next.over(work);
      for (Index t = 0; t < tile_count_; ++t) visit(t, coming, ahead, partials);
    }
    for (Index t = 0; t < tile_count_; ++t) {
      if (tiles_[t].is_finished) continue;
      if (!tiles_[t].is_started) std::fill_n(tiles_[t].values, value_dim_ * kTileVectors, Vec{});
      finish_tile(tiles_[t], partials);
    }
  }

 private:
  struct Tile {
    QueryLanes lanes[kTileVectors];
    Vec top[kTileVectors], total[kTileVectors];
    Vec* queries;  // [operand of the head][kTileVectors]
    Vec* values;   // [channel of V][kTileVectors]
    Range rows;
    Visibility visibility;
    Range keys;     // Those of the current block that it works on.
    Effect effect;  // What the bias does to them.
    bool is_started, is_finished;
  };

  // Prefetches the next block's keys, and the rows of q and out that are needed soon.
  struct Fetches {
    Lookahead &keys, rows;

    ALWAYS_INLINE void step(Index work) { keys.step(work), rows.step(work); }
  };

  // With bfloat16 pairs a block's products are half as long, so a longer block spreads their fixed
  // cost. That does not help few rows, which wait for memory. The length affects a result's bits,
  // so it depends on the sequence and not on the task.
  static Index block_keys(const Task& task) {
    return kPaired<T> && task.all_rows > 2 * kTileRows ? kLongBlockKeys : kBlockKeys;
  }

  Index work_of(Range keys) const { return keys.size() * (p_.k.dim + p_.v.dim); }

  void describe_tile(Index t) {
    Tile& tile = tiles_[t] = Tile{};
    const Index first = task_.rows.begin + t * kTileRows;
    tile.rows = {first, std::min(first + kTileRows, task_.rows.end)};
    tile.queries = queries_ + t * q_depth_ * kTileVectors;
    tile.values = values_ + t * value_dim_ * kTileVectors;
    std::fill_n(tile.top, kTileVectors, splat(kNoScore));
    RowCursor row(p_, task_, task_.heads.begin, first);
    for (Index i = 0; i < tile.rows.size(); ++i, row.next()) {
      const Query query = row.query();
      tile.lanes[i / kLanes].set(i % kLanes, query);
      tile.visibility.add(overlap(query.keys, task_.keys));
      // Spare lanes repeat the last row.
      if (p_.bias.data)
        std::fill_n(bias_rows_ + t * kTileRows + i, i + 1 < tile.rows.size() ? 1 : kTileRows - i,
                    row.in(p_.bias));
    }
  }

  BiasRows bias_of(Index first_row) const {
    return {p_.bias, bias_rows_ + first_row, task_.keys.end};
  }

  // Finds each tile's keys in a block, and returns their work. A tile skips a block that is hidden.
  Index choose_tiles(Range block) {
    Index work = 0;
    for (Index t = 0; t < tile_count_; ++t) {
      Tile& tile = tiles_[t];
      tile.keys = overlap(tile.visibility.any, block);
      if (p_.bias.data && !tile.keys.empty()) {
        tile.effect = bias_of(t * kTileRows).effect_on(tile.rows.size(), tile.keys);
        if (tile.effect == Effect::hides) tile.keys = {0, 0};
      }
      work += work_of(tile.keys);
    }
    return work;
  }

  // Runs one tile over one block. A short prompt's time goes largely to fetching its queries and
  // its output's cache lines. So a tile reads its queries at its first block and writes its output
  // at its last, which lets those fetches overlap the arithmetic of other tiles.
  void visit(Index t, const Task& coming, Lookahead& ahead, float* partials) {
    Tile& tile = tiles_[t];
    const Range keys = tile.keys;
    if (keys.empty()) return;
    const bool first = !std::exchange(tile.is_started, true),
               last = tile.is_finished = keys.end == tile.visibility.any.end;
    Stretch stretches[4 * kTileRows], *end = stretches;
    if (first) read_queries(tile);
    if (first && t + 1 < tile_count_) end = list_rows(task_, tile.rows.end, p_.q, end);
    if (t + 1 == tile_count_ && &coming != &task_)
      end = list_rows(coming, coming.rows.begin, p_.q, end);
    if (last && task_.partial < 0) end = list_rows(task_, tile.rows.begin, p_.out, end);
    if (p_.bias.data && !last)
      end = list_bias(t, block_from(keys.end, task_.keys, block_keys_), end);
    Fetches fetches{ahead, {stretches, end - stretches, work_of(keys)}};
    update_tile(tile, keys, first, fetches);
    if (last) finish_tile(tile, partials);
  }

  Stretch* list_rows(const Task& task, Index first, const Rows& tensor, Stretch* to) const {
    RowCursor row(p_, task, task.heads.begin, first);
    for (Index i = first; i < std::min(first + kTileRows, task.rows.end); ++i, row.next()) {
      *to++ = {row.in(tensor).data, tensor.dim * kBytes<T>};
    }
    return to;
  }

  Stretch* list_bias(Index t, Range keys, Stretch* to) const {
    const char* const* const rows = bias_rows_ + t * kTileRows;
    const Index stride = p_.bias.key_stride;
    if (stride > Index(sizeof(float))) return to;
    for (Index i = 0; i < tiles_[t].rows.size(); ++i) {
      if (i == 0 || rows[i] != rows[i - 1])
        *to++ = {rows[i] + keys.begin * stride, keys.size() * stride};
    }
    return to;
  }

  void read_queries(const Tile& tile) const {
    RowCursor row(p_, task_, task_.heads.begin, tile.rows.begin);
    for (Index v = 0; v * kLanes < tile.rows.size(); ++v) {
      Row rows[kLanes];
      for (int lane = 0; lane < kLanes; ++lane) {
        rows[lane] = row.in(p_.q);
        // Spare lanes repeat the last row.
        if (v * kLanes + lane + 1 < tile.rows.size()) row.next();
      }
      rows_to_lanes<T>(rows, depth_, tile.queries + v);
    }
  }

  // Stages a block, with key j in row j % block_keys_. The register tiles reach a little past the
  // block's keys, and find zeros there.
  template <class E, bool kQuantised>
  void stage(const KeyBlock& block) {
    const Index first = block.keys.begin % block_keys_, end = first + block.keys.size();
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
      const Row key = row(block.k, p_.k, j);
      if (!kQuantised && k_in_place_) {
        k_rows_[j] = key.data ? key.data : kZeroRow;
      } else {
        k_rows_[j] = reinterpret_cast<const char*>(k_ + j * k_stride_);
        copy_operands<E>(key, depth_, k_ + j * k_stride_);
      }
    }
    for (Index j = padded.begin; v_in_place_ && j < padded.end; ++j) {
      const Row value = row(block.v, p_.v, j);
      v_rows_[j] = value.data ? value.data : kZeroRow;
    }
    if (staged_once_ || v_in_place_) return;
    for (Index j = padded.begin; j < padded.end; j += kPerOperand<T>) {
      float* const to = v_ + j / kPerOperand<T> * v_stride_;
      if constexpr (kPaired<T>) {
        const Row even = row(block.v, p_.v, j), odd = row(block.v, p_.v, j + 1);
        const Index direct = std::min(
            {value_dim_, direct_part<E>(even, 2 * kLanes), direct_part<E>(odd, 2 * kLanes)});
        const auto pair = [to](Index d, Shorts low, Shorts high) {
          store(to + d, pair_up<0>(low, high));
          store(to + d + kLanes, pair_up<kLanes>(low, high));
        };
        for (Index d = 0; d < direct; d += 2 * kLanes) {
          pair(d, load<Shorts>(even.data + d * kBytes<E>), load<Shorts>(odd.data + d * kBytes<E>));
        }
        for (Index d = direct, dim = value_dim_; d < dim; d += 2 * kLanes) {
          pair(d, read_stored<E, Shorts>(even, d), read_stored<E, Shorts>(odd, d));
        }
      } else {
        copy_operands<E>(row(block.v, p_.v, j), value_dim_, to);
      }
    }
  }

  template <int kVectors = kTileVectors>
  void update_tile(Tile& tile, Range keys, bool first, Fetches& ahead) {
    if constexpr (kVectors > 1) {
      if (tile.rows.size() <= (kVectors - 1) * kLanes) {
        return update_tile<kVectors - 1>(tile, keys, first, ahead);
      }
    }
    constexpr int kColumns = kVectors <= 2 && 4 * kVectors < kAccumulators ? kMaxColumns : 4;
    keys = {keys.begin / kColumns * kColumns, round_up(keys.end, kColumns)};
    Vec top[kVectors], decay[kVectors];
    score<kColumns>(tile, keys, top, ahead);
    if (tree_.reach(keys)) {
      adjust(tile, keys, top, [tree = tree_](Index key, Ints) { return tree.of(key); });
    } else if (scoring_.shaped() || tile.visibility.needs_mask(keys)) {
      adjust(tile, keys, top, [](Index, Ints key) { return key; });
    }
    for (int v = 0; tile.effect == Effect::changes && v < kVectors; ++v) {
      const Index first_row = tile.rows.begin - task_.rows.begin + v * kLanes;
      top[v] = bias_of(first_row).add_to(scores_ + v, keys, scoring_, tile.top[v]);
    }
    weigh(tile, keys.size(), top, decay);
    if constexpr (std::is_same_v<T, Float32>) {
      if (v_in_place_)
        return add_values<kColumns, kVectors, true>(tile, keys, first ? nullptr : decay, ahead);
    }
    add_values<kColumns, kVectors, false>(tile, keys, first ? nullptr : decay, ahead);
  }

  // Computes the block's dot products, and sets `top` to each row's highest score so far.
  template <int kColumns, int kVectors>
  [[gnu::noinline]] void score(const Tile& tile, Range keys, Vec (&top)[kVectors], Fetches& ahead) {
    const char* const* const k = k_rows_ + keys.begin % block_keys_;
    Vec* const scores = scores_;
    Vec largest[kVectors];
    UNROLL for (int v = 0; v < kVectors; ++v) largest[v] = tile.top[v];
    by_columns<kColumns, kVectors>(keys.size(), [&](auto width, Index j) INLINE_LAMBDA {
      constexpr int columns = width;
      ahead.step(columns * p_.k.dim);
      Vec sums[columns][kVectors];
      multiply<T>([=](int c, Index i) { return load<float>(k[j + c] + i * sizeof(float)); },
                  tile.queries, depth_, sums);
      UNROLL for (int c = 0; c < columns; ++c) {
        UNROLL for (int v = 0; v < kVectors; ++v) {
          scores[(j + c) * kTileVectors + v] = sums[c][v];
          largest[v] = larger(sums[c][v], largest[v]);
        }
      }
    });
    UNROLL for (int v = 0; v < kVectors; ++v) top[v] = largest[v];
  }

  // `describe` takes a key, as a number and in every lane, and gives what `Scoring` is to know of
  // it.
  template <int kVectors, class Describe>
  [[gnu::noinline]] void adjust(const Tile& tile, Range keys, Vec (&top)[kVectors],
                                Describe describe) {
    const Scoring scoring = scoring_;
    for (int v = 0; v < kVectors; ++v) {
      const QueryLanes lanes = tile.lanes[v].within(task_.keys);
      Vec *score = scores_ + v, largest = tile.top[v];
      Ints key = Ints{} + std::int32_t(keys.begin);
      for (Index j = keys.begin; j < keys.end; ++j, key += 1, score += kTileVectors) {
        largest = larger(*score = scoring.adjust(*score, describe(j, key), lanes), largest);
      }
      top[v] = largest;
    }
  }

  // Turns scores into weights, as operands and in place. `decay` rescales the earlier weights.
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

  // Adds the weighted values. `decay` is null at a tile's first block, which has no earlier sums.
  template <int kColumns, int kVectors, bool kInPlace>
  [[gnu::noinline]] void add_values(const Tile& tile, Range keys, const Vec* decay,
                                    Fetches& ahead) {
    const Index first = keys.begin % block_keys_, depth = keys.size() / kPerOperand<T>;
    const char* const* const rows = v_rows_ + first;
    const float* const staged = v_ + first / kPerOperand<T> * v_stride_;
    Vec* values = tile.values;
    by_columns<kColumns, kVectors>(p_.v.dim, [&](auto width, Index d) INLINE_LAMBDA {
      constexpr int columns = width;
      ahead.step(columns * keys.size());
      Vec sums[columns][kVectors];
      if constexpr (kInPlace) {
        multiply<T>([=](int c, Index i) { return load<float>(rows[i] + (d + c) * sizeof(float)); },
                    scores_, depth, sums);
      } else {
        multiply<T>(staged + d, 1, v_stride_, scores_, depth, sums);
      }
      UNROLL for (int c = 0; c < columns; ++c, values += kTileVectors) {
        UNROLL for (int v = 0; v < kVectors; ++v) {
          values[v] = decay ? multiply_add(values[v], decay[v], sums[c][v]) : sums[c][v];
        }
      }
    });
  }

  // Calls `action` with a constant number of columns and the first of them. With 16 registers, two
  // vectors by four columns would be too few sums to keep the multipliers busy.
  template <int kColumns, int kVectors, class Action>
  ALWAYS_INLINE static void by_columns(Index count, Action action) {
    Index first = 0;
    if constexpr (kVectors == 2 && kAccumulators == 8) {
      for (const Index end = count / 12 * 12; first < end; first += 6)
        action(std::integral_constant<int, 6>(), first);
    }
    for (; first < count; first += kColumns) action(std::integral_constant<int, kColumns>(), first);
  }

  void finish_tile(const Tile& tile, float* partials) {
    RowCursor row(p_, task_, task_.heads.begin, tile.rows.begin);
    for (Index v = 0; v * kLanes < tile.rows.size(); ++v) {
      for (Index d = 0; d < value_dim_; d += kLanes) {
        Vec square[kLanes];
        UNROLL for (int i = 0; i < kLanes; ++i) square[i] = tile.values[(d + i) * kTileVectors + v];
        transpose(square);
        UNROLL for (int i = 0; i < kLanes; ++i) store(finished_ + i * value_dim_ + d, square[i]);
      }
      for (int lane = 0; lane < kLanes && v * kLanes + lane < tile.rows.size();
           ++lane, row.next()) {
        deliver(p_, task_, partials, row,
                {finished_ + lane * value_dim_, tile.top[v][lane], tile.total[v][lane]});
      }
    }
  }

  // A tile of few vectors takes more columns at a time, to keep enough sums in flight.
  static constexpr int kMaxColumns = kLanes < 8 ? 4 : 8;

  const Problem& p_;
  const Task& task_;
  const Scoring scoring_;
  const TreeKeys tree_;
  const Index block_keys_, depth_, q_depth_, value_dim_;
  const bool v_in_place_;
  const bool staged_once_;  // The staged keys are the values too.
  const bool k_in_place_;
  const Index k_stride_, v_stride_, tile_count_;
  Tile* const tiles_;
  Vec* const queries_;
  Vec* const values_;
  Vec* const scores_;  // [key][kTileVectors]
  float* const k_;     // [key][operand]
  float* const v_;     // [key, or pair of keys][channel]
  float* const finished_;
  const char** const bias_rows_;  // [tile][row]
  const char* k_rows_[kLongBlockKeys];
  const char* v_rows_[kLongBlockKeys];
};

}  // namespace attnmux::ATTNMUX_ISA
