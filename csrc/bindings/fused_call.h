// The cpu backend's fused call (Backend.prepare_fused), for the later layers of a step. It checks,
// writes and attends in one go, because most of a small call's time would otherwise be Python's.
#pragma once

#include "../attend.h"
#include "../cache_write.h"
#include "direct_calls.h"

namespace attnmux {

class FusedCall {
 public:
  // The sizes are tokens, heads, kv_heads, head_dim, value_dim and page_size.
  using Sizes = std::array<Index, 6>;

  FusedCall(const Kernels& kernels, Dtype dtype, PlanArgument plan,
            const std::optional<Tensor<1>>& locations, Index last_page, Sizes sizes,
            bool head_major, float scale, float softcap)
      : kernels_(kernels),
        plan_(std::move(plan)),
        writes_(locations.has_value()),
        last_page_(last_page),
        sizes_(sizes),
        head_major_(head_major) {
    const Index tokens = sizes[0];
    set_plan(problem_, plan_, tokens);
    for (Index i = 0; i < problem_.sequence_count; ++i) {
      most_queries_ = std::max(most_queries_, problem_.sequences[i].query_len);
      most_keys_ = std::max(most_keys_, problem_.sequences[i].kv_len);
    }
    problem_.dtype = dtype, problem_.scale = scale, problem_.softcap = softcap;
    if (!writes_) return;
    const Index* const first = dense<Index, 1>(*locations, {tokens}, "expected dense locations");
    locations_.assign(first, first + tokens);
  }

  // Returns None and does nothing if anything is unusual. Python then serves or refuses the call.
  nb::object run(nb::handle q, nb::handle k, nb::handle v, nb::handle cache, nb::handle given_out,
                 nb::handle bias) const {
    const auto [k_cache, v_cache] = pages_of(cache);
    const int threads = TorchTensors::num_threads();
    const auto [tokens, heads, kv_heads, head_dim, value_dim, page_size] = sizes_;
    Tensor<3> queries, keys, values, results;
    Tensor<4> k_pages, v_pages;
    if (threads < 1 || TorchTensors::is_watched() || !read(q, queries, {tokens, heads, head_dim}) ||
        !read_pages(k_cache, k_pages, head_dim) || !read_pages(v_cache, v_pages, value_dim) ||
        k_pages.shape[0] != v_pages.shape[0]) {
      return nb::none();
    }
    const auto apart_from_cache = [&](const Tensor<3>& x) {
      return apart(x, k_pages) && apart(x, v_pages);
    };
    if (writes_
            ? !read(k, keys, {tokens, kv_heads, head_dim}) || !apart_from_cache(keys) ||
                  !read(v, values, {tokens, kv_heads, value_dim}) || !apart_from_cache(values) ||
                  !apart_from_cache(queries) || !writable_together(k_pages, v_pages)
            : !k.is_none() || !v.is_none()) {
      return nb::none();
    }
    nb::object out = nb::borrow(given_out);
    if (out.is_none()) {
      out = head_dim == value_dim && queries.contiguous()
                ? TorchTensors::empty_like(q)  // This takes half the time.
                : q.attr("new_empty")(tokens, heads, value_dim);
    }
    if (!read(out, results, {tokens, heads, value_dim}, !given_out.is_none()) ||
        !results.contiguous() || !apart(results, queries) || !apart_from_cache(results)) {
      return nb::none();
    }

    Problem p = problem_;
    // A call with a bias writes to nothing of the caller's, so the bias needs no test for overlap.
    if (!bias.is_none() &&
        (writes_ || !given_out.is_none() ||
         !read_bias(bias, p.dtype, {p.sequence_count, heads, most_queries_}, p.bias) ||
         p.bias.keys < most_keys_)) {
      return nb::none();
    }
    p.q = as_rows(queries, p.dtype);
    p.out = as_rows(results, p.dtype);
    p.k = as_pages({k_pages, head_major_, std::nullopt}, p.dtype);
    p.v = as_pages({v_pages, head_major_, std::nullopt}, p.dtype);
    {
      const nb::gil_scoped_release release;
      if (writes_) {
        write_cache({p.dtype,
                     {{as_rows(keys, p.dtype), p.k}, {as_rows(values, p.dtype), p.v}},
                     locations_.data(),
                     tokens},
                    kernels_, threads);
      }
      attend(p, kernels_, threads);
    }
    if (writes_) {
      given_out.is_none() ? TorchTensors::mark_written(k_cache, v_cache)
                          : TorchTensors::mark_written(k_cache, v_cache, out);
    } else if (!given_out.is_none()) {
      TorchTensors::mark_written(out);
    }
    return out;
  }

 private:
  // A PagedCache's `k` and `v` are properties, which would each take a call of Python.
  static std::pair<nb::object, nb::object> pages_of(nb::handle cache) {
    static PyObject* const kNames[] = {
        PyUnicode_InternFromString("_k"), PyUnicode_InternFromString("_v"),
        PyUnicode_InternFromString("k"), PyUnicode_InternFromString("v")};
    if (nb::object k = nb::getattr(cache, kNames[0], nb::handle()); k.is_valid()) {
      return {std::move(k), nb::getattr(cache, kNames[1])};
    }
    return {nb::getattr(cache, kNames[2]), nb::getattr(cache, kNames[3])};
  }

  // Only the caller's tensors can be other than ordinary, and asking takes calls of Python.
  bool read(nb::handle object, Tensor<3>& to, const std::array<Index, 3>& shape,
            bool is_callers = true) const {
    return TorchTensors::read_typed(object, problem_.dtype, to) && to.shape == shape &&
           (!is_callers || TorchTensors::is_ordinary(object, to));
  }

  bool read_pages(nb::handle object, Tensor<4>& to, Index dim) const {
    const Index kv_heads = sizes_[2], page_size = sizes_[5];
    return TorchTensors::read_typed(object, problem_.dtype, to) && to.shape[0] > last_page_ &&
           to.shape[head_major_ ? 1 : 2] == kv_heads &&
           to.shape[head_major_ ? 2 : 1] == page_size && to.shape[3] == dim &&
           TorchTensors::is_ordinary(object, to);
  }

  static bool writable_together(const Tensor<4>& k, const Tensor<4>& v) {
    return apart(k, v) ? k.writable() && v.writable() : interleaved(k, v);
  }

  const Kernels kernels_;
  const PlanArgument plan_;  // This keeps alive what the problem points to.
  Problem problem_{};
  Index most_queries_ = 0, most_keys_ = 0;
  const bool writes_;
  std::vector<Index> locations_;
  const Index last_page_;
  const Sizes sizes_;
  const bool head_major_;
};

}  // namespace attnmux
