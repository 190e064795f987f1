#include "masks.h"

namespace attnmux::testing {

RandomTrees::RandomTrees(RandomCase& test, const std::vector<Sequence>& sequences, Index tokens)
    : parents_(tokens, kInChain) {
  std::vector<std::int32_t> numbers(3 * tokens, -1);
  for (const Sequence& s : sequences) {
    std::int32_t *depth = &numbers[s.query_start], *enter = depth + tokens, *leave = enter + tokens;
    Index* const parents = &parents_[s.query_start];
    const bool branches = s.old_keys() >= 0 && !test.one_in(4);
    const Index reach = test.size(s.query_len);
    for (Index i = 0; i < s.query_len; ++i) {
      depth[i] = std::int32_t(i), enter[i] = 0, leave[i] = kMaxLength;
      if (branches) parents[i] = test.between(std::max<Index>(i - 1 - reach, -1), i - 1);
    }
    std::int32_t step = 0;
    const std::function<void(Index, int)> walk = [&](Index parent, int level) {
      for (Index i = parent + 1; i < s.query_len; ++i) {
        if (parents[i] != parent) continue;
        depth[i] = level, enter[i] = step++;
        walk(i, level + 1);
        leave[i] = step;
      }
    };
    walk(-1, 0);
  }
  numbers_.emplace(numbers);
}

Trees RandomTrees::trees() const {
  const std::int32_t* const first = numbers_->as<std::int32_t>();
  return {first, first + parents_.size(), first + 2 * parents_.size()};
}

bool RandomTrees::on_path(const Sequence& s, Index query, Index key) const {
  if (key < s.old_keys() || parents_[s.query_start] == kInChain) return true;
  while (query > key - s.old_keys()) query = parents_[s.query_start + query];
  return query == key - s.old_keys();
}

Index RandomTrees::position(const Sequence& s, Index key) const {
  if (key < s.old_keys() || parents_[s.query_start] == kInChain) return key;
  Index position = s.old_keys() - 1;
  for (Index i = key - s.old_keys(); i >= 0; i = parents_[s.query_start + i]) ++position;
  return position;
}

RandomBias::RandomBias(RandomCase& test, const std::vector<Sequence>& sequences, Index heads) {
  Axes shape{0, heads, 0, 1};
  for (const Sequence& s : sequences) {
    shape[0] = std::max(shape[0], s.batch_index + 1);
    shape[2] = std::max(shape[2], s.query_len);
    shape[3] = std::max(shape[3], s.kv_len);
  }
  const bool is_mask = test.one_in(3);
  const Dtype dtype = test.one_in(2) ? test.dtype : Dtype::float32;
  const Index element = is_mask ? 1 : element_bytes(dtype);
  Axes stored = shape;
  for (int axis = 0; axis < 3; ++axis) {
    if (test.one_in(3) || stored[0] * stored[1] * stored[2] * stored[3] > test.budget / 4)
      stored[axis] = 1;
  }
  Axes strides = draw_strides(test, is_mask ? "mask" : "bias", stored, element, Strides::any);
  buffer_.emplace(bytes_spanned(stored, strides, element));
  for (int axis = 0; axis < 3; ++axis) strides[axis] *= stored[axis] > 1;
  bias_ = {buffer_->data(), is_mask,    dtype,      shape[0],   shape[1],  shape[2],
           shape[3],        strides[0], strides[1], strides[2], strides[3]};

  // Each stripe of keys is wholly hidden, wholly visible or mixed, so that blocks of each kind
  // occur.
  const Index stripe = test.size(300), shift = test.between(0, 2);
  const Minifloat type = minifloat(dtype);
  for (Index row = 0; row < stored[0] * stored[1] * stored[2]; ++row) {
    const Index query = row % stored[2];
    for (Index key = 0; key < stored[3]; ++key) {
      const Index kind = (key / stripe + query / 64 + shift) % 3;
      const bool hidden = kind == 0 || (kind == 1 && test.one_in(3));
      const std::uint32_t code =
          is_mask ? !hidden : type.encode(hidden ? -INFINITY : test.real(-2, 2));
      const char* const place =
          at(row / stored[2] / stored[1], row / stored[2] % stored[1], query, key);
      std::memcpy(const_cast<char*>(place), &code, element);
    }
  }
}

const char* RandomBias::at(Index sequence, Index head, Index query, Index key) const {
  return bias_.data + sequence * bias_.sequence_stride + head * bias_.head_stride +
         query * bias_.query_stride + key * bias_.key_stride;
}

double RandomBias::term(const Sequence& s, Index head, Index query, Index key) const {
  const char* const place = at(s.batch_index, head, query, key);
  if (bias_.is_mask) return *place ? 0 : -INFINITY;
  std::uint32_t code = 0;
  std::memcpy(&code, place, element_bytes(bias_.dtype));
  return minifloat(bias_.dtype).decode(code);
}

}  // namespace attnmux::testing
