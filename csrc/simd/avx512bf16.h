// AVX-512 with vdpbf16ps, which does two bfloat16 multiply-adds in each lane.
#pragma once

#include "avx512.h"

#define ATTNMUX_HAS_PAIR_DOT

namespace attnmux::ATTNMUX_ISA {

// Each lane of a and b holds two bfloat16: c + a.low * b.low + a.high * b.high.
inline Vec pair_dot(Vec a, Vec b, Vec c) { return _mm512_dpbf16_ps(c, __m512bh(a), __m512bh(b)); }

typedef std::uint16_t Shorts __attribute__((vector_size(64)));

// Rounded to bfloat16: a's lanes, then b's.
inline Shorts round_both(Vec a, Vec b) { return Shorts(_mm512_cvtne2ps_pbh(b, a)); }

// Lane i pairs element kFirst + i of a with the same of b.
template <int kFirst>
inline Vec pair_up(Shorts a, Shorts b) {
  const Bits lanes = Bits{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15} + kFirst;
  return Vec(
      _mm512_permutex2var_epi16(__m512i(a), __m512i(lanes | (lanes + 32) << 16), __m512i(b)));
}

// Rounded to bfloat16 and paired, lane by lane.
inline Vec round_to_pairs(Vec low, Vec high) {
  const Bits lanes{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  const __m512i order = __m512i(lanes | (lanes + 16) << 16);
  return Vec(_mm512_permutexvar_epi16(order, __m512i(round_both(low, high))));
}

}  // namespace attnmux::ATTNMUX_ISA
