// One random case: its draws, its description, and how its results are judged.
#pragma once

#include <functional>
#include <string>

#include "kernel_table.h"
#include "random.h"

namespace attnmux::testing {

// An exact result, and the size that it would have if its terms did not happen to cancel.
struct Sum {
  double value = 0, squares = 0;

  void add(double term) { value += term, squares += term * term; }
  Sum times(double factor) const { return {value * factor, squares * factor * factor}; }
};

constexpr int kMostThreads = 3;

class RandomCase : public Random {
 public:
  RandomCase(std::uint64_t seed, const char* kind);

  const Dtype dtype = pick({Dtype::float32, Dtype::bfloat16, Dtype::float16});
  const int threads = int(between(1, kMostThreads));
  // Roughly the multiply-adds that the case may take. Shapes are drawn until they fit.
  const Index budget = one_in(10) ? 1 << 24 : 1 << 21;

  void note(const std::string& name, const std::vector<Index>& numbers);
  const std::string& description() const { return description_; }
  void on_each_instruction_set(const std::function<void(const Kernels&)>& check);

 private:
  std::string description_;
};

// These throw. `where` numbers the token or slot.
void expect(bool holds, const char* what);
void expect_close(const Values& actual, const std::vector<Sum>& expected, Dtype dtype,
                  const char* what, Index where);
void expect_lse_close(double actual, double expected, Dtype dtype, Index where);

// The kinds of case.
void try_attend(RandomCase&);
void try_attend_sparse(RandomCase&);
void try_choose_keys(RandomCase&);
void try_convolve(RandomCase&);
void try_attend_linear(RandomCase&);
void try_flush_to_zero(RandomCase&);
void try_many_threads(RandomCase&);
void try_merge(RandomCase&);
void try_project(RandomCase&);
void try_write_cache(RandomCase&);

}  // namespace attnmux::testing
