// attend and attend_sparse.
#include <deque>
#include <map>

#include "attend.h"
#include "batch.h"
#include "cache.h"
#include "masks.h"
#include "sparse.h"

namespace attnmux::testing {
namespace {

constexpr Index kStoreCost = 16;  // Of an element of a cache, in the budget's units.

struct Key {
  const double *k, *v;
  Index distance, repeats;
  Index number = 0;  // In its sequence.
};

// The queries and results of a call, and what those must be.
class Softmax {
 public:
  Softmax(RandomCase& test, Index tokens, Index heads, Index dim, Index value_dim)
      : test_(test),
        q_(test, "q", test.dtype, {tokens, heads, dim}, Strides::repeating),
        out_(test, "out", test.dtype, {tokens, heads, value_dim}),
        lse_(test, "lse", Dtype::float32, {tokens, heads}, Strides::dense),
        sinks_(test, "sinks", Dtype::float32, {heads}, Strides::dense) {
    q_.fill(test);
    if (test.one_in(8)) {  // A NaN must reach its own row, and no other.
      Values x = test.values(heads * dim);
      x[test.between(0, heads * dim - 1)] = NAN;
      q_.set(test.between(0, tokens - 1), x);
    }
    sinks_.fill(test, 2);
    if (test.one_in(4)) sinks_.set(0, {-INFINITY});
    p.dtype = test.dtype;
    p.q = q_.rows();
    p.out = out_.rows();
    p.scale = float(test.real(0.5, 1.5) / std::sqrt(dim));
    p.lse = test.one_in(2) ? lse_.floats() : nullptr;
    p.sinks = test.one_in(3) ? sinks_.floats() : nullptr;
    test.note("LSE, sinks", {!!p.lse, !!p.sinks});
  }

  using BiasOf = std::function<double(Index head, Index key)>;

  // Takes the keys of each KV head.
  void define(Index token, const std::vector<std::vector<Key>>& keys, const BiasOf& bias = {}) {
    const Values q = q_.get(token);
    for (Index head = 0; head < p.q.heads; ++head) {
      define_row(&q[head * p.q.dim], head, keys[head * keys.size() / p.q.heads], bias,
                 expected_[token]);
    }
  }

  void check(const std::function<void(const Kernels&)>& call) {
    test_.on_each_instruction_set([&](const Kernels& kernels) {
      call(kernels);
      for (const auto& [token, expected] : expected_) {
        expect_close(out_.take(token), expected.out, p.dtype, "token", token);
        if (!p.lse) continue;
        const Values lse = lse_.take(token);
        for (Index i = 0; i < p.q.heads; ++i)
          expect_lse_close(lse[i], expected.lse[i], p.dtype, token);
      }
      out_.expect_blank();
      lse_.expect_blank();
    });
  }

  Problem p{};

 private:
  struct Result {
    std::vector<Sum> out;
    Values lse;
  };

  // No score is large enough to overflow float64.
  void define_row(const double* q, Index head, const std::vector<Key>& keys, const BiasOf& bias,
                  Result& result) const {
    std::vector<Sum> sums(p.out.dim);
    double total = p.sinks ? std::exp(double(p.sinks[head])) : 0;
    bool sees_a_key = false;
    for (const Key& key : keys) {
      const double term = bias ? bias(head, key.number) : 0;
      if (term == -INFINITY) continue;
      sees_a_key = true;
      double score = p.scale * std::inner_product(q, q + p.q.dim, key.k, 0.0);
      if (p.softcap != 0) score = p.softcap * std::tanh(score / p.softcap);
      if (p.alibi_slopes) score -= p.alibi_slopes[head] * double(key.distance);
      const double weight = key.repeats * std::exp(score + term), *v = key.v;
      total += weight;
      for (Sum& sum : sums) sum.add(weight * *v++);
    }
    for (const Sum& sum : sums) result.out.push_back(sum.times(sees_a_key ? 1 / total : 0));
    result.lse.push_back(std::log(total));
  }

  RandomCase& test_;
  Tensor q_, out_, lse_, sinks_;
  std::map<Index, Result> expected_;
};

void fill(Random& random, Cache& cache, const Batch& batch) {
  for (const Index location : batch.locations) {
    for (Index head = 0; head < cache.pages().heads; ++head) {
      cache.store(location, head, random.values(cache.pages().dim));
    }
  }
}

bool has_int_codes(Format format) { return format == Format::int8 || format == Format::int4; }

// A row's first channels can be read alone unless its steps and bases follow it.
Pages view_of(Random& random, Pages keys) {
  if (has_int_codes(keys.format)) return keys;
  const Index dim = random.one_in(2) ? keys.dim : random.size(keys.dim);
  keys.row_bytes = keys.row_bytes / keys.dim * dim;
  keys.dim = dim;
  return keys;
}

// Returns how often each key is named. With a count of -1 there are no indices, and all keys count.
std::map<Index, Index> draw_indices(Random& random, Range keys, Index count,
                                    std::int32_t* indices) {
  std::map<Index, Index> named;
  for (Index key = keys.begin; count < 0 && key < keys.end; ++key) named[key] = 1;
  for (Index i = 0; i < count; ++i) {
    const bool none = keys.empty() || random.one_in(10);
    indices[i] = none ? -1 : std::int32_t(random.between(keys.begin, keys.end - 1));
    if (!none) ++named[indices[i]];
  }
  return named;
}

}  // namespace

void try_attend(RandomCase& test) {
  const Format format =
      test.one_in(2) ? Format::plain : test.pick({Format::fp8, Format::int8, Format::int4});
  const bool values_are_keys = test.one_in(4), split = test.one_in(4), has_bias = test.one_in(3);
  const Index most_queries = test.pick({4, 40, 300});
  Lengths lengths;
  Index kv_heads, group, dim, value_dim;
  do {
    lengths = Lengths(test, draw_tokens(test, most_queries), split ? 3000 : 400);
    kv_heads = test.size(9);
    group = test.size(test.one_in(8) ? 130 : 9);
    dim = test.size(kMaxHeadDim);
    value_dim = values_are_keys || test.one_in(2) ? dim : test.size(kMaxHeadDim);
  } while ((split && lengths.sequences[0].kv_len <= 1024) ||
           (lengths.pairs * group + (lengths.keys + lengths.tokens * group) * kStoreCost) *
                   kv_heads * (dim + value_dim + 8) >
               test.budget);

  const Batch batch(test, lengths, test.one_in(3));
  Cache k(test, "k", format, {batch.pages, batch.page_size, kv_heads, dim});
  k.maybe_scale(test);
  if (!values_are_keys) k.maybe_offset(test);
  fill(test, k, batch);
  std::optional<Cache> v;
  if (!values_are_keys) {
    v.emplace(test, "v", format, Axes{batch.pages, batch.page_size, kv_heads, value_dim});
    v->maybe_scale(test);
    fill(test, *v, batch);
  }
  const Pages v_pages = v ? v->pages() : view_of(test, k.pages());

  Softmax softmax(test, lengths.tokens, kv_heads * group, dim, v_pages.dim);
  Tensor slopes(test, "slopes", Dtype::float32, {kv_heads * group}, Strides::dense);
  // A float32 score has no digits left if even the nearest key is penalised by hundreds.
  const double mean_slope =
      batch.sees_nearest_keys && !has_bias && lengths.tokens < 100 ? 0.125 : 0.004;
  slopes.fill(test, mean_slope / 2, mean_slope);
  Problem& p = softmax.p;
  static_cast<Plan&>(p) = batch.plan();
  p.k = k.pages();
  p.v = v_pages;
  // A CPU that multiplies bfloat16 rounds decoded keys to it. That moves a score by up to 2^-8 of
  // its terms, and the LSE's tolerance is absolute, so these scores must stay small.
  if (p.dtype == Dtype::bfloat16 && has_int_codes(format)) p.scale /= 3;
  p.softcap = test.pick({0.f, 0.f, 0.f, 0.f, 2.f, 50.f});
  p.alibi_slopes = test.one_in(4) ? slopes.floats() : nullptr;
  test.note("softcap, ALiBi, values are keys",
            {Index(p.softcap), !!p.alibi_slopes, values_are_keys});
  const Buffer shared(batch.shared);
  p.shared = shared.as<SharedKeys>(), p.shared_count = Index(batch.shared.size());
  std::optional<RandomTrees> trees;
  if (test.one_in(3)) p.trees = trees.emplace(test, batch.sequences, lengths.tokens).trees();
  std::optional<RandomBias> bias;
  if (has_bias) p.bias = bias.emplace(test, batch.sequences, p.q.heads).bias();
  test.note("trees", {!!trees});

  for (Index i = 0; i < p.sequence_count; ++i) {
    const Sequence& s = batch.sequences[i];
    for (Index n = 0; n < s.query_len; ++n) {
      const Range range = batch.keys_of(s.query_start + n);
      std::vector<std::vector<Key>> keys(kv_heads);
      for (Index key = range.begin; key < range.end; ++key) {
        if (trees && !trees->on_path(s, n, key)) continue;
        const auto position = [&](Index of) { return trees ? trees->position(s, of) : of; };
        const Index at = batch.location(i, key),
                    distance = std::abs(position(s.old_keys() + n) - position(key));
        for (Index head = 0; head < kv_heads; ++head) {
          keys[head].push_back(
              {k.row(at, head).data(), (v ? *v : k).row(at, head).data(), distance, 1, key});
        }
      }
      softmax.define(s.query_start + n, keys,
                     [&](Index head, Index key) { return bias ? bias->term(s, head, n, key) : 0; });
    }
  }
  softmax.check([&](const Kernels& kernels) { attend(p, kernels, test.threads); });
}

void try_attend_sparse(RandomCase& test) {
  const Format format = test.one_in(2)
                            ? Format::plain
                            : test.pick({Format::v32_rows, Format::v4_rows, Format::indexer_rows});
  const Index source_count = test.between(1, 2);
  std::vector<Range> queries;
  Index heads, dim, most_keys, most_indices;
  do {
    queries = draw_tokens(test, 100);
    heads = test.size(130);
    dim = draw_dim(test, format);
    most_keys = test.size(300);
    most_indices = test.size(2000);
  } while ((queries.back().end * (heads + 2) * (most_indices + most_keys + queries.back().end) +
            Index(queries.size()) * most_keys * kStoreCost) *
               source_count * (dim + 8) >
           test.budget);

  const Index tokens = queries.back().end;
  std::deque<Batch> batches;
  std::deque<Cache> caches;
  std::deque<Buffer> index_buffers;
  std::vector<KeySource> sources;
  std::map<Index, std::vector<Key>> keys;
  for (Index source = 0; source < source_count; ++source) {
    const Batch& batch = batches.emplace_back(test, Lengths(test, queries, most_keys));
    Cache& cache =
        caches.emplace_back(test, "rows", format, Axes{batch.pages, batch.page_size, 1, dim},
                            source_count > 1 ? Strides::whole_rows : Strides::any);
    fill(test, cache, batch);
    const Index count = test.one_in(3) ? -1 : most_indices - test.one_in(8);
    const Index width = std::max<Index>(count, 0);
    test.note("indices", {count});
    auto* const indices = index_buffers.emplace_back(tokens * width * 4).as<std::int32_t>();
    sources.push_back({batch.plan(), cache.pages(), count < 0 ? nullptr : indices, count});
    for (std::size_t i = 0; i < queries.size(); ++i) {
      for (Index t = queries[i].begin; t < queries[i].end; ++t) {
        std::vector<Key>& own = keys[t];
        for (const auto& [key, repeats] :
             draw_indices(test, batch.keys_of(t), count, indices + t * width)) {
          const double* const row = cache.row(batch.location(i, key), 0).data();
          own.push_back({row, row, 0, repeats});
        }
      }
    }
  }
  Softmax softmax(test, tokens, heads, dim, test.one_in(2) ? dim : test.size(dim));
  for (const auto& [token, own] : keys) softmax.define(token, {own});
  softmax.check(
      [&](const Kernels& kernels) { attend_sparse(softmax.p, sources, kernels, test.threads); });
}

}  // namespace attnmux::testing
