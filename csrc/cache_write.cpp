// Copies or quantises new tokens into a cache, after checking every location.
#include "cache_write.h"

#include <cstring>

#include "kernel_table.h"
#include "threads.h"
#include "validate.h"

namespace attnmux {
namespace {

constexpr Index kShareElements = Index{1} << 15;  // A thread takes this many at a time.

void validate_write(const Write& w, const Rows& rows, const Pages& pages) {
  require(rows.tokens == w.tokens && rows.heads == pages.heads && rows.dim == pages.dim,
          "the new tokens do not fit the cache's shape");
  for (Index t = 0; t < rows.tokens; ++t) {
    require(w.locations[t] >= -1 && w.locations[t] < pages.pages * pages.page_size,
            "a location lies outside the cache");
  }
}

void copy_row(Row from, char* to, Index to_stride, Index bytes) {
  if (from.stride == bytes && to_stride == bytes) {
    std::memmove(to, from.data, from.dim * bytes);
    return;
  }
  for (Index d = 0; d < from.dim; ++d) {
    std::memmove(to + d * to_stride, from.data + d * from.stride, bytes);
  }
}

void store_token(const Write& w, const Kernels& kernels, Index token) {
  for (const auto& [rows, pages] : w.parts) {
    const Index page = w.locations[token] / pages.page_size;
    const Index place = w.locations[token] % pages.page_size;
    for (Index head = 0; head < rows.heads; ++head) {
      if (pages.format == Format::plain) {
        copy_row(rows.row(token, head), pages.at(page, place) + head * pages.head_stride,
                 pages.dim_stride, element_bytes(w.dtype));
      } else {
        kernels.encode(w.dtype, rows.row(token, head), pages, page, place, head);
      }
    }
  }
}

}  // namespace

void write_cache(const Write& w, const Kernels& kernels, int max_threads) {
  Index token_elements = 1;
  for (const auto& [rows, pages] : w.parts) {
    validate_write(w, rows, pages);
    token_elements += rows.heads * rows.dim;
  }
  const Index share = ceil_div(kShareElements, token_elements);
  for_each_number(max_threads, ceil_div(w.tokens, share), [&](Index i) {
    for (Index t = i * share; t < std::min((i + 1) * share, w.tokens); ++t) {
      if (w.locations[t] >= 0) store_token(w, kernels, t);
    }
  });
}

}  // namespace attnmux
