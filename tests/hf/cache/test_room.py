"""A layer gives back room that it no longer needs, and does not allocate again and again."""

import copy
import weakref

import pytest
import torch
import transformers
from small_models import assert_same, cache_of, generate, make, prompts, with_cache
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

import attnmux as am
from attnmux import hf
from attnmux.hf.cache.layers import paged_class
from attnmux.hf.cache.pages import KVMeta, Pages

WINDOW = 64
IDS = prompts("none", length=300)["input_ids"]


def room(layer):
    """How many tokens the layer's pool could hold."""
    return layer._pages.pool._page_count() * layer._pages.table.page_size


class Twins:
    """A paged layer and transformers' own, which are treated alike and must return the same."""

    def __init__(self, window=WINDOW, rows=1, length=WINDOW):
        self.stock = DynamicLayer() if window is None else DynamicSlidingWindowLayer(window)
        self.stock.update(*torch.randn(2, rows, 1, length, 4))
        self.paged = paged_class(type(self.stock)).convert(copy.deepcopy(self.stock))
        attn = am.build(am.DenseSpec(heads=1, head_dim=4), page_size=16)
        self.paged.enter_pages(attn, KVMeta.of(self.stock.keys, self.stock.values))

    def update(self, count):
        new = torch.randn(2, len(self.stock.keys), 1, count, 4)
        assert all(map(torch.equal, self.paged.update(*new), self.stock.update(*new)))

    def call(self, method, *args):
        for layer in (self.paged, self.stock):
            getattr(layer, method)(*args)


@pytest.mark.parametrize("count", [100, 170, 4000])
def test_a_long_turns_pool_is_freed_with_the_keys_that_it_returned(count):
    twins = Twins()
    twins.update(count)
    assert room(twins.paged) <= 4 * WINDOW
    keys, _ = twins.paged.update(*torch.ones(2, 1, 1, 4000, 4))
    pool = weakref.ref(keys.source.pages.pool)
    del keys, _
    assert pool() is None


@pytest.mark.parametrize("window", [None, WINDOW])
def test_a_crop_and_a_choice_of_rows_give_room_back(window):
    twins = Twins(window, rows=8)
    if window:
        twins.call("activate_past_recording")
    twins.update(1000)
    twins.call("crop", -1000)
    assert room(twins.paged) <= 8 * 4 * WINDOW
    twins.call("batch_select_indices", torch.tensor([5]))
    assert room(twins.paged) <= 4 * WINDOW
    twins.update(3)


@pytest.mark.parametrize("window", [None, WINDOW])
def test_a_forks_long_turn_leaves_its_parents_pool_small(window):
    parent = Twins(window)
    copy.deepcopy(parent).update(4000)
    assert room(parent.paged) <= 4 * WINDOW
    parent.update(1)


@pytest.mark.parametrize("window", [None, WINDOW])
@pytest.mark.parametrize("then", [copy.deepcopy, lambda twins: twins.update(1)], ids=["fork", "step"])
def test_the_room_of_forks_that_have_died_is_given_back(window, then):
    parent = Twins(window)
    forks = [copy.deepcopy(parent) for _ in range(12)]
    for fork in forks * 3:
        fork.update(20)
    del forks, fork
    assert window is None or room(parent.paged) <= 4 * WINDOW
    then(parent)
    assert room(parent.paged) <= 4 * WINDOW
    parent.update(1)


@pytest.mark.parametrize("window", [2, 16, WINDOW])
@pytest.mark.parametrize("kind", ["decode", "beams", "drafts"])
def test_steady_decoding_keeps_its_pool(window, kind, monkeypatch):
    twins = Twins(window, rows=4)
    monkeypatch.setattr(Pages, "moved", lambda _: pytest.fail("the layer has moved"))
    if kind == "drafts":
        twins.call("activate_past_recording")
    for step in range(80):
        twins.update(20 if kind == "drafts" else 1)
        if kind == "drafts":
            twins.call("crop", -(step % 20))
        elif kind == "beams" and step % 35 == 0:
            twins.call("reorder_cache", torch.tensor([1, 1, 1, 1]))


@pytest.mark.parametrize("name", ["gemma2", "llama4_text", "deepseek_v4"])
def test_a_model_goes_on_rightly_after_a_long_turn(name):
    def run(model):
        cache = transformers.DynamicCache(config=model.config)
        model(IDS[:1, :10], **with_cache(cache))
        return generate(model, {"input_ids": IDS[:1, :150]}, steps=3, **with_cache(cache))

    model = make(name, **{"index_topk": 64} if name == "deepseek_v4" else {})
    expected = run(model)
    hf.enable(model, strict=True, page_size=4)
    actual = run(model)
    assert_same(actual.logits, expected.logits)
    assert room(cache_of(actual).layers[0]) <= 4 * 6


@pytest.mark.parametrize("kv_dtype", ["fp8", "int4"])
def test_quantised_pages_are_not_rounded_again_when_they_move(kv_dtype, monkeypatch):
    def run():
        cache = transformers.DynamicCache(config=model.config)
        found = [model(x, **with_cache(cache)).logits for x in IDS.tensor_split([10, 298, 299], dim=1)]
        return torch.cat(found, 1), room(cache.layers[0])

    model = make("mistral", head_dim=64)
    hf.enable(model, strict=True, page_size=4, kv_dtype=kv_dtype)
    actual, small = run()
    monkeypatch.setattr(Pages, "fitted", lambda pages: pages)
    expected, large = run()
    assert torch.equal(actual, expected) and small <= 2 * 4 * 6 < large
