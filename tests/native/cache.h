// Pages in any format and layout, written without the library.
#pragma once

#include <optional>

#include "tensor.h"

namespace attnmux::testing {

// DeepSeek's rows have one size each.
Index draw_dim(Random& random, Format format);

class Cache {
 public:
  // The shape is [pages, page_size, heads, dim].
  Cache(RandomCase& test, const char* name, Format format, const Axes& shape,
        Strides kind = Strides::any);

  // Each at random, if the format can have one.
  void maybe_scale(RandomCase& test);
  void maybe_offset(RandomCase& test);

  // A location is page * page_size + place.
  void store(Index location, Index head, Values x);
  // What the stored row stands for.
  const Values& row(Index location, Index head) const {
    return rows_[location * pages_.heads + head];
  }
  const Pages& pages() const { return pages_; }
  Buffer& buffer() { return *buffer_; }

 private:
  const Dtype dtype_;
  const Index element_;
  Pages pages_;
  std::optional<Buffer> buffer_;
  std::optional<Tensor> scale_, offset_;
  std::vector<Values> rows_;
};

}  // namespace attnmux::testing
