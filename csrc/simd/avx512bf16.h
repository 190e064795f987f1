// AVX-512 with vdpbf16ps, which does two bfloat16 multiply-adds in each lane.
#pragma once

#include "avx512.h"

#define ATTNMUX_HAS_PAIR_DOT

namespace attnmux::ATTNMUX_ISA {

// Each lane of a and b holds two bfloat16: c + a.low * b.low + a.high * b.high.
inline Vec pair_dot(Vec a, Vec b, Vec c) { return _mm512_dpbf16_ps(c, __m512bh(a), __m512bh(b)); }

typedef std::uint16_t Shorts __attribute__((vector_size(64)));

constexpr Bits kLaneNumbers{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};

// Rounded to bfloat16: a's lanes, then b's.
inline Shorts round_both(Vec a, Vec b) { return Shorts(_mm512_cvtne2ps_pbh(b, a)); }

// Lane i pairs element kFirst + i of a with the same of b.
template <int kFirst>
inline Vec pair_up(Shorts a, Shorts b) {
  const Bits lanes = kLaneNumbers + kFirst;
  return Vec(
      _mm512_permutex2var_epi16(__m512i(a), __m512i(lanes | (lanes + 32) << 16), __m512i(b)));
}

// The same in another order, more cheaply: `low` gets the first four of every eight elements.
inline void pair_up_by_fours(Shorts a, Shorts b, Vec& low, Vec& high) {
  low = Vec(_mm512_unpacklo_epi16(__m512i(a), __m512i(b)));
  high = Vec(_mm512_unpackhi_epi16(__m512i(a), __m512i(b)));
}

// By the low five bits of each index.
inline Shorts look_up(Shorts table, Shorts indices) {
  return Shorts(_mm512_permutexvar_epi16(__m512i(indices), __m512i(table)));
}

// The same, but `otherwise` where `x` has any of `bits`.
inline Shorts look_up_unless(Shorts x, std::uint16_t bits, Shorts otherwise, Shorts table,
                             Shorts indices) {
  const __mmask32 none = _mm512_testn_epi16_mask(__m512i(x), __m512i(Shorts{} + bits));
  return Shorts(
      _mm512_mask_permutexvar_epi16(__m512i(otherwise), none, __m512i(indices), __m512i(table)));
}

// Both must be below 2^15.
inline Bits short_product(Bits x, std::uint32_t factor) {
  return Bits(_mm512_madd_epi16(__m512i(x), __m512i(Bits{} + factor)));
}

// 32 bytes, with their signs.
inline Shorts widen_signed(const void* from) {
  return Shorts(_mm512_cvtepi8_epi16(_mm256_loadu_si256(static_cast<const __m256i*>(from))));
}

// The lanes of a and then b, rounded to bfloat16, with each run of kRun lanes paired with the next.
template <int kRun>
inline Vec round_to_pairs(Vec a, Vec b) {
  const Bits low = kLaneNumbers + kLaneNumbers / kRun * kRun;
  return Vec(look_up(round_both(a, b), Shorts(low | (low + kRun) << 16)));
}

}  // namespace attnmux::ATTNMUX_ISA
