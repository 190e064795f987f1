// Software prefetching. The hardware's own prefetcher starts anew at every page of memory, and
// stops during arithmetic.
#pragma once

#include <algorithm>

#include "../instruction_sets.h"
#include "../simd/vector.h"
#include "../tensors.h"

namespace attnmux::ATTNMUX_ISA {

// Zen 4 reads a quarter more bytes a second into L2 than into L1, and Zen 5 a tenth fewer. Only the
// AVX-512 builds fetch into L1, so that the tests on a Zen 5 cover both ways.
ALWAYS_INLINE bool fetches_into_l1() { return kLanes == 16 && is_zen5_or_later; }

// Prefetches kLines cache lines from `first` on, but none past the line of `last`.
template <int kLines>
ALWAYS_INLINE void prefetch_lines(std::uintptr_t first, std::uintptr_t last) {
  const auto line = [=](int i) {
    return reinterpret_cast<const void*>(std::min<std::uintptr_t>(first + i * kCacheLine, last));
  };
  if (fetches_into_l1()) {
    UNROLL for (int i = 0; i < kLines; ++i) __builtin_prefetch(line(i), 0, 3);
  } else {
    UNROLL for (int i = 0; i < kLines; ++i) __builtin_prefetch(line(i), 0, 2);
  }
}

// A contiguous run of memory to prefetch.
struct Stretch {
  const char* data;
  Index bytes;
};

// Prefetches stretches a little at each `step`, spread evenly over a given amount of work. That
// keeps memory busy throughout, whereas the CPU drops most of a burst of prefetches. Hot loops step
// a copy of this object, which stays in registers.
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
  static constexpr Index kBurst = 1 << 16;  // One burst, in the fixed point of pace_ and owed_.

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
