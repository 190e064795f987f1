// The primitives of generic.h for AVX2 with FMA and F16C, which has 16 registers of 8 floats.
#pragma once

#include <immintrin.h>

#include <cstdint>
#include <cstring>
#include <type_traits>

#define ATTNMUX_HAS_SIDE_BY_SIDE

namespace attnmux::ATTNMUX_ISA {

constexpr int kLanes = 8;
constexpr int kTileVectors = 3;
constexpr int kAccumulators = 8;
constexpr int kTaskKilobytes = 256;

typedef float Vec __attribute__((vector_size(32)));
typedef std::uint8_t Bytes __attribute__((vector_size(8)));
typedef std::uint16_t Halves __attribute__((vector_size(16)));
typedef std::uint16_t Shorts __attribute__((vector_size(32)));
typedef std::uint32_t Bits __attribute__((vector_size(32)));
typedef std::int32_t Ints __attribute__((vector_size(32)));

inline Vec splat(float x) { return _mm256_set1_ps(x); }
inline Vec multiply_add(Vec a, Vec b, Vec c) { return _mm256_fmadd_ps(a, b, c); }
inline Vec larger(Vec a, Vec b) { return _mm256_max_ps(a, b); }
inline Bits widen(Bytes b) { return Bits(_mm256_cvtepu8_epi32(_mm_loadu_si64(&b))); }
inline Bits widen(Halves h) { return Bits(_mm256_cvtepu16_epi32(__m128i(h))); }
inline Halves narrow(Bits x) {
  return Halves(_mm_packus_epi32(_mm256_castsi256_si128(__m256i(x)),
                                 _mm256_extracti128_si256(__m256i(x), 1)));
}
inline Vec from_float16(Halves h) { return _mm256_cvtph_ps(__m128i(h)); }
inline Halves to_float16(Vec v) { return Halves(_mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT)); }

template <class Byte>
inline Shorts widen_bytes(const void* from) {
  const __m128i bytes = _mm_loadu_si128(static_cast<const __m128i*>(from));
  return Shorts(std::is_signed_v<Byte> ? _mm256_cvtepi8_epi16(bytes) : _mm256_cvtepu8_epi16(bytes));
}

inline Ints short_dot(Bits a, Bits b, Ints c) {
  return c + Ints(_mm256_madd_epi16(__m256i(a), __m256i(b)));
}

template <int kCount>
inline Bits repeated(const void* from) {
  if constexpr (kCount == 16) {
    return Bits(_mm256_broadcastsi128_si256(_mm_loadu_si128(static_cast<const __m128i*>(from))));
  } else {
    std::conditional_t<kCount == 8, std::int64_t, std::int32_t> word;
    std::memcpy(&word, from, kCount);
    return Bits(kCount == 8 ? _mm256_set1_epi64x(word) : _mm256_set1_epi32(int(word)));
  }
}

inline Bits pick_before(const char* end, Bits places) {
  return Bits(_mm256_permutevar_ps(Vec(repeated<16>(end - 16)), __m256i(places)));
}

// This is vector.h's function. A byte shuffle stays within 128 bits, so each half first gets its
// part of both rows.
template <int kBytes>
inline Bits side_by_side(const char* a, const char* b) {
  const auto x = __m256d(repeated<8 * kBytes>(a)), y = __m256d(repeated<8 * kBytes>(b));
  const Bits lanes = kBytes == 2 ? Bits{0, 2, 4, 6, 0, 2, 4, 6} : Bits{0, 1, 2, 3, 4, 5, 6, 7};
  const Bits places = lanes * 0x01010101 + 0x09080100;
  return Bits(_mm256_shuffle_epi8(__m256i(_mm256_shuffle_pd(x, y, 0b1100)), __m256i(places)));
}

}  // namespace attnmux::ATTNMUX_ISA
