// Random sequences, the keys that their queries see, and the pages that hold those.
#pragma once

#include <optional>

#include "buffer.h"
#include "random_case.h"

namespace attnmux::testing {

// Each sequence's tokens. Now and then a token between them belongs to none.
std::vector<Range> draw_tokens(Random& random, Index most_tokens);

struct Lengths {
  std::vector<Sequence> sequences;
  Index tokens = 0, keys = 0, pairs = 0;

  Lengths() = default;
  Lengths(Random& random, const std::vector<Range>& tokens, Index most_keys);
};

class Batch {
 public:
  Batch(RandomCase& test, Lengths lengths, bool shares_keys = false);

  Plan plan() const;
  Range keys_of(Index token) const { return {key_lo_[token], key_hi_[token]}; }
  Index location(Index sequence, Index key) const;

  std::vector<Sequence> sequences;
  // Of each sequence's keys from the first that is seen to the last. No other may be used.
  std::vector<Index> locations;
  std::vector<SharedKeys> shared;
  Index pages = 1, page_size = 0;
  bool sees_nearest_keys;

 private:
  void draw_ranges(RandomCase& test, const Sequence& s);
  void pack(Random& random);
  void shuffle_pages(Random& random);
  void share_pages(RandomCase& test);

  std::vector<std::int32_t> key_lo_, key_hi_, table_;
  std::vector<Range> seen_;
  Index table_width_ = 0;
  std::optional<Buffer> guarded_[4];
};

}  // namespace attnmux::testing
