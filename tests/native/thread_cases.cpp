// Tasks run with subnormal results flushed to zero, and the threads get their own mode back.
#include "random_case.h"

namespace attnmux::testing {
namespace {

bool flushes() {
  volatile float smallest_normal = 0x1p-126f, half = smallest_normal / 2;
  return half == 0;
}

}  // namespace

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

}  // namespace attnmux::testing
