// Finds a block of keys in the pages, and fetches the next block while this one is worked on.
#pragma once

#include <algorithm>

#include "../simd/vector.h"
#include "../task.h"

namespace attnmux::ATTNMUX_ISA {

constexpr Index kBlockKeys = 64;

// Blocks end at multiples of their size, so a row's sums do not depend on where its task begins.
inline Range block_from(Index key, Range keys, Index size = kBlockKeys) {
  return {key, std::min(keys.end, (key / size + 1) * size)};
}

ALWAYS_INLINE void prefetch(const char* row, Index bytes) {
  const auto address = reinterpret_cast<std::uintptr_t>(row);
  for (auto line = address & -kCacheLine; line < address + bytes; line += kCacheLine) {
    __builtin_prefetch(reinterpret_cast<const void*>(line));
  }
}

// The addresses of KV head 0 for each key.
struct KeyBlock {
  Range keys;
  char* k[kBlockKeys];
  char* v[kBlockKeys];

  void locate(const Problem& p, Index sequence, Range block) {
    keys = block;
    const Index count = keys.size(), page_size = p.k.page_size;
    if (count == 0) return;
    const std::int32_t* page = nullptr;
    Index offset = p.sequences[sequence].key_start + keys.begin;
    if (p.page_table) {
      page = p.page_table + sequence * p.table_width + keys.begin / page_size;
      offset = keys.begin % page_size;
    }
    for (Index j = 0; j < count; offset = 0) {
      const Index number = page ? *page++ : 0, run = std::min(count - j, page_size - offset);
      char* const first_k = p.k.at(number, offset);
      char* const first_v = p.v.at(number, offset);
      const Index k_stride = p.k.token_stride, v_stride = p.v.token_stride;
      for (Index i = 0; i < run; ++i, ++j) {
        k[j] = first_k + i * k_stride;
        v[j] = first_v + i * v_stride;
      }
    }
  }
};

// Prefetches some heads of a block, K and V as two streams, evenly over a given number of steps.
// The hardware's own prefetcher starts anew at every page, and stops during arithmetic.
class Lookahead {
 public:
  Lookahead(const Problem& p, const KeyBlock& block, Range heads, Index steps)
      : block_(block),
        heads_(heads),
        head_(heads.begin),
        k_stride_(p.k.head_stride),
        v_stride_(p.v.head_stride),
        k_bytes_(p.k.dim * element_bytes(p.dtype)),
        v_bytes_(p.v.dim * element_bytes(p.dtype)),
        rows_(block.keys.size() * heads.size()),
        steps_(steps) {}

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
