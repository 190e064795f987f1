// Adds to neon.h: BFDOT, which does two bfloat16 multiply-adds in each lane. The names are those of
// avx512bf16.h, which describes them.
#pragma once

#include "neon.h"

#define ATTNMUX_HAS_PAIR_DOT

namespace attnmux::ATTNMUX_ISA {

// This is not the intrinsic, because GCC 12 would encode a constant operand as float16.
inline Vec pair_dot(Vec a, Vec b, Vec c) {
  asm("bfdot %0.4s, %1.8h, %2.8h" : "+w"(c) : "w"(a), "w"(b));
  return c;
}

inline Shorts round_both(Vec a, Vec b) {
  return vreinterpretq_u16_bf16(vcvtq_high_bf16_f32(vcvtq_low_bf16_f32(a), b));
}

template <int kFirst>
inline Vec pair_up(Shorts a, Shorts b) {
  return vreinterpretq_f32_u16(kFirst == 0 ? vzip1q_u16(a, b) : vzip2q_u16(a, b));
}

inline void pair_up_by_fours(Shorts a, Shorts b, Vec& low, Vec& high) {
  low = pair_up<0>(a, b), high = pair_up<kLanes>(a, b);
}

template <int kRun>
inline Vec round_to_pairs(Vec a, Vec b) {
  const Shorts x = round_both(a, b);
  if constexpr (kRun == 1) return Vec(x);
  if constexpr (kRun == kLanes) return pair_up<0>(x, vextq_u16(x, x, kLanes));
  const uint8x16_t places{0, 1, 4, 5, 2, 3, 6, 7, 8, 9, 12, 13, 10, 11, 14, 15};
  return vreinterpretq_f32_u8(vqtbl1q_u8(vreinterpretq_u8_u16(x), places));
}

}  // namespace attnmux::ATTNMUX_ISA
