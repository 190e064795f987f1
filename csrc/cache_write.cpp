#include "cache_write.h"

#include <algorithm>
#include <atomic>
#include <cstring>

#include "threads.h"
#include "validate.h"

namespace attnmux {
namespace {

constexpr Index kShareBytes = Index{1} << 16;  // What a thread takes at a time.

void validate_write(const Write& w, const Rows& rows, const Pages& pages) {
  require(rows.tokens == w.k.tokens && rows.heads == pages.heads && rows.dim == pages.dim &&
              pages.page_size == w.k_pages.page_size,
          "the new tokens do not fit the cache's shape");
  for (Index t = 0; t < rows.tokens; ++t) {
    require(w.locations[t] >= -1 && w.locations[t] < pages.pages * pages.page_size,
            "a location lies outside the cache");
  }
}

void store_token(const Rows& rows, Index token, const Pages& pages, Index location, Index bytes) {
  char* const slot = pages.at(location / pages.page_size, location % pages.page_size);
  for (Index head = 0; head < rows.heads; ++head) {
    const char* from = rows.at(token, head);
    char* to = slot + head * pages.head_stride;
    if (rows.dim_stride == bytes && pages.dim_stride == bytes) {
      std::memmove(to, from, rows.dim * bytes);
    } else {
      for (Index d = 0; d < rows.dim; ++d) {
        std::memmove(to + d * pages.dim_stride, from + d * rows.dim_stride, bytes);
      }
    }
  }
}

}  // namespace

void write_cache(const Write& w, int max_threads) {
  validate_write(w, w.k, w.k_pages);
  validate_write(w, w.v, w.v_pages);
  const Index token_bytes = std::max<Index>(w.k.heads * (w.k.dim + w.v.dim) * w.element_bytes, 1);
  const Index tokens = w.k.tokens, share = ceil_div(kShareBytes, token_bytes);
  std::atomic<Index> next{0};
  run_on(tokens > share ? max_threads : 1, [&] {
    for (Index first; (first = next.fetch_add(share)) < tokens;) {
      for (Index t = first; t < std::min(first + share, tokens); ++t) {
        if (w.locations[t] < 0) continue;
        store_token(w.k, t, w.k_pages, w.locations[t], w.element_bytes);
        store_token(w.v, t, w.v_pages, w.locations[t], w.element_bytes);
      }
    }
  });
}

}  // namespace attnmux
