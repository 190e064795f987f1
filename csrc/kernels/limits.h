// The roofline's two loops: one only multiplies and adds, and the other only reads memory. Both
// return a number that depends on all their work, so that the compiler keeps it.
#pragma once

#include "prefetch.h"
#include "tile.h"

namespace attnmux::ATTNMUX_ISA {

template <class T>
float only_multiply_add(Index operations, float operand) {
  constexpr int kSums = 4 * kTileVectors;
  const Vec x = splat(operand);
  Vec sums[kSums];
  UNROLL for (int i = 0; i < kSums; ++i) sums[i] = splat(float(i));
  for (Index left = operations / (2 * kSums * kLanes * kPerOperand<T>); left > 0; --left) {
    UNROLL for (int i = 0; i < kSums; ++i) sums[i] = accumulate<T>(x, x, sums[i]);
  }
  UNROLL for (int i = 1; i < kSums; ++i) sums[0] += sums[i];
  return sum_of(sums[0]);
}

inline float only_read(char* data, Index bytes, bool write_back) {
  constexpr Index kAhead = 8192;
  const auto start = reinterpret_cast<std::uintptr_t>(data);
  Bits total{};
  for (Index line = 0; line + kCacheLine <= bytes; line += kCacheLine) {
    prefetch_lines<1>(start + line + kAhead, start + bytes - 1);
    UNROLL for (Index i = 0; i < kCacheLine; i += sizeof total) {
      total ^= load<Bits>(data + line + i);
      if (write_back) store(data + line + i, total);
    }
  }
  return sum_of(Vec(total));
}

}  // namespace attnmux::ATTNMUX_ISA
