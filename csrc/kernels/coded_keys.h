// The product of queries with int8 or int4 keys. A factor is quantised to 16-bit integers. A CPU
// that adds up products of bytes has a faster way than the others.
#pragma once

#include "coded_rows.h"

namespace attnmux::ATTNMUX_ISA {

#ifdef ATTNMUX_HAS_BYTE_DOT
// Each integer is kept as two signed digits of one byte. A few bytes of a row at a time are
// repeated across the lanes, which are ordered as [factor][digit][half of a byte, for int4][bytes].
template <class S>
class CodedKeys : public CodedRows<S> {
  using CodedRows<S>::groups_;
  using CodedRows<S>::pairs_;

 public:
  using CodedRows<S>::CodedRows;

  // The first vector has what each lane's sum is to be multiplied by. Then each group has one
  // vector with the sum of each factor's channels, and then the factors' digits.
  Index factor_vectors() const { return 1 + groups_ * kGroupVectors; }

  template <int kFactors>
  void set_factor(Vec* factors, int number, Dtype dtype, const Row& row) const {
    constexpr int kSlots = slots_for(kFactors), kShare = kLanes / kSlots, kRun = run_of(kSlots);
    if (number == 0) std::fill_n(factors, factor_vectors(), Vec{});
    float x[kRowFloats];
    const float unit = this->quantise(dtype, row, 127 * 256, x);
    const int first = number * kShare;
    for (int i = 0; i < kShare; ++i) factors[0][first + i] = unit * worth(i, kSlots);
    for (Index g = 0; g < groups_; ++g) {
      Vec* const group = factors + 1 + g * kGroupVectors;
      Vec whole[2] = {load(x + g * kIntGroup), load(x + g * kIntGroup + kLanes)};
      // The channels' total is multiplied by the base, which is the high half of a pair. It is kept
      // as two bfloat16 that add up to it.
      const Vec total = splat(sum_of(whole[0] + whole[1])), high = Vec(Bits(total) & 0xffff0000);
      group[0][first] = high[0];
      group[0][first + 1] = Vec(Bits(total - high) & 0xffff0000)[0] / worth(1, kSlots);

      if constexpr (S::kBits == 4) deinterleave(whole[0], whole[1]);
      char digits[2][kIntGroup];
      for (int i = 0; i < 2; ++i) {
        const Ints integers = __builtin_convertvector(whole[i], Ints);
        store(digits[0] + i * kLanes, __builtin_convertvector(integers, Bytes));
        store(digits[1] + i * kLanes, __builtin_convertvector((integers + 128) >> 8, Bytes));
      }
      for (int i = 0; i < kSlots; ++i) {
        char* to = reinterpret_cast<char*>(group + 1 + i) + first * sizeof(float);
        for (const char* digit : digits) {
          for (int half = 0; half < kPerByte; ++half, to += kRun) {
            std::memcpy(to, digit + half * S::kGroupBytes + i * kRun, kRun);
          }
        }
      }
    }
  }

  // Takes two groups at a time, whose digits stay in registers, and then one.
  template <int kFactors, int kGroups = 2>
  void dot(const Vec* factors, const char* const* rows, Index vectors, Vec* products,
           Lookahead& ahead, Index group = 0) const {
    for (; group + kGroups <= groups_; group += kGroups) {
      dot_panel<slots_for(kFactors), kGroups>(group, factors, rows, vectors, products, ahead);
    }
    if constexpr (kGroups > 1)
      dot<kFactors, kGroups / 2>(factors, rows, vectors, products, ahead, group);
  }

 private:
  static constexpr int kGroupVectors = 1 + kMaxFactors, kPerByte = 8 / S::kBits;

  static constexpr int run_of(int slots) { return S::kGroupBytes / slots; }

  // The place value of a lane among one factor's. A byte's high half is masked and not shifted.
  static constexpr float worth(int lane, int slots) {
    const int run = lane * int(sizeof(float)) / run_of(slots);
    return (run / kPerByte ? 256.f : 1.f) / (run % kPerByte ? 16.f : 1.f);
  }

  template <int kSlots, int kGroups>
  [[gnu::noinline]] void dot_panel(Index first, const Vec* factors, const char* const* rows,
                                   Index vectors, Vec* products, Lookahead& shared_ahead) const {
    constexpr int kRows = kLanes / kSlots, kRun = run_of(kSlots), kRowsAtOnce = 4;
    const Bits halves = (Bits{} + 0x0f0f0f0f) << kLaneNumbers * 4 / kRun % 2 * 4;
    Lookahead ahead = shared_ahead;
    Vec digits[kGroups][1 + kSlots];
    UNROLL for (int g = 0; g < kGroups; ++g) {
      UNROLL for (int i = 0; i <= kSlots; ++i) digits[g][i] =
          factors[1 + (first + g) * kGroupVectors + i];
    }
    const Index codes_at = first * S::kGroupBytes,
                to_pairs = pairs_ + first * kPairBytes - codes_at;
    for (const Vec* const end = products + vectors; products != end; ++products, rows += kRows) {
      Vec dots[kRows];
      UNROLL for (int j = 0; j < kRows; ++j) dots[j] = Vec{};
      // Several rows are interleaved, because each row's additions wait for one another.
      UNROLL for (int part = 0; part < kRows; part += kRowsAtOnce) {
        const char* codes[kRowsAtOnce];
        UNROLL for (int j = 0; j < kRowsAtOnce; ++j) codes[j] = rows[part + j] + codes_at;
        UNROLL for (int g = 0; g < kGroups; ++g) {
          if (g % 2 == 0) ahead.step(kRowsAtOnce * std::min(kGroups, 2));
          Ints sums[kRowsAtOnce]{};
          UNROLL for (int i = 0; i < kSlots; ++i) {
            UNROLL for (int j = 0; j < kRowsAtOnce; ++j) {
              const Bits run = repeated<kRun>(codes[j] + g * S::kGroupBytes + i * kRun);
              sums[j] =
                  byte_dot(S::kBits == 4 ? run & halves : run, Bits(digits[g][1 + i]), sums[j]);
            }
          }
          UNROLL for (int j = 0; j < kRowsAtOnce; ++j) {
            const Vec pair = splat(load<float>(codes[j] + to_pairs + g * kPairBytes));
            const Vec bases = pair_dot(pair, digits[g][0], dots[part + j]);
            dots[part + j] =
                multiply_add(__builtin_convertvector(sums[j], Vec), Vec(Bits(pair) << 16), bases);
          }
        }
      }
      UNROLL for (int j = 0; j < kRows; ++j) dots[j] *= factors[0];
      const Vec sums = sum_runs(dots);
      *products = first ? *products + sums : sums;
    }
    shared_ahead = ahead;
  }
};

#else
// The codes are widened to 16 bits, and a chunk of them fills a vector.
template <class S>
class CodedKeys : public CodedRows<S> {
  using CodedRows<S>::groups_;
  using CodedRows<S>::pairs_;

 public:
  using CodedRows<S>::CodedRows;

  // In the first vector, and in the first of each group, lane i belongs to factor i % slots. They
  // have what 1 stands for, and the sum of the group's channels. Each factor's chunks follow that
  // sum.
  Index factor_vectors() const { return 1 + groups_ * kGroupVectors; }

  template <int kFactors>
  void set_factor(Vec* factors, int number, Dtype dtype, const Row& row) const {
    const Ints own = lane_numbers() % slots_for(kFactors) == number;
    const auto set_own = [&](Vec& to, float x) { to = own ? splat(x) : number ? to : Vec{}; };
    float x[kRowFloats];
    set_own(factors[0], this->quantise(dtype, row, 32767, x));
    for (Index g = 0; g < groups_; ++g) {
      Vec* const group = factors + 1 + g * kGroupVectors;
      Vec whole[kChunks][2], total{};
      for (int i = 0; i < 2 * kChunks; ++i)
        total += whole[i / 2][i % 2] = load(x + g * kIntGroup + i * kLanes);
      set_own(group[0], sum_of(total));
      for (int c = 0; c < kChunks; ++c) deinterleave(whole[c][0], whole[c][1]);
      for (int c = 0; kByHalves && c < kChunks; c += 2) {
        for (int i = 0; i < 2; ++i) deinterleave(whole[c][i], whole[(c + 1) % kChunks][i]);
        std::swap(whole[c][1], whole[(c + 1) % kChunks][0]);
      }
      for (int c = 0; c < kChunks; ++c) {
        const auto bits = [&](int i) { return Bits(__builtin_convertvector(whole[c][i], Ints)); };
        group[1 + number * kChunks + c] = Vec((bits(0) & 0xffff) | bits(1) << 16);
      }
    }
  }

  template <int kFactors>
  [[gnu::noinline]] void dot(const Vec* factors, const char* const* rows, Index vectors,
                             Vec* products, Lookahead& shared_ahead) const {
    constexpr int kSlots = slots_for(kFactors), kRows = kLanes / kSlots;
    const Index pairs = pairs_;
    const Vec* const groups_end = factors + factor_vectors();
    Lookahead ahead = shared_ahead;
    for (const Vec* const end = products + vectors; products != end; ++products, rows += kRows) {
      Vec dots[kLanes], bases{};
      UNROLL for (int lane = 0; lane < kLanes; ++lane) dots[lane] = Vec{};
      UNROLL for (int j = 0; j < kRows; ++j) {
        ahead.step(this->chunks());
        const char *codes = rows[j], *pair = codes + pairs;
        const Vec* group = factors + 1;
        Vec base{};
        do {
          Bits chunks[kChunks];
          read_codes(codes, chunks);
          const Levels levels(splat(load<float>(pair)));
          base = multiply_add(levels.base, group[0], base);
          UNROLL for (int f = 0; f < kFactors; ++f) {
            Ints sum{};
            UNROLL for (int c = 0; c < kChunks; ++c) sum =
                short_dot(chunks[c], Bits(group[1 + f * kChunks + c]), sum);
            Vec& dot = dots[j * kSlots + f];
            dot = multiply_add(__builtin_convertvector(sum, Vec), levels.step, dot);
          }
          codes += S::kGroupBytes, pair += kPairBytes;
        } while ((group += kGroupVectors) != groups_end);
        bases = lane_numbers() / kSlots == j ? base : bases;
      }
      *products = (sum_each(dots) + bases) * factors[0];
    }
    shared_ahead = ahead;
  }

 private:
  static constexpr int kChunks = kIntGroup / kChunk, kGroupVectors = 1 + kMaxFactors * kChunks;
  // Whether two chunks of int4 come from one load, as its bytes' low halves and their high ones.
  static constexpr bool kByHalves = S::kBits == 4 && kChunks > 1;

  ALWAYS_INLINE static void read_codes(const char* from, Bits (&to)[kChunks]) {
    UNROLL for (int c = 0; c < kChunks; ++c) {
      if constexpr (S::kBits == 8) {
        to[c] = Bits(widen_bytes<std::uint8_t>(from + c * kChunk));
      } else if constexpr (kByHalves) {
        const Shorts bytes = widen_bytes<std::uint8_t>(from + c / 2 * kChunk);
        to[c] = Bits(c % 2 ? bytes >> 4 : bytes & 15);
      } else {
        const Bits bytes = widen(load<Bytes>(from));
        to[c] = (bytes | bytes << 12) & 0x000f000f;
      }
    }
  }
};
#endif

}  // namespace attnmux::ATTNMUX_ISA
