"""DeepSeek V3.2 and V4 run on the sparse family, and their indexers on attnmux's."""

import pytest
import torch
import transformers
from small_models import (
    assert_same,
    cache_of,
    check,
    check_fallback,
    close,
    errors_in,
    forced,
    generate,
    logits,
    make,
    prompts,
)

from attnmux import hf
from attnmux.attention.dispatch import Dispatch
from attnmux.cache import LatentCache
from attnmux.hf.families.indexer import LazyScores

INDEXED, PLAIN = {"indexer", "sparse"}, {"sparse"}
FAMILIES = {
    "deepseek_v32": [INDEXED, INDEXED],
    "glm_moe_dsa": [INDEXED, PLAIN],
    "deepseek_v4": [PLAIN, INDEXED, PLAIN],
}
BOTH = ["deepseek_v32", "deepseek_v4"]
IS_OLDEST = transformers.__version__.startswith("5.19")


@pytest.mark.parametrize("padding", ["none", "left", "right", "holes"])
@pytest.mark.parametrize("name", FAMILIES)
def test_generate_with_padding(name, padding):
    explained = check(make(name), lambda model: logits(model, prompts(padding), steps=5), FAMILIES[name])
    assert explained.count("paged cache") == sum(map(len, FAMILIES[name]))


@pytest.mark.parametrize(
    "options",
    [{"num_beams": 3}, {"cache_implementation": "static"}, {"use_cache": False}, {"prefill_chunk_size": 7}],
    ids=str,
)
@pytest.mark.parametrize("name", BOTH)
def test_ways_to_generate(name, options):
    if IS_OLDEST and name == "deepseek_v4" and "cache_implementation" in options:
        pytest.skip("transformers has no static cache for it")
    check(make(name), lambda model: logits(model, prompts(), steps=5, **options), FAMILIES[name])


@pytest.mark.parametrize("name", BOTH)
def test_a_context_that_starts_shorter_than_top_k_and_an_entry(name):
    explained = check(make(name), lambda model: logits(model, prompts("none", 1), steps=14), FAMILIES[name])
    assert explained.count("\n[") == {"deepseek_v32": 2, "deepseek_v4": 4}[name], "a spec for each length"


@pytest.mark.parametrize("name", BOTH)
def test_assisted_decoding(name):
    if IS_OLDEST and name == "deepseek_v4":
        pytest.skip("transformers cannot roll its cache back")
    inputs = {"input_ids": torch.arange(3, 96).repeat(1, 2)}
    check(make(name), lambda model: logits(model, inputs, prompt_lookup_num_tokens=4), FAMILIES[name])


@pytest.mark.parametrize("name", BOTH)
def test_inference_mode(name):
    check(make(name), torch.inference_mode()(lambda model: logits(model, prompts(), steps=4)), FAMILIES[name])


@pytest.mark.parametrize("name", BOTH)
def test_padding_positions_keep_what_the_model_gave_before(name):
    check(make(name), lambda model: model(**prompts()).logits, FAMILIES[name])


def test_chosen_tokens_with_sinks():
    model = make("hy_v4")
    for layer in model.model.layers:
        layer.self_attn.sinks.normal_()
    assert "top 5, float32, sinks" in check(model, lambda model: logits(model, prompts(), steps=3))


@pytest.mark.parametrize("name", BOTH)
def test_bfloat16_is_as_close_to_float32_as_eager_is(name):
    model = make(name, index_topk=32)  # Rounding would change the choice of keys, also in eager attention.
    eager, ours = errors_in(torch.bfloat16, model, lambda model: forced(model, prompts()))
    assert ours < 1.2 * eager


@pytest.mark.parametrize("name", BOTH)
def test_no_step_gathers_a_cache_or_computes_the_models_scores(name, monkeypatch):
    model = make(name)
    hf.enable(model, strict=True, backend="cpu", page_size=4)
    monkeypatch.setattr(LatentCache, "_gather", lambda *_: pytest.fail("a cache was gathered"))
    monkeypatch.setattr(LazyScores, "_compute", lambda *_: pytest.fail("the scores were computed"))
    assert cache_of(generate(model, prompts("none"), steps=12)).get_seq_length() == 32


def test_all_layers_share_their_plans(monkeypatch):
    plans, plan = [], Dispatch.prepare
    monkeypatch.setattr(Dispatch, "prepare", lambda *args: plans.append(1) or plan(*args))
    model = make("deepseek_v32")
    hf.enable(model, strict=True)
    generate(model, prompts(), steps=6)
    assert len(plans) == 2 * 6


def test_other_models_keep_transformers_own_cache_layers():
    model = make("deepseek_v4")
    before = list(map(type, transformers.DynamicCache(config=model.config).layers))
    hf.enable(model, strict=True)
    generate(model, prompts(), steps=2)
    assert list(map(type, transformers.DynamicCache(config=model.config).layers)) == before


def test_an_indexer_that_scores_otherwise_gets_its_own_scores():
    model = make("deepseek_v4")
    scorer = model.model.layers[1].self_attn.compressor.indexer.scorer
    scorer.register_forward_hook(lambda module, args, scores: -scores)
    check_fallback(model, lambda model: logits(model, prompts(), steps=4), "a way of its own", close)


def test_a_bias_on_the_compressed_entries_is_not_dropped(monkeypatch):
    model = make("deepseek_v4")
    cat = torch.cat

    def with_bias(parts, dim=0):
        is_mask = dim == -1 and len(parts) == 2 and parts[1].dim() == 4 and parts[1].isinf().any()
        return cat([parts[0], parts[1] + 1] if is_mask else parts, dim)

    monkeypatch.setattr(torch, "cat", with_bias)
    check_fallback(model, lambda model: model(**prompts("none")).logits, "a bias", close)


def test_a_projection_with_a_hook_is_not_bypassed():
    model = make("deepseek_v32")
    model.model.layers[0].self_attn.kv_b_proj.register_forward_hook(lambda module, args, out: out * 2)
    check_fallback(model, lambda model: logits(model, prompts(), steps=4), "indices", close)


@pytest.mark.parametrize("name", BOTH)
def test_gradients(name):
    @torch.enable_grad()
    def gradient(model):
        weight = model.model.embed_tokens.weight
        return torch.autograd.grad(model(**prompts("none")).logits.square().mean(), weight)[0]

    check_fallback(make(name), gradient, "gradients")


@pytest.mark.parametrize("name", BOTH)
def test_attention_weights(name):
    def run(model):
        return model(**prompts("none"), output_attentions=True).attentions[1]

    check_fallback(make(name), run, "output_attentions", close)


def test_a_compiled_layer():
    model = make("deepseek_v32", num_hidden_layers=1)
    expected = logits(model, prompts(), steps=2)
    hf.enable(model, strict=True)
    torch.compiler.reset()
    model.model.layers[0].self_attn.compile(backend="eager")
    assert_same(logits(model, prompts(), steps=2), expected)
