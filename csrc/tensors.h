// Plain descriptions of the caller's tensors. Nothing here owns memory, and strides are in bytes.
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

struct Range {
  Index begin, end;

  Index size() const { return end > begin ? end - begin : 0; }
  bool empty() const { return end <= begin; }
};

inline Range overlap(Range a, Range b) {
  return {a.begin > b.begin ? a.begin : b.begin, a.end < b.end ? a.end : b.end};
}

// The smallest range that holds both. Start from {kMaxLength, 0}, which holds nothing.
inline Range hull(Range a, Range b) {
  if (b.empty()) return a;
  return {a.begin < b.begin ? a.begin : b.begin, a.end > b.end ? a.end : b.end};
}

// One of `parts` nearly equal pieces of a range.
inline Range piece(Range whole, Index i, Index parts) {
  return {whole.begin + i * whole.size() / parts, whole.begin + (i + 1) * whole.size() / parts};
}

// One head of one token.
struct Row {
  char* data;
  Index dim, stride;
};

// [tokens, heads, dim]
struct Rows {
  char* data;
  Index tokens, heads, dim;
  Index token_stride, head_stride, dim_stride;
  // Softmax attention finds each sequence's rows this much further on than those of the one before,
  // which lets it read a tensor that has an axis for the batch.
  Index sequence_gap = 0;

  char* at(Index token, Index head) const {
    return data + token * token_stride + head * head_stride;
  }
  Row row(Index token, Index head) const { return {at(token, head), dim, dim_stride}; }
};

// How a cache stores one head of one token. src/attnmux/cache/formats.py defines the bytes.
enum class Format { plain, fp8, int8, int4, v32_rows, indexer_rows, v4_rows };

constexpr Index kIntGroup = 32;  // Channels that share a step and a base.

// The shape of DeepSeek's rows. The body is fp8 with a scale for each group of channels, and the
// tail after it is bfloat16.
struct ScaledRow {
  Index body, group, tail;  // In channels.
  Index tail_start;         // In bytes.

  Index groups() const { return ceil_div(body, group); }
};

constexpr Index kV4RowBytes = 576, kV4ExponentBytes = 8;

inline bool has_scaled_rows(Format format) { return format >= Format::v32_rows; }

inline ScaledRow scaled_row(Format format, Index dim) {
  const Index tail = format == Format::indexer_rows ? 0 : 64, body = dim - tail;
  if (format == Format::v4_rows) return {body, 64, tail, body};
  return {body, 128, tail, body + 4 * ceil_div(body, 128)};
}

// A cache's [pages, page_size, heads, dim], in any order in memory. A `place` is a token's number
// within its page.
struct Pages {
  char* data;
  Index pages, page_size, heads, dim;
  Index page_stride, token_stride, head_stride, dim_stride;
  Format format;
  Index row_bytes;
  const float* scale;   // [heads], or null. What is stored is (x - offset) / scale.
  const float* offset;  // [heads, dim], or null.

  char* at(Index page, Index place) const {
    return data + page * page_stride + place * token_stride;
  }
  // DeepSeek V4 keeps the exponents of its scales after all the rows of a page.
  char* exponents_at(Index page, Index place) const {
    return format == Format::v4_rows ? at(page, page_size) + place * kV4ExponentBytes : nullptr;
  }
  float scale_of(Index head) const { return scale ? scale[head] : 1; }
  // Whether the heads of one token lie together, as in NHD.
  bool token_major() const { return heads > 1 && (head_stride < token_stride || page_size == 1); }
};

}  // namespace attnmux
