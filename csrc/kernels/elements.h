// Reading and writing float32, float16 and bfloat16, and how they become a multiply-add's operands.
#pragma once

#include <algorithm>
#include <type_traits>

#include "../simd/vector.h"
#include "../tensors.h"

namespace attnmux::ATTNMUX_ISA {

struct Float32 {
  using Stored = float;
  static Vec read(const void* from) { return load(from); }
  static void write(void* to, Vec v) { store(to, v); }
};

struct Float16 {
  using Stored = std::uint16_t;
  static Vec read(const void* from) { return from_float16(load<Halves>(from)); }
  static void write(void* to, Vec v) { store(to, to_float16(v)); }
};

struct BFloat16 {
  using Stored = std::uint16_t;
  static Vec read(const void* from) { return Vec(widen(load<Halves>(from)) << 16); }
  static void write(void* to, Vec v) {
    const Bits x = Bits(v), nearest_even = (x + 0x7fff + (x >> 16 & 1)) >> 16;
    store(to, narrow(v == v ? nearest_even : Bits{} + 0x7fc0));
  }
};

template <class Action>
ALWAYS_INLINE auto with_element(Dtype dtype, Action action) {
  if (dtype == Dtype::bfloat16) return action(BFloat16{});
  if (dtype == Dtype::float16) return action(Float16{});
  return action(Float32{});
}

template <class T>
constexpr Index kBytes = sizeof(typename T::Stored);

template <class T>
constexpr bool kIsBFloat16 = std::is_same_v<T, BFloat16>;

// An operand is 32 bits wide and is kept in a float. Usually it is one element, converted. Where
// the CPU multiplies bfloat16 itself, it is a pair of elements as they are stored (kPaired).
#ifdef ATTNMUX_HAS_PAIR_DOT
template <class T>
constexpr bool kPaired = kIsBFloat16<T>;
#else
template <class T>
constexpr bool kPaired = false;
// Without such instructions, these appear only in branches that `if constexpr` discards.
Vec pair_dot(Vec, Vec, Vec);
Shorts round_both(Vec, Vec);
template <int kFirst>
Vec pair_up(Shorts, Shorts);
template <int kRun>
Vec round_to_pairs(Vec, Vec);
void pair_up_by_fours(Shorts, Shorts, Vec&, Vec&);
#endif

// Reads as T does, but with one element to an operand on every CPU.
template <class T>
struct Unpaired : T {};

template <class T>
constexpr Index kPerOperand = kPaired<T> ? 2 : 1;

template <class T>
ALWAYS_INLINE Vec accumulate(Vec a, Vec b, Vec sum) {
  if constexpr (kPaired<T>) {
    return pair_dot(a, b, sum);
  } else {
    return multiply_add(a, b, sum);
  }
}

// Copies elements [first, first + count) of a row side by side, with zeros past its end.
// This and `scatter` are the slow paths, kept out of the unrolled loops that may need them.
template <class T>
[[gnu::noinline]] void gather(Row row, Index first, Index count, void* to) {
  const Index present = std::clamp<Index>(row.dim - first, 0, count);
  char* const bytes = static_cast<char*>(to);
  if (row.stride == kBytes<T> && present > 0) {
    std::memcpy(bytes, row.data + first * kBytes<T>, present * kBytes<T>);
  } else {
    for (Index i = 0; i < present; ++i) {
      std::memcpy(bytes + i * kBytes<T>, row.data + (first + i) * row.stride, kBytes<T>);
    }
  }
  std::memset(bytes + present * kBytes<T>, 0, (count - present) * kBytes<T>);
}

// Reads as many elements from `first` on as fill a V, unconverted, with zeros past the row's end.
template <class T, class V>
ALWAYS_INLINE V read_stored(const Row& row, Index first) {
  constexpr Index kCount = sizeof(V) / kBytes<T>;
  if (row.stride == kBytes<T> && first + kCount <= row.dim) {
    return load<V>(row.data + first * kBytes<T>);
  }
  V padded;
  gather<T>(row, first, kCount, &padded);
  return padded;
}

template <class T>
ALWAYS_INLINE Vec read_floats(const Row& row, Index first) {
  using Narrow = std::conditional_t<kBytes<T> == 2, Halves, Bytes>;
  const auto stored = read_stored<T, std::conditional_t<kBytes<T> == 4, Vec, Narrow>>(row, first);
  return T::read(&stored);
}

// Reads operands [first, first + kLanes) of a row.
template <class T>
ALWAYS_INLINE Vec read_operands(const Row& row, Index first) {
  if constexpr (kPaired<T>) {
    return read_stored<T, Vec>(row, 2 * first);
  } else {
    return read_floats<T>(row, first);
  }
}

// Reads operands that are known to be contiguous and inside the row.
template <class T>
ALWAYS_INLINE Vec direct_operands(const char* row, Index first) {
  if constexpr (kPaired<T>) {
    return load(row + first * sizeof(float));
  } else {
    return T::read(row + first * kBytes<T>);
  }
}

template <class T>
[[gnu::noinline]] void scatter(Row row, Index first, Vec v) {
  typename T::Stored stored[kLanes];
  T::write(stored, v);
  for (Index i = 0; i < kLanes && first + i < row.dim; ++i) {
    std::memcpy(row.data + (first + i) * row.stride, stored + i, kBytes<T>);
  }
}

// Stores elements [first, first + kLanes), or as many of them as the row has.
template <class T>
ALWAYS_INLINE void write_floats(const Row& row, Index first, Vec v) {
  if (row.stride == kBytes<T> && first + kLanes <= row.dim) {
    T::write(row.data + first * kBytes<T>, v);
  } else {
    scatter<T>(row, first, v);
  }
}

// How many of a row's first elements can be taken in whole steps, without the slow paths.
template <class T>
ALWAYS_INLINE Index direct_part(const Row& row, Index step = kLanes) {
  return row.stride == kBytes<T> ? row.dim & -step : 0;
}

// Copies a row's operands [0, count), with zeros past its end and up to a whole vector.
template <class T>
ALWAYS_INLINE void copy_operands(Row row, Index count, float* to) {
  const Index direct =
      std::min(count, direct_part<T>(row, kLanes * kPerOperand<T>) / kPerOperand<T>);
  Index d = 0;
  for (; d < direct; d += kLanes) store(to + d, direct_operands<T>(row.data, d));
  for (; d < count; d += kLanes) store(to + d, read_operands<T>(row, d));
}

// Reads a whole row as floats, with zeros up to a whole vector.
[[gnu::noinline]] inline void read_row(Dtype dtype, const Row& row, float* to) {
  with_element(dtype, [&](auto t) { copy_operands<Unpaired<decltype(t)>>(row, row.dim, to); });
}

[[gnu::noinline]] inline void write_row(Dtype dtype, const float* from, const Row& to,
                                        float factor = 1) {
  with_element(dtype, [&](auto t) {
    using T = decltype(t);
    const Row row = to;  // A copy stays in registers, as no store can alias it.
    const Vec times = splat(factor);
    Index d = 0;
    if constexpr (kPaired<T>) {
      for (const Index direct = direct_part<T>(row, 2 * kLanes); d < direct; d += 2 * kLanes) {
        store(row.data + d * kBytes<T>,
              round_both(load(from + d) * times, load(from + d + kLanes) * times));
      }
    }
    for (const Index direct = direct_part<T>(row); d < direct; d += kLanes) {
      T::write(row.data + d * kBytes<T>, load(from + d) * times);
    }
    for (; d < row.dim; d += kLanes) scatter<T>(row, d, load(from + d) * times);
  });
}

}  // namespace attnmux::ATTNMUX_ISA
