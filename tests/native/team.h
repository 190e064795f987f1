// While a Team lives, the kernels run on its threads.
#pragma once

#include <condition_variable>
#include <mutex>
#include <thread>

#include "threads.h"

namespace attnmux::testing {

class Team {
 public:
  explicit Team(int size);
  ~Team();

 private:
  using Work = void (*)(Index, Index, void*);

  // Null work ends the threads.
  void run(Range numbers, Work work, void* context);
  void serve(int member);
  void take_part(int member) const;

  std::vector<std::thread> threads_;
  std::mutex mutex_;
  std::condition_variable changed_;
  Range numbers_{};
  Work work_ = nullptr;
  void* context_ = nullptr;
  Index round_ = 0;
  std::size_t busy_ = 0;
};

}  // namespace attnmux::testing
