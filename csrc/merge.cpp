// Checks a merge, and shares its tokens among the threads.
#include "merge.h"

#include "kernel_table.h"
#include "validate.h"

namespace attnmux {

void merge(const MergeProblem& p, const Kernels& kernels, int max_threads) {
  const Rows& out = p.merged.out;
  for (const Rows& part : {p.a.out, p.b.out}) {
    require(part.tokens == out.tokens && part.heads == out.heads && part.dim == out.dim,
            "the parts differ in shape");
  }
  // An element takes as long as this many multiply-adds of attention, and a row as 64 elements.
  constexpr double kElementCost = 16;
  const int threads =
      threads_for(kElementCost * out.tokens * out.heads * (out.dim + 64), max_threads);
  run_tasks(threads, threads, [&](Index i, char* scratch, Turns*) {
    if (scratch) kernels.merge_results(p, piece({0, out.tokens}, i, threads));
    return Index{0};
  });
}

}  // namespace attnmux
