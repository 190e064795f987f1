// The vector type and its primitives for any CPU: the compiler maps 128-bit vectors to what the
// target has. Every other instruction set's file defines the same names.
#pragma once

#include <cstdint>
#include <cstring>

#ifdef __SSE2__
#include <emmintrin.h>
#endif

namespace attnmux::ATTNMUX_ISA {

constexpr int kLanes = 4;
constexpr int kTileVectors = 3;      // A register tile (tile.h) is this many vectors by four.
constexpr int kAccumulators = 8;     // So many independent sums keep the multipliers busy.
constexpr int kTaskKilobytes = 256;  // A wide task's queries and sums take this much of L2.

typedef float Vec __attribute__((vector_size(16)));
typedef std::uint8_t Bytes __attribute__((vector_size(4)));
typedef std::uint16_t Halves __attribute__((vector_size(8)));
typedef std::uint16_t Shorts __attribute__((vector_size(16)));
typedef std::uint32_t Bits __attribute__((vector_size(16)));
typedef std::int32_t Ints __attribute__((vector_size(16)));

inline Vec splat(float x) { return Vec{x, x, x, x}; }
inline Vec multiply_add(Vec a, Vec b, Vec c) { return a * b + c; }
// Gives b where either is NaN.
inline Vec larger(Vec a, Vec b) { return a > b ? a : b; }
inline Bits widen(Bytes b) { return __builtin_convertvector(b, Bits); }
inline Bits widen(Halves h) { return __builtin_convertvector(h, Bits); }
// Each lane's value must fit in 16 bits.
inline Halves narrow(Bits x) { return __builtin_convertvector(x, Halves); }

// Loads a byte for each 16 bits, with zeros or with its sign in the high half.
template <class Byte>
inline Shorts widen_bytes(const void* from) {
  typedef Byte Narrow __attribute__((vector_size(sizeof(Halves))));
  Narrow bytes;
  std::memcpy(&bytes, from, sizeof bytes);
  return __builtin_convertvector(bytes, Shorts);
}

// Each lane adds two products of signed 16-bit integers.
inline Ints short_dot(Bits a, Bits b, Ints c) {
#ifdef __SSE2__
  return c + Ints(_mm_madd_epi16(__m128i(a), __m128i(b)));
#else
  return c + (Ints(a << 16) >> 16) * (Ints(b << 16) >> 16) + (Ints(a) >> 16) * (Ints(b) >> 16);
#endif
}

inline Vec from_float16(Halves h) {
  const Bits x = widen(h), magnitude = x & 0x7fff;
  const Bits normal = (magnitude << 13) + ((127 - 15) << 23);
  const Bits subnormal = Bits(__builtin_convertvector(magnitude, Vec) * 0x1p-24f);
  const Bits finite = magnitude < 0x400 ? subnormal : normal;
  return Vec((magnitude >= 0x7c00 ? normal | 0x7f800000 : finite) | (x & 0x8000) << 16);
}

inline Halves to_float16(Vec v) {
  const Bits x = Bits(v), magnitude = x & 0x7fffffff;
  const Bits normal = (magnitude - ((127 - 15) << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
  // The last place of 0.5f is the step of float16's subnormals, so the addition rounds to them.
  const Bits subnormal = Bits(Vec(magnitude) + 0.5f) - Bits(splat(0.5f));
  Bits h = magnitude < Bits(splat(0x1p-14f)) ? subnormal : normal;
  h = magnitude >= Bits(splat(0x1p16f)) ? Bits{} + 0x7c00 : h;
  h = magnitude > 0x7f800000 ? Bits{} + 0x7e00 : h;
  return __builtin_convertvector(h | (x >> 16 & 0x8000), Halves);
}

}  // namespace attnmux::ATTNMUX_ISA

#include "four_lanes.h"  // It needs the types above.
