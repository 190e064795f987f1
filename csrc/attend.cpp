#include "attend.h"

#include <algorithm>
#include <atomic>
#include <memory>

#include "schedule.h"
#include "threads.h"
#include "validate.h"

#ifdef __SSE2__
#include <xmmintrin.h>
#endif

namespace attnmux {
namespace {

// Weights far below the largest underflow, and x86 multiplies subnormal numbers very slowly.
class FlushToZero {
#ifdef __SSE2__
 public:
  FlushToZero() { _mm_setcsr(saved_ | _MM_FLUSH_ZERO_ON); }
  ~FlushToZero() { _mm_setcsr(saved_); }

 private:
  const unsigned saved_ = _mm_getcsr();
#endif
};

// Kept by the calling thread: fresh memory would fault its pages in on every call, and an
// allocation that fails inside a parallel region cannot be reported.
char* scratch_of_at_least(Index bytes) {
  struct alignas(kCacheLine) Line {
    char bytes[kCacheLine];
  };
  thread_local std::vector<Line> lines;
  const auto needed = std::size_t(ceil_div(bytes, kCacheLine));
  if (lines.size() < needed) lines = std::vector<Line>(needed);
  return reinterpret_cast<char*>(lines.data());
}

}  // namespace

void attend(const Problem& p, const Kernels& kernels, int max_threads) {
  validate(p);
  const Schedule schedule = make_schedule(p, kernels, std::max(max_threads, 1));
  Index share = 0;
  for (const Task& task : schedule.tasks) share = std::max(share, kernels.scratch_bytes(p, task));
  char* const scratch = scratch_of_at_least(share * schedule.threads);
  const std::unique_ptr<float[]> partials(new float[schedule.partial_floats]);
  std::atomic<Index> next_share{0};
  std::atomic<std::size_t> next_task{0}, next_merge{0};

  run_on(schedule.threads > 1 ? max_threads : 1, [&] {
    [[maybe_unused]] const FlushToZero flush;
    if (const Index mine = next_share++; mine < schedule.threads) {
      for (std::size_t i; (i = next_task++) < schedule.tasks.size();) {
        kernels.run(p, schedule.tasks[i], scratch + mine * share, partials.get());
      }
    }
    if (schedule.threads > 1 && !schedule.merges.empty()) {
#pragma omp barrier
    }
    for (std::size_t i; (i = next_merge++) < schedule.merges.size();) {
      kernels.merge(p, schedule.merges[i], partials.get());
    }
  });
}

}  // namespace attnmux
