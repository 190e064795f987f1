"""Whoever holds a layer of a cache goes on holding the layer that the cache uses."""

import copy

import pytest
import torch
import transformers
from small_models import GROUPED, assert_same, cache_of, forced, generate, logits, make, prompts, with_cache

from attnmux import hf
from attnmux.hf.cache.cross import CrossLayer
from attnmux.hf.cache.layers import PagedLayer

needs_dory = pytest.mark.skipif(not hasattr(transformers, "DoryConfig"), reason="transformers is too old")


def dory(mode):
    torch.manual_seed(0)
    layers = {"num_hidden_layers": 4, "n_input_layers": 1, "n_output_layers": 1, "sliding_window": 6}
    layers["layer_types"] = ["full_attention", "sliding_attention"] + ["full_attention"] * 2
    config = transformers.DoryConfig(**GROUPED | layers, recurrent_kv_cache_mode=mode)
    return transformers.AutoModelForCausalLM.from_config(config, attn_implementation="sdpa").eval()


@needs_dory
@pytest.mark.parametrize("options", [{}, {"page_size": 4}, {"page_size": 4, "pack": True}], ids=str)
def test_a_model_that_checks_and_keeps_its_caches_layers(options):
    def run(model):
        own = cache_of(model(**prompts("none"), use_cache=True))
        forks = [model(torch.full((2, 1), 5), **with_cache(x)).logits for x in (copy.deepcopy(own), own, own)]
        return forks, forced(model, prompts(), prompt=15), logits(model, prompts(), steps=3, num_beams=2)

    model = dory("last_loop")
    expected = run(model)
    hf.enable(model, strict=True, **options)
    assert_same(run(model), expected)


@needs_dory
def test_layers_that_a_model_adds_to_its_cache_are_quantised():
    model = dory("per_loop")
    hf.enable(model, kv_dtype="int8", strict=True)
    layers = cache_of(model(**prompts(), use_cache=True)).layers
    assert len(layers) > 4 and all(x._pages.pool.k_format.kv_dtype == "int8" for x in layers)


@pytest.mark.parametrize("name", ["gemma2", "deepseek_v32"])
@pytest.mark.parametrize("options", [{}, {"pack": True}], ids=str)
def test_two_caches_that_hold_the_same_layers_take_turns(name, options):
    def run(model):
        first = transformers.DynamicCache(config=model.config)
        second, held = copy.copy(first), list(first.layers)
        second.layers, (ids, mask) = list(held), prompts().values()
        found = [model(ids[:, :18], attention_mask=mask[:, :18], **with_cache(first)).logits[:, -1:]]
        for end, cache in enumerate([second, first, second], 19):
            found.append(
                model(ids[:, end - 1 : end], attention_mask=mask[:, :end], **with_cache(cache)).logits
            )
        assert first.layers == second.layers == held
        return found, held[1].values[:, :, 5:]

    model = make(name)
    expected = run(model)
    hf.enable(model, strict=True, page_size=4, **options)
    assert_same(run(model), expected)


def test_a_layer_that_is_twice_in_a_cache_stays_one():
    model, cache = make("llama"), transformers.DynamicCache()
    cache.layers += [transformers.DynamicLayer() for _ in range(2)]
    cache.layers.append(cache.layers[0])
    hf.enable(model, strict=True, page_size=4)
    model(**prompts(), **with_cache(cache))
    for each in (cache, copy.deepcopy(cache)):
        assert each.layers[2] is each.layers[0] and each.get_seq_length(2) == 21


def test_the_layers_of_an_encoder_decoder_cache_stay():
    model = make("bart")
    parts = [transformers.DynamicCache(config=model.config) for _ in range(2)]
    held = [list(part.layers) for part in parts]
    hf.enable(model, strict=True, page_size=4)
    generate(model, prompts(), steps=3, **with_cache(transformers.EncoderDecoderCache(*parts)))
    assert [part.layers for part in parts] == held
    assert isinstance(held[0][0], PagedLayer) and isinstance(held[1][0], CrossLayer)


def test_a_layer_that_is_read_at_each_step_stays_dense(monkeypatch):
    model, entered, enter = make("llama"), [], PagedLayer.enter_pages
    monkeypatch.setattr(PagedLayer, "enter_pages", lambda self, *x: entered.append(self) or enter(self, *x))
    hf.enable(model, strict=True, page_size=4)
    cache = transformers.DynamicCache(config=model.config)
    for length in range(1, 13):
        model(torch.tensor([[5]]), **with_cache(cache))
        assert cache.layers[0].keys.shape[2] == length
    assert entered.count(cache.layers[0]) == 3
