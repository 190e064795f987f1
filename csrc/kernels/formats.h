// Reading each format that a cache stores, by whole rows or by chunks, which are two vectors.
#pragma once

#include "elements.h"

namespace attnmux::ATTNMUX_ISA {

constexpr Index kChunk = 2 * kLanes;
constexpr Index kRowFloats = round_up(kMaxHeadDim, kIntGroup);  // Room for any row, in chunks.
alignas(kCacheLine) inline constexpr char kZeroRow[kRowFloats * sizeof(float)]{};

// fp8 (e4m3) is read as float16, which has one more bit of exponent. Its values therefore come out
// 256 times too small, and callers multiply by kFactor.
struct Fp8 {
  using Stored = std::uint8_t;
  static constexpr float kFactor = 256;

  ALWAYS_INLINE static void read_chunk(const void* from, Vec (&to)[2]) {
    const Shorts h = widen_bytes<std::int8_t>(from) << 7 & 0xbf80;
    // Only NaN, which is all ones, carries into the exponent's top bit.
    Halves halves[2];
    store(halves, h | ((h + 0x80) & 0x4000));
    to[0] = from_float16(halves[0]), to[1] = from_float16(halves[1]);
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

// These types are read as a chunk's even channels and its odd ones, which a shift and a
// mask give more cheaply than widening does.
template <class S>
constexpr bool kEvenOdd = kIsBFloat16<S> || kIsInt<S>;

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

// Turns a group's integer codes into values: base + code * step.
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

// Reads channels [first, first + kChunk). For integer codes, `first` must be a multiple of kChunk.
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
    Fp8::read_chunk(row + first, to);
  } else if constexpr (kIsBFloat16<S>) {
    const Bits pairs = load<Bits>(row + first * kBytes<S>);
    to[0] = Vec(pairs << 16);
    to[1] = Vec(pairs & 0xffff0000);
  } else {
    to[0] = S::read(row + first * kBytes<S>);
    to[1] = S::read(row + (first + kLanes) * kBytes<S>);
  }
}

// Whether rows of this type can be multiplied as pairs of bfloat16.
template <class S>
constexpr bool kReadsAsPairs = kPaired<S>;

// Reads one chunk of two rows as bfloat16. Each row gets a vector, or with kPairedUp their channels
// are paired as `pair_up_by_fours` does.
template <bool kPairedUp, class S>
ALWAYS_INLINE void read_two_rows(S, const char* const* rows, Index first, Vec& one, Vec& other) {
  const Shorts a = load<Shorts>(rows[0] + first * kBytes<S>),
               b = load<Shorts>(rows[1] + first * kBytes<S>);
  if constexpr (kPairedUp) return pair_up_by_fours(a, b, one, other);
  one = Vec(a), other = Vec(b);
}

#ifdef ATTNMUX_HAS_BYTE_DOT
template <>
inline constexpr bool kReadsAsPairs<Fp8> = true;

// A table of the low and the high byte of each e4m3 magnitude as bfloat16.
struct Fp8Table {
  alignas(Vec) std::uint8_t bytes[2][128]{};

  constexpr Fp8Table() {
    for (int code = 1; code < 128; ++code) {
      int bits = code << 4, exponent = 112;  // 256 times too small, as above.
      for (; bits < 0x80; bits <<= 1) --exponent;
      bits = code == 127 ? 0x7fc0 : bits + (exponent << 7);
      bytes[0][code] = std::uint8_t(bits), bytes[1][code] = std::uint8_t(bits >> 8);
    }
  }
  ALWAYS_INLINE Bits of(Bits codes, int byte) const {
    return pick_bytes(load<Bits>(bytes[byte]), codes, load<Bits>(bytes[byte] + 64));
  }
};

template <bool kPairedUp>
ALWAYS_INLINE void read_two_rows(Fp8, const char* const* rows, Index first, Vec& one, Vec& other) {
  static constexpr Fp8Table kTable;
  // Takes bytes from the two rows in turn, one or eight at a time, to suit `join_bytes`.
  const Bits lanes = kLaneNumbers, runs = lanes / 4 * 8 + lanes % 2 * 4 + (lanes & 2) * 32;
  const Bits places = kPairedUp ? lanes * 0x02020202 + 0x41014000 : runs * 0x01010101 + 0x03020100;
  const Bits codes =
      pick_bytes(repeated<32>(rows[0] + first), places, repeated<32>(rows[1] + first));
  Shorts a, b;
  join_bytes(kTable.of(codes, 0), kTable.of(codes, 1) | (codes & 0x80808080), a, b);
  one = Vec(a), other = Vec(b);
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
    const Halves codes = read_stored<Fp8, Halves>(row, d);
    Vec parts[2];
    Fp8::read_chunk(&codes, parts);
    store(to + d, parts[0] * factor * scale);
    store(to + d + kLanes, parts[1] * factor * scale);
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

// Decodes a quantised row to floats, up to a whole chunk, without the cache's scale and offset.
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

// The type that a quantised row is decoded to, by the kernels that copy their keys before use.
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
