"""`disable` removes every patch that `enable` has made, and nothing else."""

import functools
import inspect
import weakref

import pytest
import torch
from small_models import assert_same, make, prompts, windowed_tower

from attnmux import hf
from attnmux.hf.patching import Patch, with_globals

PATCHED_FROM = {
    "llama": {"api", "breaks"},
    "qwen3_next": {"api", "breaks", "linear"},
    "deepseek_v32": {"api", "latent", "breaks", "indexer"},
    "windowed tower": {"vision_windows"},
}


def patches(model):
    values = (value for module in model.modules() for value in vars(module).values())
    return [value for value in values if isinstance(value, Patch)]


@pytest.mark.parametrize("name", PATCHED_FROM)
def test_disable_removes_the_patches_from_every_file(name):
    model = windowed_tower()[0] if name == "windowed tower" else make(name)
    before = [set(vars(module)) for module in model.modules()]
    hf.enable(model, kv_dtype="fp8")
    assert {patch.func.__module__.rpartition(".")[2] for patch in patches(model)} == PATCHED_FROM[name]
    hf.disable(model)
    assert [set(vars(module)) for module in model.modules()] == before
    assert not any(module._forward_pre_hooks for module in model.modules())


def test_disable_keeps_what_other_code_has_put_there():
    model = make("qwen3_next")
    layer = model.model.layers[0].linear_attn
    original = layer._old_forward = layer.forward
    theirs = layer.forward = functools.partial(print)
    hf.enable(model)
    assert layer._old_forward != original
    hf.disable(model)
    assert layer._old_forward == original and layer.forward is theirs and not patches(model)


@pytest.mark.parametrize("compiled", [False, True])
def test_a_patch_keeps_its_model_as_a_bound_method_does(compiled):
    model = make("gpt2", num_hidden_layers=1).train()
    signature = inspect.signature(model.forward)
    hf.enable(model, strict=True, pack=True)
    forward, weight = model.eval().forward, weakref.ref(model.lm_head.weight)
    expected = forward(**prompts()).logits[:, 5:]
    del model
    assert inspect.signature(forward) == signature and not forward.__self__.training
    run = torch.compile(forward, backend="eager", fullgraph=True) if compiled else forward
    assert_same(run(**prompts()).logits[:, 5:], expected)
    del forward, run
    assert compiled or weight() is None


@pytest.mark.filterwarnings("ignore::attnmux.FallbackWarning")
def test_a_model_whose_forward_is_patched_can_be_exported():
    model = make("bert", num_hidden_layers=1)
    expected = model(**prompts())[0]
    hf.enable(model, pack=True)
    assert_same(torch.export.export(model, (), prompts(), strict=False).module()(**prompts())[0], expected)


FACTOR = 2


def scaled(x):
    return x * FACTOR


def twice_scaled(x):
    return scaled(scaled(x))


def test_a_copy_with_other_globals_reaches_helpers_and_leaves_the_original_alone():
    assert with_globals(twice_scaled, {"FACTOR": lambda factor: factor + 1})(1) == 9
    assert twice_scaled(1) == 4
