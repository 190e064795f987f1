// The primitives of generic.h for AArch64's NEON, which has 32 registers of 4 floats.
#pragma once

#include <arm_neon.h>

#include <cstdint>
#include <cstring>
#include <type_traits>

namespace attnmux::ATTNMUX_ISA {

constexpr int kLanes = 4;
constexpr int kTileVectors = 4;
constexpr int kAccumulators = 16;
constexpr int kTaskKilobytes = 256;

typedef float Vec __attribute__((vector_size(16)));
typedef std::uint8_t Bytes __attribute__((vector_size(4)));
typedef std::uint16_t Halves __attribute__((vector_size(8)));
typedef std::uint16_t Shorts __attribute__((vector_size(16)));
typedef std::uint32_t Bits __attribute__((vector_size(16)));
typedef std::int32_t Ints __attribute__((vector_size(16)));

inline Vec splat(float x) { return vdupq_n_f32(x); }
inline Vec multiply_add(Vec a, Vec b, Vec c) { return vfmaq_f32(c, a, b); }
// Neither vmaxq nor vmaxnmq gives b where either is NaN.
inline Vec larger(Vec a, Vec b) { return vbslq_f32(vcgtq_f32(a, b), a, b); }
inline Bits widen(Halves h) { return vmovl_u16(h); }
inline Bits widen(Bytes b) { return widen(vget_low_u16(vmovl_u8(vcreate_u8(std::uint32_t(b))))); }
inline Halves narrow(Bits x) { return vmovn_u32(x); }
inline Vec from_float16(Halves h) { return vcvt_f32_f16(vreinterpret_f16_u16(h)); }
inline Halves to_float16(Vec v) { return vreinterpret_u16_f16(vcvt_f16_f32(v)); }

template <class Byte>
inline Shorts widen_bytes(const void* from) {
  const uint8x8_t bytes = vld1_u8(static_cast<const std::uint8_t*>(from));
  return std::is_signed_v<Byte> ? Shorts(vmovl_s8(vreinterpret_s8_u8(bytes)))
                                : Shorts(vmovl_u8(bytes));
}

inline Ints short_dot(Bits a, Bits b, Ints c) {
  const int16x8_t x = vreinterpretq_s16_u32(a), y = vreinterpretq_s16_u32(b);
  return vaddq_s32(c,
                   vpaddq_s32(vmull_s16(vget_low_s16(x), vget_low_s16(y)), vmull_high_s16(x, y)));
}

}  // namespace attnmux::ATTNMUX_ISA

#include "four_lanes.h"  // It needs the types above.
