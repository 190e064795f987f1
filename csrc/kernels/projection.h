// A panel of a head's weights is staged as floats once, and then serves a block of tokens.
#pragma once

#include "../project.h"
#include "prefetch.h"
#include "scratch.h"
#include "tile.h"

namespace attnmux::ATTNMUX_ISA {

template <class T>
class ProjectionKernel {
 public:
  ProjectionKernel(const Projection& p, Range heads, Scratch& scratch)
      : p_(p),
        heads_(heads),
        x_stride_(spread_stride(p.x.dim)),
        out_stride_(round_up(p.out.dim, kTileRows)),
        x_(scratch.take<float>(kBlockTokens * x_stride_)),
        out_(scratch.take<float>(kBlockTokens * out_stride_)),
        panel_(scratch.take<Vec>(round_up(p.x.dim, kLanes) * kTileVectors)) {}

  void run() {
    for (Index head = heads_.begin; head < heads_.end; ++head) {
      for (Index first = 0; first < p_.x.tokens; first += kBlockTokens) {
        project(head, overlap({first, first + kBlockTokens}, {0, p_.x.tokens}));
      }
    }
  }

 private:
  static constexpr Index kBlockTokens = 32;
  static constexpr int kColumns = 4;

  void project(Index head, Range tokens) {
    const Index count = tokens.size();
    for (Index t = 0; t < count; ++t) {
      read_row(p_.dtype, p_.x.row(tokens.begin + t, head), x_ + t * x_stride_);
    }
    std::fill(x_ + count * x_stride_, x_ + round_up(count, kColumns) * x_stride_, 0.f);
    const bool fetch = tokens.end == p_.x.tokens && head + 1 < heads_.end;
    const Index panels = ceil_div(p_.out.dim, kTileRows);
    StretchAhead ahead(p_.weights.at(head + 1, 0), fetch ? p_.x.dim * p_.out.dim * kBytes<T> : 0,
                       panels * (kTileVectors + ceil_div(count, kColumns)));
    for (Index column = 0; column < p_.out.dim; column += kTileRows) {
      for (int v = 0; v < kTileVectors; ++v) {
        ahead.step();
        stage(head, column + v * kLanes, panel_ + v);
      }
      for (Index t = 0; t < count; t += kColumns) {
        ahead.step();
        Vec sums[kColumns][kTileVectors];
        multiply<Float32>(x_ + t * x_stride_, x_stride_, 1, panel_, p_.x.dim, sums);
        UNROLL for (int c = 0; c < kColumns; ++c) {
          UNROLL for (int v = 0; v < kTileVectors; ++v) {
            store(out_ + (t + c) * out_stride_ + column + v * kLanes, sums[c][v]);
          }
        }
      }
    }
    for (Index t = 0; t < count; ++t) {
      write_row(p_.dtype, out_ + t * out_stride_, p_.out.row(tokens.begin + t, head));
    }
  }

  // Columns [first, first + kLanes), read along whichever axis of the weights is contiguous.
  void stage(Index head, Index first, Vec* to) const {
    const Rows w = p_.weights;
    if (first >= w.dim) {
      for (Index d = 0; d < w.heads; ++d) to[d * kTileVectors] = Vec{};
    } else if (w.head_stride != kBytes<T>) {
      for (Index d = 0; d < w.heads; ++d)
        to[d * kTileVectors] = read_floats<T>(w.row(head, d), first);
    } else {
      Row columns[kLanes];
      for (int i = 0; i < kLanes; ++i) {
        const Index column = std::min(first + i, w.dim - 1);
        columns[i] = {w.at(head, 0) + column * w.dim_stride, w.heads, kBytes<T>};
      }
      rows_to_lanes<Unpaired<T>>(columns, w.heads, to);
    }
  }

  const Projection& p_;
  const Range heads_;
  const Index x_stride_, out_stride_;
  float* const x_;
  float* const out_;
  Vec* const panel_;
};

}  // namespace attnmux::ATTNMUX_ISA
