"""Conformance cases pass what is right and name what is wrong. Here they run in this process, for speed."""

import copy
from dataclasses import replace

import faulty
import numpy as np
import pytest
import torch

import attnmux as am
from attnmux import testing
from attnmux.backends import registry
from attnmux.batch import with_key_ranges
from attnmux.selection.probe_runner import ConformanceCase
from attnmux.specs import FAMILIES
from attnmux.testing.modifiers import MODIFIERS
from attnmux.testing.runner import CaseRunner
from attnmux.testing.suite import cases_for


def dense(kind=am.DenseSpec, **fields):
    return kind(**{"heads": 4, "kv_heads": 2, "head_dim": 16, "dtype": "bfloat16"} | fields)


SPARSE = am.SparseSpec(heads=2, head_dim=16, value_dim=8, scale=0.3, topk=8)
INDEXER = am.IndexerSpec(heads=4, head_dim=16, topk=8, dtype="bfloat16")
LINEAR = am.LinearSpec(key_heads=1, value_heads=2, key_dim=8, value_dim=8, dtype="bfloat16")
MLA = am.MLASpec(heads=2, latent_dim=16, rope_dim=4, nope_dim=8, value_dim=8, scale=0.3)


def run_case(target, spec, stage="decode", **fields):
    CaseRunner(target, torch.device("cpu"), ConformanceCase(spec, "NHD", 16, stage, True, **fields)).run()


@pytest.mark.parametrize(
    ("fault", "spec", "cause"),
    [
        ("NoSoftcap", dense(softcap=50.0), "softcap"),
        ("NoSinks", dense(sinks=True), "ignores the spec's sinks"),
        ("NoAlibi", dense(alibi=True), "ignores the spec's alibi"),
        ("DefaultScale", dense(scale=0.2), "ignores the spec's scale"),
        ("IgnoresWindow", dense(chunk=16), "ignores the spec's chunk"),
        ("WindowOneShort", dense(window=1 << 28), "with window 24"),
        ("NoSpans", dense(am.NeoSpec), "ignores the batch's spans"),
        ("NoKeyRanges", dense(), "with key ranges"),
        ("InfiniteLse", dense(), "LSE in row 0 is inf, and must be -inf"),
        ("WritesNothing", dense(am.VisionSpec), "unwritten"),
        ("AssumesContiguous", dense(), "strided inputs"),
        ("KeepsFirstQueries", dense(), "second layer"),
        ("Base2", MLA, "base 2"),
        ("NoIndices", SPARSE, "relative error"),
        ("PositiveWeights", INDEXER, "not among the best"),
        ("NoL2norm", LINEAR, "the output"),
        ("LosesState", LINEAR, "the state"),
        ("NoBias", am.ConvSpec(channels=8, width=4), "the output"),
    ],
)
def test_a_fault_is_found_and_named(fault, spec, cause):
    with pytest.raises(AssertionError, match=f"failed in prefill: .*{cause}"):
        run_case(f"faulty:{fault}", spec, "prefill")


@pytest.mark.parametrize(
    ("fault", "spec", "cause"),
    [
        ("ClobbersOtherRows", dense(), "beside sequences of the other phase"),
        ("SwapsKeysAndValues", dense(), "the cache after the write"),
        ("SwapsKeysAndValues", dense(kv_dtype="int4"), "the cache after the write"),
    ],
)
def test_the_decode_backend_also_writes_and_runs_last(fault, spec, cause):
    with pytest.raises(AssertionError, match=cause):
        run_case(f"faulty:{fault}", spec)


@pytest.mark.parametrize(
    ("fault", "spec", "stage", "cause"),
    [
        ("FusesWithoutWriting", dense(), "decode", "the cache after the write"),
        ("FusesWithoutWindow", dense(window=1 << 28), "decode", "the output"),
        ("FusesLongPromptsWrongly", dense(am.NeoSpec, kv_dtype="fp8"), "mixed", "the output"),
    ],
)
def test_a_fault_in_the_fused_call_alone_is_found_on_contiguous_inputs(fault, spec, stage, cause):
    run_case("faulty:Fuses", spec, stage)
    with pytest.raises(AssertionError, match=f"{cause}.*, in its fused call") as caught:
        run_case(f"faulty:{fault}", spec, stage)
    assert "strided" not in str(caught.value)


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("MultipliesByStale", "NaN in unused"),
        ("FusesAsIfContiguous", "strided inputs, in its fused call"),
    ],
)
def test_the_suite_asks_more_than_a_probe(fault, cause):
    run_case(f"faulty:{fault}", dense())
    with pytest.raises(AssertionError, match=cause):
        run_case(f"faulty:{fault}", dense(), thorough=True)


@pytest.mark.parametrize(
    "spec",
    [
        dense(am.NeoSpec, window=100, chunk=200, softcap=50.0, sinks=True, alibi=True, kv_dtype="fp8"),
        dense(causal=False, value_dim=8, window=1, dtype="float16", kv_dtype="int8"),
        dense(am.VisionSpec),
        MLA,
        am.SparseSpec(heads=2, head_dim=16, value_dim=16, scale=0.3, topk=8, window=9, ratio=4, sinks=True),
        SPARSE,
        am.IndexerSpec(heads=4, head_dim=16, topk=8, ratio=4, kv_dtype="fp8"),
        LINEAR,
        am.ConvSpec(channels=8, width=1),
    ],
    ids=str,
)
def test_the_cpu_backend_passes(spec):
    for stage in ("decode", "prefill", "mixed"):
        run_case(registry.find("cpu", spec.family).target, spec, stage)


def test_a_backend_without_key_ranges_has_a_fallback_for_them():
    faulty.add("NoKeyRanges", features=[], phases=["decode"])
    attn, x = am.build(dense(dtype="float32"), validate=False), torch.randn(5, 4, 16)
    batch = with_key_ranges(am.Batch([1, 2], [2, 3]), np.array([0, 1, 0]), np.array([1, 2, 1]))
    with pytest.warns(am.FallbackWarning, match="'nokeyranges' .* use cpu for decode instead") as caught:
        for _ in range(2):
            out = attn(x[:3], x[:, :2], x[:, 2:], copy.copy(batch))
            torch.testing.assert_close(out, x[[0, 3, 2], 2:].repeat_interleave(2, 1))
    assert len(caught) == 1


def run_on_device(backend, spec, stage):
    case = ConformanceCase(spec, "NHD", 16, stage, False, on_device=True)
    CaseRunner(f"unchecked:{backend}", torch.device("cpu"), case).run()


@pytest.mark.parametrize(
    ("backend", "spec", "stage"),
    [
        ("Refreshes", dense(am.NeoSpec, window=9, kv_dtype="fp8"), "prefill"),
        ("Refreshes", dense(am.VisionSpec), "decode"),
        ("Composed", MLA, "prefill"),
        ("Masking", replace(SPARSE, ratio=4, window=5), "decode"),
        ("Masking", replace(INDEXER, ratio=4), "prefill"),
        ("Refreshes", LINEAR, "decode"),
    ],
)
def test_a_backend_that_follows_a_batch_on_the_device_passes(backend, spec, stage):
    run_on_device(backend, spec, stage)


@pytest.mark.parametrize(
    ("fault", "cause"), [("NeverRefreshes", "unwritten"), ("TrustsLocations", "cache after the write")]
)
def test_a_backend_that_mishandles_a_batch_on_the_device_fails(fault, cause):
    with pytest.raises(AssertionError, match=f"{cause}.*with a batch on the device"):
        run_on_device(fault, dense(), "decode")


def test_the_suite_covers_all_that_a_backend_declares_and_no_more():
    faulty.add("Fuses", families=list(FAMILIES))
    entry = registry.find("fuses", "dense")
    cases = cases_for(entry, "cpu")
    assert {case.spec.family for case in cases} == set(entry.families)
    features = {name for case in cases for name in case.spec._features()}
    of_batches = {"key_ranges", "trees", "shared_keys", "checkpoints"}
    assert all(getattr(case, name) for case in cases for name in of_batches)
    assert features | of_batches == set(entry.limits.features)
    for field in ("dtype", "kv_dtype"):
        assert {getattr(case.spec, field) for case in cases} == set(getattr(entry.limits, f"{field}s"))
    assert {case.layout for case in cases} == {"NHD", "HND"}

    limits = {
        "phases": ["decode"],
        "dtypes": ["float16"],
        "layouts": ["HND"],
        "page_sizes": [32],
        "max_head_dim": 8,
    }
    faulty.add("Right", families=["dense", "mla"], features=["sinks"], kv_dtypes=["auto"], **limits)
    narrow = cases_for(registry.find("right", "dense"), "cpu")
    assert {(x.stage, x.spec.dtype, x.layout, x.page_size, x.key_ranges) for x in narrow} == {
        ("decode", "float16", "HND", 32, False)
    }
    assert {(x.spec.family, *x.spec._features()) for x in narrow} == {
        ("dense",),
        ("dense", "sinks"),
        ("mla",),
    }


@pytest.mark.parametrize("name", MODIFIERS)
def test_a_modifier_is_a_feature_that_its_row_switches_on_and_off(name):
    spec = dense(**{name: MODIFIERS[name].on})
    assert list(spec._features()) == [name]
    assert replace(spec, **{name: MODIFIERS[name].off}) == dense()


def test_cases_for_pytest():
    faulty.add("Base2", families=["vision"])
    case = testing.cases(" BASE-2 ")[0]
    assert str(case) == "vision 4/4 heads of 64, float32: prefill"
    with pytest.raises(AssertionError, match="base 2"):
        case.run()


def test_no_cases_are_an_error_and_not_a_skipped_test():
    faulty.add("Right", devices=["cuda"])
    with pytest.raises(am.InputError, match="declares nothing.*on cpu"):
        testing.cases("right")
    with pytest.raises(am.InputError, match="'rigth' is unknown.*'right'"):
        testing.cases("rigth")


def test_a_gpu_is_tested_most_in_bfloat16():
    cases = cases_for(registry.find("triton", "dense"), "cuda", "sm90")
    telling = [case for case in cases if case.thorough or case.spec.kv_dtype != "auto"]
    assert {case.spec.dtype for case in telling} == {"bfloat16"}
    assert {case.spec.dtype for case in cases} == {"bfloat16", "float16", "float32"}
