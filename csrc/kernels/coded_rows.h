// Decode's two products over int8 and int4 rows, in integer arithmetic on the codes as they are
// stored. A value is base + code * step, and a group of channels shares that pair. The pair is
// applied to the group's sum, so no code is ever turned into a float. The interface, and the words
// factor and slot, are those of streamed_rows.h.
#pragma once

#include "streamed_rows.h"

#ifdef ATTNMUX_HAS_PAIR_DOT

namespace attnmux::ATTNMUX_ISA {

constexpr Index kPairBytes = 4;     // The size of a group's step and base.
constexpr float kTiny = 0x1p-100f;  // A scale whose inverse is still finite.

template <class S>
class CodedRows {
 public:
  static constexpr int row_multiple(Index factors) { return kLanes / slots_for(factors); }

  CodedRows(Index dim, Index, Index, Scratch&)
      : groups_(ceil_div(dim, kIntGroup)), pairs_(scales_start<S>(dim)) {}

  Index chunks() const { return groups_; }

  template <class Address>
  void find(Index count, const char** rows, Address address) const {
    for (Index j = 0; j < count; ++j) rows[j] = address(j);
    std::fill(rows + count, rows + round_up(count, row_multiple(1)), kZeroRow);
  }

 protected:
  const Index groups_, pairs_;
};

// The product of queries with keys. A factor is quantised to 16-bit integers, each kept as two
// signed digits of one byte. A few bytes of a row at a time are repeated across the lanes, which
// are ordered as [factor][digit][half of a byte, for int4][bytes].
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
    store(x + groups_ * kIntGroup - kLanes, Vec{});
    read_row(dtype, row, x);
    const float unit = largest_of(x, row.dim) / (127 * 256);
    const int first = number * kShare;
    for (int i = 0; i < kShare; ++i) factors[0][first + i] = unit * worth(i, kSlots);
    if (unit != unit) return;
    for (Index g = 0; g < groups_; ++g) {
      Vec* const group = factors + 1 + g * kGroupVectors;
      Vec whole[2];
      for (int i = 0; i < 2; ++i) {
        whole[i] = load(x + g * kIntGroup + i * kLanes) * (1 / unit);
        whole[i] = nearest_whole(whole[i]);
      }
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

  // Takes as many groups at a time as fill the registers with digits, and then fewer.
  template <int kFactors, int kGroups = 4>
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

  // Gives the largest magnitude. It is never zero, and is NaN unless all are finite.
  static float largest_of(const float* x, Index count) {
    Vec largest = splat(kTiny), zeros{};
    for (Index d = 0; d < count; d += kLanes) {
      largest = larger(absolute(load(x + d)), largest);
      zeros += load(x + d) * 0;
    }
    return largest_every<1>(largest)[0] + sum_of(zeros);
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

// The product of weights with values. A weight times its row's step is quantised to a 16-bit
// integer, relative to the largest in the block. Four groups are prepared at a time, with lane 4 *
// group + factor.
template <class S>
class CodedValues : public CodedRows<S> {
  using CodedRows<S>::groups_;
  using CodedRows<S>::pairs_;

 public:
  CodedValues(Index dim, Index stride, Index max_rows, Scratch& scratch)
      : CodedRows<S>(dim, stride, max_rows, scratch), weights_(scratch.take<Vec>(max_rows)) {}

  Index sum_vectors() const { return groups_ * kMaxFactors * 2; }

  template <int kFactors>
  void add(Vec* sums, const float* decay, const char* const* rows, Index count,
           const float* weights, Lookahead& ahead) const {
    for (Index first = 0; first < groups_; first += kTogether) {
      const Range groups = overlap({first, first + kTogether}, {0, groups_});
      const Scales scales = prepare<slots_for(kFactors)>(groups, rows, count, weights);
      add_panels<kFactors>(groups, scales, sums, decay, rows, count, ahead);
    }
  }

  void get_sum(const Vec* sums, int number, float* to) const {
    for (Index g = 0; g < groups_; ++g) {
      const Vec* const sum = sums + (g * kMaxFactors + number) * 2;
      store_in_order(to + g * kIntGroup, sum[0], sum[1]);
    }
  }

 private:
  static constexpr int kTogether = kLanes / kMaxFactors;

  struct Scales {
    Vec unit, bases;  // What an integer weight of 1 stands for, and the bases' weighted sum.
  };

  // Leaves the weights of rows 2i and 2i + 1 side by side in weights_[i].
  template <int kSlots>
  [[gnu::noinline]] Scales prepare(Range groups, const char* const* rows, Index count,
                                   const float* weights) const {
    // The load ends at the last pair that is wanted, because the row may end there.
    const Index start = pairs_ + (groups.end - kTogether) * kPairBytes;
    const Bits wanted = kLaneNumbers / kMaxFactors + int(kTogether - groups.size());
    const Bits places = wanted < kTogether ? wanted : Bits{} + (kTogether - 1);
    Vec* const scaled = weights_;
    Vec largest[2]{}, bases[2]{};
    for (Index j = 0; j < count; j += 2) {
      UNROLL for (int i = 0; i < 2; ++i) {
        const Bits pairs = pick_in_fours(repeated<16>(rows[j + i] + start), places);
        const Vec weight = Vec(repeated<kSlots * sizeof(float)>(weights + (j + i) * kSlots));
        largest[i] = larger(scaled[j + i] = weight * Vec(pairs << 16), largest[i]);
        bases[i] = multiply_add(weight, Vec(pairs & 0xffff0000), bases[i]);
      }
    }
    const Vec unit = larger(larger(largest[0], largest[1]), splat(kTiny)) * (1.f / 32767);
    const Vec inverse = 1 / unit, rounder = splat(0x1p23f);  // Leaves an integer in the low bits.
    for (Index j = 0; j < count; j += 2) {
      const Vec even = multiply_add(scaled[j], inverse, rounder);
      const Vec odd = multiply_add(scaled[j + 1], inverse, rounder);
      scaled[j / 2] = Vec((Bits(even) & 0xffff) | Bits(odd) << 16);
    }
    return {unit, bases[0] + bases[1]};
  }

  template <int kFactors, int kGroups = std::min(kAccumulators / 2 / slots_for(kFactors), 4)>
  void add_panels(Range groups, const Scales& scales, Vec* sums, const float* decay,
                  const char* const* rows, Index count, Lookahead& ahead) const {
    for (; groups.size() >= kGroups; groups.begin += kGroups) {
      add_panel<kFactors, kGroups>(groups.begin, scales, sums, decay, rows, count, ahead);
    }
    if constexpr (kGroups > 1)
      add_panels<kFactors, kGroups / 2>(groups, scales, sums, decay, rows, count, ahead);
  }

  template <int kFactors, int kGroups>
  [[gnu::noinline]] void add_panel(Index first, const Scales& scales, Vec* totals,
                                   const float* decay, const char* const* rows, Index count,
                                   Lookahead& shared_ahead) const {
    Lookahead ahead = shared_ahead;
    Ints sums[kGroups][kFactors][2];
    UNROLL for (int g = 0; g < kGroups; ++g) {
      UNROLL for (int f = 0; f < kFactors; ++f) sums[g][f][0] = sums[g][f][1] = Ints{};
    }
    const Index first_lane = first % kTogether * kMaxFactors;
    const float* weights = reinterpret_cast<const float*>(weights_) + first_lane;
    const char* const* const end = rows + count;
    do {
      ahead.step(2 * kGroups);
      UNROLL for (int g = 0; g < kGroups; ++g) {
        const Index at = (first + g) * S::kGroupBytes;
        Bits even, odd;
        pair_up_codes(rows[0] + at, rows[1] + at, even, odd);
        UNROLL for (int f = 0; f < kFactors; ++f) {
          const Bits weight = repeated<4>(weights + g * kMaxFactors + f);
          sums[g][f][0] = short_dot(even, weight, sums[g][f][0]);
          sums[g][f][1] = short_dot(odd, weight, sums[g][f][1]);
        }
      }
      weights += kLanes;
    } while ((rows += 2) < end);
    shared_ahead = ahead;
    UNROLL for (int g = 0; g < kGroups; ++g) {
      UNROLL for (int f = 0; f < kFactors; ++f) {
        const Index lane = first_lane + g * kMaxFactors + f;
        Vec* const total = totals + ((first + g) * kMaxFactors + f) * 2;
        UNROLL for (int half = 0; half < 2; ++half) {
          const float unit = scales.unit[lane] * (S::kBits == 4 && half ? 1.f / 16 : 1);
          const Vec sum = multiply_add(__builtin_convertvector(sums[g][f][half], Vec), splat(unit),
                                       splat(scales.bases[lane]));
          total[half] = multiply_add(total[half], splat(decay[f]), sum);
        }
      }
    }
  }

  // Loads a group's even and odd channels, with the codes of both rows in each lane. The odd codes
  // of int4 stay 16 times too large.
  ALWAYS_INLINE static void pair_up_codes(const char* a, const char* b, Bits& even, Bits& odd) {
    const Bits bytes = kLaneNumbers * (S::kBits / 4) * 0x01010101 + 0x41400100;
    const Bits both = pick_bytes(repeated<S::kGroupBytes>(a), bytes, repeated<S::kGroupBytes>(b));
    even = both & (S::kBits == 4 ? 0x000f000f : 0x00ff00ff);
    odd = S::kBits == 4 ? both & 0x00f000f0 : Bits(Shorts(both) >> 8);
  }

  Vec* const weights_;
};

}  // namespace attnmux::ATTNMUX_ISA

#else

namespace attnmux::ATTNMUX_ISA {

// Without these instructions, the names appear only in branches that `if constexpr` discards.
template <class S>
class CodedKeys;
template <class S>
class CodedValues;

}  // namespace attnmux::ATTNMUX_ISA

#endif
