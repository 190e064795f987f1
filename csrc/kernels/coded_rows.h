// What decode's two products over int8 and int4 rows share. They are in integer arithmetic on the
// codes as they are stored. A value is base + code * step, and a group of channels shares that
// pair. The pair is applied to the group's sum, so no code is ever turned into a float. The
// interface, and the words factor and slot, are those of streamed_rows.h.
#pragma once

#include "streamed_rows.h"

namespace attnmux::ATTNMUX_ISA {

constexpr Index kPairBytes = 4;     // The size of a group's step and base.
constexpr float kTiny = 0x1p-100f;  // A scale whose inverse is still finite.

template <class S>
class CodedRows {
 public:
  // The values are taken in pairs of rows.
  static constexpr int row_multiple(Index factors) {
    return std::max(kLanes / slots_for(factors), 2);
  }

  CodedRows(Index dim, Index, Index, Scratch&)
      : groups_(ceil_div(dim, kIntGroup)), pairs_(scales_start<S>(dim)) {}

  Index chunks() const { return groups_ * (kIntGroup / kChunk); }

  template <class Address>
  void find(Index count, const char** rows, Address address) const {
    for (Index j = 0; j < count; ++j) rows[j] = address(j);
    std::fill(rows + count, rows + round_up(count, row_multiple(1)), kZeroRow);
  }

 protected:
  // Gives the largest magnitude. It is never zero, and is NaN unless all are finite.
  static float largest_of(const float* x, Index count) {
    Vec largest = splat(kTiny), zeros{};
    for (Index d = 0; d < count; d += kLanes) {
      largest = larger(absolute(load(x + d)), largest);
      zeros += load(x + d) * 0;
    }
    return largest_every<1>(largest)[0] + sum_of(zeros);
  }

  // Reads a factor as whole numbers up to `most`, and gives what 1 stands for. That is NaN unless
  // the factor is finite, and the numbers are then 0.
  float quantise(Dtype dtype, const Row& row, float most, float (&to)[kRowFloats]) const {
    std::fill_n(to + (groups_ - 1) * kIntGroup, kIntGroup, 0.f);
    read_row(dtype, row, to);
    const float unit = largest_of(to, row.dim) / most;
    const Vec rounder = splat(0x1.8p23f);
    for (Index d = 0; d < groups_ * kIntGroup; d += kLanes) {
      store(to + d,
            unit == unit ? multiply_add(load(to + d), splat(1 / unit), rounder) - rounder : Vec{});
    }
    return unit;
  }

  const Index groups_, pairs_;
};

}  // namespace attnmux::ATTNMUX_ISA
