// Reads a call's bias in place, as terms to add to scores. A boolean mask gives 0 or -inf.
#pragma once

#include "softmax.h"
#include "tile.h"

namespace attnmux::ATTNMUX_ISA {

struct Flag {
  using Stored = std::uint8_t;
  static Vec read(const void* from) {
    return widen(load<Bytes>(from)) != 0 ? Vec{} : splat(-kInfinity);
  }
};

// What a bias does to a block of scores. Only a boolean mask is ever found to do nothing.
enum class Effect { none, changes, hides };

// Some queries' rows of a bias, of which no key from `end` on is read.
class BiasRows {
 public:
  BiasRows(const Bias& bias, const char* const* rows, Index end)
      : bias_(bias), rows_(rows), end_(end) {}

  // A dense bias shows at its first vector that it changes the block, so this costs it nothing.
  [[gnu::noinline]] Effect effect_on(Index count, Range keys) const {
    return with_type([&](auto t) {
      bool all_hidden = true, all_zero = bias_.is_mask;
      for (Index r = 0; r < count; ++r) {
        if (r > 0 && rows_[r] == rows_[r - 1]) continue;
        Ints seen{}, changed{};
        for (Index key = keys.begin; key < keys.end; key += kLanes) {
          const Vec terms = read<decltype(t)>(r, key);
          const Ints inside = lane_numbers() < std::int32_t(keys.end - key);
          seen |= inside & (terms != -kInfinity);
          changed |= inside & (terms != 0);
        }
        all_hidden = all_hidden && !any_of(seen);
        all_zero = all_zero && !any_of(changed);
        if (!all_hidden && !all_zero) return Effect::changes;
      }
      return all_hidden ? Effect::hides : Effect::none;
    });
  }

  // Copies one row's terms, up to a whole vector.
  [[gnu::noinline]] void copy(Index r, Range keys, float* to) const {
    with_type([&](auto t) {
      for (Index j = 0; j < keys.size(); j += kLanes) {
        store(to + j, read<decltype(t)>(r, keys.begin + j));
      }
    });
  }

  // Adds kLanes rows to scores that have one row in each lane, and gives their largest and `top`.
  [[gnu::noinline]] Vec add_to(Vec* scores, Range keys, const Scoring& shared, Vec top) const {
    const Scoring scoring = shared;
    return with_type([&](auto t) {
      using T = decltype(t);
      const Index direct = bias_.key_stride == kBytes<T> ? end_ - kLanes : -1;
      for (Index key = keys.begin; key < keys.end; key += kLanes) {
        // The row's last vector overlaps the one before it, which is far quicker than padding it.
        const Index first = direct >= 0 ? std::min(key, direct) : key;
        Vec square[kLanes];
        if (direct >= 0) {
          UNROLL for (int i = 0; i < kLanes; ++i) square[i] = T::read(rows_[i] + first * kBytes<T>);
        } else {
          Vec padded[kLanes];
          NO_UNROLL for (int i = 0; i < kLanes; ++i) padded[i] = read<T>(i, key);
          UNROLL for (int i = 0; i < kLanes; ++i) square[i] = padded[i];
        }
        transpose(square);
        UNROLL for (int i = 0; i < kLanes; ++i) {
          if (first + i < key || first + i >= keys.end) continue;
          Vec& score = scores[(first + i - keys.begin) * kTileVectors];
          top = larger(score = scoring.add(score, square[i]), top);
        }
      }
      return top;
    });
  }

 private:
  template <class Action>
  ALWAYS_INLINE std::invoke_result_t<Action, Flag> with_type(Action action) const {
    return bias_.is_mask ? action(Flag{}) : with_element(bias_.dtype, action);
  }

  template <class T>
  ALWAYS_INLINE Vec read(Index r, Index key) const {
    return read_floats<T>({const_cast<char*>(rows_[r]), end_, bias_.key_stride}, key);
  }

  const Bias& bias_;
  const char* const* const rows_;
  const Index end_;
};

}  // namespace attnmux::ATTNMUX_ISA
