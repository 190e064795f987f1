"""fp8, int8 and int4 caches of the dense and neo families."""

import warnings

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from oracle import DTYPES, NAN, Case, assert_close, assert_lse_close, attend, newest, strided
from quantisation import as_fp8, fp8_codes

import attnmux as am

KINDS = ["fp8", "int8", "int4"]
each_kind = pytest.mark.parametrize("kv_dtype", KINDS)


def run(case, **calibration):
    """On a cache that holds NaN outside the sequences. Also leaves the stored keys and values in `case`."""
    attn, locations = case.attn, torch.tensor([x for row in case.locations for x in row], dtype=torch.long)
    cache, size = attn.new_cache(case.pages, **calibration), case.pages * attn.page_size
    cache.write(*(x.new_full((size, *x.shape[1:]), NAN) for x in (case.k, case.v)), range(size))
    is_past = torch.cat([torch.arange(n) < n - m for m, n in zip(case.query_lens, case.kv_lens)])
    cache.write(case.k, case.v, torch.where(is_past, locations, -1))
    new = [newest(x.split(case.kv_lens), case.query_lens) for x in (case.k, case.v)]
    batch = am.Batch(case.query_lens, case.kv_lens, case.table)
    out, lse = attn(case.q, *new, batch, cache, **case.extra, return_lse=True)
    without_lse = attn(case.q, None, None, batch, cache, **case.extra)
    case.k, case.v = cache._gather(locations)
    return out, lse, without_lse


@settings(max_examples=40)
@given(
    st.fixed_dictionaries(
        {
            "kv_dtype": st.sampled_from(KINDS),
            "dtype": st.sampled_from(DTYPES),
            "heads": st.sampled_from([2, 6, 8, 14]),
            "head_dim": st.sampled_from([9, 64, 80]),
            "value_dim": st.sampled_from([20, 64, 96]),
            "layout": st.sampled_from(["NHD", "HND"]),
            "page_size": st.sampled_from([1, 16]),
        }
    ),
    st.sampled_from([{}, {"window": 30, "sinks": True}, {"softcap": 4.0}, {"alibi": True}]),
    st.lists(st.tuples(st.sampled_from([1, 2, 30]), st.sampled_from([0, 70, 600])), min_size=1, max_size=2),
    st.booleans(),
)
def test_attention_is_over_what_is_stored(build, fields, features, lens, calibrated):
    torch.manual_seed(0)
    case = Case(build(kv_heads=2, **fields, **features), [(new, new + past) for new, past in lens])
    calibration = {"k_sample": torch.randn(2, *case.k.shape[1:])} if calibrated else {}
    if fields["kv_dtype"] == "fp8" and calibrated:
        calibration |= {"k_scale": torch.tensor([0.03, 2.0]), "v_scale": 0.1}
    out, lse, without_lse = run(case, **calibration)
    expected, expected_lse = case.expected()
    assert_close(out, expected)
    assert_close(without_lse, expected)
    assert_lse_close(lse, expected_lse, case.dtype)


@each_kind
@pytest.mark.parametrize(("heads", "dim"), [(1, 128), (2, 224), (3, 32), (4, 576), (7, 130)])
def test_decode_keeps_small_terms_beside_large_ones(build_cpu, kv_dtype, heads, dim):
    """In bfloat16, queries and weights may be rounded to integers, as shares of the largest."""
    attn = build_cpu(heads=heads, kv_heads=1, head_dim=dim, kv_dtype=kv_dtype, dtype="bfloat16")
    case = Case(attn, [(1, 200), (1, 3), (1, 3), (1, 3)])
    case.q[0, :, 5], case.k[:, :, 5] = 60, case.k[:, :, 5] / 60
    case.k[70, :, 5], case.v[70] = -8, 400  # A large value that has next to no weight.
    case.q[1], case.q[2, 0, 3] = 0, NAN
    out = run(case)[0]
    assert out[2, 0].isnan().all()
    out[2, 0] = case.q[2, 0] = 0
    expected = case.expected()[0]
    expected[2, 0] = 0
    assert_close(out, expected)


def test_every_fp8_code_is_read_exactly(build_cpu):
    attn = build_cpu("NHD", 1, heads=1, head_dim=64, kv_dtype="fp8", dtype="bfloat16")
    codes = torch.arange(256, dtype=torch.uint8).view(4, 1, 1, 64)
    values, batch = codes.view(torch.float8_e4m3fn).float(), am.Batch([1] * 4, [1] * 4, [[0], [1], [2], [3]])
    cache = am.PagedCache(torch.zeros_like(codes), codes, "NHD")
    out = attn(torch.zeros(4, 1, 64, dtype=torch.bfloat16), None, None, batch, cache)
    torch.testing.assert_close(out.float(), values[:, 0], rtol=0, atol=0, equal_nan=True)


def stored(attn, x, **calibration):
    cache = attn.new_cache(len(x), **calibration)
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        cache.write(x, x, range(len(x)))
    return cache


def read_back(attn, cache, count):
    """Through attention itself: a query with a single key gives that key's value."""
    batch = am.Batch([1] * count, [1] * count, torch.arange(count)[:, None])
    return attn(torch.zeros(count, attn.spec.heads, attn.spec.head_dim), None, None, batch, cache)


def test_every_bfloat16_rounds_to_the_nearest_fp8(build):
    x = (
        torch.arange(-32768, 32768, dtype=torch.int16)
        .view(torch.bfloat16)
        .float()
        .nan_to_num(0, 1e999, -1e999)
    )
    attn, x = build("NHD", 1, heads=1, head_dim=64, kv_dtype="fp8"), x.view(-1, 1, 64)
    cache = stored(attn, x)
    assert cache.k.dtype is torch.float8_e4m3fn
    assert np.array_equal(cache.k.view(torch.uint8)[:, 0], fp8_codes(x))
    assert torch.equal(read_back(attn, cache, len(x)).double(), as_fp8(x))


def test_fp8_stores_the_quotient_by_each_heads_scale(build):
    attn, x = build("NHD", 1, heads=2, head_dim=20, kv_dtype="fp8"), 50 * torch.randn(9, 2, 20)
    cache = stored(attn, x, k_scale=[0.07, 3], v_scale=0.5)
    assert np.array_equal(cache.k.view(torch.uint8)[:, 0], fp8_codes(x / torch.tensor([[0.07], [3]])))
    assert torch.equal(read_back(attn, cache, 9).double(), as_fp8(2 * x) / 2)


def awkward_rows(dim):
    x = torch.randn(60, 2, dim) * torch.logspace(-20, 20, 60)[:, None, None]
    x[0], x[1], x[2], x[3, :, :32] = 0, 1.2345, -x[2].abs(), 0
    x[4] = 1000 + torch.rand(2, dim)
    return x


@pytest.mark.parametrize(("kv_dtype", "levels"), [("int8", 255), ("int4", 15)])
@pytest.mark.parametrize("dim", [5, 64, 72])
def test_integers_are_within_half_a_step_of_each_groups_own_range(build, kv_dtype, levels, dim):
    attn, x = build("NHD", 1, heads=2, head_dim=dim, kv_dtype=kv_dtype), awkward_rows(dim)
    for group, back in zip(x.split(32, 2), read_back(attn, stored(attn, x), len(x)).split(32, 2)):
        lowest, highest = group.aminmax(dim=2, keepdim=True)
        # The base and the step are each rounded outwards to bfloat16.
        step = (highest - lowest + lowest.abs() / 128) / levels * (1 + 1 / 128)
        assert ((back - group).abs() <= step / 2 + 1e-6 * group.abs().amax(2, keepdim=True)).all()


@each_kind
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_backend_writes_the_same_bytes(build_cpu, kv_dtype, dtype):
    """Prefill and decode may run on different ones."""
    attn = build_cpu("HND", 4, heads=2, head_dim=72, kv_dtype=kv_dtype, dtype=dtype)
    other = am.build(attn.spec, backend="reference", layout="HND", page_size=4)
    x, sample = strided(awkward_rows(72).clamp(-6e4, 6e4).to(dtype)), torch.randn(3, 2, 72)
    ours, theirs = stored(attn, x, k_sample=sample), stored(other, x, k_sample=sample)
    assert all(map(torch.equal, ours._tensors(), theirs._tensors()))


@each_kind
@pytest.mark.parametrize("queries", [1, 40])
def test_nan_in_a_value_shows(build, kv_dtype, queries):
    case = Case(build(heads=2, head_dim=32, kv_dtype=kv_dtype), [(queries, 50)])
    case.v[3, 1, 7] = NAN
    out = run(case)[0]
    assert out[:, 1, 7].isnan().all() and out[:, 0].isfinite().all()


def with_offset(attn):
    case = Case(attn, [(64, 64)])
    case.k[:, :, 3] += 400
    case.q[:, :, 3] /= 8
    return case, case.expected()[0]


def error(out, expected):
    return float((out - expected).norm() / expected.norm())


@pytest.mark.parametrize(("kv_dtype", "bound"), [("fp8", 0.05), ("int8", 0.01), ("int4", 0.15)])
def test_a_large_offset_in_the_keys_is_removed_or_warned_of(build, kv_dtype, bound):
    attn = build(heads=2, head_dim=32, kv_dtype=kv_dtype)
    case, expected = with_offset(attn)
    with warnings.catch_warnings(action="error"):
        assert error(run(case, k_sample=case.k[:16])[0], expected) < bound
    case, expected = with_offset(attn)
    with pytest.warns(UserWarning, match="k_sample") as caught:
        assert error(run(case)[0], expected) > 2 * bound
    assert len(caught) == 1


@pytest.mark.filterwarnings("error")
def test_a_warm_up_on_constant_keys_is_no_offset():
    x = torch.ones(64, 1, 32)
    attn = am.build(am.DenseSpec(heads=1, head_dim=32, kv_dtype="int4"))
    assert_close(attn(x, x, x, am.Batch([64], [64], [[0]]), attn.new_cache(1)), x)


@each_kind
def test_neo_and_a_converted_layout(build, kv_dtype):
    fields = {"spec": am.NeoSpec, "heads": 2, "head_dim": 32, "kv_dtype": kv_dtype}
    attn, (q, k, v) = build("NHD", **fields), torch.randn(3, 20, 2, 32)
    cache = attn.new_cache(2, k_sample=k + 1, **{"v_scale": 0.1} if kv_dtype == "fp8" else {})
    batch = am.Batch([20], [20], [[0, 1]], spans=[[(2, 19)]])
    out = attn(q, k, v, batch, cache)
    expected = attend(attn.spec, q, *cache._gather(torch.arange(20)), spans=[(2, 19)])[0]
    assert_close(out, expected)
    assert_close(build("HND", **fields)(q, None, None, batch, cache.to_layout("HND")), expected)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.float8_e4m3fn], ids=str)
@pytest.mark.parametrize("queries", [1, 20])
def test_an_engines_own_fp8_tensors(build, dtype, queries):
    attn, pool = build("HND", heads=2, head_dim=32, kv_dtype="fp8"), torch.zeros(2, 2, 16, 32, 2).to(dtype)
    cache = am.PagedCache(pool[..., 0], pool[..., 1], layout="HND", k_scale=0.5, v_scale=torch.tensor(0.25))
    q, (k, v) = torch.randn(queries, 2, 32), torch.randn(2, 20, 2, 32)
    cache.write(k, v, range(20))
    out = attn(q, None, None, am.Batch([queries], [20], [[0, 1]]), cache)
    assert_close(out, attend(attn.spec, q, as_fp8(2 * k) / 2, as_fp8(4 * v) / 4)[0])


@pytest.mark.parametrize(("kv_dtype", "size"), [("fp8kv_sph", 128), ("INT8KV", 144), ("int4", 80)])
def test_bytes_for_a_head_of_128(kv_dtype, size):
    attn = am.build(am.DenseSpec(heads=1, head_dim=128, kv_dtype=kv_dtype), page_size=1)
    assert attn.new_cache(1).nbytes == 2 * size


@pytest.mark.parametrize(
    ("kv_dtype", "options", "cause"),
    [
        *(("fp8", {"k_scale": bad}, "k_scale must be a number") for bad in (0, -1.0, NAN, 1e999, "1", True)),
        ("fp8", {"v_scale": torch.tensor([1.0, NAN])}, "v_scale must be a number"),
        ("fp8", {"v_scale": torch.ones(3)}, "one for each of 2 KV heads"),
        ("int8", {"k_scale": 1.0}, "finds its own scales"),
        ("auto", {"k_scale": 1.0}, "not quantised"),
        ("auto", {"k_sample": torch.ones(1, 2, 8)}, "not quantised"),
        ("int4", {"k_sample": torch.ones(0, 2, 8)}, "k_sample must have shape"),
        ("int4", {"k_sample": torch.full((1, 2, 8), NAN)}, "NaN"),
    ],
)
def test_bad_calibration(kv_dtype, options, cause):
    with pytest.raises(am.InputError, match=cause):
        am.build(am.DenseSpec(heads=2, head_dim=8, kv_dtype=kv_dtype)).new_cache(1, **options)


def test_a_cache_of_another_type_is_refused():
    attns = [am.build(am.DenseSpec(heads=1, head_dim=32, kv_dtype=kind)) for kind in ["auto", *KINDS]]
    x, batch = torch.ones(1, 1, 32), am.Batch([1], [1], [[0]])
    for attn, other in zip(attns, attns[1:] + attns[:1]):
        with pytest.raises(am.InputError, match="the cache is .* and this attention is"):
            attn(x, x, x, batch, other.new_cache(1))
    packed = attns[2].new_cache(1)
    with pytest.raises(am.InputError, match="only from new_cache"):
        am.PagedCache(packed.k, packed.v, packed.layout)
