// The hardware's own prefetcher starts anew at every page, and stops during arithmetic.
#pragma once

#include <algorithm>

#include "../simd/vector.h"
#include "../tensors.h"

namespace attnmux::ATTNMUX_ISA {

// Into L2, which can have more fetches under way than L1: a quarter more bytes a second on Zen 4.
ALWAYS_INLINE void prefetch_line(const void* address) { __builtin_prefetch(address, 0, 2); }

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
      UNROLL for (Index i = 0; i < kBurstBytes; i += kCacheLine) {
        prefetch_line(reinterpret_cast<const void*>(std::min(next_ + i, last_)));
      }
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
