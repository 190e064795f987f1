"""The triton backend's dense, neo, vision and MLA attention."""

import os
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from oracle import NAN, Case, assert_close, attend
from test_dense import cases

import attnmux as am
from attnmux.backends import registry
from attnmux.backends.triton import gpus, load
from attnmux.backends.triton.base import TritonBackend
from attnmux.batch import with_key_ranges
from attnmux.specs import Spec
from attnmux.specs.softmax import GroupedSpec
from attnmux.testing.runner import CaseRunner
from attnmux.testing.suite import cases_for, title_of

FAMILIES = ("dense", "neo", "vision", "mla")


def suite():
    """Gives one conformance case for each family and type, with one KV head and no long batches.

    `TRITON_INTERPRET=1 attnmux check --backend triton` runs all of the suite.
    """
    (entry,) = registry.named("triton")
    chosen = {}
    for case in cases_for(replace(entry, families=FAMILIES), "cpu"):
        spec, stage = case.spec, case.stage
        in_each_stage = spec.dtype == "float32" and spec.family in ("dense", "mla")
        if in_each_stage or (stage == "mixed" and (spec.kv_dtype == "auto" or spec.family != "neo")):
            spec = spec if spec.family == "mla" else replace(spec, heads=2, kv_heads=1)
            # The last case of a kind has the most features, so it replaces the others.
            chosen[spec.family, spec.dtype, spec.kv_dtype, stage] = replace(case, spec=spec, thorough=False)
    return list(chosen.values())


with mock.patch.dict(os.environ, TRITON_INTERPRET="1"):
    CASES = suite()


@pytest.mark.parametrize("case", CASES, ids=title_of)
def test_conformance(case):
    CaseRunner("attnmux.backends.triton:load", torch.device("cpu"), case).run()


@settings(max_examples=20)
@given(cases())
def test_any_case_matches_the_definition(build, case):
    fields, lens, paged, seed = case
    torch.manual_seed(seed)
    fields["dtype"] = torch.float16 if fields["dtype"] is torch.bfloat16 else fields["dtype"]
    Case(build(**fields), lens[:2]).check(paged)


@pytest.mark.parametrize(
    ("generation", "page_size", "lens", "fields"),
    [
        ("sm90", 64, [(50, 530), (1, 3)], {"heads": 3, "head_dim": 80, "window": 400, "sinks": True}),
        ("sm80", 16, [(1, 2300)], {"heads": 3, "head_dim": 8, "value_dim": 40, "softcap": 1e4}),
        ("gfx942", 128, [(1, 270)], {"heads": 20, "head_dim": 192, "value_dim": 160, "alibi": True}),
    ],
)
def test_the_blocks_and_splits_of_a_real_gpu(build, monkeypatch, generation, page_size, lens, fields):
    monkeypatch.setattr(gpus, "gpu_of", lambda device: gpus.GPUS[generation])
    case = Case(build(page_size=page_size, kv_heads=1, dtype="float16", **fields), lens)
    (out, lse), (expected, expected_lse) = case.with_cache(return_lse=True), case.expected()
    assert_close(out, expected)
    torch.testing.assert_close(lse.double(), expected_lse, atol=1e-4, rtol=0)


@pytest.mark.parametrize("kv_dtype", ["fp8", "int8", "int4"])
def test_scales_and_offsets_of_each_head(build, kv_dtype):
    softcap = 9.0 if kv_dtype == "int8" else None
    attn = build(heads=4, kv_heads=2, head_dim=40, kv_dtype=kv_dtype, softcap=softcap, sinks=True)
    q, (k, v), sinks = torch.randn(2, 4, 40), torch.randn(2, 32, 2, 40), torch.randn(4)
    k += torch.randn(2, 40)
    scales = {"k_scale": [0.1, 3], "v_scale": [2, 0.03]} if kv_dtype == "fp8" else {}
    cache = attn.new_cache(2, k_sample=k, **scales)
    cache.write(k, v, range(32))
    out, lse = attn(q, None, None, am.Batch([2], [32], [[0, 1]]), cache, sinks=sinks, return_lse=True)
    expected, expected_lse = attend(attn.spec, q, *cache._gather(torch.arange(32)), sinks)
    assert_close(out, expected)
    torch.testing.assert_close(lse.double(), expected_lse, atol=1e-4, rtol=0)


@pytest.mark.parametrize("kind", [Spec, GroupedSpec])
def test_an_unknown_kind_of_spec_is_refused(kind):
    with pytest.raises(am.InputError, match="spec must be one of .*; got Unknown"):
        load(type("Unknown", (kind,), {})(), torch.device("cpu"))


def test_keys_between_the_ranges_of_a_tile_may_hold_nan(build):
    attn, (q, k, v) = build(heads=1, head_dim=16, causal=False), torch.randn(3, 150, 1, 16)
    lo, hi = np.array([140, 0, 3]), np.array([150, 0, 9])
    k[:3] = v[:3] = k[9:140] = v[9:140] = NAN
    out = attn(q[:3], k, v, with_key_ranges(am.Batch([3], [150]), lo, hi))
    rows = [attend(attn.spec, q[i : i + 1], k[a:b], v[a:b])[0] for i, (a, b) in enumerate(zip(lo, hi))]
    assert_close(out, torch.cat(rows))


def test_nan_in_a_query_survives_a_merge_and_stays_in_its_row(build):
    q, k, v = torch.randn(3, 260, 1, 16)
    q[1] = NAN
    out = build(heads=1, head_dim=16)(q[:3], k, v, am.Batch([3], [260]))
    assert out.isnan().all(2)[:, 0].tolist() == out.isnan().any(2)[:, 0].tolist() == [False, True, False]


def test_offsets_beyond_32_bits(build):
    """Only the pages that are touched take memory."""
    attn = build("NHD", heads=1, head_dim=16, dtype="float16")
    try:
        room = torch.empty((1 << 31) + 4096, dtype=torch.float16)
    except RuntimeError as error:
        pytest.skip(f"cannot reserve the addresses: {error}")
    pages = [room.as_strided((3, 16, 1, 16), (1 << 30, 16, 16, 1), start) for start in (0, 256)]
    q, k, v, out = (room.as_strided((3, 1, 16), (1 << 30, 16, 1), 1024 + 16 * i).normal_() for i in range(4))
    expected, _ = attend(attn.spec, q, k, v)
    assert_close(attn(q, k, v, am.Batch([3], [3], [[2]]), am.PagedCache(*pages, "NHD")), expected)
    assert torch.equal(pages[1][2, :3], v)
    assert_close(attn(q, k, v, am.Batch([3])), expected)
    assert_close(attn(q.clone(), k.clone(), v.clone(), am.Batch([3]), out=out), expected)


def test_recorded_launches_follow_the_engines_tensors(build):
    """Grids and addresses stay fixed, as in a CUDA graph, while keys come to be split and pages go bad."""
    attn, reference = build(heads=2, kv_heads=1, head_dim=16), am.DenseSpec(heads=2, kv_heads=1, head_dim=16)
    pool = torch.full((2, 42, 16, 1, 16), NAN)
    pool[:, 1:41].normal_()
    cache = am.PagedCache(*pool[:, 1:41].transpose(2, 3), "HND")
    kv_lens, table, q = torch.tensor([0, 0]), torch.arange(40).view(2, 20), torch.randn(2, 2, 16)
    batch = am.Batch.on_device(torch.arange(3), kv_lens, table, max_query_len=1, max_kv_len=320)
    launches, launch = [], TritonBackend.launch
    with mock.patch.object(TritonBackend, "launch", lambda *x, **y: launches.append((x, y))):
        out = attn(q, None, None, batch, cache)
    launches = [x for x in launches if x[0][1].__name__ in ("attend_kernel", "merge_splits_kernel")]
    for lens, bad in [([300, 5], False), ([70, 260], True)]:
        kv_lens.copy_(torch.tensor(lens))
        table[0, :2] = torch.tensor([-1, 40] if bad else [0, 1])
        attn.plan(batch)
        for arguments, named in launches:
            launch(*arguments, **named)
        assert out.isfinite().all()
        for i in range(bad, 2):
            k, v = pool[:, 1 + 20 * i :].flatten(1, 2)[:, : lens[i]]
            assert_close(out[i : i + 1], attend(reference, q[i : i + 1], k, v)[0])


@settings(max_examples=20)
@given(st.integers(1, 3000), st.integers(0, 50_000), st.integers(1, 40), st.sampled_from([1, 4]))
def test_no_length_is_a_constant_of_a_kernel(build, tokens, past, sequences, kv_heads):
    """Triton also compiles anew for an integer that is 1 or a multiple of 16, unless told not to."""
    attn, seen = build(heads=4, kv_heads=kv_heads, head_dim=16, page_size=64), []

    def constants(self, kernel, grid, *arguments, **named):
        varying = kernel.kwargs["do_not_specialize"]
        given = [x for name, x in zip(kernel.arg_names, arguments) if name not in varying]
        flat = [y for x in given for y in (x if isinstance(x, tuple) else [x])]
        seen[-1].add(repr([x.dtype if torch.is_tensor(x) else x for x in flat] + [named]))

    for lens in ([(200, 9000), (1, 9000)], [(tokens, past)] + [(1, past)] * sequences):
        seen.append(set())
        table = [[0] * (1 + (m + n) // 64) for m, n in lens]
        batch = am.Batch([m for m, _ in lens], [m + n for m, n in lens], table)
        with mock.patch.object(TritonBackend, "launch", constants):
            attn(torch.empty(batch._tokens, 4, 16), None, None, batch, attn.new_cache(1))
        if len(seen) == 1:  # Prefill's tiles are split only where there are few of them.
            with mock.patch.object(TritonBackend, "launch", constants):
                batch = am.Batch([40], [9000], [[0] * 141])
                attn(torch.empty(40, 4, 16), None, None, batch, attn.new_cache(1))
    assert seen[1] <= seen[0]
