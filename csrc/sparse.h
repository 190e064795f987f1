// The entry point of sparse attention: one softmax over a list of keys for each query token.
#pragma once

#include <vector>

#include "problem.h"

namespace attnmux {

struct Kernels;

// A token takes the keys of its range that its indices name, or without indices all of them.
struct KeySource {
  Plan plan;
  Pages rows;
  const std::int32_t* indices;  // [tokens, index_count], with -1 for no key.
  Index index_count;            // -1 without indices.
};

// `p` has no plan and no keys of its own. The sources' plans hold the same sequences.
void attend_sparse(Problem p, const std::vector<KeySource>& sources, const Kernels& kernels,
                   int max_threads);

}  // namespace attnmux
