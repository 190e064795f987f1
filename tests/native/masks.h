// Random trees and biases, and what they do to each pair of a query and a key.
#pragma once

#include <optional>

#include "tensor.h"

namespace attnmux::testing {

class RandomTrees {
 public:
  RandomTrees(RandomCase& test, const std::vector<Sequence>& sequences, Index tokens);

  Trees trees() const;
  // The query is given by its index in the sequence. Both follow the parents, not the numbers.
  bool on_path(const Sequence& s, Index query, Index key) const;
  Index position(const Sequence& s, Index key) const;

 private:
  static constexpr Index kInChain = -2;

  std::vector<Index> parents_;
  std::optional<Buffer> numbers_;
};

class RandomBias {
 public:
  RandomBias(RandomCase& test, const std::vector<Sequence>& sequences, Index heads);

  const Bias& bias() const { return bias_; }
  double term(const Sequence& s, Index head, Index query, Index key) const;

 private:
  const char* at(Index sequence, Index head, Index query, Index key) const;

  Bias bias_{};
  std::optional<Buffer> buffer_;
};

}  // namespace attnmux::testing
