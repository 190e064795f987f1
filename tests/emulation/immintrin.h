// The AVX-512 intrinsics that csrc/simd uses, lane by lane, so that a CPU with only AVX2 can test
// the 16-lane kernels. It shadows the compiler's header in builds with ATTNMUX_EMULATE_AVX512.
#pragma once
#pragma GCC system_header

#include_next <immintrin.h>

#include <cmath>
#include <cstdint>
#include <cstring>

namespace emulated {

typedef float Floats __attribute__((vector_size(64)));
typedef std::uint32_t Words __attribute__((vector_size(64)));
typedef std::uint8_t Bytes __attribute__((vector_size(16)));
typedef std::uint16_t Halves __attribute__((vector_size(32)));
typedef std::uint8_t Octets __attribute__((vector_size(64)));
typedef std::uint16_t Shorts __attribute__((vector_size(64)));

// Not inlined, which keeps the unrolled kernels quick to compile.
template <class V, class Lane>
[[gnu::noinline]] V each_lane(Lane lane) {
  V result{};
  for (int i = 0; i < int(sizeof result / sizeof result[0]); ++i) result[i] = lane(i);
  return result;
}

inline float flushed(float x) { return std::fpclassify(x) == FP_SUBNORMAL ? 0 * x : x; }

inline float from_bfloat16(std::uint32_t high_bits) {
  float x;
  std::memcpy(&x, &high_bits, sizeof x);
  return flushed(x);
}

inline Floats set1(float x) {
  return each_lane<Floats>([&](int) { return x; });
}
inline Floats fmadd(Floats a, Floats b, Floats c) {
  return each_lane<Floats>([&](int i) { return std::fma(a[i], b[i], c[i]); });
}
inline Floats max(Floats a, Floats b) {
  return each_lane<Floats>([&](int i) { return a[i] > b[i] ? a[i] : b[i]; });
}
inline Floats roundscale(Floats x, int) {
  return each_lane<Floats>([&](int i) { return std::nearbyint(x[i]); });
}
inline Floats scalef(Floats x, Floats n) {
  return each_lane<Floats>(
      [&](int i) { return n[i] == -INFINITY ? 0 : x[i] * std::exp2(std::floor(n[i])); });
}
inline Words widen(__m128i b) { return __builtin_convertvector(Bytes(b), Words); }
inline Words widen(__m256i h) { return __builtin_convertvector(Halves(h), Words); }
inline Floats from_float16(__m256i h) {
  return each_lane<Floats>([&](int i) { return _cvtsh_ss(Halves(h)[i]); });
}
inline Halves to_float16(Floats v, int) {
  return each_lane<Halves>([&](int i) { return _cvtss_sh(v[i], _MM_FROUND_TO_NEAREST_INT); });
}
inline Floats dpbf16(Floats c, __m512bh a, __m512bh b) {
  return each_lane<Floats>([&](int i) {
    const std::uint32_t x = Words(a)[i], y = Words(b)[i];
    const float high = std::fma(from_bfloat16(x & 0xffff0000), from_bfloat16(y & 0xffff0000), c[i]);
    return flushed(std::fma(from_bfloat16(x << 16), from_bfloat16(y << 16), flushed(high)));
  });
}
inline Shorts round_both(Floats high, Floats low) {
  return each_lane<Shorts>([&](int i) {
    const float x = flushed(i < 16 ? low[i] : high[i - 16]);
    std::uint32_t bits;
    std::memcpy(&bits, &x, sizeof x);
    return x == x ? (bits + 0x7fff + (bits >> 16 & 1)) >> 16 : bits >> 16 | 0x40;
  });
}
inline Shorts permute(__m512i a, __m512i order, __m512i b) {
  return each_lane<Shorts>(
      [&](int i) { return Shorts(Shorts(order)[i] & 32 ? b : a)[Shorts(order)[i] & 31]; });
}
inline Octets pick_bytes(__m512i a, __m512i order, __m512i b) {
  return each_lane<Octets>(
      [&](int i) { return Octets(Octets(order)[i] & 64 ? b : a)[Octets(order)[i] & 63]; });
}
inline Floats pick_in_fours(Floats x, __m512i order) {
  return Floats(each_lane<Words>([&](int i) { return Words(x)[i / 4 * 4 + Words(order)[i] % 4]; }));
}
template <class Part>
Octets repeated(Part part) {
  return each_lane<Octets>(
      [&](int i) { return reinterpret_cast<const std::uint8_t*>(&part)[i % sizeof part]; });
}
inline Octets unpack_bytes(__m512i a, __m512i b, int first) {
  return each_lane<Octets>(
      [&](int i) { return Octets(i % 2 ? b : a)[i / 16 * 16 + first + i % 16 / 2]; });
}
inline Shorts unpack(__m512i a, __m512i b, int first) {
  return each_lane<Shorts>(
      [&](int i) { return Shorts(i % 2 ? b : a)[i / 8 * 8 + first + i % 8 / 2]; });
}
inline Words byte_dot(__m512i c, __m512i a, __m512i b) {
  const auto product = [&](int i) { return Octets(a)[i] * std::int8_t(Octets(b)[i]); };
  return each_lane<Words>([&](int i) {
    return Words(c)[i] + product(4 * i) + product(4 * i + 1) + product(4 * i + 2) +
           product(4 * i + 3);
  });
}
inline Words short_dot(__m512i c, __m512i a, __m512i b) {
  const auto product = [&](int i) {
    return std::int16_t(Shorts(a)[i]) * std::int16_t(Shorts(b)[i]);
  };
  return each_lane<Words>([&](int i) { return Words(c)[i] + product(2 * i) + product(2 * i + 1); });
}
template <class Byte>
Shorts widen_bytes(__m256i b) {
  return each_lane<Shorts>([&](int i) { return reinterpret_cast<const Byte*>(&b)[i]; });
}

}  // namespace emulated

#undef _mm512_cvtps_ph
#undef _mm512_roundscale_ps
#define _mm512_set1_ps emulated::set1
#define _mm512_fmadd_ps emulated::fmadd
#define _mm512_max_ps emulated::max
#define _mm512_cvtepu8_epi32 emulated::widen
#define _mm512_cvtepu16_epi32 emulated::widen
#define _mm512_cvtph_ps emulated::from_float16
#define _mm512_cvtps_ph emulated::to_float16
#define _mm512_dpbf16_ps emulated::dpbf16
#define _mm512_roundscale_ps emulated::roundscale
#define _mm512_scalef_ps emulated::scalef
#define _mm512_cvtne2ps_pbh emulated::round_both
#define _mm512_permutex2var_epi16 emulated::permute
#define _mm512_permutexvar_epi16(order, a) emulated::permute(a, order, a)
#define _mm512_permutex2var_epi8 emulated::pick_bytes
#define _mm512_permutevar_ps emulated::pick_in_fours
#define _mm512_broadcast_i64x4 emulated::repeated
#define _mm512_broadcast_i32x4 emulated::repeated
#define _mm512_set1_epi64 emulated::repeated<std::int64_t>
#define _mm512_set1_epi32 emulated::repeated<std::int32_t>
#define _mm512_unpacklo_epi8(a, b) emulated::unpack_bytes(a, b, 0)
#define _mm512_unpackhi_epi8(a, b) emulated::unpack_bytes(a, b, 8)
#define _mm512_unpacklo_epi16(a, b) emulated::unpack(a, b, 0)
#define _mm512_unpackhi_epi16(a, b) emulated::unpack(a, b, 4)
#define _mm512_dpbusd_epi32 emulated::byte_dot
#define _mm512_cvtepi8_epi16 emulated::widen_bytes<std::int8_t>
#define _mm512_cvtepu8_epi16 emulated::widen_bytes<std::uint8_t>
#define _mm512_madd_epi16(a, b) emulated::short_dot(__m512i{}, a, b)
#define _mm512_dpwssd_epi32 emulated::short_dot
