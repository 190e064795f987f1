// A Problem is one call of softmax attention: its tensors, its settings and its plan.
#pragma once

#include "tensors.h"

namespace attnmux {

struct Sequence {
  Index query_start, query_len;
  // Without a page table, this is the sequence's first key in k and v, or in the list of keys.
  Index key_start;
  Index kv_len;
};

// Query token t sees the keys [key_lo[t], key_hi[t]) of its sequence.
struct Plan {
  const Sequence* sequences;
  Index sequence_count;
  const std::int32_t* key_lo;
  const std::int32_t* key_hi;
  const std::int32_t* page_table;  // [sequence_count, table_width], or null.
  Index table_width;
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
  for (Index t = tokens.begin; t < tokens.end; ++t) {
    if (p.key_lo[t] >= p.key_hi[t]) continue;
    if (p.key_lo[t] < seen.begin) seen.begin = p.key_lo[t];
    if (p.key_hi[t] > seen.end) seen.end = p.key_hi[t];
  }
  return seen.empty() ? Range{0, 0} : seen;
}

}  // namespace attnmux
