// project.
#include "tensor.h"

namespace attnmux::testing {

void try_project(RandomCase& test) {
  Index tokens, heads, dim, out_dim;
  do {
    tokens = test.size(20);
    heads = test.size(17);
    dim = test.size(kMaxHeadDim);
    out_dim = test.size(kMaxHeadDim);
  } while ((tokens + 8) * heads * dim * out_dim > test.budget);

  // The kernel has a path for either order of the weights' axes.
  const bool transposed = test.one_in(2);
  test.note("transposed", {transposed});
  Tensor x(test, "x", test.dtype, {tokens, heads, dim}, Strides::repeating);
  Tensor weights(test, "weights", test.dtype,
                 transposed ? Axes{heads, out_dim, dim} : Axes{heads, dim, out_dim},
                 Strides::repeating);
  Tensor out(test, "out", test.dtype, {tokens, heads, out_dim});
  x.fill(test);
  weights.fill(test);
  Projection p{test.dtype, x.rows(), out.rows(), weights.rows()};
  if (transposed) {
    std::swap(p.weights.heads, p.weights.dim);
    std::swap(p.weights.head_stride, p.weights.dim_stride);
  }

  std::vector<std::vector<Sum>> expected(tokens, std::vector<Sum>(heads * out_dim));
  for (Index head = 0; head < heads; ++head) {
    const Values matrix = weights.get(head);
    for (Index t = 0; t < tokens; ++t) {
      const Values input = x.get(t);
      for (Index c = 0; c < out_dim; ++c) {
        Sum& sum = expected[t][head * out_dim + c];
        for (Index d = 0; d < dim; ++d) {
          sum.add(input[head * dim + d] * matrix[transposed ? c * dim + d : d * out_dim + c]);
        }
      }
    }
  }

  test.on_each_instruction_set([&](const Kernels& kernels) {
    project(p, kernels, test.threads);
    for (Index t = 0; t < tokens; ++t)
      expect_close(out.take(t), expected[t], test.dtype, "token", t);
    out.expect_blank();
  });
}

}  // namespace attnmux::testing
