// A tensor of up to four axes with random strides. It starts blank, and its gaps stay so.
#pragma once

#include "buffer.h"
#include "minifloat.h"
#include "random_case.h"

namespace attnmux::testing {

using Axes = std::vector<Index>;

enum class Strides {
  any,
  repeating,   // An axis may also have a stride of 0, as an input's may.
  whole_rows,  // The last axis is contiguous.
  dense,
};

// In bytes. Notes them in the case.
Axes draw_strides(RandomCase& test, const char* name, const Axes& shape, Index element,
                  Strides kind);
Index bytes_spanned(const Axes& shape, const Axes& strides, Index element);

// An item is all that shares the first index, such as a token, with its elements in order.
class Tensor {
 public:
  Tensor(RandomCase& test, const char* name, Dtype dtype, const Axes& shape,
         Strides kind = Strides::any);

  void set(Index item, const Values& x);
  void fill(Random& random, double factor = 1, double shift = 0);
  Values get(Index item) const;
  // Also erases it. Once all results are taken, a tensor that is not blank was written elsewhere.
  Values take(Index item);
  void expect_blank() const { expect(buffer_.blank(), "a write went astray"); }

  Index item_size() const { return Index(offsets_.size()); }
  Index stride(int axis) const { return strides_[axis]; }
  char* data() const { return buffer_.data(); }
  float* floats() const { return buffer_.as<float>(); }
  Rows rows() const {
    return {data(), shape_[0], shape_[1], shape_[2], strides_[0], strides_[1], strides_[2]};
  }

 private:
  const Minifloat type_;
  const Index element_;
  const Axes shape_, strides_;
  Buffer buffer_;
  std::vector<Index> offsets_{0};  // Of an item's elements.
};

}  // namespace attnmux::testing
