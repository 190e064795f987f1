// Converts the arguments from Python into the structures that the kernels read.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <type_traits>

#include "../linear.h"
#include "../validate.h"
#include "torch_tensors.h"

namespace attnmux {

template <class T, int kDims>
using Array = nb::ndarray<const T, nb::ndim<kDims>, nb::c_contig, nb::device::cpu>;

// The format, the channels that a row holds, the scale and the offset.
using CodecArgument = std::tuple<Format, Index, std::optional<Tensor<1>>, std::optional<Tensor<2>>>;
// The tensor, whether it is HND, and the codec if it is quantised.
using PagesArgument = std::tuple<Tensor<4>, bool, std::optional<CodecArgument>>;
// Sequences, key ranges, the page table, trees and shared keys.
using PlanArgument =
    std::tuple<Array<Index, 2>, Array<std::int32_t, 2>, std::optional<Array<std::int32_t, 1>>,
               std::optional<Array<std::int32_t, 2>>, std::optional<Array<Index, 2>>>;
// Sequences, targets and parents.
using StatePlanArgument =
    std::tuple<Array<Index, 2>, Array<Index, 1>, std::optional<Array<Index, 1>>>;

template <class T>
constexpr Element kElementOf = std::is_same_v<T, float>          ? Element::float32
                               : std::is_same_v<T, std::int32_t> ? Element::int32
                               : std::is_same_v<T, Index>        ? Element::int64
                               : std::is_same_v<T, char>         ? Element::byte
                                                                 : Element::other;

// The data of a tensor that must be contiguous and of this type and shape.
template <class T, std::size_t kDims>
T* dense(const Tensor<kDims>& tensor, const std::array<Index, kDims>& shape,
         const char* complaint) {
  require(tensor.shape == shape && tensor.contiguous(), complaint);
  return reinterpret_cast<T*>(tensor.data(kElementOf<T>));
}

inline float* per_head(const std::optional<Tensor<1>>& tensor, Index heads) {
  return tensor ? dense<float, 1>(*tensor, {heads}, "expected one float for each head") : nullptr;
}

inline float* per_row(const std::optional<Tensor<2>>& tensor, Index rows, Index columns) {
  if (!tensor) return nullptr;
  return dense<float, 2>(*tensor, {rows, columns}, "expected a contiguous table of floats");
}

inline Rows as_rows(const Tensor<3>& tensor, Dtype dtype) {
  const auto &n = tensor.shape, &stride = tensor.strides;
  const Index bytes = element_bytes(dtype);
  return {tensor.data(element_of(dtype)),
          n[0],
          n[1],
          n[2],
          stride[0] * bytes,
          stride[1] * bytes,
          stride[2] * bytes};
}

inline Index stored_bytes(Format format, Index dim) {
  if (format == Format::int8) return ceil_div(dim, kIntGroup) * (kIntGroup + 4);
  if (format == Format::int4) return ceil_div(dim, kIntGroup) * (kIntGroup / 2 + 4);
  if (!has_scaled_rows(format)) return dim;
  require(format == Format::indexer_rows || dim == (format == Format::v4_rows ? 512 : 576),
          "these fp8 rows have another number of channels");
  const ScaledRow row = scaled_row(format, dim);
  return row.tail_start + 2 * row.tail;
}

inline Pages as_pages(const PagesArgument& argument, Dtype dtype) {
  const auto& [tensor, head_major, codec] = argument;
  const auto &n = tensor.shape, &stride = tensor.strides;
  const int token = head_major ? 2 : 1, head = head_major ? 1 : 2;
  const Index bytes = codec ? 1 : element_bytes(dtype);
  Pages pages{tensor.data(codec ? Element::byte : element_of(dtype)),
              n[0],
              n[token],
              n[head],
              n[3],
              stride[0] * bytes,
              stride[token] * bytes,
              stride[head] * bytes,
              stride[3] * bytes,
              Format::plain,
              n[3] * bytes,
              nullptr,
              nullptr};
  if (!codec) return pages;
  const auto& [format, dim, scale, offset] = *codec;
  require_head_dim(dim);
  pages.format = format;
  pages.dim = dim;
  pages.row_bytes = stored_bytes(format, dim);
  pages.scale = per_head(scale, pages.heads);
  pages.offset = per_row(offset, pages.heads, dim);
  const bool apart = format == Format::v4_rows;
  require(format != Format::plain && n[3] == pages.row_bytes + (apart ? kV4ExponentBytes : 0) &&
              (format == Format::fp8 || stride[3] == 1),
          "the cache's rows do not fit its format");
  if (apart) {
    require(pages.heads == 1 && (pages.page_size == 1 || pages.token_stride == n[3]),
            "V4's pages must be contiguous");
    pages.token_stride = kV4RowBytes;
  }
  return pages;
}

inline Plan as_plan(const PlanArgument& argument, Index tokens) {
  const auto& [sequences, key_ranges, page_table, trees, shared] = argument;
  require(sequences.shape(1) == 5, "sequences must be [count, 5]");
  require(key_ranges.shape(0) == 2 && Index(key_ranges.shape(1)) == tokens,
          "key ranges must be [2, tokens]");
  require(!page_table || page_table->shape(0) > 0, "the page table is empty");
  return {reinterpret_cast<const Sequence*>(sequences.data()),
          Index(sequences.shape(0)),
          key_ranges.data(),
          key_ranges.data() + tokens,
          page_table ? page_table->data() : nullptr,
          page_table ? Index(page_table->shape(0)) : 0};
}

// Only softmax over ranges reads a plan's trees and shared keys.
inline void set_plan(Problem& p, const PlanArgument& argument, Index tokens) {
  static_cast<Plan&>(p) = as_plan(argument, tokens);
  if (const auto& trees = std::get<3>(argument)) {
    require(trees->shape(0) == 3 && Index(trees->shape(1)) == tokens, "trees must be [3, tokens]");
    p.trees = {trees->data(), trees->data() + tokens, trees->data() + 2 * tokens};
  }
  if (const auto& shared = std::get<4>(argument)) {
    require(shared->shape(1) == 4, "shared keys must be [count, 4]");
    p.shared = reinterpret_cast<const SharedKeys*>(shared->data());
    p.shared_count = Index(shared->shape(0));
  }
}

inline bool is_bias(Element element, Dtype dtype) {
  return element == Element::flag || element == Element::float32 || element == element_of(dtype);
}

inline Bias as_bias(const Tensor<4>& tensor, Dtype dtype) {
  const auto &n = tensor.shape, &stride = tensor.strides;
  const Element element = is_bias(tensor.element, dtype) ? tensor.element : element_of(dtype);
  const Index bytes = element_bytes(element);
  return {tensor.data(element),
          element == Element::flag,
          element == Element::float32 ? Dtype::float32 : dtype,
          n[0],
          n[1],
          n[2],
          n[3],
          stride[0] * bytes,
          stride[1] * bytes,
          stride[2] * bytes,
          stride[3] * bytes};
}

inline StatePlan as_state_plan(const StatePlanArgument& argument, Index tokens) {
  const auto& [sequences, targets, parents] = argument;
  require(sequences.shape(1) == 3, "sequences must be [count, 3]");
  require(Index(targets.shape(0)) == tokens, "expected one target for each token");
  require(!parents || Index(parents->shape(0)) == tokens, "expected one parent for each token");
  return {reinterpret_cast<const StateSequence*>(sequences.data()), Index(sequences.shape(0)),
          targets.data(), parents ? parents->data() : nullptr};
}

}  // namespace attnmux
