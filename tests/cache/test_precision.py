"""A quantised cache warns, once, of writes that it cannot hold well."""

import pytest
import torch
from torch.autograd import forward_ad

import attnmux as am

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
MLA = {"heads": 2, "latent_dim": 24, "rope_dim": 8, "nope_dim": 8, "value_dim": 8, "scale": 0.2}
INDEXER = {"heads": 2, "head_dim": 128, "topk": 4}


def dense(kv_dtype):
    return am.build(am.DenseSpec(heads=2, head_dim=32, kv_dtype=kv_dtype), page_size=512)


def tokens(count=64):
    return torch.randn(2, count, 2, 32)


def assert_warns_once(cache, pattern, *new):
    with pytest.warns(UserWarning, match=pattern) as caught:
        for _ in range(3):
            cache.write(*new, range(len(new[0])))
    assert len(caught) == 1


@pytest.mark.parametrize(
    ("index", "pattern"), [(0, "keys .* larger k_scale"), (1, "values .* larger v_scale")]
)
def test_one_clipped_number_in_a_later_step_is_warned_of(build, index, pattern):
    attn = build(None, 128, heads=2, head_dim=32, kv_dtype="fp8")
    cache, new = attn.new_cache(1, k_scale=[1, 0.1], v_scale=[1, 0.1]), tokens(1)
    cache.write(*tokens(), range(64))
    new[index, 0, 0, 3] = 400
    attn(new[0] * 0, *new, am.Batch([1], [65], [[0]]), cache)
    new[index, 0, 1, 3] = -50
    with pytest.warns(UserWarning, match=f"fp8 cache clips {pattern}"):
        attn(new[0] * 0, *new, am.Batch([1], [66], [[0]]), cache)


def test_tiny_values_are_warned_of_also_in_decode_alone():
    cache, (k, v) = dense("fp8").new_cache(1), tokens(32)
    with pytest.warns(UserWarning, match="fp8 .* values, because they are too small .* smaller v_scale"):
        for i in range(32):
            cache.write(k[i : i + 1], v[i : i + 1] / 1000, [i])
    dense("fp8").new_cache(1, v_scale=1e-3).write(k, v / 1000, range(32))


def test_wide_channels_are_warned_of_where_they_harm():
    k, v = tokens()
    k[..., 5] *= 32
    assert_warns_once(dense("int4").new_cache(1, k_sample=k), "int4 .* keys, .* much wider", k, v)
    for kv_dtype in ("int8", "fp8"):
        dense(kv_dtype).new_cache(1).write(k, v, range(64))


def test_an_offset_that_moves_after_the_sample_is_warned_of():
    k, v = tokens()
    k[..., 5] += 300
    cache = dense("int4").new_cache(1, k_sample=k)
    cache.write(k, v, range(64))
    k[..., 5] -= 100
    assert_warns_once(cache, "offset has moved", k, v)


@pytest.mark.parametrize("factor", [1e-4, 1e4])
def test_a_sample_outside_fp8s_range_gives_the_keys_a_scale(factor):
    attn, (k, v), q, batch = dense("fp8"), tokens(), torch.randn(64, 2, 32), am.Batch([64], [64], [[0]])
    out = attn(q / factor, k * factor, v, batch, attn.new_cache(1, k_sample=k * factor))
    expected = attn(q, k, v, am.Batch([64]))
    assert (out - expected).norm() < 0.05 * expected.norm()
    assert attn.new_cache(1, k_sample=k).k_scale is None
    assert attn.new_cache(1, k_sample=k * factor, k_scale=2).k_scale.tolist() == [2, 2]


@pytest.mark.parametrize(
    ("spec", "width", "factor", "pattern"),
    [
        (am.MLASpec(**MLA, kv_dtype="fp8"), 32, 1e3, "clips rows .* larger k_scale"),
        (am.MLASpec(**MLA, kv_dtype="fp8"), 32, 1e-3, "too small .* smaller k_scale"),
        (am.IndexerSpec(**INDEXER, kv_dtype="fp8"), 128, 1e-8, 'too small .* "auto"'),
    ],
)
def test_rows_are_checked_too(spec, width, factor, pattern):
    cache, rows = am.build(spec, page_size=64).new_cache(1), torch.randn(64, width)
    cache.write(rows, range(64))
    assert_warns_once(cache, pattern, rows * factor)


def test_skipped_tokens_and_nan_are_no_reason_to_warn():
    cache, (k, v) = dense("fp8").new_cache(1), tokens()
    k[0], v[1] = 1e6, torch.nan
    cache.write(k, v, range(-1, 63))
    assert cache.v[0, 0].float().isnan().any()


def test_a_scale_with_a_tangent_is_refused():
    with forward_ad.dual_level(), pytest.raises(am.InputError, match="k_scale"):
        dense("fp8").new_cache(1, k_scale=forward_ad.make_dual(torch.ones(2), torch.ones(2)))
