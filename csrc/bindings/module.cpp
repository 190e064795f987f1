// The Python module. src/attnmux/_native.pyi describes it.
#include "../attend.h"
#include "../cache_write.h"
#include "../instruction_sets.h"
#include "../kernel_table.h"
#include "../sparse.h"
#include "arguments.h"
#include "fused_call.h"

namespace attnmux {
namespace {

using namespace nb::literals;

// The kernels for one dtype, of the instruction sets with these numbers.
class Runner {
 public:
  Runner(std::size_t prefill, std::size_t decode, Dtype dtype)
      : kernels_(for_phases(*instruction_sets().at(prefill).kernels,
                            *instruction_sets().at(decode).kernels)),
        dtype_(dtype) {}

  void attend(int threads, const PlanArgument& plan, const Tensor<3>& q, const PagesArgument& k,
              const PagesArgument& v, const Tensor<3>& out, float scale, float softcap,
              const std::optional<Tensor<2>>& lse, const std::optional<Tensor<1>>& sinks,
              const std::optional<Tensor<1>>& alibi_slopes,
              const std::optional<Tensor<4>>& bias) const {
    Problem p = softmax(q, out, scale, lse, sinks);
    set_plan(p, plan, p.q.tokens);
    if (bias) p.bias = as_bias(*bias, dtype_);
    p.k = as_pages(k, dtype_);
    p.v = as_pages(v, dtype_);
    p.softcap = softcap;
    p.alibi_slopes = per_head(alibi_slopes, p.q.heads);
    run(attnmux::attend, threads, p);
  }

  FusedCall fused_call(const PlanArgument& plan, const std::optional<Tensor<1>>& locations,
                       Index last_page, FusedCall::Sizes sizes, bool head_major, float scale,
                       float softcap) const {
    return {kernels_, dtype_, plan, locations, last_page, sizes, head_major, scale, softcap};
  }

  nb::object attend_batched(nb::handle q, nb::handle k, nb::handle v, nb::handle mask,
                            bool is_causal, float scale, bool is_grouped) const {
    return attend_directly(kernels_, dtype_, q, k, v, mask, is_causal, scale, is_grouped);
  }

  nb::object merge(nb::handle out_a, nb::handle lse_a, nb::handle out_b, nb::handle lse_b) const {
    return merge_directly(kernels_, dtype_, out_a, lse_a, out_b, lse_b);
  }

  using Source = std::tuple<PlanArgument, PagesArgument, std::optional<Tensor<2>>>;

  void attend_sparse(int threads, const std::vector<Source>& arguments, const Tensor<3>& q,
                     const Tensor<3>& out, float scale, const std::optional<Tensor<2>>& lse,
                     const std::optional<Tensor<1>>& sinks) const {
    const Problem p = softmax(q, out, scale, lse, sinks);
    std::vector<KeySource> sources;
    for (const auto& [plan, rows, indices] : arguments) {
      KeySource source{as_plan(plan, p.q.tokens), as_pages(rows, dtype_), nullptr, -1};
      if (indices) {
        source.index_count = indices->shape[1];
        source.indices = dense<std::int32_t, 2>(*indices, {p.q.tokens, source.index_count},
                                                "indices must be contiguous [tokens, count]");
      }
      sources.push_back(source);
    }
    run(attnmux::attend_sparse, threads, p, sources);
  }

  void choose_keys(int threads, const PlanArgument& plan, const Tensor<3>& q,
                   const PagesArgument& k, const Tensor<2>& weights, const Tensor<2>& out) const {
    const Rows queries = as_rows(q, dtype_);
    const Index topk = out.shape[1];
    const IndexerProblem p{as_plan(plan, queries.tokens),
                           dtype_,
                           queries,
                           as_pages(k, dtype_),
                           per_row(weights, queries.tokens, queries.heads),
                           dense<std::int32_t, 2>(out, {queries.tokens, topk},
                                                  "out must be contiguous [tokens, topk]"),
                           topk};
    run(attnmux::choose_keys, threads, p);
  }

  void project(int threads, const Tensor<3>& x, const Tensor<3>& weights,
               const Tensor<3>& out) const {
    run(attnmux::project, threads,
        Projection{dtype_, as_rows(x, dtype_), as_rows(out, dtype_), as_rows(weights, dtype_)});
  }

  void attend_linear(int threads, const StatePlanArgument& plan, const Tensor<3>& q,
                     const Tensor<3>& k, const Tensor<3>& v, const Tensor<2>& g,
                     const Tensor<2>& beta, const Tensor<4>& state, const Tensor<3>& out,
                     float scale, bool l2norm, bool additive, bool channel_gate) const {
    const Rows keys = as_rows(k, dtype_), values = as_rows(v, dtype_);
    const auto &n = state.shape, &stride = state.strides;
    require(n[1] == values.heads && n[2] == keys.dim && n[3] == values.dim,
            "the state has the wrong shape");
    constexpr Index kFloat = sizeof(float);
    const LinearProblem p{as_state_plan(plan, keys.tokens),
                          dtype_,
                          as_rows(q, dtype_),
                          keys,
                          values,
                          as_rows(out, dtype_),
                          per_row(g, keys.tokens, values.heads * (channel_gate ? keys.dim : 1)),
                          per_row(beta, keys.tokens, values.heads),
                          {state.data(Element::float32), stride[2] * kFloat, stride[3] * kFloat},
                          n[0],
                          stride[0] * kFloat,
                          stride[1] * kFloat,
                          scale,
                          l2norm,
                          additive,
                          channel_gate};
    run(attnmux::attend_linear, threads, p);
  }

  void convolve(int threads, const StatePlanArgument& plan, const Tensor<3>& x,
                const Tensor<3>& weight, const std::optional<Tensor<3>>& bias,
                const Tensor<3>& state, const Tensor<3>& out, bool silu) const {
    const Rows inputs = as_rows(x, dtype_);
    const ConvProblem p{as_state_plan(plan, inputs.tokens),
                        dtype_,
                        inputs,
                        as_rows(out, dtype_),
                        as_rows(weight, dtype_),
                        bias ? as_rows(*bias, dtype_) : Rows{},
                        as_rows(state, dtype_),
                        silu};
    run(attnmux::convolve, threads, p);
  }

  void write(int threads, const std::vector<std::tuple<Tensor<3>, PagesArgument>>& parts,
             const Tensor<1>& locations) const {
    const Index tokens = locations.shape[0];
    Write w{
        dtype_, {}, dense<Index, 1>(locations, {tokens}, "locations must be contiguous"), tokens};
    w.parts.reserve(parts.size());
    for (const auto& [rows, pages] : parts) {
      w.parts.push_back({as_rows(rows, dtype_), as_pages(pages, dtype_)});
    }
    run(write_cache, threads, w);
  }

  void only_multiply_add(int threads, Index operations) const {
    run(
        [&](const Kernels& kernels, int team) {
          run_tasks(team, team, [&](Index, char* scratch, Turns*) {
            if (scratch) kernels.only_multiply_add(dtype_, operations / team);
            return Index{0};
          });
        },
        threads);
  }

  void only_read(int threads, const Tensor<1>& bytes, bool write_back) const {
    const Index count = bytes.shape[0];
    char* const data = dense<char, 1>(bytes, {count}, "the bytes must be contiguous");
    run(
        [&](const Kernels& kernels, int team) {
          run_tasks(team, team, [&](Index i, char* scratch, Turns*) {
            const Range lines = piece({0, count / kCacheLine}, i, team);
            if (scratch)
              kernels.only_read(data + lines.begin * kCacheLine, lines.size() * kCacheLine,
                                write_back);
            return Index{0};
          });
        },
        threads);
  }

 private:
  Problem softmax(const Tensor<3>& q, const Tensor<3>& out, float scale,
                  const std::optional<Tensor<2>>& lse,
                  const std::optional<Tensor<1>>& sinks) const {
    Problem p{};
    p.dtype = dtype_;
    p.q = as_rows(q, dtype_);
    p.out = as_rows(out, dtype_);
    p.scale = scale;
    p.sinks = per_head(sinks, p.q.heads);
    p.lse = per_row(lse, p.q.tokens, p.q.heads);
    return p;
  }

  template <class Entry, class... Arguments>
  void run(Entry entry, int threads, const Arguments&... arguments) const {
    require(threads > 0, "threads must be positive");
    const nb::gil_scoped_release release;
    entry(arguments..., kernels_, threads);
  }

  const Kernels kernels_;
  const Dtype dtype_;
};

}  // namespace
}  // namespace attnmux

NB_MODULE(_native, m) {
  using namespace attnmux;
  nb::set_leak_warnings(false);  // A model that is alive at exit is no leak.
  TorchTensors::find();
  parallel_for = torch_function<ParallelFor>("torch_parallel_for");
  m.attr("has_threads") = parallel_for != nullptr;
  nb::register_exception_translator([](const std::exception_ptr& error, void*) {
    try {
      std::rethrow_exception(error);
    } catch (const BadTensor& bad) {
      const nb::object kind = nb::module_::import_("attnmux.errors").attr("InputError");
      PyErr_SetString(kind.ptr(), bad.what());
    }
  });
  nb::enum_<Dtype>(m, "Dtype")
      .value("float32", Dtype::float32)
      .value("bfloat16", Dtype::bfloat16)
      .value("float16", Dtype::float16);
  nb::enum_<Format>(m, "Format")
      .value("fp8", Format::fp8)
      .value("int8", Format::int8)
      .value("int4", Format::int4)
      .value("v32_rows", Format::v32_rows)
      .value("indexer_rows", Format::indexer_rows)
      .value("v4_rows", Format::v4_rows);
  m.def("instruction_sets", [] {
    nb::list names;
    for (const InstructionSet& set : instruction_sets()) names.append(set.name);
    return names;
  });
  nb::class_<FusedCall>(m, "FusedCall")
      .def("run", &FusedCall::run, "q"_a.none(), "k"_a.none(), "v"_a.none(), "cache"_a,
           "out"_a.none(), "bias"_a.none() = nb::none());
  nb::class_<Runner>(m, "Runner")
      .def(nb::init<std::size_t, std::size_t, Dtype>())
      .def("attend", &Runner::attend, "threads"_a, "plan"_a, "q"_a, "k"_a, "v"_a, "out"_a,
           "scale"_a, "softcap"_a, "lse"_a.none(), "sinks"_a.none(), "alibi_slopes"_a.none(),
           "bias"_a.none())
      .def("attend_batched", &Runner::attend_batched, "q"_a.none(), "k"_a.none(), "v"_a.none(),
           "mask"_a.none(), "is_causal"_a, "scale"_a, "is_grouped"_a)
      .def("merge", &Runner::merge, "out_a"_a.none(), "lse_a"_a.none(), "out_b"_a.none(),
           "lse_b"_a.none())
      .def("attend_sparse", &Runner::attend_sparse, "threads"_a, "sources"_a, "q"_a, "out"_a,
           "scale"_a, "lse"_a.none(), "sinks"_a.none())
      .def("fused_call", &Runner::fused_call, "plan"_a, "locations"_a.none(), "last_page"_a,
           "sizes"_a, "head_major"_a, "scale"_a, "softcap"_a)
      .def("choose_keys", &Runner::choose_keys)
      .def("project", &Runner::project)
      .def("attend_linear", &Runner::attend_linear)
      .def("convolve", &Runner::convolve, "threads"_a, "plan"_a, "x"_a, "weight"_a, "bias"_a.none(),
           "state"_a, "out"_a, "silu"_a)
      .def("only_multiply_add", &Runner::only_multiply_add)
      .def("only_read", &Runner::only_read)
      .def("write", &Runner::write);
}
