"""The adapters of softmax attention, on mocks of their libraries."""

import dataclasses
import os
import pickle
import pkgutil
import subprocess

import pytest
import torch
import vendor_sources

import attnmux as am
from attnmux.backends import mla, registry
from attnmux.backends.gpu_registry import GPU_ENTRIES
from attnmux.backends.limits import PHASES, unmet
from attnmux.backends.vendors.sequences import Sequences
from attnmux.plan import Plan
from attnmux.plan.pages import Pages
from attnmux.selection.cache_layout import CacheLayout
from attnmux.selection.probe_runner import ConformanceCase
from attnmux.specs.softmax import GroupedSpec
from attnmux.testing.attentions import attention_on, reference_for
from attnmux.testing.problems import problem_for
from attnmux.testing.runner import CaseRunner, check_on_device
from attnmux.testing.scenarios import Scenario
from attnmux.testing.suite import cases_for, title_of

CPU = torch.device("cpu")
IS_VENDOR_CHECK = "VENDOR_CALLS" in os.environ
PLAIN = am.DenseSpec(heads=4, kv_heads=2, head_dim=64, scale=0.2, dtype="float16")
VISION = am.VisionSpec(heads=4, kv_heads=2, head_dim=72, scale=0.2, dtype="float16")
MLA = am.MLASpec(
    heads=8, latent_dim=512, rope_dim=64, nope_dim=128, value_dim=128, scale=0.1, dtype="bfloat16"
)
V32 = am.SparseSpec(heads=3, head_dim=576, value_dim=512, scale=0.1, topk=16, dtype="bfloat16")
V4 = dataclasses.replace(V32, head_dim=512, window=21, ratio=4, sinks=True)
LOCAL = {"window": 21, "softcap": 20.0, "sinks": True}
FP8 = {"kv_dtype": "fp8", "dtype": "bfloat16"}


def cases_of(name, gpu, stages, spec, layout="NHD", **fields):
    spec, entry = dataclasses.replace(spec, **fields), registry.find(name, spec.family)
    features, size = entry.limits.features, CacheLayout().including(entry).settle_page_size()[0]
    for stage in stages.split():
        assert not unmet(entry.limits, spec, "cuda", stage.replace("mixed", "decode"), gpu)
        case = ConformanceCase(
            spec, layout, size, stage, "key_ranges" in features, on_device="on_device" in features
        )
        yield entry, gpu, case


CASES = [
    *cases_of("fa2", "sm80", "prefill decode", PLAIN, alibi=True),
    *cases_of("fa2", "sm80", "prefill decode", PLAIN, "HND", alibi=True, **LOCAL),
    *cases_of("fa2", "sm80", "prefill", PLAIN, causal=False, window=21),
    *cases_of("fa2", "sm80", "decode", VISION),
    *cases_of("fa3", "sm90", "prefill decode", PLAIN, "HND", chunk=32, **LOCAL),
    *cases_of("fa3", "sm90", "prefill", PLAIN, causal=False, window=21),
    *cases_of("fa3", "sm90", "mixed", MLA),
    *cases_of("fa4", "sm100", "prefill", PLAIN, **LOCAL),
    *cases_of("fa4", "sm90", "decode", PLAIN, "HND", causal=False),
    *cases_of("fa4", "sm100", "mixed", MLA),
    *cases_of("flashinfer", "sm80", "prefill decode", PLAIN, **LOCAL),
    *cases_of("flashinfer", "sm100", "mixed", PLAIN, "HND", causal=False, sinks=True, **FP8),
    *cases_of("flashinfer", "sm90", "mixed", MLA),
    *cases_of("flashinfer", "sm90", "mixed", MLA, **FP8),
    *cases_of("trtllm", "sm100", "prefill decode", PLAIN, "HND", window=21, sinks=True),
    *cases_of("trtllm", "sm100", "decode", PLAIN, sinks=True, **FP8),
    *cases_of("trtllm", "sm100", "decode", MLA),
    *cases_of("flashmla", "sm90", "decode", MLA),
    *cases_of("flashmla", "sm90", "decode", V32),
    *cases_of("flashmla", "sm90", "mixed", V32, ratio=4, window=21, **FP8),
    *cases_of("flashmla", "sm100", "mixed", V4),
    *cases_of("flashmla", "sm100", "decode", V4, **FP8),
    *cases_of("xformers", "sm80", "prefill decode", VISION),
]
if IS_VENDOR_CHECK:  # `make vendor-check` runs the whole suite, on a GPU that each entry serves.
    for entry in GPU_ENTRIES:
        if entry.name in {known.name for known, _, _ in CASES}:
            gpu = next(gpu for gpu in ("sm90", "sm100") if cases_for(entry, "cuda", gpu))
            CASES += [(entry, gpu, case) for case in cases_for(entry, "cuda", gpu)]


@pytest.mark.parametrize(
    ("entry", "gpu", "case"),
    CASES,
    ids=[f"{entry.name} on {gpu}, {title_of(case)}" for entry, gpu, case in CASES],
)
def test_conformance(mock_gpu, monkeypatch, entry, gpu, case):
    mock_gpu(gpu)
    monkeypatch.delattr(Pages, "dense")  # An adapter makes only the table that its library needs.
    CaseRunner(entry.target, CPU, case).run()


@pytest.mark.parametrize("name", sorted({x.name for x in GPU_ENTRIES} - {"triton"}))
def test_a_kind_of_spec_that_an_adapter_does_not_list_is_refused(mock_gpu, name):
    load = pkgutil.resolve_name(registry.named(name)[0].target)
    for spec in (am.IndexerSpec(heads=1, head_dim=8, topk=1), type("Unknown", (GroupedSpec,), {})()):
        with pytest.raises(am.InputError, match=f"spec must be one of .*; got {type(spec).__name__}"):
            load(spec, CPU)


def built(name, spec, page_size=16):
    backend = pkgutil.resolve_name(registry.find(name, spec.family).target)(spec, CPU)
    return attention_on(dict.fromkeys(PHASES, backend), spec, CPU, "NHD", page_size, True)


def check(attn, *lens, batch=None, **scenario):
    problem = problem_for(attn.spec, CPU, Scenario("", lens, **scenario))
    reference = reference_for(attn.spec, CPU, "NHD", attn.page_size)
    batch = batch or problem.batch(attn.page_size)
    if problem.scenario.on_device:
        check_on_device(problem, attn, reference)
    else:
        problem.check(attn, reference, batch)
    return batch


@pytest.mark.parametrize("name", ["fa3", "fa4", "flashinfer"])
def test_mla_expands_a_long_context_in_pieces(mock_gpu, monkeypatch, name):
    monkeypatch.setattr(mla, "_MAX_EXPANDED_ON_CPU", 1)
    monkeypatch.setattr(mla, "_KEYS_PER_QUERY", 1)
    attn = built(name, dataclasses.replace(MLA, heads=2))
    check(attn, (70, 70), (65, 96), (2, 40))
    check(attn, (45, 33), cached=False)
    monkeypatch.setattr(mla, "_is_cpu", lambda _: False)  # Prompts then share a call, for 16 heads at a time.
    check(built(name, dataclasses.replace(MLA, heads=32)), (9, 9), (1, 5), (12, 13))


@pytest.mark.parametrize("name", ["fa2", "fa3", "fa4"])
def test_more_queries_than_keys_in_a_window_longer_than_the_keys(mock_gpu, name):
    attn = built(name, dataclasses.replace(PLAIN, causal=False, window=7, sinks=True))
    check(attn, (14, 5), (3, 0), (2, 4), cached=False)


@pytest.mark.parametrize("name", ["fa3", "flashinfer", "trtllm"])
def test_a_batch_on_the_device_without_a_cache(mock_gpu, name):
    attn = built(name, dataclasses.replace(PLAIN, sinks=True))
    check(attn, (2, 0), (6, 2), (0, 3), (3, 70), (2, 0), cached=False, on_device=True)


def test_flashinfer_plans_again_only_when_another_batch_came_between(mock_gpu, monkeypatch):
    wrapper, plans = pkgutil.resolve_name("flashinfer:BatchDecodeWithPagedKVCacheWrapper"), []
    monkeypatch.setattr(wrapper, "plan", lambda self, stock=wrapper.plan, **x: plans.append(stock(self, **x)))
    attn = built("flashinfer", PLAIN)
    first = check(attn, (1, 5), (1, 40))
    check(attn, (1, 5), (1, 40), batch=first)
    assert len(plans) == 1
    check(attn, (1, 40), (1, 5))
    check(attn, (1, 5), (1, 40), batch=first)
    assert len(plans) == 3


def test_flashinfer_lists_the_pages_of_a_plan_on_the_host_without_a_table(mock_gpu, monkeypatch):
    monkeypatch.delattr(pkgutil.resolve_name("attnmux.backends.vendors.sequences"), "_columns")
    check(built("flashinfer", dataclasses.replace(PLAIN, window=21)), (1, 5), (0, 9), (3, 90))


@pytest.mark.parametrize(
    ("tokens", "switch", "on_device", "fields", "is_handed_over"),
    [
        (4, "", False, {}, False),
        (5, "auto", False, {}, True),
        (5, "1", False, {}, False),
        (9, "", True, {}, False),
        (5, "", False, {"sinks": True}, False),
        (5, "", False, FP8, False),
    ],
)
def test_trtllm_hands_large_steps_to_flashinfer(
    mock_gpu, monkeypatch, tokens, switch, on_device, fields, is_handed_over
):
    monkeypatch.setenv("ATTNMUX_USE_TRTLLM", switch)
    monkeypatch.setattr(
        pkgutil.resolve_name("attnmux.backends.vendors.trtllm"), "TRTLLM_MAX_DECODE_TOKENS", 4
    )
    if is_handed_over:
        monkeypatch.delattr(pkgutil.resolve_name("flashinfer.decode"), "trtllm_batch_decode_with_kv_cache")
    else:
        monkeypatch.delattr(pkgutil.resolve_name("flashinfer"), "BatchDecodeWithPagedKVCacheWrapper")
    attn = built("trtllm", dataclasses.replace(PLAIN, **fields))
    check(attn, *[(1, 20)] * tokens, (1, 0) if on_device else (0, 0), on_device=on_device)


@pytest.mark.parametrize("max_query_len", [1, 4])
def test_a_plan_on_the_device_is_never_read(max_query_len):
    """Meta tensors have no values."""
    per_sequence = torch.empty(3, dtype=torch.int64, device="meta")
    per_row = torch.empty(5, dtype=torch.int32, device="meta")
    plan = Plan(*[per_sequence] * 4, per_row, per_row, per_row.new_empty(3, 2), 16, (max_query_len, 32))
    sequences = Sequences(plan, per_row.device)
    table = sequences.page_table(7)
    sequences.refresh(plan)
    assert sequences.page_table(7) is table and sequences.tokens == (3 if max_query_len == 1 else 5)


@pytest.mark.parametrize(("name", "spec", "page_size"), [("flashinfer", PLAIN, 16), ("flashmla", MLA, 64)])
def test_triton_writes_the_cache_which_can_still_be_pickled(mock_gpu, monkeypatch, name, spec, page_size):
    writing = pkgutil.resolve_name("attnmux.backends.vendors.writing")
    monkeypatch.setattr(writing, "triton_runs_on", lambda _: True)
    for fallback in ("store_skipping", "store_rows_skipping"):
        monkeypatch.delattr(writing, fallback)
    attn = built(name, dataclasses.replace(spec, dtype="float16"), page_size)
    check(attn, (1, 3))
    cache = attn.new_cache(1)
    assert pickle.loads(pickle.dumps(cache)).nbytes == cache.nbytes


@pytest.mark.parametrize(("name", "spec", "page_size"), [("fa3", PLAIN, 16), ("flashmla", MLA, 64)])
@pytest.mark.parametrize("failing", ["__init__", "launch"])
def test_torch_writes_the_cache_if_triton_cannot_build(mock_gpu, monkeypatch, name, spec, page_size, failing):
    def fail(*_, **__):
        tries.append(None)
        raise subprocess.CalledProcessError(1, ["gcc", "cuda_utils.c"])

    tries = []
    monkeypatch.setattr(
        pkgutil.resolve_name("attnmux.backends.vendors.writing"), "triton_runs_on", lambda _: True
    )
    monkeypatch.setattr(pkgutil.resolve_name("attnmux.backends.triton.base:TritonBackend"), failing, fail)
    attn = built(name, dataclasses.replace(spec, dtype="float16"), page_size)
    with pytest.warns(
        am.FallbackWarning, match="Triton cannot write the cache, so torch does.*gcc"
    ) as warned:
        check(attn, (1, 3))
        check(attn, (1, 70), (1, 1))
    assert len(tries) == len(warned) == 1


def test_xformers_without_mslk_says_what_to_install(mock_gpu, monkeypatch):
    """From 0.0.36 on, its package `fmha` is then empty."""
    monkeypatch.delattr(pkgutil.resolve_name("xformers.ops.fmha"), "memory_efficient_attention_forward")
    advised = registry.find("xformers", "vision").install.split()[-1]
    with pytest.raises(ImportError, match=f"mslk.* or {advised}$"):
        built("xformers", VISION)
    assert ("xformers", advised) in vendor_sources.RELEASES


def test_flashmla_cuts_a_batch_that_its_scheduler_cannot_hold(mock_gpu, monkeypatch):
    adapter, library = map(pkgutil.resolve_name, ["attnmux.backends.vendors.flashmla", "flash_mla"])
    assert adapter._SEQUENCES_AT_ONCE <= library.MAX_SEQUENCES
    monkeypatch.setattr(adapter, "_SEQUENCES_AT_ONCE", 2)
    monkeypatch.setattr(library, "MAX_SEQUENCES", 2)
    attn, lens = built("flashmla", MLA, 64), [(1, 3), (1, 70), (1, 1), (1, 9), (1, 64)]
    check(attn, *lens)
    check(attn, *lens, (1, 0), on_device=True)
