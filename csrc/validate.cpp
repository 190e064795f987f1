// Checks the shapes and the plan of softmax attention, whatever Python has checked before.
#include "validate.h"

namespace attnmux {
namespace {

void validate_storage(const Plan& plan, Index sequence, Range seen, const Pages& keys) {
  if (seen.empty()) return;
  if (!plan.page_table) {
    const Index start = plan.sequences[sequence].key_start;
    require(start >= 0 && start <= keys.page_size - seen.end, "keys lie outside k and v");
    return;
  }
  const Index end = ceil_div(seen.end, keys.page_size);
  require(end <= plan.table_width, "the page table is too short");
  const std::int32_t* pages = plan.page_table + sequence * plan.table_width;
  for (Index i = seen.begin / keys.page_size; i < end; ++i) {
    require(pages[i] >= 0 && pages[i] < keys.pages, "a page lies outside the cache");
  }
}

}  // namespace

void validate_shapes(const Problem& p) {
  require(p.k.heads > 0 && p.q.heads > 0 && p.q.heads % p.k.heads == 0,
          "query heads must be a multiple of KV heads");
  require_head_dim(p.q.dim);
  require_head_dim(p.v.dim);
  require(p.k.dim == p.q.dim, "q and k differ in head size");
  require(p.v.pages == p.k.pages && p.v.page_size == p.k.page_size && p.v.heads == p.k.heads,
          "k and v differ in shape");
  require(p.v.format == p.k.format && !p.v.offset, "k and v differ in format");
  require(p.out.tokens == p.q.tokens && p.out.heads == p.q.heads && p.out.dim == p.v.dim,
          "out has the wrong shape");
}

void validate_plan(const Plan& plan, Index tokens, const Pages& keys) {
  require(tokens <= kMaxLength, "too many query tokens");
  require(plan.page_table ? keys.page_size > 0 : keys.pages == 1,
          "keys are neither paged nor packed");
  Index taken = 0;
  for (Index i = 0; i < plan.sequence_count; ++i) {
    const Sequence& s = plan.sequences[i];
    require(s.query_start >= taken && s.query_len > 0 && s.query_len <= tokens - s.query_start,
            "a sequence's queries overlap another's or lie outside q");
    require(s.kv_len >= 0 && s.kv_len <= kMaxLength, "kv_len out of range");
    taken = s.query_start + s.query_len;
    for (Index t = s.query_start; t < taken; ++t) {
      require(plan.key_lo[t] >= 0 && plan.key_hi[t] <= s.kv_len, "a query sees past its sequence");
    }
    validate_storage(plan, i, keys_seen(plan, {s.query_start, taken}), keys);
  }
}

}  // namespace attnmux
