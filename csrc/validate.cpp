// Checks the shapes and the plan of softmax attention, whatever Python has checked before.
#include "validate.h"

namespace attnmux {
namespace {

void validate_storage(const Plan& plan, Index sequence, Range seen, const Pages& keys) {
  if (seen.empty()) return;
  const Index start = plan.sequences[sequence].key_start;
  if (!plan.page_table) {
    require(start >= 0 && start <= keys.page_size - seen.end, "keys lie outside k and v");
    return;
  }
  const Index end = ceil_div(seen.end, keys.page_size);
  const Index first = seen.begin / keys.page_size;
  require(start >= -first && start <= plan.table_size - end, "the page table is too short");
  for (Index i = start + first; i < start + end; ++i) {
    require(plan.page_table[i] >= 0 && plan.page_table[i] < keys.pages,
            "a page lies outside the cache");
  }
}

void validate_bias(const Problem& p, const Sequence& s) {
  const Bias& bias = p.bias;
  require(s.batch_index >= 0 && s.batch_index < bias.sequences && bias.heads == p.q.heads &&
              s.query_len <= bias.queries && s.kv_len <= bias.keys,
          "the bias does not cover a sequence");
}

void validate_tree(const Trees& trees, const Sequence& s) {
  require(s.old_keys() >= 0 || !trees.branches(s), "a tree has more tokens than its sequence");
  for (Index t = s.query_start; t < s.tokens().end; ++t) {
    require(trees.depth[t] >= 0 && trees.depth[t] < s.query_len, "a depth lies outside its tree");
  }
}

// The scheduler checks that a sequence's runs do not overlap, once it has sorted them.
void validate_shared(const Problem& p, Index entry) {
  const SharedKeys& run = p.shared[entry];
  require(run.sequence >= 0 && run.sequence < p.sequence_count && run.keys.begin >= 0 &&
              !run.keys.empty() && run.keys.end <= p.sequences[run.sequence].old_keys(),
          "shared keys lie outside their sequence's old ones");
  if (entry == 0 || p.shared[entry - 1].group != run.group) {
    return validate_storage(p, run.sequence, run.keys, p.k);
  }
  const Range before = p.shared[entry - 1].keys;
  require(before.begin == run.keys.begin && before.end == run.keys.end, "a group's keys differ");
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

void validate_features(const Problem& p) {
  for (Index i = 0; i < p.sequence_count; ++i) {
    if (p.bias.data) validate_bias(p, p.sequences[i]);
    if (p.trees.depth) validate_tree(p.trees, p.sequences[i]);
  }
  for (Index i = 0; i < p.shared_count; ++i) validate_shared(p, i);
}

}  // namespace attnmux
