// Turns sparse attention into dense attention. Each query token becomes a sequence of its own,
// whose rows are its heads and whose keys are listed by address. The dense kernels do the rest, so
// the cost follows the length of the list and not that of the context.
#include "sparse.h"

#include "attend.h"
#include "validate.h"

namespace attnmux {
namespace {

// Tokens are run in batches, called slabs, which bounds the memory of the lists and the splits.
constexpr Index kSlabKeysPerThread = 1 << 14;
constexpr Index kKeysPerToken = 64;  // A token counts as this many keys besides its own.

void validate_source(const KeySource& source, const KeySource& first, Index tokens) {
  const Plan& plan = source.plan;
  require(source.rows.heads == 1 && source.rows.dim == first.rows.dim &&
              source.rows.format == first.rows.format &&
              (source.rows.dim_stride == first.rows.dim_stride || first.rows.dim == 1) &&
              !source.rows.scale && !source.rows.offset,
          "the two caches differ in their rows");
  require(plan.sequence_count == first.plan.sequence_count, "the two plans differ");
  validate_plan(plan, tokens, source.rows);
  for (Index i = 0; i < plan.sequence_count; ++i) {
    const Sequence &s = plan.sequences[i], &same = first.plan.sequences[i];
    require(s.query_start == same.query_start && s.query_len == same.query_len,
            "the two plans differ");
  }
}

void list_keys(const KeySource& source, Index sequence, Index token, std::vector<ListedKey>& keys) {
  const Plan& plan = source.plan;
  const Range range{plan.key_lo[token], plan.key_hi[token]};
  const auto add = [&](Index key) {
    Index page = 0, place = plan.sequences[sequence].key_start + key;
    if (plan.page_table) {
      page = plan.page_table[plan.sequences[sequence].key_start + key / source.rows.page_size];
      place = key % source.rows.page_size;
    }
    keys.push_back({source.rows.at(page, place), source.rows.exponents_at(page, place)});
  };
  if (source.index_count < 0) {
    for (Index key = range.begin; key < range.end; ++key) add(key);
    return;
  }
  for (Index i = 0; i < source.index_count; ++i) {
    const Index key = source.indices[token * source.index_count + i];
    if (key == -1) continue;
    require(key >= range.begin && key < range.end, "an index lies outside its query's range");
    add(key);
  }
}

}  // namespace

void attend_sparse(Problem p, const std::vector<KeySource>& sources, const Kernels& kernels,
                   int max_threads) {
  require(!sources.empty(), "there are no keys");
  p.k = p.v = sources[0].rows;
  p.v.dim = p.out.dim;
  validate_shapes(p);
  require(p.values_are_keys() && (p.k.format == Format::plain || has_scaled_rows(p.k.format)),
          "these rows cannot be both keys and values");
  for (const KeySource& source : sources) validate_source(source, sources[0], p.q.tokens);

  std::vector<Sequence> tokens;
  std::vector<ListedKey> keys;
  std::vector<std::int32_t> zeros(p.q.tokens), counts(p.q.tokens);
  const auto run_slab = [&] {
    static_cast<Plan&>(p) = {
        tokens.data(), Index(tokens.size()), zeros.data(), counts.data(), {}, 0};
    p.listed = keys.data();
    attend_checked(p, kernels, max_threads);
    tokens.clear();
    keys.clear();
  };
  for (Index i = 0; i < sources[0].plan.sequence_count; ++i) {
    const Sequence& s = sources[0].plan.sequences[i];
    for (Index t = s.query_start; t < s.query_start + s.query_len; ++t) {
      const Index first = Index(keys.size());
      for (const KeySource& source : sources) list_keys(source, i, t, keys);
      const Index count = Index(keys.size()) - first;
      require(count <= kMaxLength, "a query sees too many keys");
      counts[t] = std::int32_t(count);
      tokens.push_back({t, 1, first, count});
      const Index size = Index(keys.size()) + kKeysPerToken * Index(tokens.size());
      if (size >= kSlabKeysPerThread * max_threads) run_slab();
    }
  }
  if (!tokens.empty()) run_slab();
}

}  // namespace attnmux
