"""Vision towers run on the vision family, and decoders whose image tokens see each other on neo."""

import pytest
import torch
import transformers
from small_models import (
    HYBRID,
    IMAGE,
    check,
    generate,
    logits,
    make,
    multimodal,
)

from attnmux import hf
from attnmux.attention.planner import Planner
from attnmux.cache import PagedCache
from attnmux.hf import fast_path

VISION, NEO, DENSE = {"vision"}, {"neo"}, {"dense"}
FAMILIES = {
    "gemma3": [VISION, NEO, NEO],
    "paligemma": [VISION, NEO, NEO],
    "gemma4": [VISION, NEO, DENSE, NEO, DENSE],  # Its global layers are causal.
}


def check_multimodal(name, padding=0, backend=None, **options):
    model, inputs = multimodal(name, padding)
    return check(
        model,
        lambda model: logits(model, inputs, steps=5, suppress_tokens=[IMAGE], **options),
        None if "cache_implementation" in options else FAMILIES[name],
        backend=backend,
    )


@pytest.mark.parametrize("padding", [0, 4])
@pytest.mark.parametrize("name", FAMILIES)
def test_image_tokens_see_each_other(name, padding):
    assert "neo on cpu" in check_multimodal(name, padding)


@pytest.mark.parametrize(
    "options", [{"num_beams": 2}, {"cache_implementation": "static"}, {"use_cache": False}], ids=str
)
def test_ways_to_generate(options):
    assert "neo on cpu" in check_multimodal("gemma3", 4, **options)


@pytest.mark.parametrize("name", ["gemma3", "gemma4"])
def test_images_go_in_as_spans_and_the_steps_stay_in_pages(name, monkeypatch):
    model, inputs = multimodal(name)
    batches, plan = [], Planner._plan
    monkeypatch.setattr(Planner, "_plan", lambda *args: batches.append(args[1]) or plan(*args))
    monkeypatch.setattr(fast_path, "_plan", lambda *_: None)  # A fused read makes no batch to look at.
    monkeypatch.setattr(PagedCache, "_gather", lambda *_: pytest.fail("the cache was gathered"))
    one_row = {key: value[:1] for key, value in inputs.items()}
    hf.enable(model, strict=True, page_size=16)
    generate(model, one_row, steps=5, suppress_tokens=[IMAGE])
    del batches[0]  # The vision tower's batch comes first.
    assert batches[0]._spans == (((6, 15),),) and all(batch._key_ranges is None for batch in batches)
    steps = [batch for batch in batches if batch.kv_lens[0] > 22]
    assert len(steps) == 2 * 4 and all(batch._page_table is not None for batch in steps)


def test_a_backend_for_the_tower_leaves_the_decoder_alone():
    explained = check_multimodal("gemma3", backend="vision=sdpa")
    assert explained.count("vision on sdpa") == 1 and explained.count("neo on cpu") == 2


def test_a_window_that_does_not_cut_the_prefix():
    model, inputs = multimodal("paligemma")
    model.config.text_config = transformers.Gemma2Config(**HYBRID)
    model = type(model)._from_config(model.config, attn_implementation="eager").eval()
    check(model, lambda model: logits(model, inputs, steps=3, suppress_tokens=[IMAGE]), FAMILIES["paligemma"])


def test_vit():
    pixels = torch.randn(2, 3, 16, 16)
    check(make("vit"), lambda model: model(pixels)[0], [VISION] * 2)
