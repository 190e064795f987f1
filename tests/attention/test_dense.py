"""What dense attention means, on every backend and instruction set."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from oracle import DTYPES, NAN, Case, assert_close, attend

import attnmux as am

# Prefill, decode, an idle sequence, a later chunk, a first token, and a few speculative tokens.
MIXED = [(41, 41), (1, 150), (0, 7), (75, 190), (1, 1), (3, 66)]
each_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)


@each_dtype
@pytest.mark.parametrize(("layout", "page_size"), [("NHD", 1), ("NHD", 48), ("HND", 5), ("HND", 64)])
def test_mixed_batch(build, dtype, layout, page_size):
    Case(build(layout, page_size, heads=6, kv_heads=2, head_dim=64, dtype=dtype), MIXED).check()


@pytest.mark.parametrize(
    "features",
    [
        {"window": 1},
        {"window": 30},
        {"chunk": 24},
        {"chunk": 50, "window": 20},
        {"softcap": 1.5},
        {"softcap": 1e4},
        {"alibi": True},
        {"sinks": True},
        {"scale": 0.9},
        {"causal": False},
        {"causal": False, "window": 10, "alibi": True},
        {"causal": False, "chunk": 33},
        {"window": 70, "softcap": 4.0, "alibi": True, "sinks": True},
    ],
    ids=str,
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_features(build, features, dtype):
    Case(build(heads=4, kv_heads=2, head_dim=32, dtype=dtype, **features), MIXED).check()


@each_dtype
@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_dim", "value_dim"),
    [(1, 1, 1, 9), (7, 1, 45, 45), (10, 2, 72, 72), (2, 2, 80, 96), (3, 3, 192, 128), (20, 1, 576, 512)],
)
def test_head_shapes(build, dtype, heads, kv_heads, head_dim, value_dim):
    attn = build(heads=heads, kv_heads=kv_heads, head_dim=head_dim, value_dim=value_dim, dtype=dtype)
    Case(attn, [(4, 4), (1, 70), (19, 35)]).check()


@each_dtype
@pytest.mark.parametrize(
    "features", [{}, {"window": 700, "sinks": True}, {"softcap": 3.0, "alibi": True}], ids=str
)
def test_long_sequences_whose_keys_are_split(build, dtype, features):
    attn = build(heads=4, kv_heads=2, head_dim=32, dtype=dtype, **features)
    Case(attn, [(1, 2100), (3, 1026), (20, 1030), (1, 513)]).check()


@st.composite
def cases(draw):
    kv_heads = draw(st.integers(1, 3))
    sometimes = st.sampled_from([False, False, True])
    fields = {
        "heads": kv_heads * draw(st.integers(1, 9)),
        "kv_heads": kv_heads,
        "head_dim": draw(st.integers(1, 100) | st.sampled_from([32, 64, 128])),
        "value_dim": draw(st.none() | st.integers(8, 100)),
        "causal": not draw(sometimes),
        "window": draw(st.none() | st.integers(1, 200)),
        "chunk": draw(st.integers(1, 200)) if draw(sometimes) else None,
        "softcap": draw(st.floats(0.5, 50)) if draw(sometimes) else None,
        "alibi": draw(sometimes),
        "sinks": draw(sometimes),
        "dtype": draw(st.sampled_from(DTYPES)),
        "layout": draw(st.sampled_from(["NHD", "HND"])),
        "page_size": draw(st.integers(1, 80)),
    }
    # With very few channels a token's output can cancel to nearly nothing, and has no relative error.
    fields["value_dim"] = fields["value_dim"] or max(fields["head_dim"], 8)
    query_lens = st.integers(0, 4) | st.integers(0, 90)
    pairs = draw(
        st.lists(st.tuples(query_lens, st.integers(0, 140) | st.integers(0, 1200)), min_size=1, max_size=4)
    )
    paged = not draw(sometimes)
    return fields, [(m, m + n if paged else n) for m, n in pairs], paged, draw(st.integers(0, 1 << 30))


@settings(max_examples=100)
@given(cases())
def test_any_case_matches_the_definition(build, case):
    fields, lens, paged, seed = case
    torch.manual_seed(seed)
    Case(build(**fields), lens).check(paged)


@pytest.mark.parametrize("backend", ["prefill=sdpa,decode=cpu", "prefill=cpu,decode=reference"])
@pytest.mark.parametrize("paged", [True, False])
def test_phases_on_different_backends_keep_the_input_order(backend, paged):
    attn = am.build(am.DenseSpec(heads=4, kv_heads=2, head_dim=32, window=50), backend=backend, strict=True)
    Case(attn, MIXED).check(paged)


@pytest.mark.parametrize(
    ("query_len", "kv_len", "features", "means"),
    [
        (3, 7, {}, [2, 2.5, 3]),
        (4, 2, {}, [0, 0, 0, 0.5]),
        (1, 9, {"window": 3}, [7]),
        (4, 4, {"causal": False, "window": 2}, [0.5, 1, 2, 2.5]),
        (5, 6, {"chunk": 4}, [0.5, 1, 1.5, 4, 4.5]),
    ],
)
def test_which_keys_a_query_sees(build, query_len, kv_len, features, means):
    """Zero queries weigh keys alike, and value j is j."""
    v = torch.arange(float(kv_len))[:, None, None].expand(-1, 1, 8)
    attn = build(heads=1, head_dim=8, **features)
    out = attn(torch.zeros(query_len, 1, 8), torch.randn(kv_len, 1, 8), v, am.Batch([query_len], [kv_len]))
    assert out[:, 0, 0].tolist() == pytest.approx(means, abs=1e-5)


@pytest.mark.parametrize("query_len", [1, 40])
def test_a_row_that_sees_nothing(build, query_len):
    q, none, batch = torch.randn(query_len, 2, 8), torch.empty(0, 2, 8), am.Batch([query_len], [0])
    out, lse = build(heads=2, head_dim=8)(q, none, none, batch, return_lse=True)
    assert (out == 0).all() and lse.isneginf().all()
    sinks = torch.tensor([1.5, -math.inf])
    out, lse = build(heads=2, head_dim=8, sinks=True)(q, none, none, batch, sinks=sinks, return_lse=True)
    assert (out == 0).all() and (lse == sinks).all()


@pytest.mark.parametrize("lens", [[], [0, 0]])
def test_a_batch_without_tokens(build, lens):
    attn, none = build(heads=2, head_dim=8), torch.empty(0, 2, 8)
    assert attn(none, none, none, am.Batch(lens)).shape == (0, 2, 8)
    out, lse = attn(
        none, none, none, am.Batch(lens, lens, [[] for _ in lens]), attn.new_cache(1), return_lse=True
    )
    assert (out.shape, lse.shape) == ((0, 2, 8), (0, 2))


@each_dtype
@pytest.mark.parametrize("lens", [(2, 9), (40, 40), (2, 1200)])
@pytest.mark.parametrize("features", [{}, {"softcap": 2.0, "sinks": True}], ids=str)
def test_nan_in_a_query_shows_in_its_row_alone(build, dtype, lens, features):
    case = Case(build(heads=2, kv_heads=1, head_dim=16, dtype=dtype, **features), [lens])
    case.q[1, 0, 3] = NAN
    out = case.without_cache()
    assert out[1, 0].isnan().all() and out.isnan().sum() == 16


@pytest.mark.parametrize("query_len", [1, 40])
@pytest.mark.parametrize("level", [-3e4, 3e4, -1e12])
def test_scores_far_from_zero(build, query_len, level):
    k, v = torch.full((70, 1, 16), level), torch.randn(70, 1, 16)
    k[5] += abs(level) / 16
    out = build(heads=1, head_dim=16)(torch.ones(query_len, 1, 16), k, v, am.Batch([query_len], [70]))
    assert_close(out, v[5].double().expand(query_len, 1, 16))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("query_len", [1, 20])
def test_sums_are_wider_than_the_inputs(build, dtype, query_len):
    q, k = torch.zeros(query_len, 1, 16, dtype=dtype), torch.randn(70_000, 1, 16).to(dtype)
    out = build(heads=1, head_dim=16, dtype=dtype)(
        q, k, torch.full_like(k, 96), am.Batch([query_len], [70_000])
    )
    assert (out == 96).all()


@each_dtype
@pytest.mark.parametrize("paged", [True, False])
def test_tensors_of_any_stride(build, dtype, paged):
    case = Case(build(heads=4, kv_heads=2, head_dim=32, dtype=dtype), [(1, 70), (30, 33)])
    case.q = case.q.repeat_interleave(2, -1)[..., ::2]
    case.k = case.k.permute(2, 1, 0).contiguous().permute(2, 1, 0)
    case.v = case.v[:, :1].expand(-1, 2, -1)
    out = torch.empty(32, 4, 31, dtype=dtype).permute(2, 1, 0)
    assert (case.with_cache if paged else case.without_cache)(out=out) is out
    assert_close(out, case.expected()[0])


@pytest.mark.parametrize("reused", ["q", "k", "v"])
def test_out_may_be_an_input(build, reused):
    case = Case(build(heads=1, head_dim=128), [(700, 700)])
    expected = case.expected()[0]
    assert_close(case.without_cache(out=getattr(case, reused)), expected)


@pytest.mark.parametrize("backend", ["cpu", "sdpa", "prefill=sdpa,decode=cpu", "prefill=cpu,decode=sdpa"])
def test_all_writes_land_before_any_read(backend):
    """The first sequence decodes after a prefix that the second one writes in the same call."""
    attn = am.build(am.DenseSpec(heads=2, head_dim=16), backend=backend, page_size=8, strict=True)
    q, k, v = torch.randn(3, 17, 2, 16)
    cache = attn.new_cache(3)
    cache.v.fill_(NAN)
    out = attn(*(x.roll(1, 0) for x in (q, k, v)), am.Batch([1, 16], [17, 16], [[1, 2, 0], [1, 2]]), cache)
    assert_close(out.roll(-1, 0), attend(attn.spec, q, k, v)[0])


def test_reading_a_cache_with_more_queries_than_keys(build):
    attn = build(heads=2, head_dim=16, causal=False)
    q, (k, v), cache = torch.randn(30, 2, 16), torch.randn(2, 5, 2, 16), attn.new_cache(2)
    cache.write(k, v, range(16, 21))
    assert_close(attn(q, None, None, am.Batch([30], [5], [[1]]), cache), attend(attn.spec, q, k, v)[0])


def test_one_batch_serves_attentions_with_different_masks(build):
    q, k, v = torch.randn(3, 20, 2, 16)
    batch = am.Batch([20])
    for attn in (build(heads=2, head_dim=16), build(heads=2, head_dim=16, window=4)):
        assert_close(attn(q, k, v, batch), attend(attn.spec, q, k, v)[0])


def test_sinks_are_read_anew_in_each_call(build):
    case = Case(build(heads=2, head_dim=16, sinks=True), [(5, 5)])
    case.extra["sinks"] = sinks = torch.zeros(2, 3, dtype=torch.bfloat16)[:, 0]
    batch = am.Batch([5])
    for _ in range(2):
        sinks += torch.tensor([1, 2])
        assert_close(case.attn(case.q, case.k, case.v, batch, sinks=sinks), case.expected()[0])


def test_autocast_does_not_lower_the_precision(build):
    with torch.autocast("cpu", torch.bfloat16):
        Case(build(heads=2, head_dim=16), MIXED).check()


def test_merge_gives_attention_over_both_parts(build):
    plain, with_sinks = (build(heads=3, head_dim=16, causal=False, sinks=sinks) for sinks in (False, True))
    case = Case(with_sinks, [(4, 50)])
    q, k, v = case.q, case.k, case.v
    first = with_sinks(q, k[:20], v[:20], am.Batch([4], [20]), return_lse=True, **case.extra)
    second = plain(q, k[20:], v[20:], am.Batch([4], [30]), return_lse=True)
    out, lse = am.merge(*first, *second)
    assert_close(out, case.expected()[0])
    torch.testing.assert_close(lse, case.expected()[1].float())


def test_merge_with_empty_parts_and_huge_scores():
    ones, nothing = torch.ones(1, 1, 4), (torch.zeros(1, 1, 4), torch.full((1, 1), -math.inf))
    for part, (out, lse) in [(nothing, nothing), ((ones, torch.zeros(1, 1)),) * 2]:
        assert all(map(torch.equal, am.merge(*part, *nothing), (out, lse)))
    huge = torch.full((1, 1), 1e9)
    assert torch.equal(am.merge(ones, huge, 3 * ones, huge)[0], 2 * ones)
