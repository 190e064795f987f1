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
  const std::unique_ptr<float[]> partials(new float[schedule.partial_floats]);
  run_tasks(
      schedule.threads, max_threads, Index(schedule.tasks.size()),
      [&](Index i, char* scratch, Turns* turns) {
        return kernels.attend(p, schedule.tasks[i], scratch, partials.get(),
                              {schedule.tasks, turns});
      },
      Index(schedule.merges.size()),
      [&](Index i) { kernels.merge_splits(p, schedule.merges[i], partials.get()); });
}

}  // namespace attnmux
