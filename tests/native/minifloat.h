// The floating-point types as arithmetic, so that no bit trick is shared with the kernels.
#pragma once

#include <algorithm>
#include <cmath>

#include "tensors.h"

namespace attnmux::testing {

struct Minifloat {
  int exponent_bits, mantissa_bits;
  std::uint32_t largest;  // The code of the largest finite number.

  int bias() const { return (1 << (exponent_bits - 1)) - 1; }
  std::uint32_t sign() const { return 1u << (exponent_bits + mantissa_bits); }

  // To the nearest, and on a tie to the even one.
  std::uint32_t encode(double x) const {
    const std::uint32_t minus = std::signbit(x) ? sign() : 0;
    if (!std::isfinite(x)) return minus | (std::isnan(x) ? sign() - 1 : largest + 1);
    const int exponent = std::max(std::ilogb(x), 1 - bias());
    const auto steps = std::uint32_t(std::rint(std::ldexp(std::abs(x), mantissa_bits - exponent)));
    return minus | std::min(((exponent + bias() - 1) << mantissa_bits) + steps, largest + 1);
  }

  double decode(std::uint32_t code) const {
    const std::uint32_t magnitude = code & (sign() - 1);
    const int exponent = std::max(int(magnitude >> mantissa_bits), 1);
    const std::uint32_t steps = magnitude - ((exponent - 1) << mantissa_bits);
    double x = std::ldexp(steps, exponent - bias() - mantissa_bits);
    if (magnitude == sign() - 1 || magnitude > largest + 1) return NAN;  // fp8 has no infinity.
    if (magnitude > largest) x = INFINITY;
    return code & sign() ? -x : x;
  }
};

constexpr Minifloat kFloat32{8, 23, 0x7f7fffff}, kBFloat16{8, 7, 0x7f7f}, kFloat16{5, 10, 0x7bff},
    kFp8{4, 3, 0x7e};

inline Minifloat minifloat(Dtype dtype) {
  return dtype == Dtype::float32 ? kFloat32 : dtype == Dtype::bfloat16 ? kBFloat16 : kFloat16;
}

}  // namespace attnmux::testing
