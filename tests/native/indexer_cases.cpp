// choose_keys, on small whole numbers. Every score is then exact, and so is the choice, ties too.
#include "batch.h"
#include "cache.h"

namespace attnmux::testing {
namespace {

Values whole_numbers(Random& random, Index count) {
  Values x(count);
  for (double& value : x) value = double(random.between(-4, 4));
  return x;
}

double score(const Values& q, const Values& weights, const Values& key) {
  double sum = 0;
  for (std::size_t head = 0; head < weights.size(); ++head) {
    const double dot = std::inner_product(key.begin(), key.end(), &q[head * key.size()], 0.0);
    sum += weights[head] * std::max(dot, 0.0);
  }
  return std::isnan(sum) ? INFINITY : sum;
}

}  // namespace

void try_choose_keys(RandomCase& test) {
  const Format format = test.pick({Format::plain, Format::indexer_rows});
  const bool split = test.one_in(4);
  Lengths lengths;
  Index heads, dim;
  do {
    lengths = Lengths(test, draw_tokens(test, 40), split ? 6000 : 400);
    heads = test.size(65);
    dim = test.size(kMaxHeadDim);
  } while ((split && lengths.sequences[0].kv_len < 2048) ||
           (lengths.pairs * (heads + 1) + lengths.keys * 16) * (dim + 8) > test.budget);
  const Index tokens = lengths.tokens, topk = test.size(split ? 1500 : 100);
  test.note("topk", {topk});

  const Batch batch(test, lengths);
  Cache k(test, "k", format, {batch.pages, batch.page_size, 1, dim});
  for (const Index location : batch.locations) {
    Values key = whole_numbers(test, dim);
    if (test.one_in(500)) key.back() = NAN;
    k.store(location, 0, key);
  }
  Tensor q(test, "q", test.dtype, {tokens, heads, dim}, Strides::repeating);
  Tensor weights(test, "weights", Dtype::float32, {tokens, heads}, Strides::dense);
  for (Index t = 0; t < tokens; ++t) {
    q.set(t, whole_numbers(test, heads * dim));
    weights.set(t, whole_numbers(test, heads));
  }

  constexpr std::int32_t kUnwritten = -2;
  std::vector<std::int32_t> expected(tokens * topk, kUnwritten);
  for (std::size_t i = 0; i < batch.sequences.size(); ++i) {
    const Sequence& s = batch.sequences[i];
    for (Index t = s.query_start; t < s.query_start + s.query_len; ++t) {
      const Values query = q.get(t), weight = weights.get(t);
      std::vector<std::pair<double, Index>> ranking;
      for (Index key = batch.keys_of(t).begin; key < batch.keys_of(t).end; ++key) {
        ranking.emplace_back(-score(query, weight, k.row(batch.location(i, key), 0)), key);
      }
      std::sort(ranking.begin(), ranking.end());
      const Index count = std::min(topk, Index(ranking.size()));
      std::int32_t* const chosen = &expected[t * topk];
      for (Index j = 0; j < topk; ++j) chosen[j] = j < count ? std::int32_t(ranking[j].second) : -1;
      std::sort(chosen, chosen + count);
    }
  }

  test.on_each_instruction_set([&](const Kernels& kernels) {
    const Buffer out(std::vector<std::int32_t>(expected.size(), kUnwritten));
    choose_keys({batch.plan(), test.dtype, q.rows(), k.pages(), weights.floats(),
                 out.as<std::int32_t>(), topk},
                kernels, test.threads);
    expect(std::equal(expected.begin(), expected.end(), out.as<std::int32_t>()),
           "other keys were chosen");
  });
}

}  // namespace attnmux::testing
