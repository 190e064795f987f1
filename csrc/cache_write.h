// Stores new keys and values in their pages.
#pragma once

#include <vector>

#include "tensors.h"

namespace attnmux {

struct Kernels;

struct Write {
  struct Part {
    Rows rows;
    Pages pages;
  };

  Dtype dtype;
  std::vector<Part> parts;  // Keys and values, or only latent rows.
  const Index* locations;   // page * page_size + offset for each token; -1 skips it.
  Index tokens;
};

void write_cache(const Write& w, const Kernels& kernels, int max_threads);

}  // namespace attnmux
