// The indexer's kernel, which scores blocks of keys for a few query tokens.
//
// Keys lie in the lanes, so the sum over heads needs no reduction across lanes. Each token keeps
// only the candidates that beat its topk-th best so far, so memory follows topk and not the keys.
#pragma once

#include <cmath>

#include "../indexer.h"
#include "formats.h"
#include "key_block.h"
#include "scratch.h"
#include "tile.h"

namespace attnmux::ATTNMUX_ISA {

template <class T>
class IndexerKernel {
 public:
  IndexerKernel(const IndexerProblem& p, const IndexerTask& task, Scratch& scratch)
      : p_(p),
        task_(task),
        depth_(ceil_div(p.q.dim, kPerOperand<T>)),
        q_stride_(round_up(depth_, kLanes)),
        heads_(round_up(p.q.heads, kColumns)),
        capacity_(2 * p.topk + kTileRows),
        queries_(scratch.take<float>(task.tokens.size() * heads_ * q_stride_)),
        panel_(scratch.take<Vec>(q_stride_ * kTileVectors)),
        decoded_(scratch.take<float>(p.k.format == Format::plain ? 0 : kLanes * kRowFloats)),
        candidates_(scratch.take<Candidates>(task.tokens.size())),
        ranks_(scratch.take<Rank>(task.tokens.size() * capacity_)) {}

  void run() {
    KeyBlock block;
    const auto locate = [&](Index key) {
      block.locate(p_, p_.k, p_.k, task_.sequence, block_from(key, task_.keys, kTileRows));
    };
    locate(task_.keys.begin);
    for (Index t = 0; t < task_.tokens.size(); ++t) start_token(t);
    while (!block.keys.empty()) {
      const Range keys = block.keys;
      stage(block);
      locate(keys.end);
      BlockMemory next(p_.k, nullptr, block, {0, 1});
      Lookahead ahead = next.over(task_.tokens.size() * heads_ / kColumns);
      for (Index t = 0; t < task_.tokens.size(); ++t) {
        const Range seen = overlap(p_.keys_of(task_.tokens.begin + t), keys);
        if (seen.empty()) continue;
        float scores[kTileRows];
        score(t, scores, ahead);
        offer(candidates_[t], scores + (seen.begin - keys.begin), seen);
      }
    }
    for (Index t = 0; t < task_.tokens.size(); ++t) finish_token(t);
  }

 private:
  static constexpr int kColumns = 4;
  static_assert(kTileRows <= kBlockKeys);

  struct Candidates {
    Rank* ranks;
    Index count;
    Rank bar;  // The topk-th best at the last pruning.
  };

  void start_token(Index t) {
    candidates_[t] = {ranks_ + t * capacity_, 0, 0};
    for (Index head = 0; head < heads_; ++head) {
      // Spare heads repeat the last one.
      const Row row = p_.q.row(task_.tokens.begin + t, std::min(head, p_.q.heads - 1));
      copy_operands<T>(row, depth_, queries_ + (t * heads_ + head) * q_stride_);
    }
  }

  void stage(const KeyBlock& block) {
    for (int v = 0; v < kTileVectors; ++v) {
      Row rows[kLanes];
      for (int lane = 0; lane < kLanes; ++lane) {
        char* const key = block.k[std::min<Index>(v * kLanes + lane, block.keys.size() - 1)];
        rows[lane] = p_.k.format == Format::plain
                         ? Row{key, p_.k.dim, p_.k.dim_stride}
                         : decoded<T>(p_.k, key, nullptr, decoded_ + lane * kRowFloats);
      }
      p_.k.format == Format::plain ? rows_to_lanes<T>(rows, depth_, panel_ + v)
                                   : rows_to_lanes<Decoded<T>>(rows, depth_, panel_ + v);
    }
  }

  [[gnu::noinline]] void score(Index t, float* scores, Lookahead& ahead) const {
    const float* const weights = p_.weights + (task_.tokens.begin + t) * p_.q.heads;
    std::fill_n(scores, kTileRows, 0.f);
    for (Index head = 0; head < heads_; head += kColumns) {
      ahead.step();
      Vec dots[kColumns][kTileVectors];
      multiply<T>(queries_ + (t * heads_ + head) * q_stride_, q_stride_, 1, panel_, depth_, dots);
      UNROLL for (int c = 0; c < kColumns; ++c) {
        if (head + c == p_.q.heads) break;
        UNROLL for (int v = 0; v < kTileVectors; ++v) {
          float* const sum = scores + v * kLanes;
          store(sum, multiply_add(larger(Vec{}, dots[c][v]), splat(weights[head + c]), load(sum)));
        }
      }
    }
  }

  void offer(Candidates& best, const float* scores, Range keys) const {
    for (Index j = 0; j < keys.size(); ++j) {
      const Rank rank = best.ranks[best.count] = rank_of(scores[j], keys.begin + j);
      best.count += rank > best.bar;
    }
    if (best.count >= 2 * p_.topk) {
      keep_best(best.ranks, best.count, p_.topk);
      best = {best.ranks, p_.topk, best.ranks[p_.topk - 1]};
    }
  }

  void finish_token(Index t) const {
    const Candidates& best = candidates_[t];
    if (!task_.partial) return write_best(p_, task_.tokens.begin + t, best.ranks, best.count);
    if (best.count > p_.topk) keep_best(best.ranks, best.count, p_.topk);
    std::copy_n(best.ranks, std::min(best.count, p_.topk),
                task_.partial + t * task_.partial_stride);
  }

  const IndexerProblem& p_;
  const IndexerTask& task_;
  const Index depth_, q_stride_, heads_, capacity_;
  float* const queries_;  // [token][head][operand]
  Vec* const panel_;
  float* const decoded_;
  Candidates* const candidates_;
  Rank* const ranks_;
};

}  // namespace attnmux::ATTNMUX_ISA
