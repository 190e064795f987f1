// A Problem is one call of softmax attention: its tensors, its settings and its plan.
#pragma once

#include "tensors.h"

namespace attnmux {

struct Sequence {
  Index query_start, query_len;
  // Where the sequence's row begins in the page table, which need not hold the entries that no
  // query sees. Without a table, this is its first key in k and v, or in the list of keys.
  Index key_start;
  Index kv_len;
  Index batch_index = 0;  // Its place in a bias.

  Range tokens() const { return {query_start, query_start + query_len}; }
  Index old_keys() const { return kv_len - query_len; }
};

// Query token t sees the keys [key_lo[t], key_hi[t]) of its sequence.
struct Plan {
  const Sequence* sequences;
  Index sequence_count;
  const std::int32_t* key_lo;
  const std::int32_t* key_hi;
  const std::int32_t* page_table;  // The rows of all sequences, or null.
  Index table_size;
};

// Each token's numbers, as Plan.tree in src/attnmux/plan/plans.py defines them. All may be null.
struct Trees {
  const std::int32_t *depth, *enter, *leave;

  bool branches(const Sequence& s) const { return leave && leave[s.query_start] != kMaxLength; }
};

// [sequences, heads, queries, keys] of terms to add to the scores, or of flags for visible keys.
struct Bias {
  const char* data;  // Null for none.
  bool is_mask;
  Dtype dtype;
  Index sequences, heads, queries, keys;
  Index sequence_stride, head_stride, query_stride, key_stride;
};

// The sequences of a group hold these keys in the same pages. Its entries are adjacent in a list.
struct SharedKeys {
  Index sequence;
  Range keys;
  Index group;
};

// Sparse attention gives its keys by address. Only DeepSeek V4's rows have `exponents`.
struct ListedKey {
  char* row;  // The row is both the key and the value.
  char* exponents;
};

struct Problem : Plan {
  Dtype dtype;
  Rows q, out;
  Pages k, v;
  const ListedKey* listed;  // If not null, it has the keys, and k and v give only their format.
  float scale;
  float softcap;              // 0 for none.
  const float* sinks;         // [heads], or null.
  const float* alibi_slopes;  // [heads], or null.
  float* lse;                 // [tokens, heads], or null.
  Trees trees;
  Bias bias;
  const SharedKeys* shared;
  Index shared_count;

  Index group() const { return q.heads / k.heads; }
  // Whether each value is the beginning of its key, as in MLA and sparse attention.
  bool values_are_keys() const {
    return v.data == k.data && v.dim <= k.dim && v.format == k.format && !k.offset &&
           v.page_stride == k.page_stride && v.token_stride == k.token_stride &&
           v.head_stride == k.head_stride && v.dim_stride == k.dim_stride;
  }
};

// The smallest range that holds every key that these query tokens see.
inline Range keys_seen(const Plan& p, Range tokens) {
  Range seen{kMaxLength, 0};
  for (Index t = tokens.begin; t < tokens.end; ++t) seen = hull(seen, {p.key_lo[t], p.key_hi[t]});
  return seen.empty() ? Range{0, 0} : seen;
}

}  // namespace attnmux
