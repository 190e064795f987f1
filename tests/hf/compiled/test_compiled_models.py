"""Enabled models under torch.compile. Tracing is slow, so most cases are left to `make test-all`."""

import copy
import gc
import warnings
import weakref

import pytest
import torch
import transformers
from small_models import (
    assert_same,
    cache_of,
    close,
    generate,
    logits,
    make,
    multimodal,
    prompts,
    served,
    windowed_tower,
    with_cache,
)
from torch._dynamo.backends.common import aot_autograd

import attnmux as am
from attnmux import hf

extended = pytest.mark.extended
STATIC = {"cache_implementation": "static"}


class Graphs(list):
    """A backend that keeps the operators of each graph, after the passes that precede code generation."""

    def __call__(self, module, inputs):
        return aot_autograd(fw_compiler=self.keep, keep_inference_input_mutations=True)(module, inputs)

    def keep(self, module, inputs):
        self.append([str(node.target) for node in module.graph.nodes if node.op == "call_function"])
        return torch._functorch.aot_autograd.make_boxed_func(module.forward)

    def calls(self, operator):
        return [sum(operator in name for name in graph) for graph in self]


@pytest.fixture
def graphs():
    torch.compiler.reset()
    return Graphs()


def compiled(model, backend, fullgraph=True, **options):
    hf.enable(model, **{"strict": True} | options)
    model.forward = torch.compile(model.forward, backend=backend, fullgraph=fullgraph)
    return model


def exact(model, run):
    """The result of the model's eager attention in float64."""
    return run(copy.deepcopy(model).double()).float()


def whole(model, padding="left", **options):
    inputs = prompts(padding)
    return model(**inputs, **options)[0][inputs["attention_mask"].bool()]


def test_one_graph_decodes_every_prompt_on_attnmux(graphs):
    model, options = make("llama", "sdpa"), STATIC | {"steps": 4, "max_cache_len": 40}
    inputs = [prompts(padding) for padding in ("left", "none", "right", "holes")]
    expected = [exact(model, lambda model, x=x: logits(model, x, steps=4)) for x in inputs]
    compiled(model, graphs)
    for x, wanted in zip(inputs, expected):
        assert_same(logits(model, x, **options), wanted)
    assert graphs.calls("hf_attend") == [2, 2] and graphs.calls("hf_summarise") == [1, 1]
    assert graphs.calls("scaled_dot_product") == [0, 0]
    assert hf.explain(model).startswith("2 of 2 layers served\n")


@pytest.mark.parametrize(
    ("name", "family"), [pytest.param("llama", "dense", marks=extended), ("deepseek_v3", "mla")]
)
def test_only_the_filled_part_of_a_static_cache_is_read(graphs, name, family):
    model, ids = make(name, num_hidden_layers=1), prompts()["input_ids"]
    expected = exact(model, lambda model: model(ids).logits[:, 18:])
    cache = transformers.StaticCache(config=model.config, max_cache_len=64)
    model(ids[:, :18], **with_cache(cache))
    cache.layers[0].keys[:, :, 18:] = cache.layers[0].values[:, :, 18:] = torch.nan
    compiled(model, graphs)
    assert_same(
        torch.cat([model(x.clone(), **with_cache(cache)).logits for x in ids[:, 18:].split(1, 1)], 1),
        expected,
    )
    assert served(model) == [{family}] and len(graphs) == 1
    # Every linear layer runs once, but for MLA's expansion.
    linears = [x for name, x in model.named_modules() if type(x) is torch.nn.Linear and "kv_b" not in name]
    assert graphs.calls("aten.mm") == [len(linears)]


@extended
@pytest.mark.parametrize("cache", ["static", "dynamic"])
@pytest.mark.parametrize("name", ["mistral", "gemma2", "gpt_oss", "deepseek_v2", "bart"])
def test_generation_compiles_as_often_as_on_stock(graphs, name, cache):
    def run(model):
        return logits(
            model,
            prompts(length=4 if name == "mistral" else 21, padding="none" if name == "mistral" else "left"),
            steps=5,
            cache_implementation=cache,
        )

    model, stock_graphs = make(name), Graphs()
    stock = copy.deepcopy(model)
    stock.forward = torch.compile(stock.forward, backend=stock_graphs, fullgraph=True)
    expected = run(stock)
    torch.compiler.reset()
    assert_same(run(compiled(model, graphs)), expected)
    assert len(graphs) <= len(stock_graphs) and all(served(model))
    assert not any(graphs.calls("softmax")) or name == "gpt_oss"  # Its router has one.


@extended
@pytest.mark.parametrize(("name", "cache"), [("llama", "static"), ("llama", "dynamic"), ("bart", "dynamic")])
def test_beams(graphs, name, cache):
    model = make(name)
    expected = logits(model, prompts(), steps=4, num_beams=3)
    assert_same(
        logits(compiled(model, graphs), prompts(), steps=4, num_beams=3, cache_implementation=cache), expected
    )


@extended
@pytest.mark.parametrize("by_name", [False, True])
def test_the_compilation_that_generate_starts(graphs, by_name):
    expected = logits(make("llama"), prompts(), steps=4)
    model = make("llama", "attnmux" if by_name else "eager")
    if not by_name:
        hf.enable(model, strict=True)
    config = transformers.CompileConfig(fullgraph=True, backend=graphs, mode=None)
    config._compile_all_devices = True
    config.to_dict = lambda: {"fullgraph": True, "backend": graphs}  # It would copy the backend.
    vars(model)["get_compiled_call"] = lambda _: type(model).get_compiled_call(model, config)
    with torch.inference_mode():
        assert_same(logits(model, prompts(), steps=4, compile_config=config, **STATIC), expected)
    assert graphs.calls("hf_attend") == [2]


@extended
def test_a_model_loaded_by_name_whose_first_call_is_compiled(graphs):
    model = make("llama", "attnmux")
    assert_same(
        whole(torch.compile(model, backend=graphs, fullgraph=True)), exact(make("llama", "sdpa"), whole)
    )
    assert served(model) == [{"dense"}] * 2


@extended
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("name", ["bert", "modernbert", "deepseek_v3"])
def test_a_call_without_a_cache_at_any_length(graphs, name, mode):
    model, options = make(name), {"use_cache": False} if name == "deepseek_v3" else {}
    inputs = [prompts(padding, length) for padding, length in [("right", 21), ("holes", 30), ("left", 17)]]
    expected = [model(**x, **options)[0] for x in inputs]
    hf.enable(model, strict=True)
    run = torch.compile(model, backend=graphs, fullgraph=True, dynamic=True)
    with mode():
        for x, wanted in zip(inputs, expected):
            assert_same(run(**x, **options)[0], wanted)
    assert graphs.calls("hf_attend") == [2] and graphs.calls("hf_summarise") == [1 + (name == "modernbert")]
    assert served(model) == [{"mla" if name == "deepseek_v3" else "dense"}] * 2


@extended
def test_images(graphs):
    model, inputs = multimodal("gemma3", padding=3)
    expected = logits(model, inputs, steps=3)
    assert_same(logits(compiled(model, graphs, fullgraph=False), inputs, steps=3, **STATIC), expected)
    assert all(served(model))


@extended
@pytest.mark.parametrize("name", ["mistral", "deepseek_v3"])
def test_a_cache_goes_back_and_forth_between_pages_and_a_graph(graphs, name):
    model, ids = make(name, num_hidden_layers=1), prompts()["input_ids"]
    expected = exact(model, lambda model: model(ids).logits[:, 15:])
    hf.enable(model, strict=True, page_size=4, backend="reference")  # `cpu` pages only long caches.
    cache, graph = cache_of(model(ids[:, :15])), torch.compile(model, backend=graphs, fullgraph=True)
    steps = zip([model, graph, graph, model, model, graph], ids[:, 15:].split(1, 1))
    assert_same(torch.cat([run(x.clone(), **with_cache(cache)).logits for run, x in steps], 1), expected)
    assert "paged cache" in hf.explain(model)


@extended
@pytest.mark.parametrize("which", [slice(None), slice(1)], ids=["all", "first"])
def test_layers_that_are_compiled_one_by_one(graphs, which):
    model = make("llama")
    expected = logits(model, prompts(), steps=3)
    hf.enable(model, strict=True)
    for layer in model.model.layers[which]:
        layer.compile(backend=graphs, fullgraph=True)
    assert_same(logits(model, prompts(), steps=3), expected)
    assert set(graphs.calls("hf_attend")) == {1} and not any(graphs.calls("softmax"))


def test_models_that_share_a_graph_share_nothing_else(graphs):
    first, other = (
        make("llama", num_hidden_layers=1),
        make("llama", num_hidden_layers=1, initializer_range=0.3),
    )
    expected, expected_of_other = whole(first), whole(other)
    hf.enable(first, strict=True, backend="reference")
    twin = copy.deepcopy(first)
    hf.enable(other, strict=True, backend="sdpa")
    run = torch.compile(lambda model, inputs: model(**inputs)[0], backend=graphs, fullgraph=True)
    inputs = prompts()
    real = inputs["attention_mask"].bool()
    assert_same(run(twin, inputs)[real], expected)
    assert not hf.explanation.selections(first)
    assert_same(run(other, inputs)[real], expected_of_other)
    assert "dense on sdpa" in hf.explain(other) and "dense on sdpa" not in hf.explain(twin)
    gone = weakref.ref(first.model.layers[0].self_attn)
    del first
    gc.collect()
    assert_same(run(twin, inputs)[real], expected)
    assert gone() is None and len(graphs) == 1


@extended
def test_disabling_and_enabling_a_compiled_model(graphs):
    model = make("deepseek_v3")
    expected = whole(model)
    assert_same(whole(compiled(model, graphs)), expected)
    hf.disable(model)
    assert_same(whole(model), expected)
    hf.enable(model, backend="reference")
    assert_same(whole(model), expected)
    assert graphs.calls("hf_attend")[:2] == [2, 0] and "mla on reference" in hf.explain(model)


def with_bias(model):
    bias = torch.randn(2, 1, 21, 21, generator=torch.Generator().manual_seed(0))
    return model(prompts()["input_ids"], attention_mask=bias).logits


def weights(model):
    return torch.cat(model(**prompts(), output_attentions=True).attentions)


def gradient(model):
    with torch.enable_grad():
        return torch.autograd.grad(whole(model).mean(), model.get_input_embeddings().weight)[0]


def translated(model):
    return model(**prompts("right"), **{f"decoder_{name}": x for name, x in prompts().items()}).logits


@extended
@pytest.mark.parametrize(
    ("name", "implementation", "run"),
    [("t5", "sdpa", translated), ("t5", "eager", translated), ("gpt_oss", "eager", with_bias)],
)
def test_a_bias_is_served_in_the_graph(graphs, name, implementation, run):
    model = make(name, implementation)
    expected = run(model)
    compiled(model, graphs)
    assert close(run(model), expected) and close(run(model), expected)
    assert graphs.calls("hf_attend") == [len(served(model))] and all(served(model))


@extended
def test_a_mask_whose_tensor_the_compiler_reuses_for_the_next_layer(graphs):
    def with_own_mask(module, args, kwargs):
        return args, kwargs | {"attention_mask": torch.sin(terms * (module.layer_idx + 1))}

    model, terms = make("llama"), torch.randn(1, 1, 200, 200)
    for layer in model.model.layers:
        layer.self_attn.register_forward_pre_hook(with_own_mask, with_kwargs=True)
    ids = prompts("none", 200)["input_ids"]
    expected = model(ids).logits
    assert_same(compiled(model, "inductor")(ids).logits, expected)


@extended
@pytest.mark.parametrize(
    ("name", "run", "reason"),
    [
        ("deepseek_v3", with_bias, "arbitrary mask"),
        ("llama", weights, "output_attentions"),
        ("deepseek_v3", gradient, "gradients"),
        ("deepseek_v32", whole, "sparse attention"),
        ("qwen3_next", whole, "graph break"),
    ],
)
def test_a_fallback_stays_in_the_graph_and_is_reported(graphs, name, run, reason):
    model = make(name)
    expected = run(model)
    with pytest.warns(am.FallbackWarning) as caught:
        compiled(model, graphs, strict=False)
        assert close(run(model), expected) and close(run(model), expected)
    assert sum(reason in str(warning.message) for warning in caught) == 1 and reason in hf.explain(model)
    hf.enable(model, strict=True)
    with pytest.raises(am.SelectionError, match=reason):
        run(model)


@extended
@pytest.mark.skipif(transformers.__version__.startswith("5.19"), reason="its Falcon has its own attention")
def test_weights_that_no_keyword_asks_for(graphs):
    model = make("falcon")
    expected = weights(model)
    assert_same(weights(compiled(model, graphs)), expected)


@extended
@pytest.mark.parametrize(
    ("name", "kv_dtype"), [("llama", "int8"), ("gemma2", "int4"), ("deepseek_v3", "fp8")]
)
def test_a_quantised_cache_is_served_in_graph_breaks(graphs, name, kv_dtype):
    model = make(name)
    hf.enable(model, strict=True, kv_dtype=kv_dtype)
    expected = logits(model, prompts(), steps=3)
    compiled(model, "eager", fullgraph=False, kv_dtype=kv_dtype)
    assert_same(logits(model, prompts(), steps=3), expected)
    assert sum(f"paged {kv_dtype} cache" in line for line in hf.explain(model).splitlines()) == 2


@extended
def test_a_quantised_cache_is_refused_in_a_full_graph(graphs):
    with pytest.raises(am.SelectionError, match="int8 cannot apply"):
        generate(compiled(make("llama"), graphs, kv_dtype="int8"), prompts())


@extended
@pytest.mark.parametrize("name", ["deepseek_v32", "deepseek_v4", "qwen3_next"])
def test_other_families_are_served_in_graph_breaks(graphs, name):
    model = make(name)
    expected = logits(model, prompts(), steps=2)
    assert_same(logits(compiled(model, "eager", fullgraph=False), prompts(), steps=2), expected)
    assert all(served(model))


@extended
def test_a_sparse_models_dynamic_cache_in_a_full_graph(graphs):
    model = make("deepseek_v32", num_hidden_layers=1)
    expected = logits(model, prompts(), steps=2)
    with pytest.warns(am.FallbackWarning, match="sparse attention"):
        assert_same(logits(compiled(model, "eager", strict=False), prompts(), steps=2), expected)


@extended
def test_packing_leaves_a_graph_alone(graphs):
    model = make("bert", num_hidden_layers=1)
    expected = whole(model)
    assert_same(whole(compiled(model, graphs, pack=True)), expected)
    assert graphs.calls("hf_attend") == [1]


@extended
@pytest.mark.parametrize("name", ["t5", "falcon"])
def test_the_masks_that_generate_makes_with_a_bias_or_a_fallback(graphs, name):
    model = make(name, **{"num_layers" if name == "t5" else "num_hidden_layers": 1})
    expected = logits(model, prompts(), steps=5)
    with warnings.catch_warnings(action="ignore", category=am.FallbackWarning):
        assert_same(logits(compiled(model, graphs, strict=False), prompts(), steps=5, **STATIC), expected)
    assert len(graphs) == 2


@extended
def test_windows_of_a_vision_tower(graphs):
    tower, run = windowed_tower()
    expected = run(tower)
    assert_same(run(compiled(tower, "eager", fullgraph=False)), expected)


@extended
def test_tensors_that_the_model_changes_in_place(graphs):
    model = make("deepseek_v3")
    attention, second = model.model.layers[0].self_attn, model.model.layers[1]

    def hide_a_key(module, args, kwargs):
        kwargs["attention_mask"][..., 8:, 6] = torch.finfo(torch.float32).min

    def halve_the_values():
        expand = attention.expand_kv
        attention.expand_kv = lambda *latents: (lambda k, v: (k, v.mul_(0.5)))(*expand(*latents))

    second.register_forward_pre_hook(hide_a_key, with_kwargs=True)
    halve_the_values()
    expected = whole(model)
    del attention.expand_kv
    compiled(model, graphs, strict=False)
    halve_the_values()
    with pytest.warns(am.FallbackWarning, match="arbitrary mask"):
        assert_same(whole(model), expected)
    assert served(model) == [{"dense"}, set()]


@extended
def test_an_export_holds_no_operator_of_ours():
    model, inputs = make("llama", use_cache=False), prompts()
    expected = model(**inputs).logits
    hf.enable(model)
    with pytest.warns(am.FallbackWarning, match="torch.export"):
        program = torch.export.export(model, (), inputs, strict=True)
    assert "ops.attnmux" not in program.graph_module.code
    assert_same(program.module()(**inputs).logits, expected)
