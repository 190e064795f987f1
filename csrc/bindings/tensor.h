// A tensor's address, shape, strides and type, and what follows from them.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <stdexcept>

#include "../tensors.h"

namespace attnmux {

// Python gets it as an InputError.
struct BadTensor : std::invalid_argument {
  using std::invalid_argument::invalid_argument;
};

// What a tensor holds. The first three are those of Dtype, and a flag is a bool, and a byte is any
// other type of that size.
enum class Element { float32, bfloat16, float16, int32, int64, byte, flag, other };

constexpr Element element_of(Dtype dtype) { return Element(dtype); }

constexpr Index element_bytes(Element element) {
  constexpr Index kBytes[] = {4, 2, 2, 4, 8, 1, 1, 0};
  return kBytes[int(element)];
}

template <std::size_t kDims>
struct Tensor {
  char* address = nullptr;  // It stays null unless every element lies in the CPU's memory.
  std::array<Index, kDims> shape{}, strides{};  // Strides count elements, not bytes.
  Element element = Element::other;

  bool empty() const { return std::find(shape.begin(), shape.end(), 0) != shape.end(); }

  // The only way to the memory, so that no kernel takes it for another type.
  char* data(Element wanted) const {
    if (element != wanted) throw BadTensor("a tensor has another dtype than the cpu backend needs");
    if (address || empty()) return address;
    throw BadTensor("the cpu backend needs tensors with memory of their own");
  }

  bool contiguous() const {
    Index expected = 1;
    for (std::size_t i = kDims; i-- > 0; expected *= shape[i]) {
      if (shape[i] != 1 && strides[i] != expected) return empty();
    }
    return true;
  }

  // The range from its first byte to its last. torch has no negative strides.
  Range addresses() const {
    Index last = 0;
    for (std::size_t i = 0; i < kDims; ++i) last += (shape[i] - 1) * strides[i];
    const Index begin = Index(reinterpret_cast<std::uintptr_t>(address));
    return {begin, begin + (last + 1) * element_bytes(element)};
  }

  // True if each axis steps over all that the axes of smaller stride reach, so no two elements
  // meet.
  bool writable() const {
    for (std::size_t i = 0; i < kDims; ++i) {
      Index reach = 0;
      for (std::size_t j = 0; j < kDims; ++j) {
        if (j != i && strides[j] <= strides[i]) reach += (shape[j] - 1) * strides[j];
      }
      if (shape[i] > 1 && strides[i] <= reach) return false;
    }
    return true;
  }
};

template <std::size_t kA, std::size_t kB>
bool apart(const Tensor<kA>& a, const Tensor<kB>& b) {
  return overlap(a.addresses(), b.addresses()).empty();
}

// Whether two tensors that differ at most in their last size are parts of one writable tensor, as
// are an engine's keys and values that alternate by page, by head or by channel.
template <std::size_t kDims>
bool interleaved(const Tensor<kDims>& a, const Tensor<kDims>& b) {
  const Index bytes = element_bytes(a.element);
  const Index distance = b.addresses().begin - a.addresses().begin;
  if (distance < 0) return interleaved(b, a);
  if (a.strides != b.strides || distance % bytes) return false;
  const Index step = distance / bytes;

  Tensor<kDims> side_by_side = a;
  side_by_side.shape.back() = step + b.shape.back();
  if (a.strides.back() == 1 && step >= a.shape.back() && side_by_side.writable()) return true;

  Tensor<kDims + 1> stacked;
  std::copy_n(a.shape.begin(), kDims, stacked.shape.begin() + 1);
  std::copy_n(a.strides.begin(), kDims, stacked.strides.begin() + 1);
  stacked.shape[0] = 2, stacked.strides[0] = step;
  stacked.shape.back() = std::max(a.shape.back(), b.shape.back());
  return stacked.writable();
}

}  // namespace attnmux
