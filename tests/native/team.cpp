// Threads that take the place of torch's, and like those live from one call to the next.
#include "team.h"

namespace attnmux::testing {
namespace {

Team* current = nullptr;

}  // namespace

Team::Team(int size) {
  current = this;
  parallel_for = [](Index begin, Index end, Index, Work work, void* context) {
    current->run({begin, end}, work, context);
    return 0;
  };
  for (int member = 1; member < size; ++member) threads_.emplace_back(&Team::serve, this, member);
}

Team::~Team() {
  parallel_for = nullptr;
  run({0, 0}, nullptr, nullptr);
  for (std::thread& thread : threads_) thread.join();
}

void Team::run(Range numbers, Work work, void* context) {
  std::unique_lock lock(mutex_);
  numbers_ = numbers, work_ = work, context_ = context;
  busy_ = threads_.size(), ++round_;
  lock.unlock();
  changed_.notify_all();
  take_part(0);
  lock.lock();
  changed_.wait(lock, [&] { return busy_ == 0; });
}

void Team::serve(int member) {
  std::unique_lock lock(mutex_);
  for (Index round = 1, is_last = false; !is_last; ++round) {
    changed_.wait(lock, [&] { return round_ == round; });
    is_last = !work_;
    lock.unlock();
    take_part(member);
    lock.lock();
    --busy_;
    changed_.notify_all();
  }
}

void Team::take_part(int member) const {
  const Index each = ceil_div(numbers_.size(), Index(threads_.size()) + 1);
  const Index first = numbers_.begin + member * each;
  const Range own = overlap(numbers_, {first, first + each});
  if (!own.empty()) work_(own.begin, own.end, context_);
}

}  // namespace attnmux::testing
