// The primitives of generic.h for AVX2 with FMA and F16C, which has 16 registers of 8 floats.
#pragma once

#include <immintrin.h>

#include <cstdint>

namespace attnmux::ATTNMUX_ISA {

constexpr int kLanes = 8;
constexpr int kTileVectors = 3;
constexpr int kAccumulators = 8;
constexpr int kTaskKilobytes = 256;

typedef float Vec __attribute__((vector_size(32)));
typedef std::uint8_t Bytes __attribute__((vector_size(8)));
typedef std::uint16_t Halves __attribute__((vector_size(16)));
typedef std::uint32_t Bits __attribute__((vector_size(32)));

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

}  // namespace attnmux::ATTNMUX_ISA
