// Plain descriptions of one call. Nothing here owns memory.
#pragma once

#include <cstdint>

namespace attnmux {

using Index = std::int64_t;

// Positions and their differences must fit the 32-bit lanes that masks are computed in.
constexpr Index kMaxLength = Index{1} << 30;
constexpr Index kMaxHeadDim = 576;
constexpr Index kCacheLine = 64;

enum class Dtype { float32, bfloat16, float16 };

constexpr Index element_bytes(Dtype dtype) { return dtype == Dtype::float32 ? 4 : 2; }
constexpr Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }
constexpr Index round_up(Index a, Index b) { return ceil_div(a, b) * b; }

// [tokens, heads, dim], strides in bytes.
struct Rows {
  char* data;
  Index tokens, heads, dim;
  Index token_stride, head_stride, dim_stride;

  char* at(Index token, Index head) const {
    return data + token * token_stride + head * head_stride;
  }
};

// [pages, page_size, heads, dim] in any order in memory, strides in bytes.
struct Pages {
  char* data;
  Index pages, page_size, heads, dim;
  Index page_stride, token_stride, head_stride, dim_stride;

  char* at(Index page, Index offset) const {
    return data + page * page_stride + offset * token_stride;
  }
  // NHD: the heads of one token lie together.
  bool token_major() const { return head_stride < token_stride || page_size == 1; }
};

struct Sequence {
  Index query_start, query_len;
  Index key_start;  // Only for keys without a page table, which lie in one large page.
  Index kv_len;
};

// Softmax attention in which query token t sees the keys [key_lo[t], key_hi[t]) of its sequence.
struct Problem {
  Dtype dtype;
  Rows q, out;
  Pages k, v;
  const Sequence* sequences;
  Index sequence_count;
  const std::int32_t* key_lo;
  const std::int32_t* key_hi;
  const std::int32_t* page_table;  // [sequence_count, table_width], or null.
  Index table_width;
  float scale;
  float softcap;              // 0 for none.
  const float* sinks;         // [heads], or null.
  const float* alibi_slopes;  // [heads], or null.
  float* lse;                 // [tokens, heads], or null.

  Index group() const { return q.heads / k.heads; }
};

struct Range {
  Index begin, end;

  Index size() const { return end > begin ? end - begin : 0; }
  bool empty() const { return end <= begin; }
};

inline Range overlap(Range a, Range b) {
  return {a.begin > b.begin ? a.begin : b.begin, a.end < b.end ? a.end : b.end};
}

// The smallest range that holds every key that these query tokens see.
inline Range keys_seen(const Problem& p, Range tokens) {
  Range seen{kMaxLength, 0};
  for (Index t = tokens.begin; t < tokens.end; ++t) {
    if (p.key_lo[t] >= p.key_hi[t]) continue;
    if (p.key_lo[t] < seen.begin) seen.begin = p.key_lo[t];
    if (p.key_hi[t] > seen.end) seen.end = p.key_hi[t];
  }
  return seen.empty() ? Range{0, 0} : seen;
}

}  // namespace attnmux
