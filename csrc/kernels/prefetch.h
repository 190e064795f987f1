// The hardware's own prefetcher starts anew at every page, and stops during arithmetic.
#pragma once

#include <algorithm>

#include "../simd/vector.h"
#include "../tensors.h"

namespace attnmux::ATTNMUX_ISA {

// Into L2, which can have more fetches under way than L1: a quarter more bytes a second on Zen 4.
ALWAYS_INLINE void prefetch_line(const void* address) { __builtin_prefetch(address, 0, 2); }

ALWAYS_INLINE void prefetch(const char* row, Index bytes) {
  const auto address = reinterpret_cast<std::uintptr_t>(row);
  for (auto line = address & -kCacheLine; line < address + bytes; line += kCacheLine) {
    prefetch_line(reinterpret_cast<const void*>(line));
  }
}

// Fetches one stretch of memory evenly over a given number of steps.
class StretchAhead {
 public:
  StretchAhead(const char* data, Index bytes, Index steps)
      : next_(data), left_(bytes), per_step_(round_up(ceil_div(bytes, steps), kCacheLine)) {}

  ALWAYS_INLINE void step() {
    for (Index done = 0; done < per_step_ && left_ > 0; done += kCacheLine) {
      prefetch_line(next_);
      next_ += kCacheLine;
      left_ -= kCacheLine;
    }
  }

 private:
  const char* next_;
  Index left_;
  Index per_step_;
};

}  // namespace attnmux::ATTNMUX_ISA
