// Validates the linear family's calls, and cuts them into tasks for the threads.
#include "linear.h"

#include <vector>

#include "kernel_table.h"
#include "threads.h"
#include "validate.h"

namespace attnmux {
namespace {

// With fewer tokens for each state that is kept, copying states to and from the chunked kernel's
// order costs more than it saves. So a tree, which keeps every state, never reaches that kernel.
constexpr Index kMinChunkedTokens = 4;
// A chunked task goes through all of its states for each chunk, so they must stay in L2.
constexpr Index kTaskStateFloats = 1 << 16;
constexpr Index kTasksPerThread = 4;
constexpr Index kTaskChannels = 1024;

Index kept_states(const StatePlan& plan, const StateSequence& s) {
  return std::count_if(plan.targets + s.query_start, plan.targets + s.tokens().end,
                       [](Index slot) { return slot >= 0; });
}

// Checks every row and slot of the plan, and returns its number of tokens.
Index validate_slots(const StatePlan& plan, Index tokens, Index slots) {
  Index taken = 0, total = 0;
  for (Index i = 0; i < plan.sequence_count; ++i) {
    const StateSequence& s = plan.sequences[i];
    require(s.query_start >= taken && s.query_len > 0 && s.query_len <= tokens - s.query_start,
            "a sequence's tokens overlap another's or lie outside the input");
    require(s.source >= -1 && s.source < slots, "a slot lies outside the cache");
    taken = s.tokens().end;
    total += s.query_len;
    for (Index t = s.query_start; t < taken; ++t) {
      const Index slot = plan.targets[t];
      require(slot >= (t == taken - 1 ? 0 : -1) && slot < slots, "a slot lies outside the cache");
    }
    bool branches = false;
    for (Index t = s.query_start; plan.parents && t < taken; ++t) {
      require(plan.parents[t] >= -1 && plan.parents[t] < t - s.query_start,
              "a token's parent is not an earlier token");
      branches |= plan.branches_at(s, t);
    }
    require(!branches || kept_states(plan, s) == s.query_len, "a tree's token has no slot");
  }
  return total;
}

bool same_shape(const Rows& a, const Rows& b) {
  return a.tokens == b.tokens && a.heads == b.heads && a.dim == b.dim;
}

}  // namespace

void attend_linear(const LinearProblem& p, const Kernels& kernels, int max_threads) {
  require_head_dim(p.k.dim);
  require_head_dim(p.v.dim);
  require(same_shape(p.q, p.k) && same_shape(p.v, p.out) && p.v.tokens == p.k.tokens &&
              p.k.heads > 0 && p.v.heads > 0 && p.v.heads % p.k.heads == 0,
          "linear attention's shapes do not fit");
  const Index tokens = validate_slots(p, p.q.tokens, p.slots);
  const int threads = threads_for(3.0 * tokens * p.v.heads * p.k.dim * p.v.dim, max_threads);

  // Heads are independent, so how they are grouped into tasks changes no bit of the result.
  std::vector<LinearTask> tasks;
  for (const StateSequence* s = p.sequences; s != p.sequences + p.sequence_count; ++s) {
    const bool chunked = s->query_len >= kMinChunkedTokens * kept_states(p, *s);
    const Index share =
        threads == 1 ? 1 : ceil_div(s->query_len * threads * kTasksPerThread, tokens);
    const Index wholes = chunked ? p.k.heads : 1, heads = p.v.heads / wholes;
    const Index to_fit = chunked ? ceil_div(heads * p.k.dim * p.v.dim, kTaskStateFloats) : 1;
    const Index parts = std::min(heads, std::max(to_fit, ceil_div(share, wholes)));
    for (Index whole = 0; whole < wholes; ++whole) {
      for (Index i = 0; i < parts; ++i) {
        tasks.push_back({s, piece({whole * heads, (whole + 1) * heads}, i, parts), chunked});
      }
    }
  }
  std::stable_sort(tasks.begin(), tasks.end(), [](const auto& a, const auto& b) {
    return a.sequence->query_len * a.heads.size() > b.sequence->query_len * b.heads.size();
  });
  run_tasks(threads, Index(tasks.size()), [&](Index i, char* scratch, Turns* turns) {
    return tasks[i].chunked ? kernels.attend_chunked(p, tasks[i], scratch, {tasks, turns})
                            : kernels.attend_recurrent(p, tasks[i], scratch);
  });
}

void convolve(const ConvProblem& p, const Kernels& kernels, int max_threads) {
  const Index channels = p.x.dim, width = p.weight.heads;
  require(same_shape(p.x, p.out) && width > 0 && p.weight.dim == channels &&
              p.states.dim == channels && p.states.heads == width - 1 &&
              (!p.bias.data || p.bias.dim == channels),
          "the convolution's shapes do not fit");
  const Index tokens = validate_slots(p, p.x.tokens, p.states.tokens);
  // Staging a weight, and SiLU, each cost several multiply-adds.
  const int threads = threads_for(8.0 * channels * (width + 2 * tokens), max_threads);
  run_tasks(threads, ceil_div(channels, kTaskChannels), [&](Index i, char* scratch, Turns*) {
    return kernels.convolve(p, overlap({i * kTaskChannels, (i + 1) * kTaskChannels}, {0, channels}),
                            scratch);
  });
}

}  // namespace attnmux
