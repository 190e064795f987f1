// merge.
#include "tensor.h"

namespace attnmux::testing {

void try_merge(RandomCase& test) {
  const Index tokens = test.size(40), heads = test.size(20), dim = test.size(700);
  Tensor a(test, "a", test.dtype, {tokens, heads, dim}, Strides::repeating);
  Tensor b(test, "b", test.dtype, {tokens, heads, dim}, Strides::repeating);
  Tensor out(test, "out", test.dtype, {tokens, heads, dim});
  const auto logs = [&] {
    return Tensor(test, "lse", Dtype::float32, {tokens, heads}, Strides::dense);
  };
  Tensor lse_a = logs(), lse_b = logs(), lse = logs();
  a.fill(test), b.fill(test);
  for (Tensor* part : {&lse_a, &lse_b}) {
    for (Index token = 0; token < tokens; ++token) {
      Values x = test.values(heads);
      for (double& value : x) value = test.one_in(5) ? -INFINITY : 9 * value;
      part->set(token, x);
    }
  }
  const MergeProblem p{test.dtype,
                       {a.rows(), lse_a.floats()},
                       {b.rows(), lse_b.floats()},
                       {out.rows(), lse.floats()}};
  test.on_each_instruction_set([&](const Kernels& kernels) {
    merge(p, kernels, test.threads);
    for (Index token = 0; token < tokens; ++token) {
      const Values x = a.get(token), y = b.get(token), merged = lse.take(token);
      std::vector<Sum> expected(heads * dim);
      for (Index head = 0; head < heads; ++head) {
        const double of_a = std::exp(lse_a.get(token)[head]),
                     of_b = std::exp(lse_b.get(token)[head]);
        expect_lse_close(merged[head], std::log(of_a + of_b), Dtype::float32, token);
        for (Index i = head * dim; of_a + of_b > 0 && i < (head + 1) * dim; ++i) {
          expected[i].add(x[i] * of_a / (of_a + of_b));
          expected[i].add(y[i] * of_b / (of_a + of_b));
        }
      }
      expect_close(out.take(token), expected, test.dtype, "token", token);
    }
    out.expect_blank();
  });
}

}  // namespace attnmux::testing
