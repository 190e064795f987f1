"""The paged layers of a DynamicCache behave as transformers' own, and use memory as promised."""

import copy
import operator
import pickle

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from small_models import assert_same, cache_of, generate, logits, make, prompts, with_cache
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

import attnmux as am
from attnmux import hf
from attnmux.attention.planner import Planner
from attnmux.cache import PagedCache
from attnmux.hf import fast_path
from attnmux.hf.cache.layers import paged_class
from attnmux.hf.cache.pages import KVMeta


def enabled(name, **options):
    model = make(name)
    hf.enable(model, strict=True, page_size=4, **options)
    return model


def pages_in_use(layer):
    pages = layer._pages.table.pages
    return len(np.unique(pages[pages >= 0]))


@pytest.mark.parametrize("name", ["llama", "gemma4_text"])
@pytest.mark.parametrize("padding", ["left", "right"])
def test_the_cache_grows_but_no_step_copies_it(name, padding, monkeypatch):
    growths, grow = [], PagedCache._grown
    monkeypatch.setattr(PagedCache, "_gather", lambda *_: pytest.fail("the cache was gathered"))
    monkeypatch.setattr(PagedCache, "_grown", lambda self, pages: growths.append(pages) or grow(self, pages))
    cache = cache_of(generate(enabled(name), prompts(padding), steps=100))
    assert cache.get_seq_length() == 120 and pages_in_use(cache.layers[1]) == 2 * 30
    assert len(growths) <= 2 * 8


@pytest.mark.parametrize("name", ["llama", "gemma2"])
@pytest.mark.parametrize("options", [{}, {"num_beams": 2}], ids=str)
def test_a_short_cache_stays_dense_until_it_has_grown(name, options, monkeypatch):
    model, rows = make(name), 2 * options.get("num_beams", 1)
    expected = logits(model, prompts(), **options)
    monkeypatch.setattr(fast_path, "_MAX_DENSE_BYTES", rows * 25 * 256)  # A token takes 256 bytes.
    hf.enable(model, strict=True)
    assert cache_of(generate(model, prompts(), steps=5, **options)).layers[1]._pages is None
    longer = generate(model, prompts(), **options)
    assert cache_of(longer).layers[1]._pages is not None
    assert_same(torch.cat(longer.logits), expected)


def test_a_short_cache_can_be_forked_reset_and_quantised():
    model, ids = make("llama"), prompts("none")["input_ids"]
    expected = model(ids).logits[:, -1:]
    hf.enable(model, strict=True)
    cache = transformers.DynamicCache(config=model.config)
    model(ids[:, :3], **with_cache(cache))
    if not transformers.__version__.startswith("5.19"):  # Its `reset` keeps the length.
        cache.reset()
    model(ids[:, cache.get_seq_length() : -1], **with_cache(cache))
    dense = copy.copy(cache)
    dense.layers = [copy.copy(layer) for layer in cache.layers]
    for each in (copy.deepcopy(cache), cache, dense):
        assert_same(model(ids[:, -1:], **with_cache(each)).logits, expected)
    hf.enable(model, kv_dtype="int8", strict=True)
    model(ids[:, -1:], **with_cache(dense))
    assert dense.layers[0]._pages.pool.k_format.kv_dtype == "int8"


def test_pages_behind_the_window_are_reused():
    layer = cache_of(generate(enabled("mistral"), prompts(), steps=100)).layers[0]
    assert pages_in_use(layer) <= 2 * 2 and len(layer._pages.pool.k) <= 12


def test_beams_share_their_prompts_pages():
    cache = cache_of(generate(enabled("llama"), prompts(length=80), steps=4, num_beams=4))
    assert pages_in_use(cache.layers[0]) <= 2 * (20 + 4)


@pytest.mark.parametrize(("backend", "owner"), [("cpu", fast_path), ("sdpa", Planner)])
def test_all_layers_share_one_plan(backend, owner, monkeypatch):
    plans, plan, model = [], owner._plan, enabled("llama", backend=backend)
    monkeypatch.setattr(owner, "_plan", lambda *args: plans.append(1) or plan(*args))
    generate(model, prompts(), steps=7)
    assert len(plans) == 7


@pytest.mark.parametrize("name", ["llama", "gemma2", "deepseek_v32", "deepseek_v4", "qwen3_next"])
@pytest.mark.parametrize(
    "then", ["the same model", "eager attention", "another layout", "a copy", "a pickle"]
)
def test_a_filled_cache_can_be_continued(name, then):
    model, inputs = enabled(name), prompts("none")
    first = generate(model, inputs, steps=4)
    cache = cache_of(first)
    if then == "eager attention":
        hf.disable(model)
    elif then == "another layout":
        hf.enable(model, layout="NHD", page_size=7, strict=True)
    elif then == "a copy":
        cache = copy.deepcopy(cache)
    elif then == "a pickle":
        assert b"attnmux" not in pickle.dumps(cache)
        cache = pickle.loads(pickle.dumps(cache))
    longer = {"input_ids": torch.cat([first.sequences, inputs["input_ids"]], 1)}
    longer["attention_mask"] = torch.ones_like(longer["input_ids"])
    assert_same(logits(model, longer, steps=4, **with_cache(cache)), logits(make(name), longer, steps=4))


def test_editing_the_keys_in_place_takes_effect():
    def run(model):
        first = generate(model, prompts("none"))
        cache = cache_of(first)
        cache.layers[0].values[:, :, :9] *= -3
        return model(first.sequences[:, -1:], **with_cache(cache)).logits

    assert_same(run(enabled("llama")), run(make("llama")))


def test_a_cache_that_outlives_the_models_dtype():
    model, ids = enabled("llama").bfloat16(), prompts("none")["input_ids"]
    cache = cache_of(generate(model, prompts("none"), steps=2))

    def steps(model, cache):
        return [model(token, **with_cache(cache)).logits for token in ids[:, :3].split(1, dim=1)]

    expected = steps(make("llama").bfloat16().float(), copy.deepcopy(cache))
    assert_same(steps(model.float(), cache), expected)


def test_a_cache_made_without_a_config():
    cache = transformers.DynamicCache()
    actual = generate(enabled("llama"), prompts(), **with_cache(cache))
    assert_same(actual.logits, generate(make("llama"), prompts()).logits)
    assert pages_in_use(cache.layers[1]) > 0


def paged_twin(original):
    layer = paged_class(type(original)).convert(copy.deepcopy(original))
    layer.enter_pages(
        am.build(am.DenseSpec(heads=2, head_dim=4), page_size=3), KVMeta.of(original.keys, original.values)
    )
    return layer


def test_keys_that_are_first_used_too_late_are_an_error_not_garbage():
    original, new = DynamicLayer(), torch.randn(1, 2, 1, 4)
    original.update(new, new)
    layer = paged_twin(original)
    keys, _ = layer.update(new, new)
    layer.update(new, new)
    with pytest.raises(am.AttnmuxError, match="after its next update"):
        keys + 1


def outcome(action, layer):
    try:
        return action(layer)
    except (ValueError, RuntimeError) as error:
        return str(error)


@settings(max_examples=150)
@given(st.none() | st.integers(2, 9), st.booleans(), st.data())
def test_any_sequence_of_operations_matches_the_original_layer(window, record, data):
    original = DynamicLayer() if window is None else DynamicSlidingWindowLayer(window)
    if window and record:
        original.activate_past_recording()
    original.update(*torch.randn(2, 2, 2, data.draw(st.integers(1, 12)), 4))
    paged = paged_twin(original)
    for _ in range(data.draw(st.integers(1, 12))):
        rows, held = original.keys.shape[0], original.keys.shape[2]
        name = data.draw(
            st.sampled_from(["update"] * 3 + ["crop", "reorder_cache", "batch_repeat_interleave"])
        )
        if name == "update":
            new = torch.randn(2, rows, 2, data.draw(st.integers(1, 7)), 4)
            expected = original.update(*new)
            assert all(map(torch.equal, paged.update(*new), expected))
            continue
        argument = {
            # transformers 5.19 takes a positive length; later versions refuse it.
            "crop": st.integers(-max(held - (window or 1), 0), 0) | st.just(original.get_seq_length()),
            "reorder_cache": st.lists(st.integers(0, rows - 1), min_size=1, max_size=4).map(torch.tensor),
            "batch_repeat_interleave": st.integers(1, 2 if rows < 4 else 1),
        }[name]
        action = operator.methodcaller(name, data.draw(argument))
        assert outcome(action, paged) == outcome(action, original)
        assert (paged.get_seq_length(), paged.get_mask_sizes(2)) == (
            original.get_seq_length(),
            original.get_mask_sizes(2),
        )
    assert torch.equal(paged.keys, original.keys) and torch.equal(paged.values, original.values)
