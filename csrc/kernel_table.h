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

struct Kernels {
  Index max_narrow_rows;
  Index tile_rows;  // The wide kernel's tasks start at multiples of this.
  Index (*wide_task_rows)(const Problem&);
  Index (*attend)(const Problem&, const Task&, char* scratch, float* partials, Following<Task>);
  void (*merge_splits)(const Problem&, const Merge&, const float* partials);
  void (*merge_results)(const MergeProblem&, Range tokens);
  void (*encode)(Dtype, Row from, const Pages&, Index page, Index place, Index head);
  Index (*project)(const Projection&, Range heads, char* scratch);
  Index (*rank_keys)(const IndexerProblem&, const IndexerTask&, char* scratch);
  Index (*attend_linear)(const LinearProblem&, const LinearTask&, char* scratch,
                         Following<LinearTask>);
  Index (*convolve)(const ConvProblem&, Range channels, char* scratch);
  float (*only_multiply_add)(Dtype, Index operations);
  float (*only_read)(char* data, Index bytes, bool write_back);
};

}  // namespace attnmux
