"""`disable` removes every patch that `enable` has made, and nothing else."""

import functools

import pytest
from small_models import make, windowed_tower

from attnmux import hf
from attnmux.hf.patching import with_globals

PATCHED_FROM = {
    "llama": {"api", "breaks"},
    "qwen3_next": {"api", "breaks", "linear"},
    "deepseek_v32": {"api", "latent", "breaks", "indexer"},
    "windowed tower": {"vision_windows"},
}


def patches(model):
    values = (value for module in model.modules() for value in vars(module).values())
    return [value for value in values if isinstance(value, functools.partial)]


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
    assert layer._old_forward == original and patches(model) == [theirs]


FACTOR = 2


def scaled(x):
    return x * FACTOR


def twice_scaled(x):
    return scaled(scaled(x))


def test_a_copy_with_other_globals_reaches_helpers_and_leaves_the_original_alone():
    assert with_globals(twice_scaled, {"FACTOR": lambda factor: factor + 1})(1) == 9
    assert twice_scaled(1) == 4
