// Decides the tasks of softmax attention. A sequence with few query rows goes to the narrow kernel,
// and any other to the wide one. Long contexts are split along their keys, as in Flash-Decoding.
//
// Only the choice of kernel and the splits change a result's bits, and both depend on the sequence
// alone. How heads and rows are grouped into tasks may depend on the batch and the threads.
#include "schedule.h"

#include "threads.h"

namespace attnmux {
namespace {

constexpr Index kMinSplitKeys = 512;
constexpr Index kMaxSplits = 64;
constexpr Index kSplitMultiple = 64;
// With more rows than this, a split costs more. Such a sequence is split only until its rows times
// its splits reach kEnoughRows, which keeps the threads of any machine busy.
constexpr Index kFewRows = 128;
constexpr Index kMinSplitKeysOfManyRows = 2048;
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

class Builder {
 public:
  Builder(const Problem& p, const Kernels& kernels) : p_(p), kernels_(kernels), group_(p.group()) {}

  Schedule build(int max_threads) {
    double total = 0;
    for (Index i = 0; i < p_.sequence_count; ++i) {
      const Range rows = all_rows(i);
      total += double(cost_of(p_, rows.size(), keys_of(i, rows).size())) * double(p_.k.heads);
    }
    const int threads = threads_for(total, max_threads);
    const double share = threads == 1 ? total : total / threads / kTasksPerThread;
    task_cost_ = Index(std::clamp(share, double(kMinTaskCost), 1e18));
    for (Index i = 0; i < p_.sequence_count; ++i) add_sequence(i);

    auto& tasks = schedule_.tasks;
    std::sort(tasks.begin(), tasks.end(),
              [](const Task& a, const Task& b) { return a.cost > b.cost; });
    schedule_.threads = int(std::clamp<Index>(Index(tasks.size()), 1, threads));
    return std::move(schedule_);
  }

 private:
  Range all_rows(Index sequence) const { return {0, p_.sequences[sequence].query_len * group_}; }

  Range keys_of(Index sequence, Range rows) const {
    const Index start = p_.sequences[sequence].query_start;
    return keys_seen(p_, {start + rows.begin / group_, start + ceil_div(rows.end, group_)});
  }

  void add_sequence(Index sequence) {
    const Range rows = all_rows(sequence), keys = keys_of(sequence, rows);
    const bool few = rows.size() <= kFewRows;
    const Index shortest = few ? kMinSplitKeys : kMinSplitKeysOfManyRows;
    const Index most =
        few ? kMaxSplits : std::min(kMaxSplits, kEnoughRows / rows.size() / p_.k.heads);
    if (most < 2 || keys.size() <= 2 * shortest) {
      add_split(sequence, keys, -1);
      return;
    }
    // Splits end at multiples of their length, so that they tend to end where pages do.
    const Index length = std::max(shortest, round_up(ceil_div(keys.size(), most), kSplitMultiple));
    const Index first = keys.begin / length, end = ceil_div(keys.end, length);
    for (Index head = 0; head < p_.k.heads; ++head) {
      for (Index row = 0; row < rows.end; row += kMergeRows) {
        schedule_.merges.push_back({sequence, head, overlap(rows, {row, row + kMergeRows}),
                                    end - first, schedule_.partial_floats});
      }
    }
    for (Index i = first; i < end; ++i) {
      add_split(sequence, overlap(keys, {i * length, (i + 1) * length}), schedule_.partial_floats);
      schedule_.partial_floats += p_.k.heads * rows.size() * record_floats(p_.v.dim);
    }
  }

  void add_split(Index sequence, Range keys, Index partial) {
    const Range rows = all_rows(sequence);
    const Task whole{sequence,
                     {0, p_.k.heads},
                     rows,
                     keys,
                     rows.size() <= kernels_.max_narrow_rows && !has_scaled_rows(p_.k.format),
                     partial,
                     cost_of(p_, rows.size(), keys.size())};
    whole.narrow ? add_by_heads(whole) : add_by_rows(whole);
  }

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
      task.keys = overlap(keys_of(whole.sequence, task.rows), whole.keys);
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
  Schedule schedule_;
};

}  // namespace

Schedule make_schedule(const Problem& p, const Kernels& kernels, int max_threads) {
  return Builder(p, kernels).build(max_threads);
}

}  // namespace attnmux
