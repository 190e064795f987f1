// project.
#include "tensor.h"

namespace attnmux::testing {

void try_project(Trial& trial) {
  Index tokens, heads, dim, out_dim;
  do {
    tokens = trial.size(20);
    heads = trial.size(17);
    dim = trial.size(kMaxHeadDim);
    out_dim = trial.size(kMaxHeadDim);
  } while ((tokens + 8) * heads * dim * out_dim > trial.budget);

  // The kernel has a path for either order of the weights' axes.
  const bool transposed = trial.one_in(2);
  trial.note("transposed", {transposed});
  Tensor x(trial, "x", trial.dtype, {tokens, heads, dim}, Strides::repeating);
  Tensor weights(trial, "weights", trial.dtype,
                 transposed ? Axes{heads, out_dim, dim} : Axes{heads, dim, out_dim},
                 Strides::repeating);
  Tensor out(trial, "out", trial.dtype, {tokens, heads, out_dim});
  x.fill(trial);
  weights.fill(trial);
  Projection p{trial.dtype, x.rows(), out.rows(), weights.rows()};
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

  trial.on_each_instruction_set([&](const Kernels& kernels) {
    project(p, kernels, trial.threads);
    for (Index t = 0; t < tokens; ++t)
      expect_close(out.take(t), expected[t], trial.dtype, "token", t);
    out.expect_blank();
  });
}

}  // namespace attnmux::testing
