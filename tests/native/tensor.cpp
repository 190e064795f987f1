#include "tensor.h"

namespace attnmux::testing {

Axes draw_strides(RandomCase& test, const char* name, const Axes& shape, Index element,
                  Strides kind) {
  const Index last = Index(shape.size()) - 1;
  const bool dense = kind == Strides::dense;
  const bool whole_rows = dense || kind == Strides::whole_rows || !test.one_in(4);
  const bool padded = !dense && test.one_in(2);
  Axes order = test.permutation(whole_rows ? last : last + 1);  // The outermost axis first.
  if (dense || (whole_rows && test.one_in(2))) std::sort(order.begin(), order.end());
  if (whole_rows) order.push_back(last);
  if (!dense && last == 3 && whole_rows && test.one_in(2)) order = {0, 2, 1, 3};  // HND.

  Axes strides(shape.size());
  Index step = whole_rows ? 1 : test.pick({1, 1, 2, 3});
  for (auto axis = order.rbegin(); axis != order.rend(); ++axis) {
    if (kind == Strides::repeating && test.one_in(30)) continue;
    strides[*axis] = step * element;
    step = step * shape[*axis] + (padded ? test.between(0, 5) : 0);
  }
  if (!dense) test.note(name + std::string(" shape"), shape);
  if (!dense) test.note(name + std::string(" strides"), strides);
  return strides;
}

Index bytes_spanned(const Axes& shape, const Axes& strides, Index element) {
  Index bytes = element;
  for (std::size_t axis = 0; axis < shape.size(); ++axis) {
    if (shape[axis] == 0) return 0;
    bytes += (shape[axis] - 1) * strides[axis];
  }
  return bytes;
}

Tensor::Tensor(RandomCase& test, const char* name, Dtype dtype, const Axes& shape, Strides kind)
    : type_(minifloat(dtype)),
      element_(element_bytes(dtype)),
      shape_(shape),
      strides_(draw_strides(test, name, shape, element_, kind)),
      buffer_(bytes_spanned(shape, strides_, element_)) {
  for (std::size_t axis = 1; axis < shape.size(); ++axis) {
    for (const Index outer : std::exchange(offsets_, {})) {
      for (Index i = 0; i < shape[axis]; ++i) offsets_.push_back(outer + i * strides_[axis]);
    }
  }
}

void Tensor::set(Index item, const Values& x) {
  for (Index i = 0; i < item_size(); ++i) {
    const std::uint32_t code = type_.encode(x[i]);
    std::memcpy(data() + item * strides_[0] + offsets_[i], &code, element_);
  }
}

void Tensor::fill(Random& random, double factor, double shift) {
  for (Index item = 0; item < shape_[0]; ++item) {
    Values x = random.values(item_size());
    for (double& value : x) value = value * factor + shift;
    set(item, x);
  }
}

Values Tensor::get(Index item) const {
  Values x(item_size());
  for (Index i = 0; i < item_size(); ++i) {
    std::uint32_t code = 0;
    std::memcpy(&code, data() + item * strides_[0] + offsets_[i], element_);
    x[i] = type_.decode(code);
  }
  return x;
}

Values Tensor::take(Index item) {
  Values x = get(item);
  for (const Index offset : offsets_) {
    std::memset(data() + item * strides_[0] + offset, kBlank, element_);
  }
  return x;
}

}  // namespace attnmux::testing
