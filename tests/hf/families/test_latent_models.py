"""DeepSeek V2 and V3 run on the MLA family, over a cache of latents."""

import pytest
import torch
from small_models import (
    cache_of,
    check,
    check_fallback,
    errors_in,
    forced,
    generate,
    logits,
    make,
    prompts,
    with_cache,
)

from attnmux import hf
from attnmux.cache import LatentCache

MLA = [{"mla"}] * 2


@pytest.mark.parametrize("padding", ["none", "left", "right", "holes"])
@pytest.mark.parametrize("name", ["deepseek_v2", "deepseek_v3"])
def test_generate_with_padding(name, padding):
    check(make(name), lambda model: logits(model, prompts(padding), steps=5), MLA)


@pytest.mark.parametrize(
    "options",
    [{"num_beams": 3}, {"cache_implementation": "static"}, {"use_cache": False}, {"prefill_chunk_size": 8}],
    ids=str,
)
def test_ways_to_generate(options):
    check(make("deepseek_v3"), lambda model: logits(model, prompts(), steps=5, **options), MLA)


def test_assisted_decoding():
    inputs = {"input_ids": torch.arange(3, 96).repeat(1, 2)}
    check(make("deepseek_v3"), lambda model: logits(model, inputs, prompt_lookup_num_tokens=4), MLA)


@pytest.mark.parametrize("implementation", ["eager", "sdpa"])
def test_padding_positions_keep_what_the_model_gave_before(implementation):
    check(make("deepseek_v3", implementation), lambda model: model(**prompts()).logits, MLA, backend="sdpa")


def test_bfloat16_is_as_close_to_float32_as_eager_is():
    eager, ours = errors_in(torch.bfloat16, make("deepseek_v3"), lambda model: forced(model, prompts()))
    assert ours < 1.2 * eager


def test_the_cache_holds_only_latents_and_is_never_expanded(monkeypatch):
    model = make("deepseek_v3")
    hf.enable(model, strict=True, backend="cpu")
    generate(model, prompts(), steps=1)
    monkeypatch.setattr(LatentCache, "_gather", lambda *_: pytest.fail("the cache was gathered"))
    linear = torch.nn.Linear.forward
    projections = [layer.self_attn.kv_b_proj for layer in model.model.layers]
    monkeypatch.setattr(
        torch.nn.Linear, "forward", lambda self, x: pytest.fail() if self in projections else linear(self, x)
    )
    pool = cache_of(generate(model, prompts("none"))).layers[0]._pages.pool
    assert isinstance(pool, LatentCache) and pool.kv.shape[2] == 16 + 8


class Adapted(torch.nn.Linear):
    def forward(self, x):
        return super().forward(x) + x.sum(-1, keepdim=True)


def add_bias(attention):
    attention.kv_b_proj.bias = torch.nn.Parameter(torch.randn(attention.kv_b_proj.out_features))


def add_hook(attention):
    attention.kv_b_proj.register_forward_hook(lambda module, args, out: out * 2)


def add_adapter(attention):
    attention.kv_b_proj.__class__ = Adapted


def expand_otherwise(attention):
    class Scaled(type(attention)):
        def expand_kv(self, latent, rope):
            return super().expand_kv(latent, rope * 3)

    attention.__class__ = Scaled


@pytest.mark.parametrize(
    ("change", "reason"),
    [(add_bias, "bias"), (add_hook, "hooks"), (add_adapter, "plain Linear"), (expand_otherwise, "does more")],
)
def test_a_projection_that_is_more_than_its_weight_takes_the_dense_path(change, reason):
    model = make("deepseek_v3")
    change(model.model.layers[0].self_attn)
    assert reason in check(model, lambda model: logits(model, prompts(), steps=4), [{"dense"}, {"mla"}])


def test_a_hook_that_comes_after_enable_is_not_bypassed():
    def run(model):
        first = generate(model, prompts("none"), steps=3)
        projection = model.model.layers[0].self_attn.kv_b_proj
        with projection.register_forward_hook(lambda module, args, out: out * 2):
            return model(first.sequences[:, -1:], **with_cache(cache_of(first))).logits

    check(make("deepseek_v3"), run, [{"mla", "dense"}, {"mla"}])


def test_gradients():
    @torch.enable_grad()
    def gradient(model):
        weight = model.model.layers[0].self_attn.kv_b_proj.weight
        return torch.autograd.grad(model(**prompts()).logits.square().mean(), weight)[0]

    check_fallback(make("deepseek_v3"), gradient, "gradients")


def test_attention_weights():
    def run(model):
        return model(**prompts(), output_attentions=True).attentions[1]

    check_fallback(make("deepseek_v3"), run, "output_attentions")
