// Draws that follow from a seed alone, which the standard library's distributions do not promise.
#pragma once

#include <cmath>
#include <numeric>
#include <random>
#include <vector>

#include "tensors.h"

namespace attnmux::testing {

using Values = std::vector<double>;

// Compilers evaluate a call's arguments in different orders, so draw at most one of them.
class Random {
 public:
  explicit Random(std::uint64_t seed) : engine_(seed) {}

  Index between(Index low, Index high) { return low + Index(engine_() % (high - low + 1)); }
  bool one_in(Index n) { return between(1, n) == 1; }
  double real(double low, double high) { return low + (high - low) * (engine_() >> 32) * 0x1p-32; }

  template <class T>
  T pick(std::initializer_list<T> choices) {
    return choices.begin()[between(0, Index(choices.size()) - 1)];
  }

  // From 1 up. Kernels change course at multiples of their vectors, so those and their neighbours
  // come often, and so do tiny sizes.
  Index size(Index most) {
    if (one_in(16)) return most;
    const Index any = between(1, std::min(most, Index{2} << between(0, Index(std::log2(most)))));
    if (any < 4 || one_in(2)) return any;
    const Index round = round_up(any, Index{4} << between(0, 4));
    return std::min(most, round + pick({-1, 0, 0, 1}));
  }

  // With a variance of 1.
  Values values(Index count) {
    Values x(count);
    for (double& value : x) value = real(-std::sqrt(3), std::sqrt(3));
    return x;
  }

  std::vector<Index> permutation(Index count) {
    std::vector<Index> order(count);
    std::iota(order.begin(), order.end(), 0);
    for (Index i = 1; i < count; ++i) std::swap(order[i], order[between(0, i)]);
    return order;
  }

 private:
  std::mt19937_64 engine_;
};

}  // namespace attnmux::testing
