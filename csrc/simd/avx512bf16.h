// Adds to avx512.h: vdpbf16ps, which does two bfloat16 multiply-adds in each lane, and the integer
// products (VNNI) and byte shuffles (VBMI) that quantised caches are read with.
#pragma once

#define ATTNMUX_HAS_PAIR_DOT
#define ATTNMUX_HAS_BYTE_DOT
#define ATTNMUX_HAS_SIDE_BY_SIDE

#include "avx512.h"

namespace attnmux::ATTNMUX_ISA {

// Each lane of a and b holds two bfloat16. Gives c + a.low * b.low + a.high * b.high.
inline Vec pair_dot(Vec a, Vec b, Vec c) { return _mm512_dpbf16_ps(c, __m512bh(a), __m512bh(b)); }

constexpr Bits kLaneNumbers{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};

// Rounds a's lanes and then b's to bfloat16.
inline Shorts round_both(Vec a, Vec b) { return Shorts(_mm512_cvtne2ps_pbh(b, a)); }

// Lane i pairs element kFirst + i of a with the same of b.
template <int kFirst>
inline Vec pair_up(Shorts a, Shorts b) {
  const Bits lanes = kLaneNumbers + kFirst;
  return Vec(
      _mm512_permutex2var_epi16(__m512i(a), __m512i(lanes | (lanes + 32) << 16), __m512i(b)));
}

// Pairs them up more cheaply, in another order: `low` gets the first four of every eight elements.
inline void pair_up_by_fours(Shorts a, Shorts b, Vec& low, Vec& high) {
  low = Vec(_mm512_unpacklo_epi16(__m512i(a), __m512i(b)));
  high = Vec(_mm512_unpackhi_epi16(__m512i(a), __m512i(b)));
}

// Picks bytes by the low seven bits of each byte of `places`. Those from 64 up come from b.
inline Bits pick_bytes(Bits a, Bits places, Bits b) {
  return Bits(_mm512_permutex2var_epi8(__m512i(a), __m512i(places), __m512i(b)));
}

template <int kBytes>
inline Bits side_by_side(const char* a, const char* b) {
  const Bits places = kLaneNumbers * kBytes * 0x01010101 + 0x41400100;
  return pick_bytes(repeated<16 * kBytes>(a), places, repeated<16 * kBytes>(b));
}

// Joins bytes into 16 bits: `first` gets the first eight of every sixteen.
inline void join_bytes(Bits low, Bits high, Shorts& first, Shorts& second) {
  first = Shorts(_mm512_unpacklo_epi8(__m512i(low), __m512i(high)));
  second = Shorts(_mm512_unpackhi_epi8(__m512i(low), __m512i(high)));
}

// Each lane adds four products of an unsigned and a signed byte.
inline Ints byte_dot(Bits a, Bits b, Ints c) {
  return Ints(_mm512_dpbusd_epi32(__m512i(c), __m512i(a), __m512i(b)));
}

// Rounds the lanes of a and then b to bfloat16, and pairs each run of kRun lanes with the next.
template <int kRun>
inline Vec round_to_pairs(Vec a, Vec b) {
  const Bits low = kLaneNumbers + kLaneNumbers / kRun * kRun;
  return Vec(
      _mm512_permutexvar_epi16(__m512i(low | (low + kRun) << 16), __m512i(round_both(a, b))));
}

}  // namespace attnmux::ATTNMUX_ISA
