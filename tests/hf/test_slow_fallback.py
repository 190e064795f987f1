"""On a GPU, stock attention is preferred to sdpa and the reference. Here the CPU pretends to be a GPU."""

import faulty
import pytest
import torch
from small_models import assert_same, check, check_fallback, generate, logits, make, prompts, served

import attnmux as am
from attnmux import hf
from attnmux.attention import dispatch
from attnmux.backends import registry
from attnmux.hardware import Platform
from attnmux.hf import fallback, state
from attnmux.selection import resolver


@pytest.fixture(autouse=True)
def gpu_without_kernels(isolated, monkeypatch):
    for module in (state, resolver):
        monkeypatch.setattr(module, "local_platform", lambda x: Platform("a GPU", "cuda", x, "sm90"))
    names = ("cpu", "fa3", "sdpa", "reference")
    monkeypatch.setattr(registry, "_entries", {name: registry.named(name) for name in names})
    monkeypatch.setenv("ATTNMUX_VALIDATE", "0")


def test_the_layer_runs_stock_attention_and_explain_says_why():
    model = make("llama", "sdpa")
    check_fallback(
        model, lambda model: logits(model, prompts()), "would fall to sdpa, which is slow on a GPU"
    )
    hf.enable(model)
    with pytest.warns(am.FallbackWarning, match="Such layers run on transformers' sdpa attention"):
        assert "slow on a GPU (fa3: is not installed)" in hf.explain(model)


@pytest.mark.filterwarnings("ignore::attnmux.FallbackWarning")
@pytest.mark.parametrize("name", ["deepseek_v3", "deepseek_v32", "deepseek_v4", "qwen3_next"])
def test_every_family_generates_as_before(name):
    model, inputs = make(name), prompts()
    expected = generate(model, inputs, steps=3)["logits"]
    hf.enable(model)
    assert_same(generate(model, inputs, steps=3)["logits"], expected)
    assert "would fall to" in hf.explain(model) and not any(served(model))


@pytest.mark.parametrize("backend", ["sdpa", "reference"])
def test_a_backend_that_is_named_serves(backend):
    check(make("llama"), lambda model: logits(model, prompts()), backend=backend)


def test_one_phase_is_enough():
    faulty.add("Right", phases=["prefill"])
    check_fallback(make("llama"), lambda model: logits(model, prompts()), "right: does not serve decode")


def test_build_still_gives_sdpa():
    assert am.select(am.DenseSpec(heads=2, head_dim=8), torch.device("cpu")).decode.backend == "sdpa"


def test_a_batch_that_the_gpu_backend_cannot_take_does_not_fall_to_sdpa_either(monkeypatch):
    faulty.add("Right", features=[])
    asked, stock = [], dispatch.resolve_fallback
    monkeypatch.setattr(dispatch, "resolve_fallback", lambda *x: asked.append(x) or stock(*x))
    model, inputs = make("llama"), prompts()
    check_fallback(model, lambda model: logits(model, inputs), "right: does not support key_ranges")
    assert len(asked) == 2  # Once for each `enable`, however many layers and calls there are.


@pytest.mark.parametrize("is_enabled", [False, True])
def test_a_model_that_was_loaded_by_our_name_gets_sdpa_and_not_eager(monkeypatch, is_enabled):
    calls, stock = [], fallback.sdpa_attention
    monkeypatch.setattr(fallback, "sdpa_attention", lambda: calls.append(1) or stock())
    model, inputs = make("llama", "attnmux"), prompts("none")
    if is_enabled:
        hf.enable(model)
    with pytest.warns(am.FallbackWarning, match="on transformers' sdpa attention"):
        assert_same(logits(model, inputs), logits(make("llama", "sdpa"), inputs))
    assert calls
