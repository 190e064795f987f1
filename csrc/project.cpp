// Validates a projection, and shares its heads out among the threads.
#include "project.h"

#include "kernel_table.h"
#include "threads.h"
#include "validate.h"

namespace attnmux {

void project(const Projection& p, const Kernels& kernels, int max_threads) {
  require_head_dim(p.x.dim);
  require_head_dim(p.out.dim);
  require(p.out.tokens == p.x.tokens && p.out.heads == p.x.heads && p.weights.tokens == p.x.heads &&
              p.weights.heads == p.x.dim && p.weights.dim == p.out.dim,
          "the projection's shapes do not fit");
  const int threads =
      threads_for(double(p.x.tokens) * p.x.heads * p.x.dim * p.out.dim, max_threads);
  // Tasks are few, because the next head's weights can be prefetched only within a task.
  const Index tasks = std::min<Index>(p.x.heads, threads == 1 ? 1 : 2 * threads);
  run_tasks(threads, tasks, [&](Index i, char* scratch, Turns*) {
    return kernels.project(p, piece({0, p.x.heads}, i, tasks), scratch);
  });
}

}  // namespace attnmux
