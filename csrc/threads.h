// Runs tasks on OpenMP's threads, which on Linux are the ones that torch uses.
#pragma once

#include <algorithm>
#include <atomic>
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

// Runs `work` on each thread of a team. One thread runs it directly, because even a team of one
// costs microseconds.
//
// Pass torch's whole thread count even where few threads have work. libgomp ends the threads that a
// smaller team leaves out, and torch's next operation would have to start them again.
template <class Work>
void run_on(int threads, Work work) {
  if (threads <= 1) return work();
#pragma omp parallel num_threads(threads)
  work();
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

// The calling thread keeps this memory between calls. Fresh memory would fault its pages in every
// time, and an allocation that fails inside a parallel region cannot be reported.
char* scratch_of_at_least(Index bytes);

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

// Hands the tasks out in order to `threads` of the team. Once they are done, the whole team runs
// the follow-ups, such as merges. `run(task, scratch, turns)` is a kernel: with null scratch it
// only returns the bytes that it needs.
template <class Run, class FollowUp>
void run_tasks(int threads, int team, Index tasks, Run run, Index follow_ups, FollowUp follow_up) {
  threads = int(std::min<Index>(threads, tasks));
  Index share = kCacheLine;
  for (Index i = 0; i < tasks; ++i) share = std::max(share, run(i, nullptr, nullptr));
  char* const scratch = scratch_of_at_least(share * threads);
  std::atomic<Index> next_share{0}, next_task{0}, next_follow_up{0};
  run_on(threads > 1 ? team : 1, [&] {
    [[maybe_unused]] const FlushToZero flush;
    if (const Index mine = next_share++; mine < threads) {
      Turns turns(next_task);
      for (Index i; (i = turns.take()) < tasks;) run(i, scratch + mine * share, &turns);
    }
    if (threads > 1 && follow_ups > 0) {
#pragma omp barrier
    }
    for (Index i; (i = next_follow_up++) < follow_ups;) follow_up(i);
  });
}

template <class Run>
void run_tasks(int threads, int team, Index tasks, Run run) {
  run_tasks(
      threads, team, tasks, [&](Index i, char* scratch, Turns*) { return run(i, scratch); }, 0,
      [](Index) {});
}

}  // namespace attnmux
