#include "validate.h"

namespace attnmux {
namespace {

void validate_shapes(const Problem& p) {
  require(p.k.heads > 0 && p.q.heads > 0 && p.q.heads % p.k.heads == 0,
          "query heads must be a multiple of KV heads");
  require(p.q.dim > 0 && p.q.dim <= kMaxHeadDim && p.v.dim > 0 && p.v.dim <= kMaxHeadDim,
          "head size out of range");
  require(p.k.dim == p.q.dim, "q and k differ in head size");
  require(p.v.pages == p.k.pages && p.v.page_size == p.k.page_size && p.v.heads == p.k.heads,
          "k and v differ in shape");
  require(p.out.tokens == p.q.tokens && p.out.heads == p.q.heads && p.out.dim == p.v.dim,
          "out has the wrong shape");
  require(p.q.tokens <= kMaxLength, "too many query tokens");
  require(p.page_table ? p.k.page_size > 0 : p.k.pages == 1, "keys are neither paged nor packed");
}

void validate_storage(const Problem& p, Index sequence, Range seen) {
  if (seen.empty()) return;
  if (!p.page_table) {
    const Index start = p.sequences[sequence].key_start;
    require(start >= 0 && start <= p.k.page_size - seen.end, "keys lie outside k and v");
    return;
  }
  const Index end = ceil_div(seen.end, p.k.page_size);
  require(end <= p.table_width, "the page table is too short");
  const std::int32_t* pages = p.page_table + sequence * p.table_width;
  for (Index i = seen.begin / p.k.page_size; i < end; ++i) {
    require(pages[i] >= 0 && pages[i] < p.k.pages, "a page lies outside the cache");
  }
}

}  // namespace

void validate(const Problem& p) {
  validate_shapes(p);
  Index taken = 0;
  for (Index i = 0; i < p.sequence_count; ++i) {
    const Sequence& s = p.sequences[i];
    require(s.query_start >= taken && s.query_len > 0 && s.query_len <= p.q.tokens - s.query_start,
            "a sequence's queries overlap another's or lie outside q");
    require(s.kv_len >= 0 && s.kv_len <= kMaxLength, "kv_len out of range");
    taken = s.query_start + s.query_len;
    for (Index t = s.query_start; t < taken; ++t) {
      require(p.key_lo[t] >= 0 && p.key_hi[t] <= s.kv_len, "a query sees past its sequence");
    }
    validate_storage(p, i, keys_seen(p, {s.query_start, taken}));
  }
}

}  // namespace attnmux
