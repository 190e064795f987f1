"""The neo and vision families."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from oracle import DTYPES, Case, assert_close, attend, newest, shuffled_pages

import attnmux as am


@st.composite
def prompts_with_images(draw):
    """(query_len, kv_len, spans). The step may begin inside an image, and a later image may be listed."""
    kv_len = draw(st.integers(1, 150))
    edges = sorted(draw(st.lists(st.integers(0, kv_len), max_size=6)))
    spans = [(a, b) for a, b in zip(edges[::2], edges[1::2]) if a < b]
    later = [(kv_len, kv_len + 5)] if draw(st.booleans()) else []
    return draw(st.integers(0, kv_len)), kv_len, draw(st.permutations(spans + later))


@settings(max_examples=30)
@given(
    st.lists(prompts_with_images(), min_size=1, max_size=3),
    st.sampled_from(DTYPES),
    st.sampled_from([{}, {"window": 9}, {"chunk": 20}, {"window": 70, "softcap": 3.0}]),
    st.sampled_from([1, 16]),
)
def test_neo_matches_the_definition(build, sequences, dtype, features, page_size):
    torch.manual_seed(0)
    attn = build(None, page_size, am.NeoSpec, heads=4, kv_heads=2, head_dim=24, dtype=dtype, **features)
    query_lens, kv_lens, spans = map(list, zip(*sequences))
    q = torch.randn(sum(query_lens), 4, 24).to(dtype)
    k, v = torch.randn(2, sum(kv_lens), 2, 24).to(dtype)
    table, pages, locations = shuffled_pages(kv_lens, page_size)
    cache, batch = attn.new_cache(pages), am.Batch(query_lens, kv_lens, table, spans=spans)
    past = [
        x if j < n - m else -1 for m, n, row in zip(query_lens, kv_lens, locations) for j, x in enumerate(row)
    ]
    cache.write(k, v, past)
    parts = zip(q.split(query_lens), k.split(kv_lens), v.split(kv_lens), spans)
    expected = torch.cat([attend(attn.spec, *qkv, spans=images)[0] for *qkv, images in parts])
    assert_close(attn(q, *(newest(x.split(kv_lens), query_lens) for x in (k, v)), batch, cache), expected)
    assert_close(attn(q, k, v, batch), expected)


@pytest.mark.parametrize(
    ("spec", "window", "means"),
    [
        (am.NeoSpec, None, [0, 2, 2, 2, 2, 2.5]),
        (am.NeoSpec, 2, [0, 2, 2.5, 3, 3.5, 4.5]),
        (am.DenseSpec, None, [0, 0.5, 1, 1.5, 2, 2.5]),
    ],
)
def test_a_window_limits_only_the_past_and_dense_layers_ignore_spans(build, spec, window, means):
    """Zero queries weigh keys alike, and value j is j."""
    attn, v = (
        build(spec=spec, heads=1, head_dim=4, window=window),
        torch.arange(6.0).view(6, 1, 1).repeat(1, 1, 4),
    )
    out = attn(0 * v, v, v, am.Batch([6], spans=torch.tensor([[[1, 5]]])))
    torch.testing.assert_close(out[:, 0, 0], torch.tensor(means))


@pytest.mark.parametrize(
    ("spans", "cause"),
    [
        ([[(3, 11)]], "kv_len 10 cuts through"),
        ([[(4, 4)]], "start < end"),
        ([[(-1, 4)]], "0 <= start"),
        ([[(5, 8), (1, 6)]], "overlap"),
        ([[(1, 2, 3)]], "pairs"),
        ([[(1.0, 2.0)]], "integers"),
        ([(1, 2)], "2 dimension"),
        ([[], []], "spans has 2"),
        (3, "row for each"),
    ],
)
def test_bad_spans(spans, cause):
    with pytest.raises(am.InputError, match=cause):
        am.Batch([10], spans=spans)


def test_neo_is_always_causal():
    with pytest.raises(am.InputError, match="always causal"):
        am.NeoSpec(heads=1, head_dim=8, causal=False)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("head_dim", "kv_heads"), [(72, 4), (80, 2), (13, 4)])
def test_vision_matches_the_definition(build, dtype, head_dim, kv_heads):
    attn = build(spec=am.VisionSpec, heads=4, kv_heads=kv_heads, head_dim=head_dim, dtype=dtype)
    Case(attn, [(197, 197), (0, 0), (1, 1), (16, 16), (2, 70)]).check(paged=False)
