// The sparse family's indexer, which finds each query's `topk` best keys. A key's score is the sum
// of weight * relu(q . k) over the query's heads.
#pragma once

#include <algorithm>
#include <cstring>
#include <functional>

#include "problem.h"

namespace attnmux {

struct Kernels;

struct IndexerProblem : Plan {
  Dtype dtype;
  Rows q;
  Pages k;
  const float* weights;  // [tokens, heads]
  std::int32_t* out;     // [tokens, topk]
  Index topk;

  Range keys_of(Index token) const { return {key_lo[token], key_hi[token]}; }
  bool must_choose(Index token) const { return keys_of(token).size() > topk; }
};

// A rank packs a score and its key into one number, so that no two are equal. NaN is highest, and
// of equal scores the earlier key is higher. The result therefore does not depend on how the keys
// are split. A rank of 0 means no key.
using Rank = std::uint64_t;

inline Rank rank_of(float score, Index key) {
  std::uint32_t bits;
  score += 0.f;  // -0 becomes 0.
  std::memcpy(&bits, &score, sizeof bits);
  const std::uint32_t order = score != score ? ~0u : bits >> 31 ? ~bits : bits | 1u << 31;
  return Rank{order} << 32 | ~std::uint32_t(key);
}

// Moves the best `topk` ranks to the front, with the worst of them last.
inline void keep_best(Rank* ranks, Index count, Index topk) {
  std::nth_element(ranks, ranks + topk - 1, ranks + count, std::greater<>());
}

// Writes a token's best keys in ascending order. There must be more than topk candidates.
void write_best(const IndexerProblem& p, Index token, Rank* ranks, Index count);

struct IndexerTask {
  Index sequence;
  Range tokens, keys;
  // A split of the keys leaves topk ranks for each token here. It is null without splits.
  Rank* partial;
  Index partial_stride;
};

void choose_keys(const IndexerProblem& p, const Kernels& kernels, int max_threads);

}  // namespace attnmux
