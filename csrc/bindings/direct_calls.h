// Calls that take a user's tensors as they come, check them, and allocate their results. Python
// would take longer over that than a small call's kernel does. If anything is unusual they return
// None, and Python then serves or refuses the call.
#pragma once

#include <numeric>

#include "../attend.h"
#include "../merge.h"
#include "arguments.h"

namespace attnmux {

template <std::size_t kDims>
bool read_ordinary(nb::handle object, Dtype dtype, Tensor<kDims>& to) {
  return TorchTensors::read_typed(object, dtype, to) && TorchTensors::is_ordinary(object, to);
}

// Reads a bias, in which the axes before the keys' may have a size of 1, and the first two may be
// left out.
inline bool read_bias(nb::handle object, Dtype dtype, const std::array<Index, 3>& sizes, Bias& to) {
  Tensor<4> bias;
  if (!TorchTensors::read_plain(object, bias, 2) || !TorchTensors::is_ordinary(object, bias)) {
    return false;
  }
  for (int axis = 0; axis < 3; ++axis) {
    if (bias.shape[axis] == 1) bias.shape[axis] = sizes[axis], bias.strides[axis] = 0;
  }
  if (!is_bias(bias.element, dtype) || bias.shape[0] != sizes[0] || bias.shape[1] != sizes[1] ||
      bias.shape[2] < sizes[2]) {
    return false;
  }
  to = as_bias(bias, dtype);
  return true;
}

inline nb::object merge_directly(const Kernels& kernels, Dtype dtype, nb::handle out_a,
                                 nb::handle lse_a, nb::handle out_b, nb::handle lse_b) {
  Tensor<3> out;
  if (TorchTensors::is_watched() || !TorchTensors::read_typed(out_a, dtype, out)) return nb::none();
  const auto shape = out.shape;
  const auto read = [&](nb::handle rows, nb::handle logs, Attended& to) {
    Tensor<2> lse;
    if (!read_ordinary(rows, dtype, out) || !read_ordinary(logs, Dtype::float32, lse) ||
        out.shape != shape || lse.shape != std::array{shape[0], shape[1]} || !lse.contiguous()) {
      return false;
    }
    to = {as_rows(out, dtype), per_row(lse, shape[0], shape[1])};
    return true;
  };
  MergeProblem p{dtype, {}, {}, {}};
  if (!read(out_a, lse_a, p.a) || !read(out_b, lse_b, p.b)) return nb::none();
  const nb::object rows = TorchTensors::empty_like(out_a), logs = TorchTensors::empty_like(lse_a);
  if (!read(rows, logs, p.merged)) return nb::none();
  const int threads = std::max(TorchTensors::num_threads(), 1);
  {
    const nb::gil_scoped_release release;
    merge(p, kernels, threads);
  }
  return nb::make_tuple(rows, logs);
}

// Presents [batch, heads, tokens, dim] as the rows of its sequences, whatever its strides.
inline Rows batched_rows(const Tensor<4>& tensor, Dtype dtype) {
  const auto &n = tensor.shape, &stride = tensor.strides;
  Rows rows = as_rows({tensor.address,
                       {n[0] * n[2], n[1], n[3]},
                       {stride[2], stride[1], stride[3]},
                       tensor.element},
                      dtype);
  rows.sequence_gap = (stride[0] - n[2] * stride[2]) * element_bytes(dtype);
  return rows;
}

// torch's scaled_dot_product_attention, for tensors of [batch, heads, tokens, dim]. The keys of a
// sequence are one page in the layout HND. A scale of 0 stands for the default.
inline nb::object attend_directly(const Kernels& kernels, Dtype dtype, nb::handle query,
                                  nb::handle key, nb::handle value, nb::handle mask, bool is_causal,
                                  float scale, bool is_grouped) {
  Tensor<4> q, k, v, out;
  if (TorchTensors::is_watched() || !read_ordinary(query, dtype, q) ||
      !read_ordinary(key, dtype, k) || !read_ordinary(value, dtype, v)) {
    return nb::none();
  }
  const auto [count, heads, queries, dim] = q.shape;
  const Index kv_heads = k.shape[1], keys = k.shape[2], value_dim = v.shape[3];
  Problem p{};
  if (k.shape != std::array{count, kv_heads, keys, dim} ||
      v.shape != std::array{count, kv_heads, keys, value_dim} ||
      (is_grouped ? heads % kv_heads != 0 : heads != kv_heads) ||
      std::max(dim, value_dim) > kMaxHeadDim || std::max(count * queries, keys) > kMaxLength ||
      (!mask.is_none() && (!read_bias(mask, dtype, {count, heads, queries}, p.bias) ||
                           p.bias.keys != keys || p.bias.queries != queries))) {
    return nb::none();
  }
  // As in torch, the result is laid out like the query.
  nb::object result = value_dim == dim ? TorchTensors::empty_like(query)
                                       : query.attr("new_empty")(count, heads, queries, value_dim);
  if (!TorchTensors::read_typed(result, dtype, out) ||
      out.shape != std::array{q.shape[0], q.shape[1], q.shape[2], value_dim}) {
    return nb::none();
  }
  const int threads = std::max(TorchTensors::num_threads(), 1);
  p.dtype = dtype;
  p.q = batched_rows(q, dtype);
  p.out = batched_rows(out, dtype);
  p.k = as_pages({k, true, std::nullopt}, dtype);
  p.v = as_pages({v, true, std::nullopt}, dtype);
  p.scale = scale != 0 ? scale : float(1 / std::sqrt(double(dim)));

  std::vector<Sequence> sequences(count);
  std::vector<std::int32_t> pages(count), lo(p.q.tokens), hi(p.q.tokens, std::int32_t(keys));
  std::iota(pages.begin(), pages.end(), 0);
  for (Index i = 0; i < count; ++i) {
    sequences[i] = {i * queries, queries, i, keys, i};
    // torch aligns its causal mask with the first key.
    const auto first = hi.begin() + i * queries;
    if (is_causal) std::iota(first, first + std::min(queries, keys), 1);
  }
  static_cast<Plan&>(p) = {sequences.data(), count, lo.data(), hi.data(), pages.data(), count};
  {
    const nb::gil_scoped_release release;
    attend(p, kernels, threads);
  }
  return result;
}

}  // namespace attnmux
