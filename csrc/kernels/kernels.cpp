// Compiled once for each instruction set.
#include "narrow.h"
#include "wide.h"

namespace attnmux::ATTNMUX_ISA {
namespace {

template <class Action>
auto with_element(const Problem& p, Action action) {
  if (p.dtype == Dtype::bfloat16) return action(BFloat16{});
  if (p.dtype == Dtype::float16) return action(Float16{});
  return action(Float32{});
}

template <class Action>
void with_kernel(const Problem& p, const Task& task, Scratch& scratch, Action action) {
  with_element(p, [&](auto element) {
    using T = decltype(element);
    task.narrow ? action(NarrowKernel<T>(p, task, scratch))
                : action(WideKernel<T>(p, task, scratch));
  });
}

Index wide_task_rows(const Problem& p) {
  return with_element(p, [&](auto element) { return WideKernel<decltype(element)>::task_rows(p); });
}

Index scratch_bytes(const Problem& p, const Task& task) {
  Scratch scratch(nullptr);
  with_kernel(p, task, scratch, [](auto&&) {});
  return scratch.used();
}

void run(const Problem& p, const Task& task, char* memory, float* partials) {
  Scratch scratch(memory);
  with_kernel(p, task, scratch, [&](auto&& kernel) { kernel.run(partials); });
}

void merge(const Problem& p, const Merge& job, const float* partials) {
  with_element(p, [&](auto element) { merge_splits<decltype(element)>(p, job, partials); });
}

}  // namespace

extern const Kernels kernels{kTileRows, wide_task_rows, scratch_bytes, run, merge};

}  // namespace attnmux::ATTNMUX_ISA
