// What the scheduler hands to the softmax kernels.
#pragma once

#include "problem.h"

namespace attnmux {

// A token of one of the sequences that share some keys.
struct Sharer {
  Index sequence, token;  // The token is counted within its sequence.
  Index partial;          // Where its sequence's results for those keys begin, counted in floats.
};

// A task is some rows of one sequence, with all of its keys or one split of them. The rows of a KV
// head are the queries that share it: row = token * group + head within the group. A task over
// shared keys has the tokens of several sequences, and reads the pages of one of them.
struct Task {
  Index sequence;
  const Sharer* sharers;  // The tokens, if the keys are shared. One more entry may be read.
  Index all_rows;         // Those of this task, and of the others that have the same keys.
  Range heads;            // KV heads.
  Range rows;
  Range keys;
  bool narrow;  // Whether it goes to kernels/narrow.h, and not to kernels/wide.h.
  // Where a split leaves its result, counted in floats, or -1 without splits. With sharers, it is
  // the number of the split.
  Index partial;
  Index cost;
  // A narrow task may have all the splits, and join them itself. They end at multiples of this.
  Index split_keys = kMaxLength;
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

inline Index split_floats(const Problem& p, const Sequence& s) {
  return s.query_len * p.q.heads * record_floats(p.v.dim);
}

}  // namespace attnmux
