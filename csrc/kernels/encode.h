// Quantises a row. Every instruction set gives the bytes that src/attnmux/cache/formats.py does.
#pragma once

#include <cmath>

#include "formats.h"

namespace attnmux::ATTNMUX_ISA {

constexpr float kFp8Max = 448;

ALWAYS_INLINE Bytes to_fp8(Vec v) {
  const Bits x = Bits(absolute(v) > kFp8Max ? splat(kFp8Max) : absolute(v));
  const Bits normal = (x - ((127 - 7) << 23) + 0x7ffff + (x >> 20 & 1)) >> 20;
  // The last place of 2^14 is the step of e4m3's subnormals, so the addition rounds to them.
  const Bits subnormal = Bits(Vec(x) + 0x1p14f) - Bits(splat(0x1p14f));
  const Bits finite = x < Bits(splat(0x1p-6f)) ? subnormal : normal;
  return __builtin_convertvector((v == v ? finite : Bits{} + 0x7f) | (Bits(v) >> 24 & 0x80), Bytes);
}

inline void encode_fp8(const float* x, float scale, Row to) {
  for (Index d = 0; d < to.dim; d += kLanes) {
    const Bytes codes = to_fp8(load(x + d) / scale);
    if (to.stride == 1 && d + kLanes <= to.dim) {
      store(to.data + d, codes);
      continue;
    }
    for (Index i = 0; i < kLanes && d + i < to.dim; ++i) to.data[(d + i) * to.stride] = codes[i];
  }
}

inline float to_bfloat16(float x, bool away_from_zero) {
  if (!std::isfinite(x)) return NAN;
  x += 0.f;  // -0 becomes 0.
  const std::uint32_t bits = (load<std::uint32_t>(&x) + (away_from_zero ? 0xffff : 0)) & 0xffff0000;
  return load<float>(&bits);
}

template <class S>
void encode_ints(float* x, Index dim, char* row) {
  constexpr float kLevels = (1 << S::kBits) - 1;
  std::fill(x + dim, x + round_up(dim, kIntGroup), x[dim - 1]);
  char* scales = row + scales_start<S>(dim);
  for (const float* const end = x + dim; x < end; x += kIntGroup, row += S::kGroupBytes) {
    Vec high = load(x), negated_low = -high, poison{};
    for (Index d = 0; d < kIntGroup; d += kLanes) {
      high = larger(load(x + d), high);
      negated_low = larger(-load(x + d), negated_low);
      poison += load(x + d) * 0;  // This is NaN unless all are finite.
    }
    const float lowest = -largest_every<1>(negated_low)[0] + sum_of(poison);
    const float base = to_bfloat16(lowest, lowest < 0);
    const float step = to_bfloat16((largest_every<1>(high)[0] - base) / kLevels, true);
    for (Index d = 0; d < kIntGroup; d += kChunk) {
      Vec parts[2] = {load(x + d), load(x + d + kLanes)};
      deinterleave(parts[0], parts[1]);
      Bits codes[2];
      for (int i = 0; i < 2; ++i) {
        const Vec exact = step > 0 ? (parts[i] - base) / step : Vec{};
        // Adding 2^23 rounds to an integer and leaves it in the low bits.
        codes[i] = Bits((exact < kLevels ? exact : splat(kLevels)) + 0x1p23f) & 0xff;
      }
      using Packed = std::conditional_t<S::kBits == 8, Halves, Bytes>;
      store(row + d * S::kBits / 8,
            __builtin_convertvector(codes[0] | codes[1] << S::kBits, Packed));
    }
    store(scales, load<std::uint32_t>(&step) >> 16 | load<std::uint32_t>(&base));
    scales += 4;
  }
}

inline void encode_scaled(const float* x, const Pages& pages, char* row, char* exponents) {
  const ScaledRow shape = scaled_row(pages.format, pages.dim);
  for (Index g = 0, first = 0; first < shape.body; ++g, first += shape.group) {
    const Index count = std::min(shape.group, shape.body - first);
    Vec largest{};
    for (Index d = 0; d < count; d += kLanes) {
      const Vec magnitude = absolute(load(x + first + d));
      largest = larger(magnitude < INFINITY ? magnitude : Vec{}, largest);
    }
    const float needed = std::max(largest_every<1>(largest)[0] / kFp8Max, 1e-4f);
    const std::uint32_t scale = (load<std::uint32_t>(&needed) + 0x7fffff) & 0x7f800000;
    encode_fp8(x + first, load<float>(&scale), {row + first, count, 1});
    if (exponents) {
      exponents[g] = char(scale >> 23);
    } else {
      store(row + shape.body + 4 * g, scale);
    }
  }
  if (exponents) exponents[shape.groups()] = 0;
  for (Index d = 0; d < shape.tail; d += kLanes) {
    BFloat16::write(row + shape.tail_start + 2 * d, load(x + shape.body + d));
  }
}

inline void encode(Dtype dtype, Row from, const Pages& pages, Index page, Index place, Index head) {
  float x[kRowFloats];
  read_row(dtype, from, x);
  for (Index d = 0; pages.offset && d < from.dim; ++d) x[d] -= pages.offset[head * from.dim + d];
  char* const row = pages.at(page, place) + head * pages.head_stride;
  if (has_scaled_rows(pages.format)) {
    return encode_scaled(x, pages, row, pages.exponents_at(page, place));
  }
  with_codes(pages.format, [&](auto codes) {
    if constexpr (kIsInt<decltype(codes)>) {
      encode_ints<decltype(codes)>(x, from.dim, row);
    } else {
      encode_fp8(x, pages.scale_of(head), {row, from.dim, pages.dim_stride});
    }
  });
}

}  // namespace attnmux::ATTNMUX_ISA
