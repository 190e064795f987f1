// Turns a row's online softmax into its output and LSE, directly or by merging splits of its keys.
#pragma once

#include <cmath>

#include "../task.h"
#include "formats.h"
#include "softmax.h"

namespace attnmux::ATTNMUX_ISA {

// `values` are the weighted sums of V, readable up to a whole number of vectors. Weights are
// relative to `top`, the largest score, and add up to `total`.
struct RowResult {
  const float* values;
  float top, total;
};

inline void write_output(const Problem& p, const RowCursor& row, const RowResult& r) {
  const Index kv_head = row.kv_head(), head = row.head();
  const bool saw_nothing = r.total == 0;
  float factor = saw_nothing ? 0 : 1 / r.total;
  if (p.lse || p.sinks) {
    const double offset = p.softcap != 0 ? 0 : row.offset();  // A softcap has added it already.
    const double top = double(r.top) * Scoring(p, kv_head).to_natural() + offset;
    double lse = saw_nothing ? -kInfinity : top + std::log(r.total);
    if (p.sinks && p.sinks[head] != -kInfinity) {
      const double sink = p.sinks[head];
      factor /= float(1 + std::exp(sink - lse));
      lse = std::max(lse, sink) + std::log1p(std::exp(-std::abs(sink - lse)));
    }
    if (p.lse) p.lse[row.token() * p.q.heads + head] = float(lse);
  }
  write_row(p.dtype, saw_nothing ? reinterpret_cast<const float*>(kZeroRow) : r.values,
            row.in(p.out), factor * p.v.scale_of(kv_head));
}

inline void deliver(const Problem& p, const Task& task, float* partials, const RowCursor& row,
                    const RowResult& r) {
  if (task.partial < 0) return write_output(p, row, r);
  float* const record = partials + row.record(task.partial);
  std::memcpy(record, r.values, p.v.dim * sizeof(float));
  record[p.v.dim] = r.top;
  record[p.v.dim + 1] = r.total;
}

// One row's result over the splits so far. All splits go through this one function and in their
// order, so the bits are the same whether one task has them all or each has its own.
struct JoinedSplits {
  float top, total;
  float* values;  // It has room for whole vectors.

  void start(float* room, Index dim) {
    *this = {kNoScore, 0, room};
    std::fill_n(room, round_up(dim, kLanes), 0.f);
  }

  [[gnu::noinline]] void add(const RowResult& split, Index dim, float to_log2) {
    const float less = std::exp2((std::min(top, split.top) - std::max(top, split.top)) * to_log2);
    const float earlier = top < split.top ? less : 1, later = top < split.top ? 1 : less;
    top = std::max(top, split.top), total = total * earlier + split.total * later;
    float* const sums = values;
    for (Index d = 0; d < dim; d += kLanes) {
      store(sums + d, multiply_add(load(split.values + d), splat(later), load(sums + d) * earlier));
    }
  }
};

inline void merge_splits(const Problem& p, const Merge& merge, const float* partials) {
  const Index dim = p.v.dim, stride = split_floats(p, p.sequences[merge.sequence]);
  const float to_log2 = Scoring(p, merge.head).to_log2();
  RowCursor row(p, merge.sequence, nullptr, merge.head, merge.rows.begin);
  for (Index left = merge.rows.size(); left > 0; --left, row.next()) {
    float values[kRowFloats];
    JoinedSplits joined;
    joined.start(values, dim);
    for (Index i = 0; i < merge.splits; ++i) {
      const float* const record = partials + row.record(merge.partial) + i * stride;
      joined.add({record, record[dim], record[dim + 1]}, dim, to_log2);
    }
    write_output(p, row, {values, joined.top, joined.total});
  }
}

}  // namespace attnmux::ATTNMUX_ISA
