// Decides the tasks of softmax attention. A sequence with few query rows goes to the narrow kernel,
// and any other to the wide one. Long contexts are split along their keys, as in Flash-Decoding.
//
// Only the choice of kernel and the splits change a result's bits, and both depend on the sequence
// alone. How heads and rows are grouped into tasks may depend on the batch and the threads. Keys
// that sequences share are the exception: they are split off, and get tasks with the rows of them
// all.
#include "schedule.h"

#include "threads.h"
#include "validate.h"

namespace attnmux {
namespace {

// A split has kSplitKeys, or fewer where a sequence would not have kEnoughTasks otherwise.
constexpr Index kMinKeysToSplit = 1024;
constexpr Index kSplitKeys = 512;
constexpr double kEnoughTasks = 32;
constexpr Index kMaxSplits = 64;
constexpr Index kSplitMultiple = 64;
// With more rows than this, a split costs more. Such a sequence is split only until its rows times
// its splits reach kEnoughRows, which keeps the threads of any machine busy.
constexpr Index kFewRows = 128;
constexpr Index kSplitKeysOfManyRows = 2048;
constexpr Index kEnoughRows = 1 << 14;
constexpr Index kMergeRows = 8;

// Costs count multiply-adds. Fetching a key costs about as much as this many rows do.
constexpr Index kFetchRows = 4;
constexpr Index kMinTaskCost = Index{1} << 16;
constexpr Index kTasksPerThread = 16;
// Where cutting a task adds memory traffic, the task may be this many times as long as others.
constexpr Index kCoarser = 4;

Index cost_of(const Problem& p, Index rows, Index keys) {
  // The cap keeps any length from overflowing. Such a task is the longest either way.
  constexpr double kCap = 1e15;
  const double cost = double(rows + kFetchRows) * double(keys + 1) * double(p.k.dim + p.v.dim);
  return Index(std::min(cost, kCap));
}

// How some keys are cut. Splits end at multiples of their length, and so tend to end where pages
// do.
struct Splits {
  Range keys;
  Index length;

  Splits(const Problem& p, const Kernels& kernels, Index rows, Range all)
      : keys(all), length(kMaxLength) {
    const bool few = rows <= kFewRows;
    const Index most = few ? kMaxSplits : std::min(kMaxSplits, kEnoughRows / rows / p.k.heads);
    if (most < 2 || keys.size() < (few ? kMinKeysToSplit : 2 * kSplitKeysOfManyRows + 1)) return;
    // More tasks than there is work for threads would only add their own cost.
    const double threads = double(cost_of(p, rows, keys.size())) * p.k.heads / kMinThreadCost;
    const Index wanted = ceil_div(Index(std::clamp(threads, 1.0, kEnoughTasks)), p.k.heads);
    const Index shortest = kSplitKeys / (kernels.is_narrow(p, rows, keys.size()) ? 4 : 2);
    const Index usual = few ? std::clamp(keys.size() / wanted / kSplitMultiple * kSplitMultiple,
                                         shortest, kSplitKeys)
                            : kSplitKeysOfManyRows;
    length = round_up(std::max(usual, ceil_div(keys.size(), most)), kSplitMultiple);
  }

  Index count() const {
    return keys.empty() ? 0 : ceil_div(keys.end, length) - keys.begin / length;
  }
  Range at(Index i) const {
    const Index begin = (keys.begin / length + i) * length;
    return overlap(keys, {begin, begin + length});
  }
};

class Builder {
 public:
  Builder(const Problem& p, const Kernels& kernels) : p_(p), kernels_(kernels), group_(p.group()) {}

  Schedule build(int max_threads) {
    double total = 0;
    for (Index i = 0; i < p_.sequence_count; ++i) {
      const Sequence& s = p_.sequences[i];
      total += double(cost_of(p_, s.query_len * group_, keys_seen(p_, s.tokens()).size()));
    }
    for (Index i = 1; i < p_.shared_count; ++i) {  // A group fetches its keys only once.
      if (p_.shared[i].group == p_.shared[i - 1].group)
        total -= double(cost_of(p_, 0, p_.shared[i].keys.size()));
    }
    total *= double(p_.k.heads);
    const int threads = threads_for(total, max_threads);
    const double share = threads == 1 ? total : total / threads / kTasksPerThread;
    task_cost_ = Index(std::clamp(share, double(kMinTaskCost), 1e17));
    if (p_.shared_count > 0) add_shared_keys();
    const Run* run = runs_.data();
    for (Index i = 0; i < p_.sequence_count; ++i) {
      const Run* const first = run;
      while (run != runs_.data() + runs_.size() && run->sequence == i) ++run;
      add_sequence(i, first, run);
    }

    auto& tasks = schedule_.tasks;
    std::sort(tasks.begin(), tasks.end(),
              [](const Task& a, const Task& b) { return a.cost > b.cost; });
    schedule_.threads = int(std::clamp<Index>(Index(tasks.size()), 1, threads));
    return std::move(schedule_);
  }

 private:
  // One sequence's part in some shared keys, and where its tokens are among the sharers.
  struct Run {
    Index sequence;
    Range keys;
    Index splits, first_sharer;
  };

  Range keys_of(const Task& task) const {
    if (task.sharers) return task.keys;
    const Index start = p_.sequences[task.sequence].query_start;
    const Range tokens{start + task.rows.begin / group_, start + ceil_div(task.rows.end, group_)};
    return overlap(keys_seen(p_, tokens), task.keys);
  }

  void add_shared_keys() {
    std::vector<Sharer>& sharers = schedule_.sharers;
    Index tokens = 0;
    for (Index i = 0; i < p_.shared_count; ++i)
      tokens += p_.sequences[p_.shared[i].sequence].query_len;
    sharers.reserve(tokens + 1);  // Tasks point into it, so it must not move.
    for (Index first = 0, end; first < p_.shared_count; first = end) {
      const SharedKeys& leader = p_.shared[first];
      const Index first_sharer = Index(sharers.size());
      Range seen{kMaxLength, 0};
      for (end = first; end < p_.shared_count && p_.shared[end].group == leader.group; ++end) {
        const Index sequence = p_.shared[end].sequence;
        const Sequence& s = p_.sequences[sequence];
        runs_.push_back({sequence, leader.keys, 0, Index(sharers.size())});
        for (Index t = 0; t < s.query_len; ++t) sharers.push_back({sequence, t, 0});
        seen = hull(seen, overlap(keys_seen(p_, s.tokens()), leader.keys));
      }
      const Index rows = (Index(sharers.size()) - first_sharer) * group_;
      const Splits splits(p_, kernels_, rows, seen);
      for (Index i = first; i < end; ++i) runs_[i].splits = splits.count();
      for (Index i = 0; i < splits.count(); ++i) {
        add(task_of(leader.sequence, &sharers[first_sharer], rows, splits.at(i), i));
      }
    }
    sharers.push_back(sharers.back());
    std::sort(runs_.begin(), runs_.end(), [](const Run& a, const Run& b) {
      return std::pair(a.sequence, a.keys.begin) < std::pair(b.sequence, b.keys.begin);
    });
  }

  // Adds the keys that the sequence has to itself, which lie around its runs.
  void add_sequence(Index sequence, const Run* run, const Run* const last) {
    const Sequence& s = p_.sequences[sequence];
    const Range keys = keys_seen(p_, s.tokens());
    const Index rows = s.query_len * group_, first_partial = schedule_.partial_floats;
    if (run == last) {
      Task whole = task_of(sequence, nullptr, rows, keys, -1);
      const Splits splits(p_, kernels_, rows, keys);
      if (splits.count() < 2) return add(whole);
      whole.split_keys = splits.length;
      if (joins_its_splits(whole, splits)) return add(whole);
    }
    Index count = 0;
    const auto next_partial = [&] { return first_partial + count * split_floats(p_, s); };
    for (Index begin = 0;; begin = run++->keys.end) {
      const Range gap{begin, run == last ? kMaxLength : run->keys.begin};
      require(gap.begin <= gap.end, "a sequence's shared keys overlap");
      const Splits splits(p_, kernels_, rows, overlap(keys, gap));
      for (Index i = 0; i < splits.count(); ++i, ++count) {
        Task task = task_of(sequence, nullptr, rows, splits.at(i), next_partial());
        task.narrow = kernels_.is_narrow(p_, rows, splits.keys.size());
        add(task);
      }
      if (run == last) break;
      for (Index t = 0; t < s.query_len; ++t)
        schedule_.sharers[run->first_sharer + t].partial = next_partial();
      count += run->splits;
    }
    schedule_.partial_floats = next_partial();
    for (Index head = 0; head < p_.k.heads; ++head) {
      for (Index row = 0; row < rows; row += kMergeRows) {
        schedule_.merges.push_back(
            {sequence, head, {row, std::min(rows, row + kMergeRows)}, count, first_partial});
      }
    }
  }

  // Where the batch has enough tasks without them, a narrow task takes all of its splits. That
  // saves preparing the queries for each, and passing on the results. Short splits gain the most
  // from it.
  bool joins_its_splits(const Task& whole, const Splits& splits) const {
    const Index heads = p_.k.token_major() ? p_.k.heads : 1;
    return whole.narrow &&
           whole.cost <= task_cost_ * (splits.length < kSplitKeys ? kCoarser : 1) / heads;
  }

  Task task_of(Index sequence, const Sharer* sharers, Index rows, Range keys, Index partial) const {
    const bool narrow = kernels_.is_narrow(p_, rows, keys.size());
    return {sequence,        sharers,   rows,
            {0, p_.k.heads}, {0, rows}, keys,
            narrow,          partial,   cost_of(p_, rows, keys.size())};
  }

  void add(const Task& whole) { whole.narrow ? add_by_heads(whole) : add_by_rows(whole); }

  void add_by_heads(const Task& whole) {
    const Index heads = p_.k.heads;
    // In NHD, reading only some of a token's heads is slower than reading all of them.
    const Index limit = task_cost_ * (p_.k.token_major() ? kCoarser : 1);
    const Index parts = ceil_div(heads, std::clamp<Index>(limit / whole.cost, 1, heads));
    for (Index i = 0; i < parts; ++i) {
      Task task = whole;
      task.heads = piece({0, heads}, i, parts);
      task.cost = whole.cost * task.heads.size();
      schedule_.tasks.push_back(task);
    }
  }

  void add_by_rows(const Task& whole) {
    const Index tile = kernels_.tile_rows, tiles = ceil_div(whole.rows.size(), tile);
    const Index to_fit = ceil_div(tiles, kernels_.wide_task_rows(p_) / tile);
    // Each part fetches the keys again, so the parts are coarser.
    const Index to_balance = whole.cost / task_cost_ / kCoarser;
    const Index parts = std::min(tiles, std::max(to_fit, to_balance));
    for (Index i = 0; i < parts; ++i) {
      Task task = whole;
      task.rows = {i * tiles / parts * tile,
                   std::min((i + 1) * tiles / parts * tile, whole.rows.end)};
      task.keys = keys_of(task);
      task.cost = cost_of(p_, task.rows.size(), task.keys.size());
      for (Index head = 0; head < p_.k.heads; ++head) {
        task.heads = {head, head + 1};
        schedule_.tasks.push_back(task);
      }
    }
  }

  const Problem& p_;
  const Kernels& kernels_;
  const Index group_;
  Index task_cost_ = 0;
  std::vector<Run> runs_;
  Schedule schedule_;
};

}  // namespace

Schedule make_schedule(const Problem& p, const Kernels& kernels, int max_threads) {
  return Builder(p, kernels).build(max_threads);
}

}  // namespace attnmux
