"""A backend that declares a feature, such as trees or a gate for each channel, is held to it."""

import dataclasses
import math
from dataclasses import replace

import faulty
import pytest
import torch
import unchecked

import attnmux as am
from attnmux.backends import registry
from attnmux.selection.probe_runner import ConformanceCase
from attnmux.testing import runner
from attnmux.testing.comparing import Mismatch
from attnmux.testing.scenarios import scenarios_for

CPU = torch.device("cpu")
DENSE = am.DenseSpec(heads=4, kv_heads=2, head_dim=16, dtype="bfloat16")
BIASED, NEO = replace(DENSE, bias=True), am.NeoSpec(**vars(DENSE))
MLA = am.MLASpec(heads=2, latent_dim=16, rope_dim=4, nope_dim=8, value_dim=8, scale=0.3, dtype="bfloat16")
DELTA = am.LinearSpec(key_heads=1, value_heads=2, key_dim=8, value_dim=8, dtype="bfloat16")
MAMBA2, KDA = replace(DELTA, rule="additive", l2norm=False, scale=1), replace(DELTA, gate="channel")
CONV = am.ConvSpec(channels=8, width=4, activation=None, dtype="bfloat16")
ALL = {"checkpoints": True, "trees": True, "shared_keys": True, "share_prefixes": True, "max_decode_len": 8}


def run(backend, spec, stage, named, **fields):
    """Runs those scenarios of a probe whose names have the word `named`."""
    case = ConformanceCase(spec, "NHD", 16, stage, True, **ALL | fields)
    case_runner = runner.CaseRunner(backend, CPU, case)
    chosen = [(spec, scenario) for spec, scenario in scenarios_for(case) if named in scenario.name]
    assert chosen
    for pair in chosen:
        case_runner.run_scenario(*pair)


def with_plan(change, base=faulty.Right):
    class Changed(base):
        def attend(self, plan, call):
            super().attend(dataclasses.replace(plan, **change(plan)), call)

    return Changed


def with_bias(change):
    return faulty._with_call(bias=change)


def as_if_contiguous(bias):
    """The memory from the bias's first element on, read as a contiguous tensor of its shape."""
    memory = torch.empty(0, dtype=bias.dtype).set_(bias.untyped_storage())
    return torch.cat([memory, torch.zeros_like(bias).flatten()])[: bias.numel()].view(bias.shape)


def skipping_blocks(bias):
    """Hides each block of 64 keys whose first and last keys are hidden."""
    if bias.dtype is not torch.bool:
        return bias
    first = torch.arange(bias.shape[-1]) // 64 * 64
    ends = bias[..., first] | bias[..., (first + 63).clamp(max=len(first) - 1)]
    is_dense = torch.stack([x.sum(-1) > 1 for x in bias.split(64, -1)], -1)[..., first // 64]
    return bias & (ends | is_dense)


class NanInHiddenRows(faulty.Right):
    def attend(self, plan, call):
        super().attend(plan, call)
        call.out[(call.out == 0).all(-1)] = math.nan


@pytest.mark.parametrize("stage", ["prefill", "decode"])
@pytest.mark.parametrize(
    ("fault", "named", "cause"),
    [
        (faulty.NoBias, "with a bias", "ignores the spec's bias"),
        (with_plan(lambda _: {"batch_indices": None}), "with a bias", "not by the plan's batch_indices"),
        (with_bias(lambda x: x.float()), "with a mask", "all heads share"),
        (with_bias(as_if_contiguous), "with a bias", "strided inputs"),
        (with_bias(as_if_contiguous), "all sequences share", "relative error"),
        (with_bias(as_if_contiguous), "of padding", "relative error"),
        (with_bias(lambda x: x.clamp(min=-1e30)), "with a bias", "hides rows and blocks"),
        (with_bias(skipping_blocks), "all heads share", "relative error"),
        (NanInHiddenRows, "with a bias", "NaN.*hides rows and blocks"),
    ],
)
def test_a_fault_with_a_bias_is_found(fault, named, cause, stage):
    with pytest.raises(Mismatch, match=cause):
        run(fault, BIASED, stage, named)


NoTrees = with_plan(lambda _: {"tree": None})


def stored_positions(plan):
    tree = plan.tree.clone()
    for start, count in zip(plan.query_starts, plan.query_lens):
        tree[0, start : start + count] = torch.arange(count)
    return {"tree": tree}


def one_tile_of_the_tree(plan):
    tree = plan.tree.clone()
    for start, count in zip(plan.query_starts, plan.query_lens):
        tree[1:, start + 128 : start + count] = torch.tensor([[1], [1 << 30]])
    return {"tree": tree}


def window_in_stored_order(plan):
    return {"key_lo": (plan.key_hi - 24).clamp(min=0)}


@pytest.mark.parametrize(
    ("fault", "spec", "stage", "named", "cause"),
    [
        *((NoTrees, x, "prefill", "trees", "ignores the batch's trees") for x in (DENSE, MLA, BIASED)),
        (NoTrees, NEO, "mixed", "trees", "relative error"),
        (NoTrees, DENSE, "decode", "trees", "ignores the batch's trees"),
        (NoTrees, DENSE, "decode", "trees after many keys", "relative error"),
        (with_plan(stored_positions), replace(DENSE, alibi=True), "prefill", "trees", "relative error"),
        (with_plan(one_tile_of_the_tree), DENSE, "prefill", "trees", "relative error"),
        (with_plan(window_in_stored_order), replace(DENSE, window=999), "prefill", "trees and window", "24"),
        (faulty.NoKeyRanges, DENSE, "prefill", "trees", "with trees and key ranges"),
    ],
)
def test_a_fault_with_trees_is_found(fault, spec, stage, named, cause):
    with pytest.raises(Mismatch, match=cause):
        run(fault, spec, stage, named, long="many" in named)


def test_a_tree_on_the_device_must_be_refreshed():
    class KeepsTheFirstTree(unchecked.Refreshes):
        def refresh(self, prepared, plan):
            super().refresh(prepared, replace(plan, tree=prepared.tree))

    for stage in ("prefill", "decode"):
        run(unchecked.Refreshes, replace(BIASED, alibi=True, window=5), stage, "device", on_device=True)
        with pytest.raises(Mismatch, match="with trees on the device"):
            run(KeepsTheFirstTree, DENSE, stage, "device", on_device=True)


def without_shared_keys(plan):
    lo = plan.key_lo.clone()
    for sequence, _, end, _ in plan.shared_keys.tolist():
        start, count = plan.query_starts[sequence], plan.query_lens[sequence]
        lo[start : start + count].clamp_(min=end)
    return {"key_lo": lo}


class NeedsFiniteSinks(faulty.Right):
    def attend(self, plan, call):
        super().attend(plan, dataclasses.replace(call, sinks=call.sinks + 0 * call.sinks))


@pytest.mark.parametrize("stage", ["prefill", "decode"])
def test_a_fault_with_shared_prefixes_is_found(stage):
    for spec in (DENSE, MLA):
        with pytest.raises(Mismatch, match="leaves out the shared keys"):
            run(with_plan(without_shared_keys), spec, stage, "shared")
    with pytest.raises(Mismatch, match="in a batch with key ranges and trees"):  # Its window shares nothing.
        run(with_plan(without_shared_keys), replace(DENSE, window=21), stage, "in a batch with")
    run(NeedsFiniteSinks, replace(DENSE, sinks=True), stage, "shared")
    with pytest.raises(Mismatch, match="NaN.*through key ranges and sinks of -inf"):
        run(NeedsFiniteSinks, replace(DENSE, sinks=True), stage, "shared", shared_keys=False)


def test_a_plugin_is_probed_for_sharing_through_key_ranges_only_where_that_is_asked_for():
    faulty.add("Right", features=["key_ranges"])
    for is_asked in (False, True):
        case = ConformanceCase.for_backend(
            registry.find("right", "dense"), DENSE, "NHD", 16, "decode", is_asked
        )
        assert any(scenario.prefixes for _, scenario in scenarios_for(case)) == is_asked


@pytest.mark.parametrize("spec", [DENSE, MLA], ids=str)
def test_a_decode_without_a_mask_passes_only_if_it_declares_one_query(spec):
    def all_keys(plan):
        hi = plan.key_hi.clone()
        for start, count, keys in zip(plan.query_starts, plan.query_lens, plan.kv_lens):
            hi[start : start + count] = keys
        return {"key_hi": hi}

    run(with_plan(all_keys), spec, "decode", "phase", max_decode_len=1)
    with pytest.raises(Mismatch, match="takes only one query in decode.*with up to 8 queries"):
        run(with_plan(all_keys), spec, "decode", "queries in decode")


@pytest.mark.parametrize(("declared", "tried"), [(1, 1), (2, 2), (9, 9), (1 << 30, 64)])
def test_a_decode_gets_as_many_queries_as_it_declares_and_no_more(declared, tried):
    lens = []

    class Counts(faulty.Right):
        def prepare(self, plan):
            lens.append(plan.max_query_len)
            return plan

    run(Counts, DENSE, "decode", "", max_decode_len=declared)
    assert max(lens) == tried


@pytest.mark.parametrize(
    "spec",
    [replace(NEO, chunk=150, alibi=True, sinks=True, kv_dtype="int8"), replace(BIASED, causal=False), MLA],
    ids=str,
)
@pytest.mark.parametrize("shared_keys", [True, False])
def test_the_cpu_backend_passes(spec, shared_keys):
    target = registry.find("cpu", spec.family).target
    for stage in ("decode", "prefill"):
        if shared_keys or spec is MLA or not spec.bias:
            run(target, spec, stage, "" if shared_keys else "shared", shared_keys=shared_keys)


def by_differences(g):
    """The gates as a kernel gets them back from their running sums in float32."""
    sums = g.clamp(min=-1e30).cumsum(0)
    return sums.diff(dim=0, prepend=0 * sums[:1])


def with_inner_targets(change, base=faulty.Right):
    def changed(plan):
        is_last = torch.isin(torch.arange(len(plan.targets)), plan.query_starts + plan.query_lens - 1)
        return {"targets": plan.targets.where(is_last, change(plan.targets))}

    return with_plan(changed, base)


NoParents, NoCheckpoints = with_plan(lambda _: {"parents": None}), with_inner_targets(lambda _: -1)


@pytest.mark.parametrize("stage", ["prefill", "decode"])
@pytest.mark.parametrize(
    ("fault", "spec", "cause"),
    [
        (faulty._with_spec(rule="delta"), MAMBA2, "ignores the spec's rule"),
        (faulty._with_spec(l2norm=True), MAMBA2, "ignores the spec's l2norm"),
        (faulty._with_spec(activation="silu"), CONV, "ignores the spec's activation"),
        (faulty._with_call(beta=lambda x: x.clamp(max=1)), MAMBA2, "takes no beta above 1"),
        (faulty._with_call(beta=lambda x: x.clamp(max=20)), MAMBA2, "with large steps"),
        (faulty._with_call(g=lambda g: g[..., 0]), KDA, "gives all channels the first one's gate"),
        (faulty._with_call(g=lambda g: g + 0 * g), KDA, "NaN.*with gates from 0 to -inf"),
        (faulty._with_call(g=by_differences), KDA, "with gates from 0 to -inf"),
        (faulty._with_call(g=lambda g: g + 0 * g), MAMBA2, "with gates from 0 to -inf"),
        (NoParents, KDA, "ignores the batch's trees"),
        (NoParents, CONV, "ignores the batch's trees"),
        (NoCheckpoints, DELTA, "does not store every snapshot"),
    ],
)
def test_a_fault_in_the_linear_family_is_found(fault, spec, cause, stage):
    with pytest.raises(Mismatch, match=cause):
        run(fault, spec, stage, "")


@pytest.mark.parametrize("is_before", [True, False])
@pytest.mark.parametrize("spec", [replace(DENSE, kv_dtype="int4"), MLA, KDA, CONV], ids=str)
def test_a_write_beside_the_cache_is_found(spec, is_before):
    class Strays(faulty.Right):
        def attend(self, plan, call):
            super().attend(plan, call)
            x = call.state if spec.family == "linear" else call.kv.data if spec is MLA else call.v
            x.as_strided((1,), (1,), x.storage_offset() + x.stride(0) * (-1 if is_before else len(x))).zero_()

    with pytest.raises(Mismatch, match="before or after the cache"):
        run(Strays, spec, "decode", "with a cache")


@pytest.mark.parametrize("named", ["with checkpoints", "checkpoints in a long prompt"])
def test_snapshots_with_gaps_are_tried(named):
    with pytest.raises(Mismatch, match=f"does not store every snapshot.*{named}"):
        run(NoCheckpoints, MAMBA2, "prefill", named, long=True)


@pytest.mark.parametrize("stage", ["prefill", "decode"])
@pytest.mark.parametrize("spec", [KDA, CONV], ids=str)
def test_parents_and_snapshots_on_the_device_are_tried(spec, stage):
    run(unchecked.Refreshes, spec, stage, "", on_device=True)
    for fault, cause in [
        (with_plan(lambda _: {"parents": None}, unchecked.Masking), "with trees on the device"),
        (with_inner_targets(lambda _: -1, unchecked.Masking), "with snapshots on the device"),
        (
            with_inner_targets(lambda x: x.where(x < 1000, 1), unchecked.Masking),
            "slots that lie outside it .with snapshots on the device",
        ),
    ]:
        with pytest.raises(Mismatch, match=cause):
            run(fault, spec, stage, "s on the device", on_device=True)


@pytest.mark.parametrize("spec", [DENSE, KDA], ids=str)
def test_a_planning_kernel_that_forgets_parents_or_snapshots_is_found(spec):
    class Forgets(unchecked.Masking):
        def _planning_kernel(self, recipe, metadata):
            return lambda: None

    run(unchecked.Masking, spec, "prefill", "planning parents", on_device=True, strict=True, long=True)
    with pytest.raises(Mismatch, match="planning kernel"):
        run(Forgets, spec, "prefill", "planning parents", on_device=True, strict=True, long=True)
