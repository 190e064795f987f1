// What the scheduler hands to the kernels, and what each instruction set offers it.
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

// Joins the splits of one KV head of one sequence.
struct Merge {
  Index sequence, head, splits, partial;
};

// A split leaves [kv_heads, rows] records: value_dim weighted sums, the top score, the weights'
// sum.
constexpr Index record_floats(Index value_dim) { return value_dim + 2; }

struct Kernels {
  Index tile_rows;  // The wide kernel's tasks start at multiples of this.
  Index (*wide_task_rows)(const Problem&);
  Index (*scratch_bytes)(const Problem&, const Task&);
  void (*run)(const Problem&, const Task&, char* scratch, float* partials);
  void (*merge)(const Problem&, const Merge&, const float* partials);
};

}  // namespace attnmux
