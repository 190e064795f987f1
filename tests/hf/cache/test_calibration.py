"""A quantised cache follows the sizes of a model's keys and values, and warns where no scale is enough."""

import copy
import functools
import pickle
from itertools import pairwise

import pytest
import torch
import transformers
from small_models import cache_of, make, prompts, with_cache

import attnmux as am
from attnmux import hf
from attnmux.hf.cache import calibration

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
each_kind = pytest.mark.parametrize("kv_dtype", ["fp8", "int8", "int4"])
IDS = prompts("none", 96)["input_ids"]
PROMPT, CONTINUED, ONE_TOKEN_FIRST = (0, 96), (0, 8, 96), (0, 1, 2, 3, 4, 5, 6, 24)
STEPS = (0, 40, 41, 42, 43, 44)  # None of these steps doubles the length, or is checked on a GPU.
WIDE = [5, 21]  # RoPE pairs these channels.
V32 = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "index_head_dim": 128, "index_topk": 16}


def model_of(name="llama", **changes):
    sizes = {"head_dim": 32} if name in ("llama", "mistral") else {}
    return make(name, initializer_range=0.1, **sizes | changes)


def attentions(model):
    return [layer.self_attn for layer in model.model.layers]


def in_steps(model, cuts=PROMPT, cache=None, **options):
    cache = cache or transformers.DynamicCache(config=model.config)
    steps = [model(IDS[:, a:b], **with_cache(cache), **options).logits for a, b in pairwise(cuts)]
    return torch.cat(steps, 1)


def error(actual, expected):
    return float((actual.float() - expected.float()).norm() / expected.float().norm())


def cost(model, kv_dtype, run=in_steps, **options):
    hf.disable(model)
    expected = run(model)
    hf.enable(model, kv_dtype=kv_dtype, page_size=4, **options)
    return error(run(model), expected)


def assert_costs_no_more(model, change, kv_dtype, run=in_steps, **options):
    """The change gives the cache other numbers, but the model computes the same."""
    usual = cost(model, kv_dtype, run, **options)
    for attention in attentions(model):
        change(attention)
    assert cost(model, kv_dtype, run, **options) < 1.5 * usual


def scale_keys(attention, factor, channels=slice(None)):
    attention.k_proj.weight.view(2, 32, -1)[:, channels] *= factor
    attention.q_proj.weight.view(4, 32, -1)[:, channels] /= factor


def scale_values(attention, factor, channels=slice(None)):
    attention.v_proj.weight.view(2, 32, -1)[:, channels] *= factor
    attention.o_proj.weight.view(-1, 4, 32)[..., channels] /= factor


def widen(attention):
    scale_keys(attention, 1000, WIDE)
    scale_values(attention, 1000, [3])


def values_grow_after_the_prompt(model, factor):
    for attention in attentions(model):
        for module, by in ((attention.v_proj, factor), (attention.o_proj, 1 / factor)):
            module.register_forward_hook(lambda _, args, out, by=by: out * (by if out.shape[1] < 8 else 1))
    return model


@pytest.mark.parametrize("factor", [1e-5, 1e4])
@pytest.mark.parametrize("scale", [scale_keys, scale_values])
def test_fp8_takes_keys_and_values_of_any_size(scale, factor):
    assert_costs_no_more(model_of(), functools.partial(scale, factor=factor), "fp8")


@each_kind
@pytest.mark.parametrize("cuts", [STEPS, ONE_TOKEN_FIRST])
def test_wide_channels_cost_the_others_nothing(kv_dtype, cuts):
    assert_costs_no_more(model_of(), widen, kv_dtype, functools.partial(in_steps, cuts=cuts))


def test_narrow_key_channels_that_queries_magnify_keep_their_precision():
    assert_costs_no_more(model_of(), functools.partial(scale_keys, factor=1 / 64, channels=WIDE), "int4")


@each_kind
@pytest.mark.parametrize(("dtype", "autocast"), [(torch.float16, False), (torch.float32, True)])
def test_wide_channels_in_16_bits(dtype, autocast, kv_dtype):
    def run(model):
        with torch.autocast("cpu", torch.bfloat16, autocast):
            return in_steps(model, STEPS)

    assert_costs_no_more(model_of().to(dtype), widen, kv_dtype, run)


@pytest.mark.parametrize(
    ("name", "padding", "options"),
    [("mistral", "left", {}), ("llama", "holes", {"pack": True}), ("llama", "left", {"backend": "sdpa"})],
)
def test_wide_channels_with_padding_and_windows(name, padding, options):
    inputs = prompts(padding)

    def run(model):
        return model(**inputs, use_cache=True).logits[inputs["attention_mask"].bool()]

    assert_costs_no_more(model_of(name), widen, "int4", run, **options)


def test_beams_and_forks_keep_the_scales():
    def run(model):
        fork = copy.deepcopy(cache_of(model(IDS[:, :20], use_cache=True)))
        fork.reorder_cache(torch.tensor([1, 1]))
        return in_steps(model, (20, 21, 22, 39, 40, 41), fork)

    assert_costs_no_more(model_of(), widen, "int4", run)


def test_a_reader_with_other_heads_gets_the_factors_of_its_kv_heads():
    attn = am.build(am.DenseSpec(heads=4, kv_heads=2, head_dim=1, kv_dtype="int8"))
    keys = calibration.Scaling(offset=torch.zeros(2, 1), channels=torch.tensor([[2.0], [8.0]]))
    found = calibration.Calibration.of(attn, [keys, calibration.Scaling()])
    assert calibration.scaled_queries(torch.ones(1, 6, 1), found).flatten().tolist() == [2, 2, 2, 8, 8, 8]


def test_other_code_reads_the_keys_and_values_as_the_model_made_them():
    model = model_of()
    for attention in attentions(model):
        widen(attention)
    expected = cache_of(model(IDS, use_cache=True)).layers[0]
    hf.enable(model, kv_dtype="int8")
    cache = cache_of(model(IDS, use_cache=True))
    for layer in (pickle.loads(pickle.dumps(cache)).layers[0], cache.layers[0]):
        assert error(layer.keys, expected.keys) < 0.01 and error(layer.values, expected.values) < 0.01


@pytest.mark.parametrize("name", ["llama", "mistral"])
def test_values_that_outgrow_the_prompt_are_not_clipped(name):
    run = functools.partial(in_steps, cuts=STEPS)
    usual = cost(model_of(name), "fp8", run)
    assert cost(values_grow_after_the_prompt(model_of(name), 1e4), "fp8", run) < 2 * usual


def test_a_fallback_gets_outgrown_values_unclipped():
    def run(model):
        cache = cache_of(model(IDS[:, :40], use_cache=True))
        return in_steps(model, (40, 42), cache, output_attentions=True)

    with pytest.warns(am.FallbackWarning):
        assert cost(values_grow_after_the_prompt(model_of(), 1e4), "fp8", run) < 0.05


def test_values_that_shrink_out_of_fp8s_range_are_warned_of_at_once():
    model = values_grow_after_the_prompt(model_of("mistral"), 1e-5)
    hf.enable(model, kv_dtype="fp8")
    with pytest.warns(UserWarning, match="fp8 .* sizes of all its values"):
        in_steps(model, STEPS)


def test_steps_that_a_gpu_leaves_unchecked_are_owned_up_to(monkeypatch):
    monkeypatch.setattr(calibration, "_is_free_to_look_at", lambda x: False)
    model = values_grow_after_the_prompt(model_of(), 1e4)
    hf.enable(model, kv_dtype="fp8")
    with pytest.warns(UserWarning, match="fp8 .* some were clipped"):
        in_steps(model, (0, *range(45, 50)))


def with_turning_bias(is_read):
    model = model_of(attention_bias=True)
    attention = attentions(model)[0]
    attention.k_proj.bias.view(2, 32)[:, 7] = 300  # It turns by 1.7 radians in 96 tokens.
    attention.q_proj.weight.view(4, 32, -1)[:, [7, 23]] *= is_read
    return model


@each_kind
@pytest.mark.parametrize("cuts", [CONTINUED, (0, *range(4, 20))])
def test_an_offset_that_rope_turns_costs_the_other_channels_nothing(kv_dtype, cuts):
    run = functools.partial(in_steps, cuts=cuts)
    assert cost(with_turning_bias(False), kv_dtype, run) < 1.5 * cost(model_of(), kv_dtype, run)


def test_one_warning_says_where_scales_are_not_enough():
    model = with_turning_bias(True)
    hf.enable(model, kv_dtype="fp8", strict=True)
    with pytest.warns(UserWarning, match='fp8 .*layers.0.* RoPE turns. Use kv_dtype "int8"') as caught:
        in_steps(model, CONTINUED), in_steps(model)
    assert len(caught) == 1 and hf.explain(model).count("fp8 loses too much precision") == 1
    assert cost(model, "int8") < 0.05


def test_values_that_span_more_than_fp8s_range_are_warned_of():
    model, sizes = model_of(), torch.tensor([1, 1e6])[:, None, None]
    attentions(model)[1].v_proj.register_forward_hook(lambda _, args, out: out * sizes)
    hf.enable(model, kv_dtype="fp8")
    with pytest.warns(UserWarning, match="fp8 .*layers.1.* sizes of all its values"):
        in_steps(model)


def test_a_review_that_changes_nothing_keeps_the_pages_shared():
    model = model_of()
    hf.enable(model, kv_dtype="int4", page_size=4)
    cache = cache_of(model(IDS[:, :32], use_cache=True))
    in_steps(model, (32, 62), cache)
    fork = copy.deepcopy(cache)
    in_steps(model, (62, 66), fork)
    for ours, theirs in zip(fork.layers, cache.layers):
        assert ours._pages.calibration.due > theirs._pages.calibration.due
        assert ours._pages.pool is theirs._pages.pool


def scale_latents(attention, factor):
    attention.kv_a_layernorm.weight *= factor
    attention.kv_b_proj.weight /= factor


def scale_rope_part(attention, factor):
    attention.kv_a_proj_with_mqa.weight[-8:] *= factor
    attention.q_b_proj.weight.view(4, 20, -1)[:, -8:] /= factor


@pytest.mark.parametrize("factor", [1e-6, 1e5])
@pytest.mark.parametrize("scale", [scale_latents, scale_rope_part])
def test_each_part_of_a_latent_row_has_its_own_size(scale, factor):
    change, run = functools.partial(scale, factor=factor), functools.partial(in_steps, cuts=STEPS)
    assert_costs_no_more(model_of("deepseek_v3"), change, "fp8", run)


def test_deepseeks_rows_take_tiny_latents_and_indexer_keys():
    def shrink(attention):
        scale_latents(attention, 2**-30)
        for parameter in attention.indexer.k_norm.parameters():
            parameter *= 2**-30

    model = model_of("deepseek_v32", **V32, num_hidden_layers=1)
    assert_costs_no_more(model, shrink, "fp8", functools.partial(in_steps, cuts=(0, 40, 41, 42)))
