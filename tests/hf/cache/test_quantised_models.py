"""`kv_dtype` quantises the paged cache, or says why it cannot."""

import copy
import pickle

import pytest
import torch
import transformers
from small_models import (
    assert_same,
    cache_of,
    check_fallback,
    close,
    forced,
    generate,
    logits,
    make,
    prompts,
    with_cache,
)

import attnmux as am
from attnmux import hf

# These bound the logits' relative error: more than rounding in float32 gives, and less than a wrong key.
ERRORS = {"int8": (1e-3, 0.05), "fp8": (1e-2, 0.25), "int4": (3e-2, 0.6)}
V32_ROWS = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "index_head_dim": 128, "index_topk": 32}
V4_ROWS = {"head_dim": 512, "partial_rotary_factor": 0.125, "index_head_dim": 128, "index_topk": 32}
CASES = [
    *[(name, {}, kv_dtype) for name in ("llama", "gemma4_text") for kv_dtype in ERRORS],
    ("gpt_oss", {}, "int8"),
    ("qwen3_next", {}, "int8"),
    ("deepseek_v3", {}, "fp8"),
    ("deepseek_v32", V32_ROWS | {"initializer_range": 0.1}, "fp8"),
    ("deepseek_v4", V4_ROWS | {"initializer_range": 0.1}, "fp8"),
]


def quantised(name, kv_dtype, **changes):
    model = make(name, **changes)
    hf.enable(model, kv_dtype=kv_dtype, strict=True, page_size=4)
    return model


def error(actual, expected):
    return float((actual - expected).norm() / expected.norm())


@pytest.mark.parametrize(("name", "changes", "kv_dtype"), CASES)
def test_the_prompt_and_the_steps_attend_to_what_is_stored(name, changes, kv_dtype):
    model, inputs = quantised(name, kv_dtype, **changes), prompts()
    actual, expected = forced(model, inputs), forced(make(name, **changes), inputs)
    least, most = ERRORS[kv_dtype]
    for part in (slice(-21, -9), slice(-9, None)):  # These are the last row's prompt and its steps.
        assert least < error(actual[part], expected[part]) < most
    explained = hf.explain(model)
    assert f"paged {kv_dtype} cache" in explained and "paged cache" not in explained


@pytest.mark.parametrize(
    ("name", "kv_dtype"), [("llama", "int4"), ("gemma2", "int8"), ("deepseek_v3", "fp8")]
)
def test_a_step_gives_what_eager_attention_gives_on_the_stored_keys(name, kv_dtype):
    model, eager, ids = quantised(name, kv_dtype), make(name), prompts("none")["input_ids"]
    cache = cache_of(model(ids[:, :-1], use_cache=True))
    earlier = pickle.loads(pickle.dumps(cache))  # A deep copy would go on quantising.
    actual = model(ids[:, -1:], **with_cache(cache)).logits
    for layer, stored in zip(earlier.layers, cache.layers):
        new = stored.keys[:, :, -1:], stored.values[:, :, -1:]
        layer.update = lambda *args, update=layer.update, new=new, **kwargs: update(*new)
    assert_same(actual, eager(ids[:, -1:], **with_cache(earlier)).logits)


def test_the_cache_is_smaller_and_a_sliding_layer_keeps_no_room_for_the_prompt():
    def sizes(kv_dtype):
        model = quantised("gemma2", kv_dtype, head_dim=64)
        cache = cache_of(generate(model, prompts(length=80), steps=2))
        return torch.tensor([layer._pages.pool.nbytes for layer in cache.layers])

    plain = sizes("auto")
    assert (sizes("int8kv") < plain / 3).all() and (sizes("INT4") < plain / 5).all()


def test_keys_with_an_offset_are_calibrated_on_the_real_tokens():
    def run(model):
        # GPT-2 has no RoPE, so a bias of the keys stays an offset. Padding gets a very different one.
        model.transformer.h[0].attn.c_attn.bias[48] = 300
        model.transformer.h[0].attn.c_attn.register_forward_hook(
            lambda module, args, out: out + 1000 * (inputs["attention_mask"] == 0)[..., None]
        )
        return model(**inputs, use_cache=True).logits[:, 5:]

    inputs = prompts()
    assert error(run(quantised("gpt2", "int8")), run(make("gpt2"))) < ERRORS["int8"][1]


def test_beams_and_rollback_keep_the_stored_keys():
    model, ids = quantised("llama", "int4"), prompts("none")["input_ids"]
    cache = cache_of(model(ids[:, :-3], use_cache=True))
    expected = model(ids[:, -3:], **with_cache(cache)).logits
    cache.crop(-3)
    cache.reorder_cache(torch.tensor([1, 1, 0]))
    assert_same(model(ids[[1, 1, 0], -3:], **with_cache(cache)).logits, expected[[1, 1, 0]])


def test_a_cache_that_was_read_is_not_rounded_afresh():
    model, ids = quantised("llama", "int4"), prompts("none")["input_ids"]
    cache = cache_of(model(ids[:, :-1], use_cache=True))
    before = cache.layers[0].keys.clone()
    model(ids[:, -1:], **with_cache(cache))
    exact = cache_of(make("llama")(ids[:, :-1], use_cache=True)).layers[0].keys
    assert error(cache.layers[0].keys[:, :, :-1], before) < error(before, exact) / 10


def test_a_cache_filled_before_is_quantised_at_the_next_step():
    model, ids = quantised("llama", "auto"), prompts("none")["input_ids"]
    cache = cache_of(model(ids[:, :-1], use_cache=True))
    expected = model(ids[:, -1:], **with_cache(copy.deepcopy(cache))).logits
    hf.enable(model, kv_dtype="int8", strict=True, page_size=4)
    least, most = ERRORS["int8"]
    assert least < error(model(ids[:, -1:], **with_cache(cache)).logits, expected) < most


@pytest.mark.parametrize(
    ("name", "kv_dtype", "options", "reason"),
    [
        ("deepseek_v3", "int4", {}, "must be auto or fp8"),
        ("deepseek_v32", "fp8", {}, "fp8 rows exist"),
        ("llama", "int8", {"cache_implementation": "static"}, "straight from a DynamicCache"),
        ("llama", "int8", {"use_cache": False}, "straight from a DynamicCache"),
    ],
)
def test_where_it_cannot_apply(name, kv_dtype, options, reason):
    def run(model):
        return logits(model, prompts(), steps=3, **options)

    check_fallback(make(name), run, reason, close, kv_dtype=kv_dtype)


def test_a_cache_that_is_read_at_every_step():
    model, cache = make("llama"), transformers.DynamicCache()
    model.model.norm.register_forward_hook(lambda module, args, out: out + 0 * cache.layers[0].keys.sum())
    hf.enable(model, kv_dtype="int8")
    with pytest.warns(am.FallbackWarning, match="reads the cache's keys"):
        generate(model, prompts(), **with_cache(cache))


def test_encoders_and_cross_attention_have_nothing_to_quantise():
    quantised("vit", "int8")(torch.randn(1, 3, 16, 16))
    model = quantised("bart", "int8")
    generate(model, prompts("right"), steps=3)
    assert hf.explain(model).count("paged int8 cache") == 2


def test_an_unknown_name_shows_at_once():
    with pytest.raises(am.InputError, match="kv_dtype"):
        hf.enable(make("llama"), kv_dtype="int3")
