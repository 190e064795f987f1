// Compiled once for each instruction set.
#include "../kernel_table.h"
#include "convolution.h"
#include "delta_chunked.h"
#include "delta_recurrent.h"
#include "encode.h"
#include "indexer.h"
#include "narrow.h"
#include "projection.h"
#include "wide.h"

namespace attnmux::ATTNMUX_ISA {
namespace {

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

Index attend(const Problem& p, const Task& task, char* memory, float* partials) {
  const auto wide = [&](auto t) { return run<WideKernel<decltype(t)>>(p, task, memory, partials); };
  const auto narrow = [&](auto s) {
    return run<NarrowKernel<decltype(s)>>(p, task, memory, partials);
  };
  if (!task.narrow) return with_element(p.dtype, wide);
  return p.k.format == Format::plain ? with_element(p.dtype, narrow)
                                     : with_codes(p.k.format, narrow);
}

Index project(const Projection& p, Range heads, char* memory) {
  return with_element(p.dtype,
                      [&](auto t) { return run<ProjectionKernel<decltype(t)>>(p, heads, memory); });
}

Index rank_keys(const IndexerProblem& p, const IndexerTask& task, char* memory) {
  return with_element(p.dtype,
                      [&](auto t) { return run<IndexerKernel<decltype(t)>>(p, task, memory); });
}

Index delta_rule(const DeltaProblem& p, const DeltaTask& task, char* memory) {
  return task.chunked ? run<ChunkedDelta>(p, task, memory) : run<RecurrentDelta>(p, task, memory);
}

Index convolve(const ConvProblem& p, Range channels, char* memory) {
  return run<Convolution>(p, channels, memory);
}

}  // namespace

extern const Kernels kernels{kTileRows, wide_task_rows, attend,     merge_splits, encode,
                             project,   rank_keys,      delta_rule, convolve};

}  // namespace attnmux::ATTNMUX_ISA
