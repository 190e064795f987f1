"""The sparse family's kernels, against the float64 definitions of test_sparse.py and test_indexer.py."""

import os
from dataclasses import replace
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from oracle import NAN, assert_close, strided
from quantisation import as_scaled_rows
from test_indexer import Keys
from test_sparse import V4, V32, Chosen

import attnmux as am
from attnmux.backends import registry
from attnmux.backends.triton import load
from attnmux.backends.triton.base import TritonBackend
from attnmux.backends.triton.sparse import backend as sparse
from attnmux.testing.attentions import attention_on
from attnmux.testing.problems import problem_for
from attnmux.testing.runner import CaseRunner
from attnmux.testing.scenarios import Scenario
from attnmux.testing.suite import cases_for, title_of

DTYPES = [torch.float32, torch.float16]
SMALL = {"spec": am.SparseSpec, "heads": 2, "head_dim": 8, "value_dim": 8, "scale": 1, "topk": 4}


def is_quick(case):
    """Long prompts take a program for each token, which is slow here. `attnmux check` runs them all."""
    spec, is_quantised = case.spec, case.spec.kv_dtype == "fp8"
    if isinstance(spec, am.IndexerSpec):
        return case.stage == ("decode" if is_quantised else "mixed")
    if spec.head_dim == 64:
        return case.stage == "decode" and spec.ratio is not None
    return case.stage == "mixed" and (is_quantised or spec.dtype == ("float16" if spec.ratio else "float32"))


with mock.patch.dict(os.environ, TRITON_INTERPRET="1"):
    SUITE = cases_for(replace(registry.find("triton", "sparse"), families=("sparse",)), "cpu")


@pytest.mark.parametrize("case", [x for x in SUITE if x.page_size == 64 and is_quick(x)], ids=title_of)
def test_conformance(case):
    CaseRunner("attnmux.backends.triton:load", torch.device("cpu"), replace(case, thorough=False)).run()


@settings(max_examples=20, phases=["generate"])
@given(
    st.fixed_dictionaries(
        {
            "heads": st.sampled_from([1, 3, 16, 75]),
            "head_dim": st.sampled_from([32, 41, 200]),
            "value_dim": st.sampled_from([19, 32]),
            "topk": st.sampled_from([1, 20, 300]),
            "window": st.sampled_from([None, 70]),
            "ratio": st.sampled_from([None, 2]),
            "sinks": st.booleans(),
            "dtype": st.sampled_from(DTYPES),
            "page_size": st.sampled_from([1, 5, 64]),
        }
    ),
    st.lists(st.tuples(st.sampled_from([0, 1, 2]), st.sampled_from([0, 7, 600])), max_size=1),
    st.booleans(),
    st.booleans(),
    st.sampled_from([torch.clone, strided]),
)
def test_any_case_matches_the_definition(build, fields, lens, indexed, paged, view):
    torch.manual_seed(0)
    attn = build(spec=am.SparseSpec, scale=0.2, **fields)
    indexed &= bool(fields["ratio"] or not fields["window"])
    Chosen(attn, [(new, new + past) for new, past in [*lens, (1, 0)]], indexed).check(paged=paged, view=view)


@pytest.mark.parametrize(("dtype", "kv_dtype"), [("float16", "auto"), ("float16", "fp8"), ("float32", "fp8")])
@pytest.mark.parametrize(
    ("fields", "group"),
    [(V32 | {"heads": 3}, 128), (V4 | {"heads": 20, "window": 6, "ratio": 2, "sinks": True}, 64)],
    ids=["v32", "v4"],
)
def test_deepseeks_sizes_with_split_keys(build, dtype, kv_dtype, fields, group):
    attn = build(**fields, topk=256, dtype=dtype, kv_dtype=kv_dtype, page_size=64)
    case = Chosen(attn, [(2, 520)])
    # Rows repeat, since the definition quantises each one in Python.
    case.kv, case.entries = ([x[0][torch.arange(len(x[0])) % 13]] for x in (case.kv, case.entries))

    def stored(rows):
        return (
            rows if kv_dtype == "auto" else as_scaled_rows(rows[:13], group, 64)[torch.arange(len(rows)) % 13]
        )

    case.check(stored)


def test_no_indices_at_all_are_not_all_indices(build):
    case = Chosen(build(**SMALL), [(2, 3)])
    case.indices = case.indices[:, :0]
    out, lse = case.run()
    assert not out.any() and lse.isneginf().all()


def test_a_row_that_a_query_did_not_choose_never_reaches_it(build):
    case = Chosen(build(**SMALL), [(6, 6)])
    case.kv[0][2] = NAN
    assert case.run()[0].isnan().flatten(1).any(1).tolist() == (case.indices == 2).any(1).tolist()


def test_unchecked_indices_and_pages_out_of_bounds_are_skipped(build):
    attn, q, kv = build(**SMALL | {"topk": 8}, page_size=2), torch.randn(1, 2, 8), torch.randn(8, 8)
    cache, table = am.LatentCache(kv.view(4, 2, 8)), torch.tensor([[3, 4, -2, 0, 1]])
    batch = am.Batch.on_device(torch.arange(2), torch.tensor([7]), table, max_query_len=1, max_kv_len=10)
    indices = torch.tensor([[1, 2, 5, 7, -9, (1 << 32) + 1, (1 << 31) - 1, 6]])
    rows = kv[[7, 0]].double()
    assert_close(attn(q, None, batch, cache, indices=indices), (q.double() @ rows.T).softmax(-1) @ rows)


def test_rows_past_two_to_the_31_elements(build):
    attn, indexer = (
        build(**SMALL, page_size=2),
        build(spec=am.IndexerSpec, heads=2, head_dim=8, topk=1, page_size=2),
    )
    far = (1 << 30) + 16  # Untouched memory costs nothing.
    cache = am.LatentCache(torch.empty(2 * far + 16, dtype=torch.float32).as_strided((3, 2, 8), (far, 8, 1)))
    q, kv, batch = torch.ones(1, 2, 8), torch.eye(8)[:2] * torch.tensor([[1], [2]]), am.Batch([1], [2], [[2]])
    cache.write(kv, [4, 5])
    indices = indexer(q, None, q[..., 0], batch, cache)
    assert indices.tolist() == [[1]] and (attn(q, None, batch, cache, indices=indices) == kv[1]).all()


@settings(max_examples=10, phases=["generate"])
@given(
    st.fixed_dictionaries(
        {
            "heads": st.sampled_from([1, 7, 64]),
            "head_dim": st.sampled_from([9, 32, 72]),
            "topk": st.sampled_from([1, 6, 100]),
            "ratio": st.sampled_from([1, 4]),
            "dtype": st.sampled_from(DTYPES),
            "page_size": st.sampled_from([1, 5, 64]),
        }
    ),
    st.lists(st.tuples(st.sampled_from([0, 1, 9]), st.sampled_from([0, 98, 508])), min_size=1, max_size=2),
    st.booleans(),
    st.sampled_from([torch.clone, strided]),
)
def test_any_case_of_the_indexer_matches_the_definition(build, fields, lens, paged, view):
    torch.manual_seed(0)
    case = Keys(build(spec=am.IndexerSpec, **fields), [(new, new + past) for new, past in lens])
    case.check(paged=paged, view=view)


def test_three_rounds_with_one_tile_at_a_time_choose_as_the_reference_does(build, monkeypatch):
    """Small integers make every score exact, and most of them ties."""
    monkeypatch.setattr(sparse, "_MAX_SCORES", 1)
    case = Keys(build(spec=am.IndexerSpec, heads=600, head_dim=4, topk=128), [(2, 2200), (1, 513), (1, 40)])
    case.q, case.weights, case.k = case.q.round(), case.weights.round(), [k.round() for k in case.k]
    found = case.run(paged=False)
    case.indexer = am.build(case.indexer.spec, backend="reference")
    assert torch.equal(found, case.run(paged=False))


def test_ties_go_to_the_earlier_key_and_nan_is_always_chosen(build):
    case = Keys(build(spec=am.IndexerSpec, heads=1, head_dim=4, topk=3), [(2, 80)])
    case.q, case.weights = torch.ones(2, 1, 4), torch.tensor([[1.0], [-1.0]])
    case.k[0].fill_(-1)
    case.k[0][1], case.k[0][70], case.k[0][75] = 1, NAN, torch.inf
    assert case.run().tolist() == [[1, 70, 75], [0, 2, 70]]


@pytest.mark.parametrize(("head_dim", "dtype"), [(128, "float16"), (200, "float32")])
def test_fp8_keys_of_the_indexer(build, head_dim, dtype):
    indexer = build(spec=am.IndexerSpec, heads=6, head_dim=head_dim, topk=9, dtype=dtype, kv_dtype="fp8")
    Keys(indexer, [(1, 40), (12, 12)]).check(lambda rows: as_scaled_rows(rows, 128, 0))


@pytest.mark.parametrize(
    "spec",
    [
        am.IndexerSpec(heads=2, head_dim=8, topk=4),
        am.SparseSpec(heads=2, head_dim=8, value_dim=8, scale=1, topk=4),
    ],
    ids=str,
)
def test_a_batch_on_the_device_is_never_fetched(spec, monkeypatch):
    """The meta device has no values to fetch."""
    launched, meta = [], torch.device("meta")
    monkeypatch.setattr(TritonBackend, "launch", lambda _, kernel, *args, **named: launched.append(kernel))
    backend = load(spec, meta)
    attn = attention_on({"prefill": backend, "decode": backend}, spec, meta, "NHD", 16, on_device=True)
    problem = problem_for(spec, meta, Scenario("", ((3, 900), (1, 0)), on_device=True))
    batch, cache = problem.on_device(problem.batch(16)), attn.new_cache(2)
    for _ in range(2):
        attn.plan(batch)
        problem.call(attn, batch, cache)
    assert len(launched) >= 4 and launched[: len(launched) // 2] == launched[len(launched) // 2 :]
