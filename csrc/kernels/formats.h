// Reading what a cache stores, a chunk of two vectors at a time or a whole row.
#pragma once

#include "elements.h"

namespace attnmux::ATTNMUX_ISA {

constexpr Index kChunk = 2 * kLanes;
constexpr Index kRowFloats = round_up(kMaxHeadDim, kIntGroup);  // Room for any row, in chunks.
alignas(kCacheLine) inline constexpr char kZeroRow[kRowFloats * sizeof(float)]{};

// e4m3 has float16's layout with one exponent bit less, so its values come out 256 times too small.
struct Fp8 {
  using Stored = std::uint8_t;
  static constexpr float kFactor = 256;

  ALWAYS_INLINE static Vec from_high_bytes(Halves bytes) {
    typedef std::int16_t Signed __attribute__((vector_size(sizeof(Halves))));
    const Halves h = Halves(Signed(bytes) >> 1) & 0xbf80;
    // Only NaN, which is all ones, carries into the exponent's top bit.
    return from_float16(h | ((h + 0x80) & 0x4000));
  }
};

template <int kBitsOfCode>
struct IntCodes {
  using Stored = std::uint8_t;
  static constexpr int kBits = kBitsOfCode;
  static constexpr Index kGroupBytes = kIntGroup * kBits / 8;
};

template <class S>
constexpr bool kIsFp8 = std::is_same_v<S, Fp8>;
template <class S>
constexpr bool kIsInt = std::is_same_v<S, IntCodes<8>> || std::is_same_v<S, IntCodes<4>>;

// Narrow elements come as a chunk's even and odd channels, which a shift and a mask give more
// cheaply than widening does.
template <class S>
constexpr bool kEvenOdd = kIsBFloat16<S> || kIsFp8<S> || kIsInt<S>;

template <class Action>
auto with_codes(Format format, Action action) {
  if (format == Format::int8) return action(IntCodes<8>{});
  if (format == Format::int4) return action(IntCodes<4>{});
  return action(Fp8{});
}

// Where the steps and bases of a row of integer codes begin.
template <class S>
constexpr Index scales_start(Index dim) {
  if constexpr (kIsInt<S>) return ceil_div(dim, kIntGroup) * S::kGroupBytes;
  return 0;
}

struct Levels {
  Vec step, base;

  ALWAYS_INLINE static Vec pair(const char* row, Index first, Index scales) {
    return splat(load<float>(row + scales + std::size_t(first) / kIntGroup * 4));
  }
  ALWAYS_INLINE explicit Levels(Vec pair)
      : step(Vec(Bits(pair) << 16)), base(Vec(Bits(pair) & 0xffff0000)) {}
  ALWAYS_INLINE Vec of(Bits codes) const {
    return multiply_add(__builtin_convertvector(Ints(codes), Vec), step, base);
  }
};

// Channels [first, first + kChunk). Integer codes start at whole chunks only.
template <class S>
ALWAYS_INLINE void read_chunk(const char* row, Index first, [[maybe_unused]] Index scales,
                              Vec (&to)[2]) {
  if constexpr (kIsInt<S>) {
    using Packed = std::conditional_t<S::kBits == 8, Halves, Bytes>;
    const Bits codes = widen(load<Packed>(row + std::size_t(first) * S::kBits / 8));
    const Levels levels(Levels::pair(row, first, scales));
    to[0] = levels.of(codes & ((1 << S::kBits) - 1));
    to[1] = levels.of(codes >> S::kBits);
  } else if constexpr (kIsFp8<S>) {
    const Halves pairs = load<Halves>(row + first);
    to[0] = Fp8::from_high_bytes(pairs << 8);
    to[1] = Fp8::from_high_bytes(pairs);
  } else if constexpr (kIsBFloat16<S>) {
    const Bits pairs = load<Bits>(row + first * kBytes<S>);
    to[0] = Vec(pairs << 16);
    to[1] = Vec(pairs & 0xffff0000);
  } else {
    to[0] = S::read(row + first * kBytes<S>);
    to[1] = S::read(row + (first + kLanes) * kBytes<S>);
  }
}

// The same channels in their order, as bfloat16.
#ifndef ATTNMUX_HAS_PAIR_DOT
template <class S>
Shorts read_shorts(const char*, Index, Index);
#else
template <class S>
ALWAYS_INLINE Shorts read_shorts(const char* row, Index first, [[maybe_unused]] Index scales) {
  if constexpr (std::is_same_v<S, IntCodes<8>>) {
    const Levels levels(Levels::pair(row, first, scales));
    return round_both(levels.of(widen(load<Bytes>(row + first))),
                      levels.of(widen(load<Bytes>(row + first + kLanes))));
  } else if constexpr (kIsInt<S>) {
    // A step and its base are a pair, so one product with (code, 1) gives all sixteen levels.
    const Bits all_codes =
        Bits(__builtin_convertvector(Ints(kLaneNumbers), Vec)) >> 16 | 0x3f800000;
    const Vec table = pair_dot(Levels::pair(row, first, scales), Vec(all_codes), Vec{});
    const Bits bytes = widen(load<Bytes>(row + std::size_t(first) / 2));
    return look_up(round_both(table, table), Shorts(short_product(bytes, 0x1001)));
  } else if constexpr (kIsFp8<S>) {
    // Moving the bits is right for all but zero, the subnormals and NaN, whose codes adjoin.
    constexpr Shorts kLowest{0,      0x3700, 0x3780, 0x37c0, 0x3800, 0x3820, 0x3840, 0x3860,
                             0x3880, 0x3890, 0x38a0, 0x38b0, 0x38c0, 0x38d0, 0x38e0, 0,
                             0,      0,      0,      0,      0,      0,      0,      0,
                             0,      0,      0,      0,      0,      0,      0,      0x7fc0};
    const Shorts codes = widen_signed(row + first), moved = (codes << 4 & 0x07f0) | 0x3800;
    return look_up_unless(codes + 1, 0x70, moved, kLowest, codes) | (codes & 0x8000);
  } else {
    return load<Shorts>(row + first * kBytes<S>);
  }
}
#endif

ALWAYS_INLINE void store_in_order(float* to, Vec even, Vec odd) {
  interleave(even, odd);
  store(to, even);
  store(to + kLanes, odd);
}

inline void decode_fp8(Row row, float scale, float* to) {
  const Vec factor = splat(Fp8::kFactor);
  for (Index d = 0; d < row.dim; d += kChunk) {
    const Halves pairs = read_stored<Fp8, Halves>(row, d);
    store_in_order(to + d, Fp8::from_high_bytes(pairs << 8) * factor * scale,
                   Fp8::from_high_bytes(pairs) * factor * scale);
  }
}

inline void decode_scaled(const Pages& pages, char* row, const char* exponents, float* to) {
  const ScaledRow shape = scaled_row(pages.format, pages.dim);
  for (Index g = 0, first = 0; first < shape.body; ++g, first += shape.group) {
    const std::uint32_t bits = exponents ? std::uint32_t(std::uint8_t(exponents[g])) << 23
                                         : load<std::uint32_t>(row + shape.body + 4 * g);
    decode_fp8({row + first, std::min(shape.group, shape.body - first), 1}, load<float>(&bits),
               to + first);
  }
  for (Index d = 0; d < shape.tail; d += kLanes) {
    store(to + shape.body + d, BFloat16::read(row + shape.tail_start + 2 * d));
  }
}

// A quantised row as floats, up to a whole chunk, without the cache's own scale and offset.
[[gnu::noinline]] inline void decode(const Pages& pages, char* row, const char* exponents,
                                     float* to) {
  if (has_scaled_rows(pages.format)) return decode_scaled(pages, row, exponents, to);
  with_codes(pages.format, [&](auto codes) {
    using S = decltype(codes);
    if constexpr (kIsInt<S>) {
      for (Index c = 0, scales = scales_start<S>(pages.dim); c * kChunk < pages.dim; ++c) {
        Vec parts[2];
        read_chunk<S>(row, c * kChunk, scales, parts);
        store_in_order(to + c * kChunk, parts[0], parts[1]);
      }
    } else {
      decode_fp8({row, pages.dim, pages.dim_stride}, 1, to);
    }
  });
}

// What the kernels that stage their keys read in place of a quantised row.
template <class T>
using Decoded = std::conditional_t<kPaired<T>, BFloat16, Float32>;

template <class T>
Row decoded(const Pages& pages, char* row, const char* exponents, float* buffer) {
  decode(pages, row, exponents, buffer);
  char* const bytes = reinterpret_cast<char*>(buffer);
  if constexpr (kPaired<T>) {
    for (Index d = 0; d < pages.dim; d += kChunk) {
      store(bytes + 2 * d, round_both(load(buffer + d), load(buffer + d + kLanes)));
    }
  }
  return {bytes, pages.dim, kBytes<Decoded<T>>};
}

}  // namespace attnmux::ATTNMUX_ISA
