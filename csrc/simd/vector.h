// Vector operations that read the same for every instruction set. The build names the set:
// ATTNMUX_ISA is its namespace and ATTNMUX_ISA_HEADER its file. generic.h describes the contents.
#pragma once

#include <cstring>
#include <type_traits>
#include <utility>

#include ATTNMUX_ISA_HEADER

// Register tiles are arrays, which stay in registers only if every loop over them is unrolled.
#define UNROLL _Pragma("GCC unroll 16")
#define NO_UNROLL _Pragma("GCC unroll 1")
#define ALWAYS_INLINE [[gnu::always_inline]] inline
#define INLINE_LAMBDA __attribute__((always_inline))

namespace attnmux::ATTNMUX_ISA {

template <class V = Vec>
ALWAYS_INLINE V load(const void* from) {
  V v;
  std::memcpy(&v, from, sizeof v);
  return v;
}

template <class V>
ALWAYS_INLINE void store(void* to, V v) {
  std::memcpy(to, &v, sizeof v);
}

#ifndef ATTNMUX_HAS_SIDE_BY_SIDE
// Lane i begins with the i-th kBytes bytes of a, and its high half with those of b.
template <int kBytes>
ALWAYS_INLINE Bits side_by_side(const char* a, const char* b) {
  using Run = std::conditional_t<kBytes == 2, Halves, Bytes>;
  return widen(load<Run>(a)) | widen(load<Run>(b)) << 16;
}
#endif

ALWAYS_INLINE Vec absolute(Vec x) { return Vec(Bits(x) & 0x7fffffff); }

ALWAYS_INLINE Ints lane_numbers() {
  Ints numbers{};
  UNROLL for (int i = 0; i < kLanes; ++i) numbers[i] = i;
  return numbers;
}

ALWAYS_INLINE bool any_of(Ints flags) {
  std::uint64_t words[kLanes / 2], any = 0;
  store(words, flags);
  UNROLL for (const std::uint64_t word : words) any |= word;
  return any != 0;
}

// Picks lanes by their numbers. Numbers from kLanes up are those of b's lanes.
template <int... kIndices>
ALWAYS_INLINE Vec shuffle(Vec a, Vec b) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, kIndices...);
#else
  return __builtin_shuffle(a, b, Ints{kIndices...});
#endif
}

template <int kStep, int... i>
ALWAYS_INLINE void exchange(Vec& a, Vec& b, std::integer_sequence<int, i...>) {
  const Vec low = shuffle<(i & kStep ? kLanes + i - kStep : i)...>(a, b);
  b = shuffle<(i & kStep ? kLanes + i : i + kStep)...>(a, b);
  a = low;
}

// Swaps the odd runs of kStep lanes in a with the even runs in b: one stage of a transpose.
template <int kStep>
ALWAYS_INLINE void exchange(Vec& a, Vec& b) {
  exchange<kStep>(a, b, std::make_integer_sequence<int, kLanes>());
}

// Takes lanes from a and b in turn: the first half goes to a, the second to b.
template <int kStep = kLanes / 2>
ALWAYS_INLINE void interleave(Vec& a, Vec& b) {
  if constexpr (kStep > 1) interleave<kStep / 2>(a, b);
  exchange<kStep>(a, b);
}

// The reverse: the even lanes of both go to a, the odd ones to b.
template <int kStep = kLanes / 2>
ALWAYS_INLINE void deinterleave(Vec& a, Vec& b) {
  exchange<kStep>(a, b);
  if constexpr (kStep > 1) deinterleave<kStep / 2>(a, b);
}

template <int kStep = 1>
ALWAYS_INLINE void transpose(Vec (&v)[kLanes]) {
  UNROLL for (int i = 0; i < kLanes; ++i) {
    if (!(i & kStep)) exchange<kStep>(v[i], v[i | kStep]);
  }
  if constexpr (2 * kStep < kLanes) transpose<2 * kStep>(v);
}

// Adds neighbouring runs of kRun lanes. Within every kSpan lanes, a's sums come first and then b's.
template <int kRun, int kSpan, int... i>
ALWAYS_INLINE Vec add_neighbours(Vec a, Vec b, std::integer_sequence<int, i...>) {
  constexpr auto first = [](int lane) {
    const int place = lane % kSpan, own = place % (kSpan / 2);
    return (place < kSpan / 2 ? 0 : kLanes) + lane - place + own / kRun * 2 * kRun + own % kRun;
  };
  return shuffle<first(i)...>(a, b) + shuffle<(first(i) + kRun)...>(a, b);
}

// Lane i of the result is the sum of v[i]'s lanes. The shuffles within 128 bits are the cheapest,
// so they come first, while the vectors are many.
template <int kCount = kLanes>
ALWAYS_INLINE Vec sum_each(Vec (&v)[kLanes]) {
  constexpr bool kWithin = kCount > kLanes / 4;
  UNROLL for (int i = 0; i < kCount / 2; ++i) {
    v[i] = add_neighbours<kWithin ? 1 : 4, kWithin ? 4 : kLanes>(
        v[2 * i], v[2 * i + 1], std::make_integer_sequence<int, kLanes>());
  }
  if constexpr (kCount > 2) return sum_each<kCount / 2>(v);
  return v[0];
}

// Sums every run of kCount lanes. The result has v[0]'s sums, then v[1]'s, and so on.
template <int kCount, int kLeft = kCount>
ALWAYS_INLINE Vec sum_runs(Vec (&v)[kCount]) {
  UNROLL for (int i = 0; i < kLeft / 2; ++i) {
    v[i] = add_neighbours<1, kLanes>(v[2 * i], v[2 * i + 1],
                                     std::make_integer_sequence<int, kLanes>());
  }
  if constexpr (kLeft > 2) return sum_runs<kCount, kLeft / 2>(v);
  return v[0];
}

template <int kStep = kLanes / 2>
ALWAYS_INLINE float sum_of(Vec v) {
  Vec other = v;
  exchange<kStep>(v, other);
  if constexpr (kStep > 1) return sum_of<kStep / 2>(v + other);
  return v[0] + other[0];
}

// Each lane becomes the largest of the lanes that lie a multiple of kPeriod from it.
template <int kPeriod>
ALWAYS_INLINE Vec largest_every(Vec v) {
  if constexpr (kPeriod < kLanes) {
    Vec other = v;
    exchange<kPeriod>(v, other);
    return largest_every<2 * kPeriod>(larger(v, other));
  }
  return v;
}

}  // namespace attnmux::ATTNMUX_ISA
