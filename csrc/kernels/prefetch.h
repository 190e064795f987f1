// The hardware's own prefetcher starts anew at every page, and stops during arithmetic.
#pragma once

#include <algorithm>

#include "../instruction_sets.h"
#include "../simd/vector.h"
#include "../tensors.h"

namespace attnmux::ATTNMUX_ISA {

// Zen 4 reads a quarter more bytes a second into L2 than into L1, and Zen 5 a tenth fewer. Only the
// AVX-512 builds ask, so the tests on a Zen 5 take both ways.
ALWAYS_INLINE bool fetches_into_l1() { return kLanes == 16 && is_zen5_or_later; }

// Takes no line past that of `last`.
template <int kLines>
ALWAYS_INLINE void prefetch_lines(std::uintptr_t first, std::uintptr_t last) {
  const auto line = [=](int i) {
    return reinterpret_cast<const void*>(std::min(first + i * kCacheLine, last));
  };
  if (fetches_into_l1()) {
    UNROLL for (int i = 0; i < kLines; ++i) __builtin_prefetch(line(i), 0, 3);
  } else {
    UNROLL for (int i = 0; i < kLines; ++i) __builtin_prefetch(line(i), 0, 2);
  }
}

struct Stretch {
  const char* data;
  Index bytes;
};

// Fetches stretches at the pace of some work, so that memory is busy all through it: the CPU drops
// what it has no room for. Hot loops step a copy, which stays in registers.
class Lookahead {
 public:
  Lookahead(const Stretch* stretches, Index count, Index work)
      : stretch_(stretches), end_(stretches + count) {
    Index bursts = 0;
    for (const Stretch* s = stretch_; s != end_; ++s)
      bursts += ceil_div(s->bytes + skew(*s), kBurstBytes);
    pace_ = ceil_div(bursts * kBurst, std::max<Index>(work, 1));
    take_stretch();
  }

  ALWAYS_INLINE void step(Index work = 1) {
    for (owed_ += pace_ * work; owed_ > 0; owed_ -= kBurst) {
      prefetch_lines<kBurstBytes / kCacheLine>(next_, last_);
      if ((next_ += kBurstBytes) > last_) take_stretch();
    }
  }

 private:
  static constexpr Index kBurstBytes = 4 * kCacheLine;
  static constexpr Index kBurst = 1 << 16;  // The pace is a fraction of this.

  static Index skew(const Stretch& s) {
    return reinterpret_cast<std::uintptr_t>(s.data) % kCacheLine;
  }

  ALWAYS_INLINE void take_stretch() {
    if (stretch_ == end_) {
      pace_ = owed_ = 0;
      return;
    }
    next_ = reinterpret_cast<std::uintptr_t>(stretch_->data) & -kCacheLine;
    last_ = reinterpret_cast<std::uintptr_t>(stretch_->data) + stretch_->bytes - 1;
    ++stretch_;
  }

  const Stretch *stretch_, *end_;
  std::uintptr_t next_ = 0, last_ = 0;
  Index pace_, owed_ = 0;
};

}  // namespace attnmux::ATTNMUX_ISA
