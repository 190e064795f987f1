// Runs the tasks of softmax attention, and then merges the results of split keys.
#include "attend.h"

#include <memory>

#include "schedule.h"
#include "threads.h"
#include "validate.h"

namespace attnmux {

void attend(const Problem& p, const Kernels& kernels, int max_threads) {
  validate_shapes(p);
  require(!has_scaled_rows(p.k.format), "rows with scales of their own are for the sparse family");
  validate_plan(p, p.q.tokens, p.k);
  validate_features(p);
  attend_checked(p, kernels, max_threads);
}

void attend_checked(const Problem& p, const Kernels& kernels, int max_threads) {
  const Schedule schedule = make_schedule(p, kernels, max_threads);
  // Records are read in whole vectors, which may pass the end of the last.
  const std::unique_ptr<float[]> partials(
      new float[schedule.partial_floats + kCacheLine / sizeof(float)]);
  run_tasks(schedule.threads, Index(schedule.tasks.size()),
            [&](Index i, char* scratch, Turns* turns) {
              const Task& task = schedule.tasks[i];
              return (task.narrow ? kernels.attend_narrow : kernels.attend_wide)(
                  p, task, scratch, partials.get(), {schedule.tasks, turns});
            });
  // A float that another core has written takes as long as this many multiply-adds.
  constexpr double kFloatCost = 32;
  run_tasks(threads_for(kFloatCost * schedule.partial_floats, schedule.threads),
            Index(schedule.merges.size()), [&](Index i, char* scratch, Turns*) {
              if (scratch) kernels.merge_splits(p, schedule.merges[i], partials.get());
              return Index{0};
            });
}

}  // namespace attnmux
