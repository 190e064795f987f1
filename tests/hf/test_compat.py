"""When transformers drops or renames an internal, one feature falls back and says why, and the rest works."""

import ast
import builtins
import functools
import gc
import importlib
import inspect
import subprocess
import sys
import types
import warnings
from pathlib import Path

import pytest
import torch
import transformers
from small_models import (
    assert_same,
    check,
    check_fallback,
    close,
    logits,
    make,
    multimodal,
    prompts,
    windowed_tower,
)

import attnmux as am
from attnmux import hf
from attnmux.hf import compat
from attnmux.hf.cache.cross import cross_class
from attnmux.hf.cache.entries import ENTRY_MIXINS
from attnmux.hf.cache.layers import paged_class
from attnmux.hf.state import Unsupported

IS_OLDEST = transformers.__version__.startswith("5.19")
# Without its internals the server cannot fall back, and tests/cli/test_serve.py tests its error.
LEFT_OUT = [*compat.SERVING_INTERNALS, *["MLACacheAllocator"] * IS_OLDEST]
PRESENT = [name for name in compat.INTERNALS if name not in LEFT_OUT]
LLAMA_NEEDS = {
    "causal_mask_function",
    "PreTrainedModel._supports_sdpa",
    "PreTrainedConfig",
    "_active_collector.get",
    "DynamicLayer",
}


def forget():
    for cached in (compat.internal, compat.code_of, paged_class, cross_class):
        cached.cache_clear()


@pytest.fixture(autouse=True)
def resolved_afresh(monkeypatch):
    # A manager collects garbage when it stops, which would take longer than all else here.
    monkeypatch.setattr(gc, "collect", lambda: 0)
    forget()
    yield
    forget()


def hide(monkeypatch, name, replacement=None):
    """Importers get a copy of the internal's module without it. transformers' own code keeps working."""
    path = f"transformers.{compat.INTERNALS[name][0]}"
    copy, outermost = types.ModuleType(path), name.partition(".")[0]
    vars(copy).update(vars(importlib.import_module(path)))
    delattr(copy, outermost)
    if replacement is not None:
        setattr(copy, outermost, replacement)
    monkeypatch.setitem(sys.modules, path, copy)
    forget()


def remove_global(monkeypatch, module, name):
    """Take the name out of its module. The module's own code then finds it among the builtins."""
    monkeypatch.setattr(builtins, name, getattr(module, name), raising=False)
    monkeypatch.delattr(module, name)
    forget()


def generated(model):
    return logits(model, prompts(), steps=3)


def encoded(model):
    return model(**prompts("right"))[0]


def weights(model):
    return torch.stack(model(**prompts(), output_attentions=True).attentions)


def batched(model):
    results = model.generate_batch(
        prompts(length=6)["input_ids"].tolist(),
        generation_config=transformers.GenerationConfig(max_new_tokens=3, eos_token_id=-1),
        continuous_batching_config=transformers.ContinuousBatchingConfig(
            page_size=4, num_blocks=16, max_batch_tokens=16, return_logprobs=True
        ),
    )
    assert [result.error for result in results.values()] == [None] * 2
    return torch.tensor([result.logprobs for result in results.values()])


def feature_that_needs(name):
    """A model, and a function that runs it so that the internal is needed."""
    if name in compat.BATCHING_INTERNALS or name == "MLACacheAllocator":
        return make("llama" if name in compat.BATCHING_INTERNALS else "deepseek_v3"), batched
    if name in ("or_masks", "blockwise_overlay"):
        model, inputs = multimodal("gemma3")
        return model, lambda model: model(**inputs).logits
    if name == "chunked_overlay":
        return make("llama4_text"), lambda model: logits(model, prompts())
    if "bidirectional" in name:
        return make("modernbert"), encoded
    model = make("llama" if name in LLAMA_NEEDS else "mistral")
    if name.endswith(("flash_attn", "flex_attn")):
        model.model._supports_sdpa = model.model._supports_flash_attn = False
    return model, generated


@functools.cache
def eager_llama():
    model = make("llama")
    return generated(model), weights(model)


@pytest.mark.parametrize("name", PRESENT)
def test_without_an_internal_its_feature_falls_back_and_the_rest_works(name, monkeypatch):
    (model, run), llama, (llama_logits, llama_weights) = (
        feature_that_needs(name),
        make("llama"),
        eager_llama(),
    )
    expected = run(model)
    owner, _, member = name.partition(".")
    others = {
        f"_supports_{x}": False for x in ("sdpa", "flash_attn", "flex_attn") if f"_supports_{x}" != member
    }
    hide(monkeypatch, name, type(owner, (), others) if member else None)

    with pytest.warns(am.FallbackWarning) as caught:
        hf.enable(model)
        assert_same(run(model), expected)
    assert len(caught) == 1 and f"has no {compat.INTERNALS[name][0]}.{name}" in str(caught[0].message)
    with pytest.raises(am.SelectionError, match=name):
        hf.enable(model, strict=True)
        run(model)

    with warnings.catch_warnings(action="ignore", category=am.FallbackWarning):
        hf.enable(llama, strict=name not in LLAMA_NEEDS)
        assert_same(generated(llama), llama_logits)
        assert name in LLAMA_NEEDS or hf.explain(llama).count("paged cache") == 2
        hf.enable(llama)
        assert_same(weights(llama), llama_weights)


@pytest.mark.parametrize("name", [name for name in PRESENT if compat.INTERNALS[name][1]])
def test_each_listed_member_is_required(name, monkeypatch):
    members = compat.INTERNALS[name][1].split()
    assert compat.internal(name).__name__ == name
    for missing in members:
        hide(monkeypatch, name, type(name, (), {x.removesuffix("()"): 0 for x in members if x != missing}))
        with pytest.raises(Unsupported, match=f"has no {name}.{missing.removesuffix('()')}"):
            compat.internal(name)


@pytest.mark.parametrize("method", ENTRY_MIXINS)
def test_a_sparse_cache_layer_must_have_the_attribute_that_holds_its_entries(method):
    members = {method: lambda self: None, "__module__": "transformers.cache_utils"}
    (attribute,) = ENTRY_MIXINS[method].__annotations__
    with pytest.raises(Unsupported, match=f"has no Layer.{attribute}"):
        paged_class(type("Layer", (transformers.DynamicLayer,), members))


def rename_in_methods(monkeypatch, kind, name):
    """Make the class's own code use `name` + "_v2" in place of the name, and rename such a method."""
    for method in [x for x in map(inspect.unwrap, vars(kind).values()) if inspect.isfunction(x)]:
        names = tuple(f"{x}_v2" if x == name else x for x in method.__code__.co_names)
        monkeypatch.setattr(method, "__code__", method.__code__.replace(co_names=names))
    owner = kind if name in vars(kind) else sys.modules[kind.__module__]
    monkeypatch.setattr(owner, f"{name}_v2", getattr(owner, name), raising=False)
    if owner is kind:
        monkeypatch.delattr(kind, name)


def test_without_the_method_that_expands_a_latent(monkeypatch):
    model = make("deepseek_v3")
    rename_in_methods(monkeypatch, type(model.model.layers[0].self_attn), "expand_kv")
    check_fallback(model, generated, "has no expand_kv")


def test_without_the_function_that_ends_a_towers_loop_over_windows(monkeypatch):
    tower, run = windowed_tower()
    rename_in_methods(monkeypatch, type(tower.blocks[0].attn), compat.ASKS_FOR_FLASH)
    check_fallback(tower, run, f"has no {compat.ASKS_FOR_FLASH}")


@pytest.mark.parametrize("method", ENTRY_MIXINS)
def test_a_sparse_cache_layer_must_have_the_method_that_updates_its_entries(method):
    (attribute,) = ENTRY_MIXINS[method].__annotations__
    members = {
        f"{method}_v2": eval(f"lambda self: self.{attribute}"),
        "__module__": "transformers.cache_utils",
    }
    with pytest.raises(Unsupported, match=f"has no Layer.{method}"):
        paged_class(type("Layer", (transformers.DynamicLayer,), members))


@pytest.mark.parametrize("implementation", ["eager", "attnmux"])
def test_a_request_for_weights_is_not_overlooked_without_the_collector(implementation, monkeypatch):
    """GPT-2 does not pass `output_attentions` on, so only the collector shows the request."""
    model, expected = make("gpt2", implementation), weights(make("gpt2"))
    remove_global(monkeypatch, transformers.utils.output_capturing, "_active_collector")
    if implementation == "eager":
        hf.enable(model)
    with pytest.warns(am.FallbackWarning, match="has no utils.output_capturing._active_collector"):
        assert_same(weights(model), expected)


def test_the_model_stays_enabled_when_continuous_batching_falls_back(monkeypatch):
    model = make("llama")
    hide(monkeypatch, "build_attention_mask")
    hf.enable(model)
    with pytest.warns(am.FallbackWarning, match="continuous batching"):
        manager = model.init_continuous_batching()
    assert manager.model.lm_head.weight is model.lm_head.weight
    assert_same(generated(model), eager_llama()[0])
    assert hf.explain(model).count("paged cache") == 2


@pytest.mark.parametrize(
    ("model", "name"),
    [
        ("llama", "eager_attention_forward"),
        *(("qwen3_next", x) for x in compat.DELTA_RULES + compat.CONVOLUTIONS),
        ("kimi_linear", compat.KIMI_RULES[1]),
    ],
)
def test_without_a_function_of_the_modelling_file(model, name, monkeypatch):
    model = make(model)
    remove_global(monkeypatch, sys.modules[type(model).__module__], name)
    check_fallback(model, generated, f"has no {name}", close)
    with warnings.catch_warnings(action="ignore", category=am.FallbackWarning):
        hf.enable(model)
        found = weights(model)
    hf.disable(model)
    assert_same(found, weights(model))


def test_the_shared_registries_have_public_equivalents(monkeypatch):
    model = make("llama", "sdpa")
    remove_global(monkeypatch, transformers.modeling_utils, "ALL_ATTENTION_FUNCTIONS")
    remove_global(monkeypatch, transformers.masking_utils, "ALL_MASK_ATTENTION_FUNCTIONS")
    check(model, generated)
    check_fallback(model.double(), generated, "float64")


RENAMED_BEFORE_IMPORT = """
import re, sys, warnings
from importlib.machinery import SourceFileLoader

NAMES = re.compile(
    rb"\\b(blockwise_overlay|sliding_window_bidirectional_overlay|or_masks|cumulative_length"
    rb"|build_attention_mask|_generation_step|ALL_MASK_ATTENTION_FUNCTIONS|_supports_flex_attn)\\b"
)
get_code = SourceFileLoader.get_code

def get_renamed_code(loader, name):
    if name.startswith("transformers.") and NAMES.search(source := loader.get_data(loader.path)):
        return loader.source_to_code(NAMES.sub(rb"\\1_v2", source), loader.path)
    return get_code(loader, name)

SourceFileLoader.get_code = get_renamed_code
import attnmux.hf, torch
from small_models import assert_same, check, make
from test_compat import batched, generated, weights

torch.set_grad_enabled(False)
assert "paged cache" in check(make("llama"), generated)
for name, run in [("llama", weights), ("mistral", generated), ("llama", batched)]:
    model = make(name)
    expected = run(model)
    with warnings.catch_warnings(record=True, action="always") as caught:
        attnmux.hf.enable(model)
        assert_same(run(model), expected)
    print(*(warning.message for warning in caught if warning.category is attnmux.FallbackWarning))
"""


@pytest.mark.slow
def test_internals_that_are_renamed_in_transformers_source():
    here = Path(__file__).parent
    paths = f"import sys; sys.path += {[str(here), str(here.parent / 'support')]}"
    child = subprocess.run(
        [sys.executable, "-c", paths + RENAMED_BEFORE_IMPORT], capture_output=True, text=True
    )
    assert child.returncode == 0, child.stderr
    asked_for_weights, sliding, batching = child.stdout.splitlines()
    assert "output_attentions" in asked_for_weights
    assert "has no DynamicSlidingWindowLayer.cumulative_length" in sliding
    assert "has no ContinuousBatchingManager._generation_step()" in batching


def test_the_package_imports_only_what_transformers_exports():
    nodes = [
        node
        for file in Path(hf.__file__).parent.rglob("*.py")
        for node in ast.walk(ast.parse(file.read_text()))
    ]
    modules = {node.module for node in nodes if isinstance(node, ast.ImportFrom)}
    modules |= {alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names}
    assert {name for name in modules if name.startswith("transformers")} == {"transformers"}
