// What the scheduler hands to the softmax kernels.
#pragma once

#include "problem.h"

namespace attnmux {

// A task is some rows of one sequence, with all of its keys or one split of them. The rows of a KV
// head are the queries that share it: row = token * group + head within the group.
struct Task {
  Index sequence;
  Range heads;  // KV heads.
  Range rows;
  Range keys;
  bool narrow;    // Whether it goes to kernels/narrow.h, and not to kernels/wide.h.
  Index partial;  // Where a split leaves its result, counted in floats, or -1 without splits.
  Index cost;
};

// Joins the splits of some rows of one KV head of one sequence.
struct Merge {
  Index sequence, head;
  Range rows;
  Index splits, partial;
};

// A split leaves a record for each KV head and row. A record holds value_dim weighted sums of V,
// the highest score, and the sum of the weights.
constexpr Index record_floats(Index value_dim) { return value_dim + 2; }

}  // namespace attnmux
