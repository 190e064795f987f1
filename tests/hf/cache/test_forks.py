"""A deep copy of a cache shares its pages, and behaves as a cache of its own."""

import copy
import gc
import operator
import pickle
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from small_models import assert_same, cache_of, logits, make, prompts, with_cache
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

import attnmux as am
from attnmux import hf
from attnmux.cache import PagedCache
from attnmux.hf.cache.layers import paged_class

IDS = prompts("none", length=60)["input_ids"][:1]


def enabled(name, **options):
    model = make(name)
    hf.enable(model, strict=True, page_size=4, **options)
    return model


def prompt_cache(model, length=42):
    return cache_of(model(IDS[:, :length], use_cache=True))


def step(model, cache, token):
    return model(torch.tensor([[token]]), **with_cache(cache)).logits


def pool_of(cache):
    return cache.layers[-1]._pages.pool


def forkable(original):
    attn = am.build(am.DenseSpec(heads=2, head_dim=4), page_size=3)
    return paged_class(type(original)).convert(copy.deepcopy(original), (attn,))


@pytest.mark.parametrize("name", ["gemma2", "deepseek_v3", "deepseek_v32", "qwen3_next"])
def test_forks_stay_apart_and_outlive_their_parent(name):
    def run(model):
        parent = prompt_cache(model)
        caches = [parent, copy.deepcopy(parent), copy.deepcopy(parent)]
        found = [step(model, cache, 5 + i + 7 * turn) for turn in range(2) for i, cache in enumerate(caches)]
        caches = [caches[1], copy.deepcopy(caches[1])]
        del parent
        found += [step(model, cache, 30 + i + turn) for turn in range(3) for i, cache in enumerate(caches)]
        return torch.cat(found), caches

    actual, (first, second) = run(enabled(name))
    assert_same(actual, run(make(name))[0])
    assert pool_of(first) is pool_of(second)


def test_ten_forks_take_little_more_than_one_and_copy_no_prompt(monkeypatch):
    model = enabled("llama")
    parent = cache_of(model(prompts("none", length=201)["input_ids"][:1], use_cache=True))
    forks = [copy.deepcopy(parent)]
    size = pool_of(parent).nbytes
    monkeypatch.setattr(PagedCache, "_gather", lambda *_: pytest.fail("the cache was gathered"))
    forks += [copy.deepcopy(parent) for _ in range(9)]
    for i, fork in enumerate(forks):
        step(model, fork, 5 + i)
    assert all(pool_of(fork) is pool_of(parent) for fork in forks)
    assert pool_of(parent).nbytes < 1.25 * size


def test_a_fork_that_dies_gives_its_pages_back():
    model = enabled("llama")
    parent = prompt_cache(model, 41)
    model(IDS[:, :12], **with_cache(copy.deepcopy(parent)))
    pool = weakref.ref(pool_of(parent))
    gc.disable()  # Counting references must be enough.
    try:
        for _ in range(8):
            model(IDS[:, :12], **with_cache(copy.deepcopy(parent)))
        assert pool_of(parent) is pool()
        del parent
        assert pool() is None
    finally:
        gc.enable()


def test_a_quantised_fork_continues_as_its_parent_would():
    model = enabled("gemma2", kv_dtype="int8")
    parent = prompt_cache(model)
    fork, other = copy.deepcopy(parent), copy.deepcopy(parent)
    assert pool_of(fork) is pool_of(parent)
    actual = [(step(model, fork, token), step(model, other, 9))[0] for token in (5, 6, 7)]
    alone = prompt_cache(model)
    assert all(torch.equal(x, step(model, alone, token)) for x, token in zip(actual, (5, 6, 7)))


def test_a_fork_on_a_disabled_model_and_in_a_pickle():
    model, inputs = enabled("llama"), {"input_ids": IDS[:, :50], "attention_mask": torch.ones(1, 50).long()}
    fork = copy.deepcopy(prompt_cache(model))
    saved = pickle.dumps(fork)
    assert b"attnmux" not in saved
    hf.disable(model)
    expected = logits(model, inputs, steps=2)
    for cache in (fork, pickle.loads(saved)):
        assert_same(logits(model, inputs, steps=2, **with_cache(cache)), expected)


def test_editing_a_fork_leaves_the_others_alone():
    model = enabled("llama")
    parent = prompt_cache(model)
    expected = parent.layers[0].values.clone()
    edited, other = copy.deepcopy(parent), copy.deepcopy(parent)
    edited.layers[0].values.zero_()
    assert torch.equal(other.layers[0].values, expected) and torch.equal(parent.layers[0].values, expected)


@pytest.mark.parametrize("window", [None, 5])
def test_forks_on_several_threads(window):
    original = DynamicLayer() if window is None else DynamicSlidingWindowLayer(window)
    original.update(*torch.randn(2, 1, 2, 7, 4))
    parent, together = forkable(original), threading.Barrier(4, timeout=60)

    def run(tokens):
        together.wait()
        fork, plain = copy.deepcopy(parent), copy.deepcopy(original)
        return all(all(map(torch.equal, fork.update(*new), plain.update(*new))) for new in tokens)

    with ThreadPoolExecutor(4) as threads:
        assert all(threads.map(run, torch.randn(4, 40, 2, 1, 2, 2, 4)))
    assert len(parent._pages.claim.shared.claims) > 1


@settings(max_examples=60)
@given(st.none() | st.integers(2, 9), st.data())
def test_any_sequence_of_operations_on_forks_matches_copies_of_the_original(window, data):
    original = DynamicLayer() if window is None else DynamicSlidingWindowLayer(window)
    if window and data.draw(st.booleans()):
        original.activate_past_recording()
    original.update(*torch.randn(2, 2, 2, data.draw(st.integers(1, 9)), 4))
    layer = forkable(original)
    pairs, returned = [(layer, original), copy.deepcopy((layer, original))], {}
    for name in data.draw(
        st.lists(st.sampled_from(["update"] * 3 + ["fork", "die", "crop", "beams"]), min_size=8)
    ):
        index = data.draw(st.integers(0, len(pairs) - 1))
        layer, original = pair = pairs[index]
        rows, _, held, _ = original.keys.shape
        if name == "update":
            # What an update has returned is read only after the others have had their turns.
            assert all(map(torch.equal, *returned.pop(layer, ((), ()))))
            new = torch.randn(2, rows, 2, data.draw(st.integers(1, 5)), 4)
            returned[layer] = layer.update(*new), original.update(*new)
        elif name == "fork":
            pairs.append(copy.deepcopy(pair))
        elif name == "die" and len(pairs) > 1:
            returned.pop(pairs.pop(index)[0], None)
        elif name == "crop" and (window is None or original.record_past):
            count = data.draw(st.integers(0, max(held - (window or 1), 0)))
            list(map(operator.methodcaller("crop", -count), pair if count else ()))
        elif name == "beams":
            chosen = torch.tensor(data.draw(st.lists(st.integers(0, rows - 1), min_size=1, max_size=3)))
            list(map(operator.methodcaller("reorder_cache", chosen), pair))
    assert all(all(map(torch.equal, *found)) for found in returned.values())
    for layer, original in pairs:
        assert torch.equal(layer.keys, original.keys) and torch.equal(layer.values, original.values)
