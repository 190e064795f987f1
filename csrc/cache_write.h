// Stores new keys and values in their pages.
#pragma once

#include "problem.h"

namespace attnmux {

struct Write {
  Index element_bytes;
  Rows k, v;
  Pages k_pages, v_pages;
  const Index* locations;  // page * page_size + offset for each token; -1 skips it.
};

void write_cache(const Write& w, int max_threads);

}  // namespace attnmux
