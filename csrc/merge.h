// The entry point of attnmux.merge, which joins two results by their log-sum-exp (LSE).
#pragma once

#include "tensors.h"

namespace attnmux {

struct Kernels;

struct Attended {
  Rows out;
  float* lse;  // [tokens, heads]
};

struct MergeProblem {
  Dtype dtype;
  Attended a, b, merged;
};

void merge(const MergeProblem& p, const Kernels& kernels, int max_threads);

}  // namespace attnmux
