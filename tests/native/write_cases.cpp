// write_cache must give the definition's bytes exactly, and change no others.
#include <deque>

#include "cache.h"
#include "cache_write.h"

namespace attnmux::testing {
namespace {

// From below fp8's subnormals to above its largest number, with ties, and what is no number.
Values draw_token(Random& random, Index count) {
  const double size = std::ldexp(1, int(random.between(-18, 12))),
               shift = random.pick({0, 0, 9, -9});
  const bool coarse = random.one_in(3), special = random.one_in(8);
  Values x = random.values(count);
  if (random.one_in(10)) x.assign(count, random.one_in(2) ? x[0] : -0.0);
  for (double& value : x) {
    value = ((coarse ? std::rint(value * 32) / 32 : value) - shift) * size;
    if (special && random.one_in(40)) value = random.pick({NAN, INFINITY, -INFINITY, 0.f, -0.f});
  }
  return x;
}

}  // namespace

void try_write_cache(RandomCase& test) {
  const Format format = Format(test.between(0, Index(Format::v4_rows)));
  const Index part_count = test.between(1, 2);
  Index tokens, heads, dims[2];
  do {
    tokens = test.size(300);
    heads = has_scaled_rows(format) ? 1 : test.size(9);
    for (Index& dim : dims) dim = draw_dim(test, format);
  } while (tokens * heads * (dims[0] + dims[1]) * 16 > test.budget);

  const Index page_size = test.size(70), pages = ceil_div(tokens, page_size) + test.one_in(3);
  std::vector<Index> locations = test.permutation(pages * page_size);
  locations.resize(tokens);
  for (Index& location : locations) location = test.one_in(10) ? -1 : location;
  const Buffer guarded_locations(locations);

  Write write{test.dtype, {}, guarded_locations.as<Index>(), tokens};
  std::deque<Tensor> inputs;
  std::deque<Cache> caches;
  std::vector<std::string> expected;
  for (Index part = 0; part < part_count; ++part) {
    const Index dim = dims[part];
    Tensor& x =
        inputs.emplace_back(test, "x", test.dtype, Axes{tokens, heads, dim}, Strides::repeating);
    for (Index t = 0; t < tokens; ++t) x.set(t, draw_token(test, heads * dim));
    Cache& cache = caches.emplace_back(test, "cache", format, Axes{pages, page_size, heads, dim});
    cache.maybe_scale(test);
    cache.maybe_offset(test);
    for (Index t = 0; t < tokens; ++t) {
      const Values token = x.get(t);
      for (Index head = 0; head < heads && locations[t] >= 0; ++head) {
        cache.store(locations[t], head,
                    {token.begin() + head * dim, token.begin() + (head + 1) * dim});
      }
    }
    expected.push_back(cache.buffer().contents());
    write.parts.push_back({x.rows(), cache.pages()});
  }
  test.on_each_instruction_set([&](const Kernels& kernels) {
    for (Cache& cache : caches) cache.buffer().erase();
    write_cache(write, kernels, test.threads);
    for (Index part = 0; part < part_count; ++part) {
      expect(caches[part].buffer().contents() == expected[part], "the cache holds other bytes");
    }
  });
}

}  // namespace attnmux::testing
