"""While torch transforms or records a call, an enabled model falls back, and gives what stock gives."""

import copy

import pytest
import torch
import transformers
from small_models import assert_same, cache_of, generate, make, prompts, windowed_tower, with_cache
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx

import attnmux as am
from attnmux import hf

pytestmark = [
    pytest.mark.filterwarnings("ignore::attnmux.FallbackWarning", "ignore::torch.jit.TracerWarning"),
    pytest.mark.filterwarnings("ignore:.*(deprecated|performance drop)"),
]


class Function(torch.nn.Module):
    def __init__(self, function, model):
        super().__init__()
        self.function, self.model = function, model

    def forward(self, *args):
        return self.function(*args)


def dual(module, first, second):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(module(forward_ad.make_dual(first[0], second[0]), *first[1:])).tangent


# Each gets a module and two sets of arguments. A graph is recorded on the first and replayed on the second.
TRANSFORMS = {
    "forward-mode": dual,
    "jvp": lambda module, a, b: torch.func.jvp(lambda x: module(x, *a[1:]), a[:1], b[:1])[1],
    "vmap": lambda module, a, b: torch.vmap(lambda x: module(x, *a[1:]))(torch.stack([a[0], b[0]])),
    "functionalize": lambda module, a, b: torch.func.functionalize(module)(*b),
    "make_fx": lambda module, a, b: make_fx(module)(*a)(*b),
    "jit.trace": lambda module, a, b: torch.jit.trace(module, a, check_trace=False)(*b),
    "export": lambda module, a, b: torch.export.export(module, a).module()(*b),
}
FAMILIES = ["llama", "bert", "deepseek_v3", "deepseek_v32", "deepseek_v4", "qwen3_next"]
QUICK = {("llama", "jvp"), ("llama", "jit.trace"), *((name, "forward-mode") for name in FAMILIES)}


def cases(names):
    return [
        pytest.param(name, transform, marks=() if (name, transform) in QUICK else pytest.mark.extended)
        for name in names
        for transform in TRANSFORMS
    ]


def embeddings_and_masks(length):
    embeddings = torch.randn(2, 2, length, 48, generator=torch.Generator().manual_seed(2))
    return [(x, prompts(side)["attention_mask"]) for x, side in zip(embeddings, ["left", "right"])]


def frozen(name):
    model = make(name).requires_grad_(False)
    model.set_experts_implementation("eager")  # The default has no forward derivative.
    return model


def stock_result(run, model):
    try:
        return run(model)
    except (RuntimeError, NotImplementedError) as error:
        pytest.skip(f"stock transformers fails too: {str(error)[:80]}")


@pytest.mark.parametrize(("name", "transform"), cases(FAMILIES))
def test_a_padded_batch_with_pack_and_a_warm_fast_path(name, transform):
    def run(model):
        def function(x, mask):
            return model(inputs_embeds=x, attention_mask=mask, use_cache=False)[0]

        first, second = embeddings_and_masks(21)
        function(*first)
        return TRANSFORMS[transform](Function(function, model), first, second)

    model = frozen(name)
    expected = stock_result(run, model)
    hf.enable(model, pack=True)
    assert_same(run(model), expected)


@pytest.mark.parametrize(("name", "transform"), cases([name for name in FAMILIES if name != "bert"]))
def test_two_steps_on_a_paged_cache(name, transform):
    def run(model):
        def function(x, mask):
            first = model(inputs_embeds=x[:, :1], attention_mask=mask[:, :20], **with_cache(cache)).logits
            return first + model(inputs_embeds=x[:, 1:], attention_mask=mask, **with_cache(cache)).logits

        (ids, mask), cache = prompts().values(), transformers.DynamicCache(config=model.config)
        for start, end in [(0, 18), (18, 19)]:
            model(ids[:, start:end], attention_mask=mask[:, :end], **with_cache(cache))
        first, second = ((x, mask) for x, _ in embeddings_and_masks(2))
        return TRANSFORMS[transform](Function(function, model), first, second)

    model = frozen(name)
    expected = stock_result(run, model)
    hf.enable(model, page_size=4)
    assert_same(run(model), expected)


@pytest.mark.parametrize("transform", ["jvp", "jit.trace", "make_fx"])
def test_the_mask_of_a_quantised_layer_stays_an_input(transform):
    def run(model):
        def function(x, mask):
            return model(inputs_embeds=x, attention_mask=mask, use_cache=False).logits

        return TRANSFORMS[transform](Function(function, model), *embeddings_and_masks(21))

    model = frozen("llama")
    expected = run(model)
    hf.enable(model, kv_dtype="int8")
    assert_same(run(model), expected)


def test_a_graph_keeps_the_past_although_its_pages_are_reused():
    model, ids = make("mistral").requires_grad_(False), prompts()["input_ids"]
    hf.enable(model, page_size=4)
    cache = cache_of(generate(model, {"input_ids": ids}, steps=2))
    fork = copy.deepcopy(cache)
    expected = model(ids[:, 1:2], **with_cache(copy.deepcopy(cache))).logits
    graph = make_fx(lambda x: model(x, **with_cache(fork)).logits)(ids[:, :1])
    for column in ids.split(1, 1):
        model(column, **with_cache(cache))
    assert_same(graph(ids[:, 1:2]), expected)


@pytest.mark.parametrize("name", ["llama", pytest.param("deepseek_v32", marks=pytest.mark.extended)])
def test_sdpa_keeps_its_zeros_for_a_query_that_sees_no_key(name):
    def run(model):
        function = Function(lambda x, mask: model(inputs_embeds=x, attention_mask=mask).logits, model)
        return TRANSFORMS["vmap"](function, *embeddings_and_masks(21))

    model = make(name, "sdpa").requires_grad_(False)
    expected = stock_result(run, model)
    hf.enable(model)
    assert_same(run(model), expected)


def test_a_tower_with_windows():
    (tower, run), patches = windowed_tower(), torch.randn(2, 60 + 24, 24)
    function = Function(lambda x: tower(x, grid_thw=torch.tensor([[1, 6, 10], [1, 6, 4]]))[0], tower)
    expected = dual(function, patches[:1], patches[1:])
    hf.enable(tower)
    run(tower)
    assert_same(dual(function, patches[:1], patches[1:]), expected)


@pytest.mark.parametrize("name", ["llama", "qwen3_next"])
def test_the_fallback_is_reported_and_ends_with_the_transform(name):
    model, reason = make(name), "forward-mode differentiation"
    hf.enable(model)
    with pytest.warns(am.FallbackWarning, match=reason) as caught, forward_ad.dual_level():
        model(**prompts())
    assert len(caught) == 1 and hf.explain(model).count(reason) == 2
    hf.enable(model, strict=True)
    with pytest.raises(am.SelectionError, match=reason), forward_ad.dual_level():
        model(**prompts())
    assert hf.explain(model).startswith("2 of 2 layers served")
