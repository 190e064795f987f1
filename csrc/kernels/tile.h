// The register tile, a block of sums kept in registers, of which every matrix product here is made.
#pragma once

#include "elements.h"

namespace attnmux::ATTNMUX_ISA {

constexpr Index kTileRows = kTileVectors * kLanes;

// Sets sums[c][v] to the sum over i of scalar_at(c, i) * panel[i][v]. A panel is [depth][kStride]
// vectors.
template <class T, int kStride = kTileVectors, int kColumns, int kVectors, class Scalar>
ALWAYS_INLINE void multiply(Scalar scalar_at, const Vec* panel, Index depth,
                            Vec (&sums)[kColumns][kVectors]) {
  UNROLL for (int c = 0; c < kColumns; ++c) {
    UNROLL for (int v = 0; v < kVectors; ++v) sums[c][v] = Vec{};
  }
  Index i = 0;
  do {
    Vec rows[kVectors];
    UNROLL for (int v = 0; v < kVectors; ++v) rows[v] = panel[v];
    UNROLL for (int c = 0; c < kColumns; ++c) {
      const Vec scalar = splat(scalar_at(c, i));
      UNROLL for (int v = 0; v < kVectors; ++v) {
        sums[c][v] = accumulate<T>(rows[v], scalar, sums[c][v]);
      }
    }
    panel += kStride;
  } while (++i != depth);
}

template <class T, int kStride = kTileVectors, int kColumns, int kVectors>
ALWAYS_INLINE void multiply(const float* scalars, Index column_stride, Index depth_stride,
                            const Vec* panel, Index depth, Vec (&sums)[kColumns][kVectors]) {
  multiply<T, kStride>(
      [=](int c, Index i) { return scalars[c * column_stride + i * depth_stride]; }, panel, depth,
      sums);
}

// Transposes rows of one size and stride into a panel, one row to each lane. It writes whole
// squares, so the panel needs a depth of round_up(depth, kLanes).
template <class T, int kStride = kTileVectors>
void rows_to_lanes(const Row (&rows)[kLanes], Index depth, Vec* panel) {
  const Index direct = direct_part<T>(rows[0], kLanes * kPerOperand<T>) / kPerOperand<T>;
  for (Index d = 0; d < depth; d += kLanes) {
    Vec square[kLanes];
    if (d < direct) {
      UNROLL for (int i = 0; i < kLanes; ++i) square[i] = direct_operands<T>(rows[i].data, d);
    } else {
      Vec padded[kLanes];
      NO_UNROLL for (int i = 0; i < kLanes; ++i) padded[i] = read_operands<T>(rows[i], d);
      UNROLL for (int i = 0; i < kLanes; ++i) square[i] = padded[i];
    }
    transpose(square);
    UNROLL for (int i = 0; i < kLanes; ++i) panel[(d + i) * kStride] = square[i];
  }
}

// Pads a row of floats to an odd number of cache lines, so that a column spreads over cache sets.
constexpr Index spread_stride(Index floats) { return round_up(floats, 16) | 16; }

}  // namespace attnmux::ATTNMUX_ISA
