// random_cases SEED COUNT checks the kernels on the cases of COUNT seeds from SEED up.
#include <unistd.h>

#include <csignal>
#include <cstdio>
#include <cstdlib>

#include "instruction_sets.h"
#include "random_case.h"
#include "team.h"

// The sanitizers abort, so that the case is printed after their report.
#pragma GCC visibility push(default)
extern "C" const char* __asan_default_options() { return "abort_on_error=1"; }
extern "C" const char* __ubsan_default_options() { return "abort_on_error=1:print_stacktrace=1"; }
#pragma GCC visibility pop

namespace attnmux::testing {
namespace {

// They take turns. attend has the most paths.
constexpr struct {
  const char* name;
  void (*run)(RandomCase&);
} kKinds[] = {{"attend", try_attend},
              {"write_cache", try_write_cache},
              {"attend_sparse", try_attend_sparse},
              {"attend", try_attend},
              {"choose_keys", try_choose_keys},
              {"project", try_project},
              {"attend", try_attend},
              {"attend_linear", try_attend_linear},
              {"convolve", try_convolve},
              {"attend", try_attend},
              {"merge", try_merge}};

const RandomCase* current = nullptr;

[[noreturn]] void print_case_and_exit(int) {
  if (current) {
    const std::string& text = current->description();
    [[maybe_unused]] const auto written = write(STDERR_FILENO, text.data(), text.size());
  }
  _exit(EXIT_FAILURE);
}

void run(std::uint64_t seed, const char* name, void (*kind)(RandomCase&)) {
  RandomCase test(seed, name);
  current = &test;
  try {
    kind(test);
  } catch (const std::exception& failure) {
    std::fprintf(stderr, "Failed: %s\n", failure.what());
    std::abort();
  }
  current = nullptr;
}

}  // namespace
}  // namespace attnmux::testing

int main(int argc, char** argv) {
  using namespace attnmux::testing;
  unsigned long long first, count;
  if (argc != 3 || std::sscanf(argv[1], "%llu", &first) != 1 ||
      std::sscanf(argv[2], "%llu", &count) != 1) {
    std::fprintf(stderr, "usage: %s SEED COUNT\n", argv[0]);
    return EXIT_FAILURE;
  }
  std::signal(SIGABRT, print_case_and_exit);
#ifndef __SANITIZE_ADDRESS__
  std::signal(SIGSEGV, print_case_and_exit);
#endif
  const Team team(kMostThreads);
  for (auto seed = first; seed < first + count; ++seed) {
    const auto& kind = kKinds[seed % std::size(kKinds)];
    run(seed, kind.name, kind.run);
    run(seed, "flush to zero", try_flush_to_zero);
    run(seed, "many threads", try_many_threads);
  }
  std::printf("%llu cases from seed %llu passed on", count, first);
  for (const auto& set : attnmux::instruction_sets()) std::printf(" %s", set.name);
  std::printf("\n");
}
