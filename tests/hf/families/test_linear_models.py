"""Hybrids such as Qwen3-Next run their gated delta layers on the linear family."""

import functools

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
    forced,
    generate,
    logits,
    make,
    prompts,
)

from attnmux import hf

HYBRID = [{"convolution", "linear"}, {"dense"}]


@pytest.mark.parametrize("padding", ["none", "left", "right"])
@pytest.mark.parametrize("name", ["qwen3_next", "qwen3_5_text", "olmo_hybrid"])
def test_generate_with_padding(name, padding):
    check(make(name), lambda model: logits(model, prompts(padding), steps=5), HYBRID)


@pytest.mark.parametrize(
    "options",
    [{"num_beams": 3}, {"cache_implementation": "static"}, {"use_cache": False}, {"prefill_chunk_size": 5}],
    ids=str,
)
def test_ways_to_generate(options):
    check(make("qwen3_next"), lambda model: logits(model, prompts(), steps=5, **options), HYBRID)


def test_a_prompt_shorter_than_the_convolution_in_inference_mode():
    check(make("qwen3_next"), torch.inference_mode()(lambda model: logits(model, prompts("none", 1))), HYBRID)


@pytest.mark.skipif(transformers.__version__.startswith("5.19"), reason="it cannot roll a state back")
def test_assisted_decoding():
    assistant = make("qwen3_next", intermediate_size=16)
    assistant.generation_config.update(num_assistant_tokens=3, assistant_confidence_threshold=0)
    hf.enable(assistant, strict=True)
    inputs = {"input_ids": prompts()["input_ids"][:1]}
    check(make("qwen3_next"), lambda model: logits(model, inputs, assistant_model=assistant), HYBRID)


def test_the_states_stay_in_transformers_cache():
    def states(model):
        layer = cache_of(generate(model, prompts(), steps=4)).layers[0]
        return torch.cat([layer.conv_states[0].flatten(), layer.recurrent_states[0].flatten()])

    check(make("qwen3_next"), states)


def test_bfloat16_is_as_close_to_float32_as_eager_is():
    eager, ours = errors_in(torch.bfloat16, make("qwen3_next"), lambda model: forced(model, prompts()))
    assert ours < 1.2 * eager


def test_each_layer_group_has_its_own_backend():
    explained = check(
        make("qwen3_next"),
        lambda model: logits(model, prompts(), steps=2),
        backend="linear=reference,dense=sdpa",
    )
    assert "linear on reference" in explained and "dense on sdpa" in explained


def test_the_modelling_file_is_left_alone():
    model = make("qwen3_next")
    file = vars(transformers.models.qwen3_next.modeling_qwen3_next)
    before = dict(file)
    hf.enable(model, strict=True)
    generate(model, prompts(), steps=2)
    assert all(file[name] is value for name, value in before.items())


def test_another_activation_keeps_the_models_convolution():
    model = make("qwen3_next")
    model.model.layers[0].linear_attn.activation = "gelu"
    check_fallback(model, lambda model: logits(model, prompts(), steps=3), "activation gelu", close)


def test_a_forward_that_other_code_replaced_stays():
    model = make("qwen3_next")
    layer = model.model.layers[0].linear_attn
    layer.forward = functools.partial(
        lambda original, *args, **kwargs: 2 * original(*args, **kwargs), layer.forward
    )
    check_fallback(model, lambda model: logits(model, prompts(), steps=3), "replaced its forward", close)


def test_a_forward_behind_accelerates_hooks_is_served():
    model = make("qwen3_next")
    layer = model.model.layers[0].linear_attn
    layer._old_forward = layer.forward
    layer.forward = lambda *args, **kwargs: 2 * layer._old_forward(*args, **kwargs)
    check(model, lambda model: logits(model, prompts(), steps=3), HYBRID)


def test_gradients():
    @torch.enable_grad()
    def gradient(model):
        weight = model.model.layers[0].linear_attn.conv1d.weight
        return torch.autograd.grad(model(**prompts(), use_cache=False).logits.square().mean(), weight)[0]

    check_fallback(make("qwen3_next"), gradient, "gradients")


def test_a_compiled_layer():
    model = make("qwen3_next")
    expected = logits(model, prompts(), steps=2)
    hf.enable(model, strict=True)
    torch.compiler.reset()
    model.model.layers[0].linear_attn.compile(backend="eager")
    assert_same(logits(model, prompts(), steps=2), expected)
