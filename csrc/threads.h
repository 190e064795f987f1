// Runs tasks on torch's own threads. A second pool beside torch's would compete with it for cores.
#pragma once

#include <algorithm>
#include <atomic>
#include <new>
#include <utility>
#include <vector>

#include "tensors.h"

#ifdef __SSE2__
#include <xmmintrin.h>
#endif

namespace attnmux {

// It takes this many multiply-adds to be worth waking another thread.
constexpr double kMinThreadCost = 1 << 19;

inline int threads_for(double cost, int max_threads) {
  return int(std::clamp(cost / kMinThreadCost, 1.0, double(max_threads)));
}

// The type of torch_parallel_for. It calls `work` on pieces of a range, of which the calling thread
// takes one. The pieces may run one after another, so none may wait for another.
using ParallelFor = std::int32_t (*)(Index begin, Index end, Index grain,
                                     void (*work)(Index begin, Index end, void*), void* context);

// The bindings set this to torch's function. While it is null there is one thread.
extern ParallelFor parallel_for;

// Runs `work` on up to so many threads. Each must take its tasks from a shared counter. One thread
// runs it directly, because even a team of one costs microseconds.
template <class Work>
void run_on(int threads, Work work) {
  const auto piece = [](Index, Index, void* context) { (*static_cast<Work*>(context))(); };
  if (threads <= 1 || !parallel_for || parallel_for(0, threads, 1, piece, &work) != 0) work();
}

// Calls `work` with each number below `count`, on up to so many threads.
template <class Work>
void for_each_number(int threads, Index count, Work work) {
  std::atomic<Index> next{0};
  run_on(int(std::min<Index>(threads, count)), [&] {
    for (Index i; (i = next++) < count;) work(i);
  });
}

// Flushes subnormal results to zero while it lives. Weights and states underflow as they decay, and
// x86 multiplies subnormal numbers very slowly.
class FlushToZero {
#ifdef __SSE2__
 public:
  FlushToZero() { _mm_setcsr(saved_ | _MM_FLUSH_ZERO_ON); }
  ~FlushToZero() { _mm_setcsr(saved_); }

 private:
  const unsigned saved_ = _mm_getcsr();
#elif defined(__aarch64__)
 public:
  FlushToZero() {
    asm volatile("mrs %0, fpcr" : "=r"(saved_));
    set_mode(saved_ | kFlushBit);
  }
  ~FlushToZero() { set_mode(saved_); }

 private:
  static constexpr std::uint64_t kFlushBit = 1 << 24;  // Conversions keep float16's subnormals.
  static void set_mode(std::uint64_t mode) { asm volatile("msr fpcr, %0" ::"r"(mode) : "memory"); }

  std::uint64_t saved_;
#endif
};

// Each thread allocates its own scratch memory and is the first to touch it, so that it lies near
// that thread's core. It is kept between calls, since fresh memory would fault its pages in every
// time. This gives null if there is none to be had.
char* scratch_of_at_least(Index bytes) noexcept;

// Takes task numbers for one thread from a shared counter. `peek` claims the next one early.
class Turns {
 public:
  explicit Turns(std::atomic<Index>& counter) : counter_(counter) {}

  Index peek() { return claimed_ < 0 ? claimed_ = counter_++ : claimed_; }
  Index take() {
    peek();
    return std::exchange(claimed_, -1);
  }

 private:
  std::atomic<Index>& counter_;
  Index claimed_ = -1;
};

// Lets a kernel that is near its end claim its thread's next task, and prefetch that one's inputs.
template <class Work>
struct Following {
  const std::vector<Work>& tasks;
  Turns* turns;

  const Work* claim() const {
    return turns->peek() < Index(tasks.size()) ? &tasks[turns->peek()] : nullptr;
  }
};

// Hands the tasks out in order. `run(task, scratch, turns)` is a kernel: with null scratch it only
// returns the bytes that it needs.
template <class Run>
void run_tasks(int threads, Index tasks, Run run) {
  Index bytes = kCacheLine;
  for (Index i = 0; i < tasks; ++i) bytes = std::max(bytes, run(i, nullptr, nullptr));
  // Only this thread can report a lack of memory. Any other then leaves its tasks to the rest.
  if (!scratch_of_at_least(bytes)) throw std::bad_alloc();
  std::atomic<Index> next{0};
  run_on(int(std::min<Index>(threads, tasks)), [&] {
    [[maybe_unused]] const FlushToZero flush;
    char* const scratch = scratch_of_at_least(bytes);
    Turns turns(next);
    for (Index i; scratch && (i = turns.take()) < tasks;) run(i, scratch, &turns);
  });
}

}  // namespace attnmux
