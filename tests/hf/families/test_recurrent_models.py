"""Mamba2, Kimi's delta attention, lightning attention and short convolutions run on the linear family."""

import copy
import functools
import itertools
import sys

import pytest
import torch
import transformers
from small_models import (
    assert_same,
    cache_of,
    check,
    check_fallback,
    close,
    errors_in,
    generate,
    logits,
    make,
    prompts,
    served,
    with_cache,
)

from attnmux import hf
from attnmux.hf import compat

BOTH, DENSE = {"convolution", "linear"}, {"dense"}
FAMILIES = {
    "granitemoehybrid": [BOTH, DENSE],
    "kimi_linear": [BOTH, {"mla"}],
    "minimax": [DENSE, {"linear"}],
    "lfm2": [{"convolution"}, DENSE],
    "mamba2": [BOTH, BOTH],
    "bamba": [BOTH, DENSE],
    "nemotron_h": [BOTH, DENSE],
    "falcon_h1": [BOTH, DENSE] * 2,
    "zamba2": [BOTH, BOTH, DENSE],
}
KINDS = list(FAMILIES)[:4]
EACH_KIND = pytest.mark.parametrize("name", KINDS)


def model_of(name, **changes):
    """As they are initialised, a scan's steps are so small and alike that its state hardly matters."""
    model = make(name, **changes)
    for key, parameter in model.named_parameters():
        if key.endswith((".A_log", ".dt_bias", ".D", "conv1d.bias")):
            parameter.normal_(std=0.7)
    return model


def in_pieces(model, ends=(1, 9, 10, 11, 21), before=lambda step: None):
    """The real tokens' logits, from calls of several lengths on one cache."""
    (ids, mask), found, cache = prompts("holes").values(), [], {}
    for step, (start, end) in enumerate(itertools.pairwise([0, *ends])):
        before(step)
        output = model(ids[:, start:end], attention_mask=mask[:, :end], use_cache=True, **cache)
        cache = {name: x for name, x in output.items() if isinstance(x, transformers.Cache)}
        found.append(output.logits)
    return torch.cat(found, 1)[mask.bool()]


@pytest.mark.parametrize("name", FAMILIES)
def test_generate(name):
    check(model_of(name), lambda model: logits(model, prompts(), steps=3), FAMILIES[name])


@EACH_KIND
def test_continued_prompts_with_padding_inside(name):
    check(model_of(name), in_pieces, FAMILIES[name])


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("granitemoehybrid", {"num_beams": 3}),
        ("granitemoehybrid", {"cache_implementation": "static"}),
        ("granitemoehybrid", {"use_cache": False}),
        ("kimi_linear", {"num_beams": 2}),
        ("lfm2", {"num_beams": 2}),
        ("minimax", {"use_cache": False}),
    ],
    ids=str,
)
def test_ways_to_generate(name, options):
    check(model_of(name), lambda model: logits(model, prompts(), steps=3, **options), FAMILIES[name])


@pytest.mark.skipif(transformers.__version__.startswith("5.19"), reason="it cannot roll a state back")
@pytest.mark.parametrize("name", ["granitemoehybrid", "kimi_linear"])
def test_drafts_are_rolled_back(name):
    inputs = {"input_ids": torch.arange(3, 96).remainder(89).add(3)[None].repeat(1, 2)[:, :100]}
    check(model_of(name), lambda model: logits(model, inputs, steps=5, prompt_lookup_num_tokens=3))


def test_a_prompts_steps_are_clamped():
    model = model_of("granitemoehybrid")
    unlimited = in_pieces(model)
    model.model.layers[0].mamba.time_step_limit = (0.3, 0.8)
    assert not close(in_pieces(model), unlimited)
    check(model, in_pieces)


@EACH_KIND
@pytest.mark.parametrize(
    "dtype", [torch.float32, pytest.param(torch.bfloat16, marks=pytest.mark.extended)], ids=str
)
def test_the_stock_model_and_ours_take_turns_on_one_cache(name, dtype):
    model = model_of(name).to(dtype)
    expected = in_pieces(model).float()
    switch = [functools.partial(hf.enable, strict=True), hf.disable]
    found = in_pieces(model, before=lambda step: switch[step % 2](model)).float()
    assert (found - expected).norm() < (1e-4 if dtype is torch.float32 else 0.1) * expected.norm()


def test_a_scans_state_keeps_transformers_form():
    def states(model):
        layer = cache_of(generate(model, prompts(), steps=3)).layers[0]
        return torch.cat([layer.conv_states[0].view(-1), layer.recurrent_states[0].view(-1)])

    check(model_of("granitemoehybrid"), states)


def test_a_state_that_lightning_attention_returned_is_not_overwritten():
    model, ids = model_of("minimax"), prompts()["input_ids"]
    hf.enable(model, strict=True)
    cache = cache_of(model(ids, use_cache=True))
    before = (held := cache.get_linear_cache(1)).clone()
    model(ids[:, :1], **with_cache(cache))
    assert torch.equal(held, before) and not torch.equal(cache.get_linear_cache(1), before)


@EACH_KIND
def test_bfloat16_is_as_close_to_float32_as_eager_is(name):
    eager, ours = errors_in(torch.bfloat16, model_of(name), in_pieces)
    assert ours < 1.3 * eager


@EACH_KIND
def test_autocast(name):
    model, run = model_of(name), torch.autocast("cpu", torch.bfloat16)(in_pieces)
    exact = in_pieces(model)
    eager = (run(model) - exact).norm()
    hf.enable(model, strict=True)
    assert (run(model) - exact).norm() < 1.3 * eager and served(model) == FAMILIES[name]


@pytest.mark.parametrize("name", [*KINDS, "mamba2"])
def test_gradients(name):
    @torch.enable_grad()
    def gradient(model):
        loss = model(**prompts(), use_cache=False).logits.square().mean()
        return torch.autograd.grad(loss, model.get_input_embeddings().weight)[0]

    check_fallback(model_of(name), gradient, "gradients")


def with_gelu(layer):
    layer.activation = "gelu"


def with_another_forward(layer):
    layer.forward = functools.partial(lambda own, *args, **kwargs: 2 * own(*args, **kwargs), layer.forward)


@pytest.mark.parametrize(
    ("change", "options", "reason"),
    [
        (with_gelu, {}, "activation gelu"),
        (with_another_forward, {}, "replaced its forward"),
        (lambda layer: None, {"backend": "sdpa"}, "sdpa"),
    ],
    ids=["activation", "forward", "backend"],
)
def test_a_mixer_beside_attention_that_cannot_be_served_is_no_fallback(change, options, reason):
    model = model_of("granitemoehybrid")
    change(model.model.layers[0].mamba)
    line = check(model, lambda model: logits(model, prompts(), steps=2), **options).splitlines()[1]
    assert reason in line.partition("transformers: ")[2]


def test_a_mixer_whose_file_lacks_a_function_is_no_fallback(monkeypatch):
    model = model_of("granitemoehybrid")
    monkeypatch.delattr(sys.modules[type(model).__module__], compat.MAMBA2_SCANS[1])
    compat.code_of.cache_clear()
    try:
        assert f"has no {compat.MAMBA2_SCANS[1]}" in check(model, lambda model: model(**prompts()).logits)
    finally:
        compat.code_of.cache_clear()


def test_without_attention_it_is_a_fallback():
    model = model_of("mamba2")
    with_gelu(model.backbone.layers[0].mixer)
    check_fallback(model, lambda model: logits(model, prompts(), steps=2), "activation gelu", close)


def test_lightning_attention_that_does_something_else_stays():
    model = model_of("minimax")
    layer = model.model.layers[1].self_attn

    class Forgetful(stock := type(layer)):
        def decay_factors(self, slope_rate):
            return stock.decay_factors(self, 2 * slope_rate)

    layer.__class__ = Forgetful
    check_fallback(model, lambda model: logits(model, prompts(), steps=2), "of an unknown form", close)


@pytest.mark.parametrize("name", ["granitemoehybrid", "minimax"])
def test_a_compiled_layer_is_served_as_a_break(name):
    model = model_of(name)
    expected = logits(model, prompts(), steps=2)
    hf.enable(model, strict=True)
    torch.compiler.reset()
    layers = model.model.layers
    (layers[1].self_attn if name == "minimax" else layers[0].mamba).compile(backend="eager")
    assert_same(logits(model, prompts(), steps=2), expected)
    assert served(model) == FAMILIES[name]


def test_a_whole_graph_keeps_the_models_own_mixer_and_passes_strict_mode():
    model, inputs = model_of("lfm2"), prompts()
    expected = copy.deepcopy(model)(**inputs, use_cache=False).logits
    hf.enable(model, strict=True)
    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    assert_same(compiled(**inputs, use_cache=False).logits[:, 5:], expected[:, 5:])
    assert served(model) == [set(), DENSE] and "graph break" in hf.explain(model)
