// The product of weights with int8 or int4 values. A weight times its row's step is quantised to a
// 16-bit integer, relative to the largest in the block. As many groups are prepared at a time as
// fill a vector, with lane 4 * group + factor.
#pragma once

#include "coded_rows.h"

namespace attnmux::ATTNMUX_ISA {

template <class S>
class CodedValues : public CodedRows<S> {
  using CodedRows<S>::groups_;
  using CodedRows<S>::pairs_;

 public:
  CodedValues(Index dim, Index stride, Index max_rows, Scratch& scratch)
      : CodedRows<S>(dim, stride, max_rows, scratch), weights_(scratch.take<Vec>(max_rows)) {}

  Index sum_vectors() const { return groups_ * kGroupChunks * kMaxFactors * 2; }

  template <int kFactors>
  void add(Vec* sums, const float* decay, const char* const* rows, Index count,
           const float* weights, Lookahead& ahead) const {
    for (Index first = 0; first < groups_; first += kTogether) {
      const Range groups = overlap({first, first + kTogether}, {0, groups_});
      const Scales scales = prepare<slots_for(kFactors)>(groups, rows, count, weights);
      add_panels<kFactors>({groups.begin * kGroupChunks, groups.end * kGroupChunks}, scales, sums,
                           decay, rows, count, ahead);
    }
  }

  void get_sum(const Vec* sums, int number, float* to) const {
    for (Index c = 0; c < groups_ * kGroupChunks; ++c) {
      const Vec* const sum = sums + (c * kMaxFactors + number) * 2;
      store_in_order(to + c * kChunk, sum[0], sum[1]);
    }
  }

 private:
  static constexpr int kTogether = kLanes / kMaxFactors, kGroupChunks = kIntGroup / kChunk;

  struct Scales {
    Vec unit, bases;  // What an integer weight of 1 stands for, and the bases' weighted sum.
  };

  // Leaves the weights of rows 2i and 2i + 1 side by side in weights_[i].
  template <int kSlots>
  [[gnu::noinline]] Scales prepare(Range groups, const char* const* rows, Index count,
                                   const float* weights) const {
    const Index end = pairs_ + groups.end * kPairBytes;
    const Ints wanted = lane_numbers() / kMaxFactors + int(4 - groups.size());
    const Bits places = Bits(wanted < 4 ? wanted : Ints{} + 3);
    Vec* const scaled = weights_;
    Vec largest[2]{}, bases[2]{};
    for (Index j = 0; j < count; j += 2) {
      UNROLL for (int i = 0; i < 2; ++i) {
        const Bits pairs = pick_before(rows[j + i] + end, places);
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

  template <int kFactors, int kChunks = std::min({kAccumulators / 2 / slots_for(kFactors), 4,
                                                  kTogether * kGroupChunks})>
  void add_panels(Range chunks, const Scales& scales, Vec* sums, const float* decay,
                  const char* const* rows, Index count, Lookahead& ahead) const {
    for (; chunks.size() >= kChunks; chunks.begin += kChunks) {
      add_panel<kFactors, kChunks>(chunks.begin, scales, sums, decay, rows, count, ahead);
    }
    if constexpr (kChunks > kGroupChunks)
      add_panels<kFactors, kChunks / 2>(chunks, scales, sums, decay, rows, count, ahead);
  }

  template <int kFactors, int kChunks>
  [[gnu::noinline]] void add_panel(Index first, const Scales& scales, Vec* totals,
                                   const float* decay, const char* const* rows, Index count,
                                   Lookahead& shared_ahead) const {
    Lookahead ahead = shared_ahead;
    Ints sums[kChunks][kFactors][2];
    UNROLL for (int c = 0; c < kChunks; ++c) {
      UNROLL for (int f = 0; f < kFactors; ++f) sums[c][f][0] = sums[c][f][1] = Ints{};
    }
    const Index first_lane = first / kGroupChunks % kTogether * kMaxFactors;
    const float* weights = reinterpret_cast<const float*>(weights_) + first_lane;
    const char* const* const end = rows + count;
    do {
      ahead.step(2 * kChunks);
      UNROLL for (int c = 0; c < kChunks; ++c) {
        const Index at = (first + c) * (kChunk * S::kBits / 8);
        const Bits both = side_by_side<S::kBits / 4>(rows[0] + at, rows[1] + at);
        // The odd channels' codes of int4 stay 16 times too large.
        const Bits even = both & (S::kBits == 4 ? 0x000f000f : 0x00ff00ff);
        const Bits odd = S::kBits == 4 ? both & 0x00f000f0 : Bits(Shorts(both) >> 8);
        UNROLL for (int f = 0; f < kFactors; ++f) {
          const Bits weight = repeated<4>(weights + c / kGroupChunks * kMaxFactors + f);
          sums[c][f][0] = short_dot(even, weight, sums[c][f][0]);
          sums[c][f][1] = short_dot(odd, weight, sums[c][f][1]);
        }
      }
      weights += kLanes;
    } while ((rows += 2) < end);
    shared_ahead = ahead;
    UNROLL for (int c = 0; c < kChunks; ++c) {
      UNROLL for (int f = 0; f < kFactors; ++f) {
        const Index lane = first_lane + c / kGroupChunks * kMaxFactors + f;
        Vec* const total = totals + ((first + c) * kMaxFactors + f) * 2;
        UNROLL for (int half = 0; half < 2; ++half) {
          const float unit = scales.unit[lane] * (S::kBits == 4 && half ? 1.f / 16 : 1);
          const Vec sum = multiply_add(__builtin_convertvector(sums[c][f][half], Vec), splat(unit),
                                       splat(scales.bases[lane]));
          total[half] = multiply_add(total[half], splat(decay[f]), sum);
        }
      }
    }
  }

  Vec* const weights_;
};

}  // namespace attnmux::ATTNMUX_ISA
