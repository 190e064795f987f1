"""Counting references is enough to free an enabled model and its caches, as it is without attnmux."""

import contextlib
import copy
import gc
import pickle
import weakref

import pytest
import torch
import transformers
from small_models import assert_same, cache_of, generate, logits, make, prompts, windowed_tower

import attnmux as am
from attnmux import hf

FAMILIES = ["gemma2", "deepseek_v3", "deepseek_v32", "deepseek_v4", "qwen3_next", "bart"]
pytestmark = pytest.mark.filterwarnings("ignore::attnmux.FallbackWarning")


@pytest.fixture(autouse=True)
def no_collection(monkeypatch):
    monkeypatch.setattr(gc, "collect", lambda *_: 0)  # A continuous batching manager calls it.
    gc.disable()
    yield
    gc.enable()


def watch(model):
    """A function that names the model's parts which are still alive."""
    parts = {name: weakref.ref(x) for name, x in (*model.named_parameters(), *model.named_modules())}
    return lambda: [name for name, part in parts.items() if part() is not None]


def enabled(name, **options):
    model = make(name)
    hf.enable(model, page_size=4, pack=True, **options)
    return model


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize("kv_dtype", ["auto", "fp8"])
def test_a_model_is_freed_before_its_cache_and_then_the_pages_are(name, kv_dtype):
    model = enabled(name, kv_dtype=kv_dtype)
    cache, alive = cache_of(generate(model, prompts(), steps=2)), watch(model)
    del model
    assert not alive()
    pool = weakref.ref(getattr(cache, "self_attention_cache", cache).layers[1]._pages.pool)
    del cache
    assert pool() is None


def test_a_vision_tower_is_freed():
    tower, run = windowed_tower()
    hf.enable(tower, strict=True, pack=True)
    run(tower)
    alive = watch(tower)
    del tower
    assert not alive()


def batching():
    config = transformers.ContinuousBatchingConfig(page_size=4, num_blocks=16, max_batch_tokens=16)
    generation = transformers.GenerationConfig(max_new_tokens=2, eos_token_id=-1)
    return {"generation_config": generation, "continuous_batching_config": config}


USES = {
    "none": lambda model: None,
    "explain": hf.explain,
    "a fallback": lambda model: model(**prompts(), output_attentions=True),
    "continuous batching": lambda model: model.generate_batch([[3, 4, 5]], **batching()),
    "a manager that never starts": lambda model: model.init_continuous_batching(**batching()).warmup(),
}


@pytest.mark.parametrize(("use", "strict"), [*((use, False) for use in USES), ("a fallback", True)])
def test_a_model_is_freed_after(use, strict):
    model = enabled("llama", strict=strict)
    with pytest.raises(am.SelectionError) if strict else contextlib.nullcontext():
        USES[use](model)
    alive = watch(model)
    del model
    assert not alive()


@pytest.mark.parametrize("name", ["deepseek_v3", "qwen3_next"])
@pytest.mark.parametrize("copy_of", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_works_without_its_original_and_is_freed_too(name, copy_of):
    original = enabled(name, strict=True)
    expected, explained, alive = logits(original, prompts(), steps=2), hf.explain(original), watch(original)
    model = copy_of(original)
    del original
    assert not alive()
    assert_same(logits(model, prompts(), steps=2), expected)
    assert hf.explain(model).partition("\n\n[")[0] == explained.partition("\n\n[")[0]
    alive = watch(model)
    del model
    assert not alive()


def test_a_part_of_a_packed_model_outlives_the_whole():
    model = enabled("llama", strict=True)
    model(**prompts(), labels=prompts()["input_ids"])
    part, head = model.model, weakref.ref(model.lm_head)
    expected = part(**prompts()).last_hidden_state
    del model
    assert head() is None
    for each in (part, pickle.loads(pickle.dumps(part)), copy.deepcopy(part)):
        assert torch.equal(each(**prompts()).last_hidden_state, expected)
        assert "pack: layers ran packed" in hf.explain(each)
