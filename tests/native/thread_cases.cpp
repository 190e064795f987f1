// How work is shared among threads, and the mode in which they run it.
#include "random_case.h"
#include "schedule.h"

namespace attnmux::testing {
namespace {

bool flushes() {
  volatile float smallest_normal = 0x1p-126f, half = smallest_normal / 2;
  return half == 0;
}

}  // namespace

// Tasks run with subnormal results flushed to zero, and the threads get their own mode back.
void try_flush_to_zero(RandomCase& test) {
  constexpr Index kTasks = 8;
  std::atomic<Index> inside{0}, after{0};
  run_tasks(test.threads, kTasks, [&](Index, char* scratch, Turns*) {
    if (scratch) inside += flushes();
    return Index{0};
  });
  run_on(test.threads, [&] { after += flushes(); });
  expect(inside == kTasks, "a task computed a subnormal number");
  expect(after == 0, "a thread still flushes to zero");
}

// One decoding sequence of a large model has work for each thread of a large machine.
void try_many_threads(RandomCase& test) {
  constexpr int kThreads = 32;
  const Sequence sequence{0, 1, 0, test.between(1024, 2048)};
  const std::int32_t lo = 0, hi = std::int32_t(sequence.kv_len);
  Problem p{};
  static_cast<Plan&>(p) = {&sequence, 1, &lo, &hi, nullptr, 0};
  p.dtype = test.dtype, p.q.heads = 64, p.k.heads = test.pick({8, 16, 64}), p.k.dim = p.v.dim = 128;
  test.note("keys and KV heads", {hi, p.k.heads});
  test.on_each_instruction_set([&](const Kernels& kernels) {
    expect(make_schedule(p, kernels, kThreads).threads == kThreads, "some threads get no task");
  });
}

}  // namespace attnmux::testing
