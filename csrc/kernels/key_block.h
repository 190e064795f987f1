// Finds a block of keys in the pages, and fetches the next block while this one is worked on.
#pragma once

#include "../problem.h"
#include "prefetch.h"

namespace attnmux::ATTNMUX_ISA {

constexpr Index kBlockKeys = 64;

// Blocks end at multiples of their size, so a row's sums do not depend on where its task begins.
inline Range block_from(Index key, Range keys, Index size = kBlockKeys) {
  return {key, std::min(keys.end, (key / size + 1) * size)};
}

// The addresses of KV head 0 for each key.
struct KeyBlock {
  Range keys;
  char* k[kBlockKeys];
  char* v[kBlockKeys];
  const ListedKey* listed = nullptr;

  const char* exponents(Index j) const { return listed ? listed[j].exponents : nullptr; }

  void locate(const Problem& p, Index sequence, Range block) {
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
    if (plan.page_table) {
      page = plan.page_table + sequence * plan.table_width + keys.begin / page_size;
      offset = keys.begin % page_size;
    }
    for (Index j = 0; j < count; offset = 0) {
      const Index number = page ? *page++ : 0, run = std::min(count - j, page_size - offset);
      char* const first_k = k_pages.at(number, offset);
      char* const first_v = v_pages.at(number, offset);
      const Index k_stride = k_pages.token_stride, v_stride = v_pages.token_stride;
      for (Index i = 0; i < run; ++i, ++j) {
        k[j] = first_k + i * k_stride;
        v[j] = first_v + i * v_stride;
      }
    }
  }
};

// Prefetches some heads of a block, K and V as two streams, evenly over a given number of steps.
class Lookahead {
 public:
  Lookahead(const Pages& k, const Pages* v, const KeyBlock& block, Range heads, Index steps)
      : block_(block),
        heads_(heads),
        head_(heads.begin),
        k_stride_(k.head_stride),
        v_stride_(v ? v->head_stride : 0),
        k_bytes_(k.row_bytes),
        v_bytes_(v ? v->row_bytes : 0),
        rows_(block.keys.size() * heads.size()),
        steps_(steps) {}

  Lookahead(const Problem& p, const KeyBlock& block, Range heads, Index steps)
      : Lookahead(p.k, p.values_are_keys() ? nullptr : &p.v, block, heads, steps) {}

  ALWAYS_INLINE void step() {
    for (owed_ += rows_; owed_ > 0 && key_ < block_.keys.size(); owed_ -= steps_) {
      prefetch(block_.k[key_] + head_ * k_stride_, k_bytes_);
      prefetch(block_.v[key_] + head_ * v_stride_, v_bytes_);
      if (++head_ == heads_.end) {
        head_ = heads_.begin;
        ++key_;
      }
    }
  }

 private:
  const KeyBlock& block_;
  const Range heads_;
  Index head_, key_ = 0, owed_ = 0;
  const Index k_stride_, v_stride_, k_bytes_, v_bytes_, rows_, steps_;
};

}  // namespace attnmux::ATTNMUX_ISA
