// Tells AddressSanitizer about the arrays inside scratch memory, which it would otherwise take for
// one allocation. In any other build this does nothing.
#pragma once

#include "tensors.h"

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>

#include <cstring>
#endif

namespace attnmux {

#ifdef __SANITIZE_ADDRESS__
constexpr Index kPoisonedGap = 16 * kCacheLine;  // It follows each array, and exceeds a tile.

inline void poison(void* data, Index bytes) { __asan_poison_memory_region(data, bytes); }

// Fills the array with NaN, so that using what was never written spoils the result.
inline void unpoison(void* data, Index bytes) {
  __asan_unpoison_memory_region(data, bytes);
  std::memset(data, 0xff, bytes);
}
#else
constexpr Index kPoisonedGap = 0;

inline void poison(void*, Index) {}
inline void unpoison(void*, Index) {}
#endif

}  // namespace attnmux
