// The kernel of MLA's absorbed projections (../project.h). Each head's weights are read in place,
// along whichever of their axes is contiguous, for four tokens at a time.
#pragma once

#include "../project.h"
#include "streamed_rows.h"

namespace attnmux::ATTNMUX_ISA {

template <class T>
class ProjectionKernel {
 public:
  ProjectionKernel(const Projection& p, Range heads, Scratch& scratch)
      : p_(p),
        heads_(heads),
        by_dots_(p.weights.head_stride == kBytes<T>),
        count_(by_dots_ ? p.out.dim : p.x.dim),
        rows_(by_dots_ ? p.x.dim : p.out.dim, by_dots_ ? kBytes<T> : p.weights.dim_stride, count_,
              scratch),
        vectors_(scratch.take<Vec>(rows_.sum_vectors())),
        numbers_(scratch.take<float>(round_up(count_, kLanes) * kMaxFactors)) {}

  void run() {
    const Index stride = by_dots_ ? p_.weights.dim_stride : p_.weights.head_stride;
    for (Index head = heads_.begin; head < heads_.end; ++head) {
      const char* rows[round_up(kMaxHeadDim, 2 * kLanes)];
      rows_.find(count_, rows, [&](Index i) { return p_.weights.at(head, 0) + i * stride; });
      const Stretch next{p_.weights.at(std::min(head + 1, heads_.end - 1), 0),
                         p_.x.dim * p_.out.dim * kBytes<T>};
      Lookahead ahead(&next, head + 1 < heads_.end,
                      ceil_div(p_.x.tokens, kMaxFactors) * count_ * rows_.chunks());
      for (Index first = 0; first < p_.x.tokens; first += kMaxFactors) {
        with_factors(p_.x.tokens - first, [&](auto tokens) {
          by_dots_ ? dot<tokens>(rows, first, head, ahead) : add<tokens>(rows, first, head, ahead);
        });
      }
    }
  }

 private:
  // For weights that have a contiguous row for each channel of the output.
  template <int kTokens>
  void dot(const char* const* rows, Index first, Index head, Lookahead& ahead) const {
    constexpr int kSlots = slots_for(kTokens);
    for (int t = 0; t < kTokens; ++t)
      rows_.template set_factor<kTokens>(vectors_, t, p_.dtype, p_.x.row(first + t, head));
    rows_.template dot<kTokens>(vectors_, rows, ceil_div(count_ * kSlots, kLanes),
                                reinterpret_cast<Vec*>(numbers_), ahead);
    for (int t = 0; t < kTokens; ++t) {
      const Row column{reinterpret_cast<char*>(numbers_ + t), count_, kSlots * kBytes<Float32>};
      float out[kRowFloats];
      gather<Float32>(column, 0, round_up(count_, kLanes), out);
      write_row(p_.dtype, out, p_.out.row(first + t, head));
    }
  }

  // For weights that are read as a row for each channel of the input.
  template <int kTokens>
  void add(const char* const* rows, Index first, Index head, Lookahead& ahead) const {
    const Index depth = ceil_div(count_, kPerOperand<T>);
    float row[kRowFloats];
    for (int t = 0; t < kTokens; ++t) {
      copy_operands<T>(p_.x.row(first + t, head), depth, row);
      for (Index d = 0; d < depth; ++d) numbers_[d * slots_for(kTokens) + t] = row[d];
    }
    constexpr float kNoDecay[kMaxFactors]{};
    std::fill_n(vectors_, rows_.sum_vectors(), Vec{});
    rows_.template add<kTokens>(vectors_, kNoDecay, rows, count_, numbers_, ahead);
    for (int t = 0; t < kTokens; ++t) {
      rows_.get_sum(vectors_, t, row);
      write_row(p_.dtype, row, p_.out.row(first + t, head));
    }
  }

  const Projection& p_;
  const Range heads_;
  const bool by_dots_;
  const Index count_;
  const StreamedRows<T, kPaired<T>> rows_;
  Vec* const vectors_;    // The tokens' inputs as factors, or their sums.
  float* const numbers_;  // [row][slot]: the products, or the inputs as weights.
};

}  // namespace attnmux::ATTNMUX_ISA
