// Keeps the scratch memory that the kernels use.
#include "threads.h"

#include <memory>

#include "poison.h"

namespace attnmux {

ParallelFor parallel_for = nullptr;

char* scratch_of_at_least(Index bytes) noexcept {
  struct alignas(kCacheLine) Line {
    char bytes[kCacheLine];
  };
  thread_local std::unique_ptr<Line[]> lines;
  thread_local Index count = 0;
  if (const Index needed = ceil_div(bytes, kCacheLine); count < needed) {
    lines.reset();
    lines.reset(new (std::nothrow) Line[needed]);
    count = lines ? needed : 0;
  }
  poison(lines.get(), count * kCacheLine);  // A kernel unpoisons its arrays.
  return reinterpret_cast<char*>(lines.get());
}

}  // namespace attnmux
