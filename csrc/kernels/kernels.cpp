// Chooses the kernel for each task and element type, and fills the table of kernel_table.h. This
// file is compiled once for each instruction set, in that set's namespace.
#include "../kernel_table.h"
#include "convolution.h"
#include "encode.h"
#include "indexer.h"
#include "limits.h"
#include "linear_chunked.h"
#include "linear_recurrent.h"
#include "merge.h"
#include "narrow.h"
#include "projection.h"
#include "wide.h"

namespace attnmux::ATTNMUX_ISA {
namespace {

// With few rows the wide kernel would leave too many of its lanes empty. 16 rows fill them, and it
// then wins if they are several vectors, or if there are too few keys to repay the narrow kernel's
// work on each row. It would have to decode a quantised cache first.
bool is_narrow(const Problem& p, Index rows, Index keys) {
  if (rows == 16 && p.k.format == Format::plain) return kLanes == 16 && keys > kBlockKeys;
  return rows <= std::max(16, kLanes * 3 / 2) && !has_scaled_rows(p.k.format);
}

// A kernel's constructor takes its arrays from the scratch memory, or with none only measures them.
template <class Kernel, class Call, class Work, class... Arguments>
Index run(const Call& p, const Work& task, char* memory, Arguments... arguments) {
  Scratch scratch(memory);
  Kernel kernel(p, task, scratch);
  if (memory) kernel.run(arguments...);
  return scratch.used();
}

Index wide_task_rows(const Problem& p) {
  return with_element(p.dtype, [&](auto t) { return WideKernel<decltype(t)>::task_rows(p); });
}

Index attend_wide(const Problem& p, const Task& task, char* memory, float* partials,
                  Following<Task> following) {
  return with_element(p.dtype, [&](auto t) {
    return run<WideKernel<decltype(t)>>(p, task, memory, partials, following);
  });
}

Index attend_narrow(const Problem& p, const Task& task, char* memory, float* partials,
                    Following<Task> following) {
  if (p.k.format == Format::plain) {
    return with_element(p.dtype, [&](auto t) {
      return run<NarrowKernel<decltype(t), kIsBFloat16<decltype(t)>>>(p, task, memory, partials,
                                                                      following);
    });
  }
  return with_codes(p.k.format, [&](auto s) {
    return p.dtype == Dtype::bfloat16
               ? run<NarrowKernel<decltype(s), true>>(p, task, memory, partials, following)
               : run<NarrowKernel<decltype(s), false>>(p, task, memory, partials, following);
  });
}

void merge(const MergeProblem& p, Range tokens) {
  with_element(p.dtype, [&](auto t) { merge_results<decltype(t)>(p, tokens); });
}

Index project(const Projection& p, Range heads, char* memory) {
  return with_element(p.dtype,
                      [&](auto t) { return run<ProjectionKernel<decltype(t)>>(p, heads, memory); });
}

Index rank_keys(const IndexerProblem& p, const IndexerTask& task, char* memory) {
  return with_element(p.dtype,
                      [&](auto t) { return run<IndexerKernel<decltype(t)>>(p, task, memory); });
}

Index attend_chunked(const LinearProblem& p, const LinearTask& task, char* memory,
                     Following<LinearTask> following) {
  return p.dtype == Dtype::bfloat16
             ? run<ChunkedLinear<kPaired<BFloat16>>>(p, task, memory, following)
             : run<ChunkedLinear<false>>(p, task, memory, following);
}

Index attend_recurrent(const LinearProblem& p, const LinearTask& task, char* memory) {
  return run<RecurrentLinear>(p, task, memory);
}

Index convolve(const ConvProblem& p, Range channels, char* memory) {
  return run<Convolution>(p, channels, memory);
}

float multiply_adds(Dtype dtype, Index operations) {
  return with_element(dtype, [&](auto t) {
    return only_multiply_add<decltype(t)>(operations, 0.7f + float(operations % 2));
  });
}

}  // namespace

extern const Kernels kernels{is_narrow,   kTileRows,     wide_task_rows, attend_narrow,
                             attend_wide, merge_splits,  merge,          encode,
                             project,     rank_keys,     attend_chunked, attend_recurrent,
                             convolve,    multiply_adds, only_read};

}  // namespace attnmux::ATTNMUX_ISA
