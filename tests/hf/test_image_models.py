"""Vision towers run on the vision family, and decoders whose image tokens see each other on neo."""

import pytest
import torch
import transformers
from small_models import (
    COMMON,
    DECODERS,
    GROUPED,
    HYBRID,
    check,
    check_fallback,
    close,
    generate,
    logits,
    make,
)
from transformers.models.qwen2_5_vl import modeling_qwen2_5_vl as qwen

import attnmux as am
from attnmux import hf
from attnmux.cache import PagedCache

IMAGE = 95
TOWER = {
    "hidden_size": 24,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "patch_size": 4,
}
SIGLIP = TOWER | {"image_size": 12, "model_type": "siglip_vision_model"}
VISION, NEO, DENSE = {"vision"}, {"neo"}, {"dense"}
FAMILIES = {
    "gemma3": [VISION, NEO, NEO],
    "paligemma": [VISION, NEO, NEO],
    "gemma4": [VISION, NEO, DENSE, NEO, DENSE],  # Its global layers are causal.
}


def multimodal(name, padding=0):
    """Two rows with an image of 9 tokens each, longer than the window, and in different places."""
    torch.manual_seed(0)
    ids = torch.randint(3, 90, (2, 22))
    mask = torch.ones_like(ids)
    mask[0, :padding] = 0
    ids[0, 6:15] = ids[1, 2:11] = IMAGE
    inputs = {"input_ids": ids, "attention_mask": mask, "pixel_values": torch.randn(2, 3, 12, 12)}
    if name == "gemma3":
        config = transformers.Gemma3Config(
            text_config=HYBRID, vision_config=dict(SIGLIP), mm_tokens_per_image=9, image_token_index=IMAGE
        )
        inputs["token_type_ids"] = (ids == IMAGE).long()
    elif name == "paligemma":
        text = GROUPED | {"model_type": "gemma"}
        config = transformers.PaliGemmaConfig(
            text_config=text, vision_config=dict(SIGLIP), image_token_index=IMAGE, projection_dim=48
        )
        inputs["token_type_ids"] = (torch.arange(22) >= torch.tensor([[19], [16]])).long()
    else:
        config = transformers.Gemma4Config(
            text_config=DECODERS["gemma4_text"] | {"use_bidirectional_attention": "vision"},
            vision_config=TOWER | {"num_key_value_heads": 2, "head_dim": 12, "pooling_kernel_size": 2},
            audio_config=None,
            image_token_id=IMAGE,
        )
        places = torch.cat([torch.cartesian_prod(torch.arange(6), torch.arange(6)), torch.full((4, 2), -1)])
        inputs |= {"pixel_values": torch.rand(2, 40, 48), "image_position_ids": places.expand(2, -1, -1)}
        inputs["mm_token_type_ids"] = (ids == IMAGE).long()
    model = transformers.AutoModelForImageTextToText.from_config(config, attn_implementation="eager").eval()
    if name == "gemma3":  # It starts as zeros, and all image tokens would be alike.
        model.model.multi_modal_projector.mm_input_projection_weight.normal_(std=0.3)
    return model, inputs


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
    batches, plan = [], am.DenseAttention._plan
    monkeypatch.setattr(am.DenseAttention, "_plan", lambda *args: batches.append(args[1]) or plan(*args))
    monkeypatch.setattr(PagedCache, "_gather", lambda *_: pytest.fail("the cache was gathered"))
    one_row = {key: value[:1] for key, value in inputs.items()}
    hf.enable(model, strict=True)
    generate(model, one_row, steps=5, suppress_tokens=[IMAGE])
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


def windowed_tower():
    config = transformers.Qwen2_5_VLVisionConfig(
        depth=2,
        hidden_size=COMMON["hidden_size"],
        intermediate_size=16,
        out_hidden_size=16,
        num_heads=2,
        patch_size=2,
        window_size=8,
        fullatt_block_indexes=[1],
        initializer_range=0.25,
    )
    tower = qwen.Qwen2_5_VisionTransformerPretrainedModel._from_config(config, attn_implementation="eager")
    patches, grids = torch.randn(60 + 24, 24), torch.tensor([[1, 6, 10], [1, 6, 4]])
    return tower.eval(), lambda model, **options: model(patches.to(model.dtype), grid_thw=grids, **options)[0]


def test_all_of_a_layers_windows_take_one_call(monkeypatch):
    calls, attend = [], am.attention.VisionAttention.__call__
    monkeypatch.setattr(
        am.attention.VisionAttention,
        "__call__",
        lambda *args: calls.append(args[4].query_lens) or attend(*args),
    )
    check(*windowed_tower(), [VISION] * 2)
    assert calls == [(16, 16, 8, 8, 8, 4, 16, 8), (60, 24)]


def test_windows_stay_apart_when_the_tower_falls_back():
    tower, run = windowed_tower()
    check_fallback(tower.double(), run, "float64")
    check_fallback(windowed_tower()[0], torch.enable_grad()(run), "gradients")


def test_windows_stay_apart_on_an_implementation_chosen_after_enable():
    tower, run = windowed_tower()
    expected = run(tower)
    hf.enable(tower)
    tower.set_attn_implementation("sdpa")
    assert close(run(tower), expected)
