"""Caches: ours and an engine's own, writing alone, and changing layout."""

import copy

import pytest
import torch
from oracle import DTYPES, Case, assert_close

import attnmux as am


@pytest.mark.parametrize(("layout", "shape"), [("NHD", (5, 4, 2)), ("HND", (5, 2, 4))])
def test_a_new_cache(layout, shape):
    spec = am.DenseSpec(heads=2, head_dim=8, value_dim=6, dtype="float16")
    cache = am.build(spec, layout=layout, page_size=4).new_cache(5)
    assert (cache.k.shape, cache.v.shape) == ((*shape, 8), (*shape, 6))
    assert (cache.layout, cache.page_size, cache.nbytes) == (layout, 4, 5 * 4 * 2 * 14 * 2)
    assert not cache.k.any() and not cache.v.any()


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("layout", ["NHD", "HND"])
def test_write_stores_each_token_at_its_location_and_skips_padding(build, dtype, layout):
    cache = build(layout, heads=3, head_dim=40, value_dim=24, dtype=dtype).new_cache(60)
    k, v = torch.randn(700, 3, 40).to(dtype), torch.randn(700, 3, 48).to(dtype)[..., ::2]
    locations = torch.randperm(960)[:700].int()
    locations[::7] = -1
    cache.write(k, v, locations)
    flat = cache.to_layout("NHD")
    for stored, new in ((flat.k, k), (flat.v, v)):
        expected = new.new_zeros(960, *new.shape[1:])
        expected[locations[locations >= 0]] = new[locations >= 0]
        assert torch.equal(stored.flatten(0, 1), expected)


def test_tokens_can_move_within_a_cache(build):
    cache = build("NHD", heads=1, head_dim=4).new_cache(1)
    before = cache.k.normal_().clone()
    cache.write(cache.k[0, :8], cache.v[0, :8], range(1, 9))
    assert torch.equal(cache.k[0, 1:9], before[0, :8])


@pytest.mark.parametrize(
    ("locations", "cause"),
    [
        ([0, 1, 32], r"locations\[2\] is 32; the cache holds 32"),
        ([0, -2, 1], r"locations\[1\] is -2"),
        ([17, 3, 17], "one location: page 1, offset 1"),
        ([0, 1], "k must have shape"),
        ([0.0, 1.0, 2.0], "integers"),
    ],
)
def test_a_bad_write_changes_nothing(build, locations, cause):
    cache = build(heads=2, head_dim=8).new_cache(2)
    with pytest.raises(am.InputError, match=cause):
        cache.write(*torch.ones(2, 3, 2, 8), torch.tensor(locations))
    assert not cache.k.any() and not cache.v.any()


POOLS = {
    "k and v side by side": lambda shape: torch.empty(*shape[:3], 2 * shape[3]).chunk(2, -1),
    "k and v in turn": lambda shape: torch.empty(shape[0], 2, *shape[1:]).unbind(1),
    "pages innermost": lambda shape: [torch.empty(shape[::-1]).permute(3, 2, 1, 0) for _ in "kv"],
    "k and v unlike": lambda shape: (torch.empty(shape), torch.empty(*shape[:2], shape[3], shape[2]).mT),
}


@pytest.mark.parametrize("pool", POOLS)
@pytest.mark.parametrize("layout", ["NHD", "HND"])
def test_an_engines_own_tensors_are_used_in_place(build, pool, layout):
    case = Case(build(layout, heads=4, kv_heads=2, head_dim=32), [(30, 50), (1, 90)])
    k, v = POOLS[pool](case.attn.new_cache(case.pages).k.shape)
    assert_close(case.with_cache(am.PagedCache(k, v, layout=layout)), case.expected()[0])
    by_token = v if layout == "NHD" else v.transpose(1, 2)
    assert torch.equal(by_token[case.table[1][5], 9], case.v[-1])


def test_a_cache_in_the_other_layout_is_refused_until_converted():
    nhd, hnd = (
        am.build(am.DenseSpec(heads=4, head_dim=8), layout=name, page_size=4) for name in ("NHD", "HND")
    )
    (q, k, v), batch, cache = torch.randn(3, 4, 4, 8), am.Batch([4], [4], [[1]]), hnd.new_cache(2)
    expected = hnd(q, k, v, batch, cache)
    with pytest.raises(am.InputError, match="layout is HND.*to_layout"):
        nhd(q, None, None, batch, cache)
    torch.testing.assert_close(nhd(q, None, None, batch, cache.to_layout("nhd")), expected)


def test_a_copy_has_memory_of_its_own(build):
    cache = build(heads=8, head_dim=128).new_cache(128)  # Large enough for huge pages.
    twin = copy.deepcopy(cache)
    twin.write(*torch.ones(2, 1, 8, 128), [3])
    assert twin.k.sum() == 1024 and not cache.k.any()


def test_a_copy_of_a_quantised_cache_keeps_its_calibration():
    attn, (q, k, v) = am.build(am.DenseSpec(heads=2, head_dim=32, kv_dtype="fp8")), torch.randn(3, 9, 2, 32)
    cache, batch = attn.new_cache(1, k_scale=[0.5, 3.0], k_sample=k + 50), am.Batch([9], [9], [[0]])
    expected, twin = attn(q, k + 50, v, batch, cache), copy.deepcopy(cache)
    assert torch.equal(attn(q, None, None, batch, twin), expected)
    assert torch.equal(attn(q, k + 50, v, batch, twin), expected)


def test_a_cache_made_in_inference_mode_can_be_written_outside_it(build):
    with torch.inference_mode():
        cache = build(heads=1, head_dim=8).new_cache(1)
    cache.write(*torch.ones(2, 1, 1, 8), [3])
    assert cache.k.sum() == 8


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"layout": "DNH"}, "layout must be one of"),
        ({"k": torch.zeros(2, 4, 8)}, "4 dimensions"),
        ({"v": torch.zeros(3, 4, 2, 8)}, "v must have shape"),
        ({"v": torch.zeros(2, 4, 2, 8).half()}, "v must be torch.float32"),
        ({"v": torch.zeros(1, 4, 2, 8).expand(2, -1, -1, -1)}, "overlap"),
        (dict.fromkeys("kv", torch.zeros(2, 4, 2, 8).double()), "float64"),
        ({"k_scale": 0.5}, "quantised"),
    ],
)
def test_bad_cache_tensors_are_refused(change, cause):
    with pytest.raises(am.InputError, match=cause):
        am.PagedCache(
            **{"k": torch.zeros(2, 4, 2, 8), "v": torch.zeros(2, 4, 2, 8), "layout": "NHD"} | change
        )
