// Joins two finished results of the same queries, as src/attnmux/lse.py defines it.
#pragma once

#include <cmath>

#include "../merge.h"
#include "softmax.h"

namespace attnmux::ATTNMUX_ISA {

template <class T>
void merge_results(const MergeProblem& p, Range tokens) {
  const Index heads = p.merged.out.heads;
  for (Index token = tokens.begin; token < tokens.end; ++token) {
    for (Index head = 0, i = token * heads; head < heads; ++head, ++i) {
      const bool a_leads = !(p.a.lse[i] < p.b.lse[i]);
      const Attended &major = a_leads ? p.a : p.b, &minor = a_leads ? p.b : p.a;
      const float high = major.lse[i], low = minor.lse[i];
      const float ratio = low == high ? 1 : std::exp(low - high), share = 1 / (1 + ratio);
      p.merged.lse[i] = high + std::log1p(ratio);

      // A part that saw no key adds nothing, whatever its row holds.
      const auto row_of = [&](const Attended& part) {
        return part.lse[i] == -kInfinity ? Row{nullptr, 0, 0} : part.out.row(token, head);
      };
      const Row x = row_of(major), y = row_of(minor), to = p.merged.out.row(token, head);
      for (Index d = 0; d < to.dim; d += kLanes) {
        const Vec lesser = read_floats<T>(y, d) * (ratio * share);
        write_floats<T>(to, d, multiply_add(read_floats<T>(x, d), splat(share), lesser));
      }
    }
  }
}

}  // namespace attnmux::ATTNMUX_ISA
