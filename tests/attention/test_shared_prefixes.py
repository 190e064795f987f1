"""`share_prefixes=True` finds the pages that sequences hold in common, and changes no answer."""

import dataclasses

import faulty
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from masked import Masked, random_bias, random_tree
from oracle import DTYPES, assert_close

import attnmux as am
from attnmux.plan import Mode, Queries
from attnmux.plan.builders import RangeBuilder
from attnmux.plan.sharing import with_shared_keys

SPEC = am.DenseSpec(heads=4, kv_heads=2, head_dim=32)


def sharing(attn):
    options = {"backend": attn.selection.decode.backend, "page_size": attn.page_size, "layout": attn.layout}
    return am.build(attn.spec, share_prefixes=True, strict=True, **options)


def runs(table, kv_lens, query_lens=None, page_size=64, window=None):
    """{(begin, end): sequences} of what a plan shares."""
    batch = am.Batch(query_lens or [1] * len(table), kv_lens, table)
    plan = RangeBuilder(Mode.READ, page_size, window=window).on_host(Queries(batch)).plan
    shared, groups = with_shared_keys(plan).shared_keys, {}
    for sequence, begin, end, group in [] if shared is None else shared.tolist():
        groups.setdefault((begin, end, group), []).append(sequence)
    return sorted((begin, end, sequences) for (begin, end, _), sequences in groups.items())


def test_nested_prefixes_are_found():
    table = [[0, 1, 2, 10], [5, 6, 11], [0, 1, 2, 12], [0, 13], [5, 6, 14], [15], [0, 1, 16]]
    found = runs(table, [64 * len(row) - 9 for row in table])
    assert found == [(0, 64, [0, 2, 3, 6]), (0, 128, [1, 4]), (64, 128, [0, 2, 6]), (128, 192, [0, 2])]


def test_a_window_shares_only_what_it_sees():
    table = [[-1, 1, 2, 3, 7], [99, 1, 2, 3, 8], [-1, -1, -1, 3, 4, 5, 9]]
    assert runs(table, [260, 270, 400], window=190) == [(64, 192, [0, 1]), (192, 256, [0, 1, 2])]


def test_new_keys_long_prompts_and_pages_in_other_columns_are_not_shared():
    assert runs([[0, 1], [0, 1]], [128, 128]) == [(0, 64, [0, 1])]
    assert runs([[0, 1], [0, 2]], [128, 128], [1, 60]) == []
    assert runs([[0, 1, 2], [1, 0, 3]], [130, 130]) == []
    rows = [list(range(200)), [*range(100), 500, *range(101, 200)]]
    assert runs(rows, [200, 200], page_size=1) == [(0, 64, [0, 1]), (128, 192, [0, 1])]


@st.composite
def cases(draw):
    sometimes = st.sampled_from([False, False, True])
    fields = {
        "heads": 2 * draw(st.integers(1, 5)),
        "kv_heads": 2,
        "head_dim": 16,
        "causal": not draw(sometimes),
        "window": draw(st.integers(100, 900)) if draw(sometimes) else None,
        "softcap": 3.0 if draw(sometimes) else None,
        "alibi": draw(sometimes),
        "sinks": draw(sometimes),
        "dtype": draw(st.sampled_from(DTYPES)),
        "layout": draw(st.sampled_from(["NHD", "HND"])),
        "page_size": draw(st.sampled_from([1, 7, 16, 64, 100])),
    }
    base = draw(st.sampled_from([130, 400, 1300]))
    pairs = draw(st.lists(st.tuples(st.integers(1, 4), st.integers(0, 150)), min_size=2, max_size=7))
    return fields, [(m, m + base + n) for m, n in pairs], draw(st.integers(0, 1 << 30))


@settings(max_examples=15)
@given(cases())
def test_any_forks_match_the_definition(build, case):
    fields, lens, seed = case
    torch.manual_seed(seed)
    parents = [random_tree(m) if seed % 2 else None for m, _ in lens]
    prefixes = [int(torch.randint(n // 2, 2 * n, ())) for _, n in lens]
    Masked(sharing(build(**fields)), lens, parents, prefixes=prefixes).check()


@pytest.mark.parametrize("kv_dtype", ["fp8", "int8", "int4"])
def test_a_quantised_cache_is_shared(build, kv_dtype):
    attn = sharing(build(**dataclasses.asdict(SPEC) | {"kv_dtype": kv_dtype}))
    Masked(attn, [(1, 200), (40, 190), (2, 150), (1, 9)], prefixes=[0, 128, 128, 0]).check()


def test_a_bias_is_shared_on_the_cpu_and_elsewhere_warns_once(build):
    attn, lens = sharing(build(**dataclasses.asdict(SPEC) | {"bias": True})), [(3, 300)] * 6
    case = Masked(attn, lens, bias=random_bias((6, 4, 3, 300), torch.float32), prefixes=[256] * 6)
    if attn.selection.decode.backend != "cpu":
        with pytest.warns(am.FallbackWarning, match="share_prefixes saves nothing"):
            case.run()
    case.check()


def test_mla_is_shared(build):
    plain = build(spec=am.MLASpec, heads=2, latent_dim=32, rope_dim=8, nope_dim=4, value_dim=8, scale=0.2)
    cache, up, q = plain.new_cache(30), torch.randn(24, 32) / 6, torch.randn(44, 2, 12)
    cache.write(torch.randn(480, 40), range(480))
    table = [[*range(12), 20], [21, 22, 23], [*range(12), 24], [*range(8), 25]]
    batch = am.Batch([1, 40, 2, 1], [200, 40, 199, 130], table)
    expected = plain(q, None, batch, cache, up_proj=up).double()
    assert_close(sharing(plain)(q, None, batch, cache, up_proj=up), expected)


def test_shared_keys_are_read_once(monkeypatch):
    attn, read, gather = am.build(SPEC, backend="reference", share_prefixes=True), [], am.DenseCall.gather
    monkeypatch.setattr(am.DenseCall, "gather", lambda call, at: read.append(len(at)) or gather(call, at))
    Masked(attn, [(1, 260)] * 8, prefixes=[256] * 8).run()
    assert sum(read) == 256 + 8 * 4


def test_a_backend_without_key_ranges_gives_way_only_for_batches_that_share():
    faulty.add("plain", "faulty:Right", ["dense"], features=[])
    attn = am.build(SPEC, backend="plain", share_prefixes=True, validate=False)
    Masked(attn, [(1, 260)] * 2).check()
    with pytest.warns(am.FallbackWarning, match="'plain' does not support key_ranges"):
        Masked(attn, [(1, 260)] * 2, prefixes=[256] * 2).check()


def test_a_family_without_shared_pages_refuses_the_option():
    with pytest.raises(am.InputError, match="share_prefixes is for"):
        am.build(am.VisionSpec(heads=1, head_dim=8), share_prefixes=True)
