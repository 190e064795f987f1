// Finds a block of keys in the pages, and lists its memory so that it can be prefetched.
#pragma once

#include "../task.h"
#include "../threads.h"
#include "prefetch.h"

namespace attnmux::ATTNMUX_ISA {

constexpr Index kBlockKeys = 64;
constexpr Index kLongBlockKeys = 128;

// Blocks end at multiples of their size, so a row's sums do not depend on where its task begins.
inline Range block_from(Index key, Range keys, Index size) {
  return {key, std::min(keys.end, (key / size + 1) * size)};
}

// The address of KV head 0 for each key of a block.
struct KeyBlock {
  Range keys;
  char* k[kLongBlockKeys];
  char* v[kLongBlockKeys];
  const ListedKey* listed = nullptr;
  Index first_run = 1, run = 1;  // How many keys lie in the first page, and in each later one.

  const char* exponents(Index j) const { return listed ? listed[j].exponents : nullptr; }

  // Moves on to the block after `done`, in this task or in the thread's next. Returns that task.
  const Task& locate_after(const Problem& p, const Task& task, Range done,
                           Following<Task> following, Index size) {
    const Task* const other = done.end < task.keys.end ? nullptr : following.claim();
    locate(p, other ? *other : task, other ? other->keys.begin : done.end, size);
    return other ? *other : task;
  }

  void locate(const Problem& p, const Task& task, Index key, Index size) {
    const Index sequence = task.sequence;
    const Range block = block_from(key, task.keys, size);
    if (!p.listed) return locate(p, p.k, p.v, sequence, block);
    keys = block;
    listed = p.listed + p.sequences[sequence].key_start + keys.begin;
    for (Index j = 0; j < keys.size(); ++j) k[j] = v[j] = listed[j].row;
  }

  void locate(const Plan& plan, const Pages& k_pages, const Pages& v_pages, Index sequence,
              Range block) {
    keys = block;
    const Index count = keys.size(), page_size = k_pages.page_size;
    if (count == 0) return;
    const std::int32_t* page = nullptr;
    Index offset = plan.sequences[sequence].key_start + keys.begin;
    first_run = run = count;
    if (plan.page_table) {
      page = plan.page_table + (plan.sequences[sequence].key_start + keys.begin / page_size);
      offset = keys.begin % page_size;
      first_run = page_size - offset;
      run = page_size;
    }
    for (Index j = 0; j < count; offset = 0) {
      const Index number = page ? *page++ : 0, here = std::min(count - j, page_size - offset);
      char* const first_k = k_pages.at(number, offset);
      char* const first_v = v_pages.at(number, offset);
      const Index k_stride = k_pages.token_stride, v_stride = v_pages.token_stride;
      for (Index i = 0; i < here; ++i, ++j) {
        k[j] = first_k + i * k_stride;
        v[j] = first_v + i * v_stride;
      }
    }
  }
};

// The stretches of memory that hold some heads of a block, first of K and then of V.
class BlockMemory {
 public:
  // Whether several heads of a token can be fetched as one stretch.
  static bool heads_adjoin(const Pages& pages) {
    return pages.head_stride >= 0 && pages.head_stride <= 2 * pages.row_bytes;
  }

  BlockMemory(const Pages& k, const Pages* v, const KeyBlock& block, Range heads) {
    add(k, block, block.k, heads);
    if (v) add(*v, block, block.v, heads);
  }

  BlockMemory(const Problem& p, const KeyBlock& block, Range heads)
      : BlockMemory(p.k, p.values_are_keys() ? nullptr : &p.v, block, heads) {}

  Lookahead over(Index work) { return {stretches_, count_, work}; }

 private:
  void add(const Pages& pages, const KeyBlock& block, char* const* tokens, Range heads) {
    const Index offset = heads.begin * pages.head_stride;
    const Index bytes = (heads.size() - 1) * pages.head_stride + pages.row_bytes;
    const bool gapless = pages.token_stride == bytes;
    for (Index j = 0, run = block.first_run; j < block.keys.size(); run = block.run) {
      const Index together = gapless ? std::min(run, block.keys.size() - j) : 1;
      stretches_[count_++] = {tokens[j] + offset, together * bytes};
      j += together;
    }
  }

  Stretch stretches_[2 * kLongBlockKeys];
  Index count_ = 0;
};

}  // namespace attnmux::ATTNMUX_ISA
