"""The varlen backend, on a mock of the CUDA kernel behind torch's operator."""

import dataclasses
import importlib

import numpy as np
import pytest
import torch

import attnmux as am
from attnmux.attention import assemble
from attnmux.backends import registry, varlen
from attnmux.backends.limits import PHASES
from attnmux.batch import with_key_ranges
from attnmux.hardware import Platform
from attnmux.selection import Options, resolve, resolver
from attnmux.selection.probe_runner import ConformanceCase
from attnmux.testing.attentions import attention_on, reference_for
from attnmux.testing.problems import problem_for
from attnmux.testing.runner import CaseRunner
from attnmux.testing.scenarios import Scenario

CPU = torch.device("cpu")
PLAIN = am.DenseSpec(heads=4, kv_heads=2, head_dim=32, scale=0.2, dtype="float16")
VISION = am.VisionSpec(heads=4, kv_heads=2, head_dim=24, scale=0.2, dtype="float16")


@pytest.fixture
def calls(mock_gpu):
    """Gives the operator a kernel for the CPU, and lists each call's keys, sequences and left window."""
    mock, calls = importlib.import_module("mock_support"), []

    # These are all the arguments that torch 2.11 and its successors have in common, but for two unused ones.
    def kernel(q, k, v, starts_q, starts_k, max_q, max_k, dropout, causal, debug, *, scale, **window):
        assert q.dtype in mock.HALF and q.dtype == k.dtype == v.dtype and k.shape == v.shape and k.dim() == 3
        assert not (dropout or debug) and max_k >= int(starts_k.diff().max())
        mock.check_vectors(q, k, v)
        reach = window.pop("window_size_left"), window.pop("window_size_right")
        left, right = (x if 0 <= x < max_k else None for x in reach)
        queries, keys = mock.runs(starts_q, len(q)), mock.packed(k, v, starts_k)
        assert not window and (max_q > 1 or len(q) == len(queries)), "decode takes one query a sequence"
        calls.append((len(k), len(queries), reach[0]))
        out, lse = mock.attend(q, queries, keys, scale, left, 0 if causal else right, max_query_len=max_q)
        return out, lse.masked_fill(lse.isneginf(), torch.inf).T, *torch.empty(3, 0)

    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_flash_attention_forward", kernel, "CPU")
        yield calls


@pytest.mark.parametrize(
    ("stage", "layout", "spec"),
    [
        ("prefill", "NHD", dataclasses.replace(PLAIN, window=21, sinks=True)),
        ("prefill", "HND", dataclasses.replace(PLAIN, causal=False, window=21)),
        ("decode", "HND", dataclasses.replace(PLAIN, window=21)),
        ("mixed", "NHD", dataclasses.replace(PLAIN, kv_dtype="int8", dtype="bfloat16")),
        ("prefill", "NHD", VISION),
    ],
    ids=str,
)
def test_conformance(calls, stage, layout, spec):
    case = ConformanceCase(spec, layout, 16, stage, False, on_device=spec is VISION)
    CaseRunner(varlen.load, CPU, case).run()
    assert calls


def check(spec, *lens, **scenario):
    attn = attention_on(dict.fromkeys(PHASES, varlen.load(spec, CPU)), spec, CPU, "NHD", 16)
    problem = problem_for(spec, CPU, Scenario("", lens, **scenario))
    problem.check(attn, reference_for(spec, CPU, "NHD", 16), problem.batch(16))


def test_one_gather_takes_only_the_visible_keys_and_decode_then_needs_no_window(calls):
    check(dataclasses.replace(PLAIN, window=21), (1, 500), (1, 5), (1, 22), stale=torch.nan)
    assert set(calls) == {(21 + 5 + 21, 3, -1)}


def test_more_queries_than_keys_in_a_window_longer_than_the_keys(calls):
    check(dataclasses.replace(PLAIN, causal=False, window=7), (14, 5), (3, 0), (2, 4), cached=False)


def test_a_vast_batch_is_gathered_in_parts(calls, monkeypatch):
    monkeypatch.setattr(varlen, "_MAX_GATHERED", 100 * 2 * 32)
    check(dataclasses.replace(PLAIN, sinks=True), (1, 60), (9, 40), (3, 130), (1, 7), (20, 20))
    assert {keys for keys, _, _ in calls} == {100, 130, 27}


@pytest.mark.parametrize("cached", [True, False])
def test_no_call_has_more_sequences_than_the_grid(calls, monkeypatch, cached):
    monkeypatch.setattr(varlen, "_MAX_SEQUENCES", 4)
    check(PLAIN, *[(2, 3)] * 7, cached=cached)
    assert max(sequences for _, sequences, _ in calls) <= 4


@pytest.fixture
def on_gpu(monkeypatch, calls):
    """Builds for an A100 that has no GPU library. `sdpa`'s code stands in for that of `triton`."""
    platform = Platform("a gpu", "cuda", CPU, "sm80")
    monkeypatch.setattr(resolver, "local_platform", lambda _: platform)
    stand_in = dataclasses.replace(registry.find("triton", "dense"), target="attnmux.backends.sdpa:load")
    others = {name: registry.named(name) for name in ("varlen", "sdpa")}
    monkeypatch.setattr(registry, "_entries", {"triton": (stand_in,), **others})
    return lambda spec, **options: assemble(
        spec, CPU, *resolve(spec, platform, Options(validate=False, **options))
    )


def test_it_outranks_triton_only_without_a_cache(on_gpu, calls):
    assert on_gpu(VISION).selection.prefill.backend == "varlen"
    attn, (q, k, v) = on_gpu(PLAIN), (torch.randn(5, heads, 32).half() for heads in (4, 2, 2))
    assert attn.selection.prefill.backend == "triton"
    assert attn.selection.prefill.rejected["varlen"][0].endswith("but serves the calls without a cache")
    cached = attn(q, k, v, am.Batch([5], [5], [[0]]), attn.new_cache(1))
    ranged = attn(q, k, v, with_key_ranges(am.Batch([5]), np.zeros(5, int), np.arange(1, 6)))
    named = on_gpu(PLAIN, backend="triton")(q, k, v, am.Batch([5]))
    assert not calls
    for other in (cached, ranged, named):
        torch.testing.assert_close(attn(q, k, v, am.Batch([5])), other, atol=2e-3, rtol=2e-3)
    assert len(calls) == 3
    assert "softcap" in on_gpu(dataclasses.replace(PLAIN, softcap=9.0)).selection.decode.rejected["varlen"][0]


def test_triton_keeps_those_calls_if_it_is_broken(on_gpu, monkeypatch):
    attn, x = on_gpu(PLAIN), torch.randn(1, 2, 32).half()
    monkeypatch.delattr(varlen, "load")
    with pytest.warns(am.FallbackWarning, match="'varlen'.*failed to load.*Using triton"):
        out = attn(x.repeat(1, 2, 1), x, x, am.Batch([1]))
    assert torch.equal(out, x.repeat_interleave(2, 1))


def test_it_outranks_sdpa_with_a_cache(on_gpu):
    del registry._entries["triton"]
    selection = on_gpu(PLAIN).selection
    assert selection.prefill.backend == selection.decode.backend == "varlen"
