// The primitives of generic.h for AVX-512 F, BW, DQ and VL, which has 32 registers of 16 floats.
#pragma once

// GCC 12 warns about the vectors that its own intrinsics leave undefined on purpose.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop

#include <cstdint>
#include <cstring>
#include <type_traits>

#define ATTNMUX_HAS_TIMES_EXP2

namespace attnmux::ATTNMUX_ISA {

constexpr int kLanes = 16;
constexpr int kTileVectors = 4;
constexpr int kAccumulators = 16;
constexpr int kTaskKilobytes = 384;

typedef float Vec __attribute__((vector_size(64)));
typedef std::uint8_t Bytes __attribute__((vector_size(16)));
typedef std::uint16_t Halves __attribute__((vector_size(32)));
typedef std::uint16_t Shorts __attribute__((vector_size(64)));
typedef std::uint32_t Bits __attribute__((vector_size(64)));
typedef std::int32_t Ints __attribute__((vector_size(64)));

inline Vec splat(float x) { return _mm512_set1_ps(x); }
inline Vec multiply_add(Vec a, Vec b, Vec c) { return _mm512_fmadd_ps(a, b, c); }
inline Vec larger(Vec a, Vec b) { return _mm512_max_ps(a, b); }
inline Vec nearest_whole(Vec x) { return _mm512_roundscale_ps(x, _MM_FROUND_NO_EXC); }
// Gives x * 2^whole. That is 0 where `whole` is -inf, even if x is NaN.
inline Vec times_exp2(Vec x, Vec whole) { return _mm512_scalef_ps(x, whole); }
inline Bits widen(Bytes b) { return Bits(_mm512_cvtepu8_epi32(__m128i(b))); }
inline Bits widen(Halves h) { return Bits(_mm512_cvtepu16_epi32(__m256i(h))); }
inline Halves narrow(Bits x) { return __builtin_convertvector(x, Halves); }
inline Vec from_float16(Halves h) { return _mm512_cvtph_ps(__m256i(h)); }
inline Halves to_float16(Vec v) { return Halves(_mm512_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT)); }

template <class Byte>
inline Shorts widen_bytes(const void* from) {
  const __m256i bytes = _mm256_loadu_si256(static_cast<const __m256i*>(from));
  return Shorts(std::is_signed_v<Byte> ? _mm512_cvtepi8_epi16(bytes) : _mm512_cvtepu8_epi16(bytes));
}

inline Ints short_dot(Bits a, Bits b, Ints c) {
#ifdef ATTNMUX_HAS_BYTE_DOT
  return Ints(_mm512_dpwssd_epi32(__m512i(c), __m512i(a), __m512i(b)));
#else
  return c + Ints(_mm512_madd_epi16(__m512i(a), __m512i(b)));
#endif
}

template <int kCount>
inline Bits repeated(const void* from) {
  if constexpr (kCount == 32) {
    return Bits(_mm512_broadcast_i64x4(_mm256_loadu_si256(static_cast<const __m256i*>(from))));
  } else if constexpr (kCount == 16) {
    return Bits(_mm512_broadcast_i32x4(_mm_loadu_si128(static_cast<const __m128i*>(from))));
  } else {
    std::conditional_t<kCount == 8, std::int64_t, std::int32_t> word;
    std::memcpy(&word, from, kCount);
    return Bits(kCount == 8 ? _mm512_set1_epi64(word) : _mm512_set1_epi32(int(word)));
  }
}

inline Bits pick_before(const char* end, Bits places) {
  return Bits(_mm512_permutevar_ps(Vec(repeated<16>(end - 16)), __m512i(places)));
}

}  // namespace attnmux::ATTNMUX_ISA
