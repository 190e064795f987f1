#include "random_case.h"

#include <sstream>
#include <stdexcept>

#include "instruction_sets.h"

namespace attnmux::testing {
namespace {

// In the order of Dtype. The tolerances are those of tests/support/oracle.py.
constexpr struct {
  const char* name;
  double tolerance, lse_tolerance;
} kDtypes[] = {{"float32", 2e-5, 1e-4}, {"bfloat16", 1.2e-2, 1e-2}, {"float16", 2e-3, 1e-4}};

template <class... Parts>
std::string join(const Parts&... parts) {
  std::ostringstream text;
  (text << ... << parts);
  return text.str();
}

}  // namespace

RandomCase::RandomCase(std::uint64_t seed, const char* kind)
    : Random(seed),
      description_(join("Repeat with SEED=", seed, " CASES=1: ", kind, " in ",
                        kDtypes[int(dtype)].name, ", threads ", threads, "\n")) {}

void RandomCase::note(const std::string& name, const std::vector<Index>& numbers) {
  description_ += "  " + name + ":";
  for (const Index number : numbers) description_ += " " + std::to_string(number);
  description_ += "\n";
}

void RandomCase::on_each_instruction_set(const std::function<void(const Kernels&)>& check) {
  const std::string common = description_;
  for (const InstructionSet& set : instruction_sets()) {
    description_ = join(common, "  instruction set: ", set.name, "\n");
    check(*set.kernels);
  }
}

void expect(bool holds, const char* what) {
  if (!holds) throw std::runtime_error(what);
}

// The error is relative to the result's norm, or to its terms' where they cancel. The two are alike
// except in a result of very few numbers, which may come out near zero by chance.
void expect_close(const Values& actual, const std::vector<Sum>& expected, Dtype dtype,
                  const char* what, Index where) {
  expect(actual.size() == expected.size(), "the sizes differ");
  double errors = 0, results = 0, terms = 0;
  for (std::size_t i = 0; i < actual.size(); ++i) {
    if (std::isnan(actual[i]) && std::isnan(expected[i].value)) continue;
    errors += (actual[i] - expected[i].value) * (actual[i] - expected[i].value);
    results += expected[i].value * expected[i].value;
    terms += expected[i].squares;
  }
  const double error = std::sqrt(errors / std::max({results, terms, 1e-6}));
  if (error <= kDtypes[int(dtype)].tolerance) return;
  throw std::runtime_error(join("relative error ", error, " in ", what, " ", where));
}

void expect_lse_close(double actual, double expected, Dtype dtype, Index where) {
  if (std::isnan(actual) && std::isnan(expected)) return;
  const double allowed = kDtypes[int(dtype)].lse_tolerance + 1e-6 * std::abs(expected);
  if (std::isinf(expected) ? actual == expected : std::abs(actual - expected) <= allowed) return;
  throw std::runtime_error(join("LSE ", actual, " instead of ", expected, " in token ", where));
}

}  // namespace attnmux::testing
