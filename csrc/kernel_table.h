// The kernels of one instruction set, as a table of functions that kernels/kernels.cpp fills. A
// kernel that is given null scratch memory does no work, and returns how many bytes it needs.
#pragma once

#include "indexer.h"
#include "linear.h"
#include "merge.h"
#include "project.h"
#include "task.h"
#include "threads.h"

namespace attnmux {

using SoftmaxKernel = Index (*)(const Problem&, const Task&, char* scratch, float* partials,
                                Following<Task>);

struct Kernels {
  bool (*is_narrow)(const Problem&, Index rows, Index keys);
  Index tile_rows;  // The wide kernel's tasks start at multiples of this.
  Index (*wide_task_rows)(const Problem&);
  SoftmaxKernel attend_narrow, attend_wide;
  void (*merge_splits)(const Problem&, const Merge&, const float* partials);
  void (*merge_results)(const MergeProblem&, Range tokens);
  void (*encode)(Dtype, Row from, const Pages&, Index page, Index place, Index head);
  Index (*project)(const Projection&, Range heads, char* scratch);
  Index (*rank_keys)(const IndexerProblem&, const IndexerTask&, char* scratch);
  Index (*attend_chunked)(const LinearProblem&, const LinearTask&, char* scratch,
                          Following<LinearTask>);
  Index (*attend_recurrent)(const LinearProblem&, const LinearTask&, char* scratch);
  Index (*convolve)(const ConvProblem&, Range channels, char* scratch);
  float (*only_multiply_add)(Dtype, Index operations);
  float (*only_read)(char* data, Index bytes, bool write_back);
};

// The fastest instruction set may differ between the kernels that arithmetic limits, as in prefill,
// and those that memory limits, as in decode.
inline Kernels for_phases(Kernels prefill, const Kernels& decode) {
  prefill.is_narrow = decode.is_narrow;
  prefill.attend_narrow = decode.attend_narrow;
  prefill.merge_splits = decode.merge_splits;  // It must round as the narrow kernel does.
  prefill.attend_recurrent = decode.attend_recurrent;
  prefill.project = decode.project;
  return prefill;
}

}  // namespace attnmux
