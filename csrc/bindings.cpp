// The Python module. A tensor arrives as (address, shape, strides), so nothing links to libtorch.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/tuple.h>

#include <utility>

#include "attend.h"
#include "cache_write.h"
#include "instruction_sets.h"
#include "validate.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace attnmux {
namespace {

template <int kDims>
using Tensor = std::tuple<std::uintptr_t, std::array<Index, kDims>, std::array<Index, kDims>>;

template <class T, int kDims>
using Array = nb::ndarray<const T, nb::ndim<kDims>, nb::c_contig, nb::device::cpu>;

Rows as_rows(const Tensor<3>& tensor, Index bytes) {
  const auto& [address, n, stride] = tensor;
  return {reinterpret_cast<char*>(address),
          n[0],
          n[1],
          n[2],
          stride[0] * bytes,
          stride[1] * bytes,
          stride[2] * bytes};
}

Pages as_pages(const Tensor<4>& tensor, Index bytes, bool head_major) {
  const auto& [address, n, stride] = tensor;
  const int token = head_major ? 2 : 1, head = head_major ? 1 : 2;
  return {reinterpret_cast<char*>(address),
          n[0],
          n[token],
          n[head],
          n[3],
          stride[0] * bytes,
          stride[token] * bytes,
          stride[head] * bytes,
          stride[3] * bytes};
}

float* per_head(const std::optional<Tensor<1>>& tensor, Index heads) {
  if (!tensor) return nullptr;
  const auto& [address, n, stride] = *tensor;
  require(n[0] == heads && (heads == 1 || stride[0] == 1), "expected one float for each head");
  return reinterpret_cast<float*>(address);
}

float* per_row(const std::optional<Tensor<2>>& tensor, const Rows& q) {
  if (!tensor) return nullptr;
  const auto& [address, n, stride] = *tensor;
  require(n[0] == q.tokens && n[1] == q.heads && stride[0] == q.heads && stride[1] == 1,
          "lse must be contiguous [tokens, heads]");
  return reinterpret_cast<float*>(address);
}

void py_attend(std::size_t instruction_set, int threads, Dtype dtype, float scale, float softcap,
               const Array<Index, 2>& sequences, const Array<std::int32_t, 2>& key_ranges,
               const std::optional<Array<std::int32_t, 2>>& page_table, const Tensor<3>& q,
               const Tensor<4>& k, const Tensor<4>& v, bool head_major, const Tensor<3>& out,
               const std::optional<Tensor<2>>& lse, const std::optional<Tensor<1>>& sinks,
               const std::optional<Tensor<1>>& alibi_slopes) {
  const Index bytes = element_bytes(dtype);
  Problem p{};
  p.dtype = dtype;
  p.q = as_rows(q, bytes);
  p.out = as_rows(out, bytes);
  p.k = as_pages(k, bytes, head_major);
  p.v = as_pages(v, bytes, head_major);
  require(sequences.shape(1) == 4, "sequences must be [count, 4]");
  p.sequences = reinterpret_cast<const Sequence*>(sequences.data());
  p.sequence_count = Index(sequences.shape(0));
  require(key_ranges.shape(0) == 2 && Index(key_ranges.shape(1)) == p.q.tokens,
          "key ranges must be [2, tokens]");
  p.key_lo = key_ranges.data();
  p.key_hi = p.key_lo + p.q.tokens;
  if (page_table) {
    require(page_table->shape(0) == sequences.shape(0) && page_table->shape(1) > 0,
            "the page table needs a row for each sequence");
    p.page_table = page_table->data();
    p.table_width = Index(page_table->shape(1));
  }
  p.scale = scale;
  p.softcap = softcap;
  p.sinks = per_head(sinks, p.q.heads);
  p.alibi_slopes = per_head(alibi_slopes, p.q.heads);
  p.lse = per_row(lse, p.q);
  require(threads > 0, "threads must be positive");
  const Kernels& kernels = *instruction_sets().at(instruction_set).kernels;
  const nb::gil_scoped_release release;
  attend(p, kernels, threads);
}

void py_write(int threads, Index bytes, const Tensor<3>& k, const Tensor<3>& v,
              const Tensor<4>& k_pages, const Tensor<4>& v_pages, bool head_major,
              const Tensor<1>& locations) {
  const auto& [address, count, stride] = locations;
  const Write w{bytes,
                as_rows(k, bytes),
                as_rows(v, bytes),
                as_pages(k_pages, bytes, head_major),
                as_pages(v_pages, bytes, head_major),
                reinterpret_cast<const Index*>(address)};
  require(count[0] == w.k.tokens && (count[0] <= 1 || stride[0] == 1),
          "expected one location for each token");
  require(threads > 0, "threads must be positive");
  const nb::gil_scoped_release release;
  write_cache(w, threads);
}

}  // namespace
}  // namespace attnmux

NB_MODULE(_native, m) {
  using namespace attnmux;
  nb::enum_<Dtype>(m, "Dtype")
      .value("float32", Dtype::float32)
      .value("bfloat16", Dtype::bfloat16)
      .value("float16", Dtype::float16);
  m.def("instruction_sets", [] {
    nb::list names;
    for (const InstructionSet& set : instruction_sets()) names.append(set.name);
    return names;
  });
  m.def("attend", &py_attend, "instruction_set"_a, "threads"_a, "dtype"_a, "scale"_a, "softcap"_a,
        "sequences"_a, "key_ranges"_a, "page_table"_a.none(), "q"_a, "k"_a, "v"_a, "head_major"_a,
        "out"_a, "lse"_a.none(), "sinks"_a.none(), "alibi_slopes"_a.none());
  m.def("write", &py_write);
}
