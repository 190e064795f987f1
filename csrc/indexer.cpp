// Cuts the indexer's work into tasks, and joins the best keys of a token whose keys were split.
#include "indexer.h"

#include <numeric>
#include <vector>

#include "kernel_table.h"
#include "threads.h"
#include "validate.h"

namespace attnmux {
namespace {

constexpr Index kTaskTokens = 8;  // They share each block of keys.
constexpr Index kTasksPerThread = 4;
constexpr Index kMinSplitKeys = 1024;

// Tokens that see at most topk keys take them all, and need no scores.
std::vector<IndexerTask> settle_or_schedule(const IndexerProblem& p) {
  std::vector<IndexerTask> tasks;
  for (Index i = 0; i < p.sequence_count; ++i) {
    const Sequence& s = p.sequences[i];
    for (Index t = s.query_start; t < s.query_start + s.query_len; ++t) {
      if (!p.must_choose(t)) {
        std::int32_t* const out = p.out + t * p.topk;
        std::iota(out, out + p.keys_of(t).size(), p.key_lo[t]);
        std::fill(out + p.keys_of(t).size(), out + p.topk, -1);
      } else if (!tasks.empty() && tasks.back().sequence == i && tasks.back().tokens.end == t &&
                 tasks.back().tokens.size() < kTaskTokens) {
        ++tasks.back().tokens.end;
      } else {
        tasks.push_back({i, {t, t + 1}, {}, nullptr, 0});
      }
    }
  }
  for (IndexerTask& task : tasks) task.keys = keys_seen(p, task.tokens);
  return tasks;
}

double pairs_of(const IndexerTask& task) { return double(task.tokens.size() * task.keys.size()); }

}  // namespace

void write_best(const IndexerProblem& p, Index token, Rank* ranks, Index count) {
  keep_best(ranks, count, p.topk);
  std::int32_t* const out = p.out + token * p.topk;
  std::transform(ranks, ranks + p.topk, out, [](Rank rank) { return std::int32_t(~rank); });
  std::sort(out, out + p.topk);
}

void choose_keys(const IndexerProblem& p, const Kernels& kernels, int max_threads) {
  require_head_dim(p.q.dim);
  require(p.q.heads > 0 && p.k.heads == 1 && p.k.dim == p.q.dim && p.topk > 0,
          "the indexer's shapes do not fit");
  require(p.k.format == Format::plain || p.k.format == Format::indexer_rows,
          "the indexer cannot read this format");
  validate_plan(p, p.q.tokens, p.k);
  const std::vector<IndexerTask> wholes = settle_or_schedule(p);
  double pairs = 0;
  for (const IndexerTask& whole : wholes) pairs += pairs_of(whole);
  const int threads = threads_for(pairs * p.q.heads * p.q.dim, max_threads);

  // Only a task that is a large share of the call is split, so the memory for partial results grows
  // with the threads and not with the tokens.
  struct Split {
    Index token;
    Rank* ranks;
    Index count;
  };
  std::vector<IndexerTask> tasks;
  std::vector<Split> splits;
  std::vector<std::vector<Rank>> partials;
  for (const IndexerTask& whole : wholes) {
    const Index wanted =
        threads == 1 ? 1 : Index(pairs_of(whole) / pairs * threads * kTasksPerThread);
    const Index parts = std::min(wanted, whole.keys.size() / std::max(kMinSplitKeys, p.topk));
    if (parts <= 1) {
      tasks.push_back(whole);
      continue;
    }
    const Index stride = parts * p.topk;
    Rank* const ranks = partials.emplace_back(whole.tokens.size() * stride).data();
    for (Index i = 0; i < parts; ++i) {
      tasks.push_back(
          {whole.sequence, whole.tokens, piece(whole.keys, i, parts), ranks + i * p.topk, stride});
    }
    for (Index i = 0; i < whole.tokens.size(); ++i) {
      splits.push_back({whole.tokens.begin + i, ranks + i * stride, stride});
    }
  }
  std::sort(tasks.begin(), tasks.end(),
            [](const auto& a, const auto& b) { return pairs_of(a) > pairs_of(b); });
  run_tasks(threads, Index(tasks.size()), [&](Index i, char* scratch, Turns*) {
    return kernels.rank_keys(p, tasks[i], scratch);
  });
  for_each_number(threads, Index(splits.size()), [&](Index i) {
    write_best(p, splits[i].token, splits[i].ranks, splits[i].count);
  });
}

}  // namespace attnmux
