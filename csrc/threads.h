// OpenMP's threads, which on Linux are the ones that torch uses.
#pragma once

namespace attnmux {

// Runs `work` on each thread of a team, or only on the caller: even a team of one costs
// microseconds.
//
// Pass torch's whole thread count even where few threads have work. libgomp ends the threads that a
// smaller team leaves out, and torch's next operation would have to start them again.
template <class Work>
void run_on(int threads, Work work) {
  if (threads <= 1) return work();
#pragma omp parallel num_threads(threads)
  work();
}

}  // namespace attnmux
