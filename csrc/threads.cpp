// Keeps the scratch memory that the kernels use.
#include "threads.h"

#include <vector>

#include "poison.h"

namespace attnmux {

char* scratch_of_at_least(Index bytes) {
  struct alignas(kCacheLine) Line {
    char bytes[kCacheLine];
  };
  thread_local std::vector<Line> lines;
  const auto needed = std::size_t(ceil_div(bytes, kCacheLine));
  if (lines.size() < needed) lines = std::vector<Line>(needed);
  poison(lines.data(), Index(lines.size()) * kCacheLine);  // A kernel unpoisons its arrays.
  return reinterpret_cast<char*>(lines.data());
}

}  // namespace attnmux
