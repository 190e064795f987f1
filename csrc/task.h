// What the scheduler hands to the softmax kernels.
#pragma once

#include "problem.h"

namespace attnmux {

// The queries of a sequence that share a KV head are its rows: row = token * group + head in group.
struct Task {
  Index sequence;
  Range heads;  // KV heads.
  Range rows;
  Range keys;
  bool narrow;
  Index partial;  // Where one split of the keys leaves its result, in floats; -1 without splits.
  Index cost;
};

// Joins the splits of some rows of one KV head of one sequence.
struct Merge {
  Index sequence, head;
  Range rows;
  Index splits, partial;
};

// A split leaves [kv_heads, rows] records: value_dim weighted sums, the top score, the weights'
// sum.
constexpr Index record_floats(Index value_dim) { return value_dim + 2; }

}  // namespace attnmux
