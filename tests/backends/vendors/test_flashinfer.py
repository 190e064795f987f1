"""What only FlashInfer's adapter does, on the mock: its graph mode, and its cutting of large batches."""

import dataclasses
import pkgutil
from unittest import mock

import pytest
import torch
from replayed_steps import STEPS, Layer, check_replays, check_short_sequences, on_flashinfer

import attnmux as am
from attnmux.backends import registry
from attnmux.plan import Plan

CPU = torch.device("cpu")
ADAPTER = "attnmux.backends.vendors.flashinfer"
DENSE = am.DenseSpec(heads=4, kv_heads=2, head_dim=64, dtype="bfloat16")
FP8, WINDOWED = dataclasses.replace(DENSE, kv_dtype="fp8"), dataclasses.replace(DENSE, window=300)
MLA = am.MLASpec(
    heads=8, latent_dim=512, rope_dim=64, nope_dim=128, value_dim=128, scale=0.1, dtype="bfloat16"
)
WIDE_MLA = dataclasses.replace(MLA, heads=128)


def device_batch(max_query_len):
    tensors = torch.tensor([0, 1, 2]), torch.tensor([5, 600]), torch.zeros(2, 64, dtype=torch.int32)
    return am.Batch.on_device(*tensors, max_query_len=max_query_len, max_kv_len=1024)


@pytest.mark.parametrize(
    ("spec", "steps"),
    [
        *((DENSE, name) for name in STEPS),
        *((spec, name) for spec in (FP8, WINDOWED, MLA) for name in ("decode", "mixed")),
        (WIDE_MLA, "few rows"),
    ],
    ids=str,
)
def test_a_batch_on_the_device_is_followed_from_step_to_step(mock_gpu, spec, steps):
    check_replays(on_flashinfer(spec, CPU), STEPS[steps])


@pytest.mark.parametrize(("spec", "platform"), [(FP8, "a100"), (FP8, "h100"), (MLA, "a100")], ids=str)
def test_graphs_stay_on_the_backend_that_was_chosen(spec, platform):
    entry = registry.find(am.select(spec, platform=platform).decode.backend, spec.family)
    assert entry.name == "flashinfer" and "on_device" in entry.limits.features


@pytest.mark.parametrize(("spec", "max_query_len", "waits"), [(DENSE, 1, 0), (DENSE, 2, 1), (MLA, 1, 1)])
def test_only_dense_decode_can_follow_its_batch_under_capture(
    mock_gpu, monkeypatch, spec, max_query_len, waits
):
    attn, batch = on_flashinfer(spec, CPU), device_batch(max_query_len)
    layer, fetches = Layer(attn, 2, 1), []
    layer(batch)
    monkeypatch.setattr(torch.Tensor, "cpu", lambda x: fetches.append(x.shape) or x)
    monkeypatch.setattr(
        pkgutil.resolve_name("attnmux.attention.graph_buffers"), "may_fetch", lambda *_: False
    )
    attn.plan(batch)
    layer(batch)
    assert fetches == [(2, 2)] * waits

    monkeypatch.setattr(pkgutil.resolve_name(f"{ADAPTER}_graphs"), "is_capturing", lambda _: True)
    if waits:
        with pytest.raises(am.SelectionError, match="outside the graph"):
            attn.plan(batch)
    else:
        attn.plan(batch)
    with pytest.raises(am.SelectionError, match="call once with this batch"):
        layer(device_batch(max_query_len))


def test_a_large_step_on_the_device_keeps_no_room_for_partial_results(mock_gpu):
    attn = on_flashinfer(am.DenseSpec(heads=32, head_dim=256, dtype="bfloat16"), CPU)
    check_replays(attn, [[(2, 3)] * 100])


def test_more_heads_than_can_be_merged_are_not_split(mock_gpu):
    attn = on_flashinfer(dataclasses.replace(DENSE, heads=256, kv_heads=1), CPU)
    check_replays(attn, [[(1, 512), (1, 1), (1, 1)]])


@pytest.fixture
def small_plans(mock_gpu, monkeypatch):
    """A plan of MLA holds 8 work items, of which splitting keys may take 3."""
    monkeypatch.setattr(pkgutil.resolve_name("flashinfer.mla"), "MAX_WORK_ITEMS", 8)
    monkeypatch.setattr(pkgutil.resolve_name(ADAPTER), "_MAX_MLA_TILES", 5)


def test_mla_cuts_a_batch_that_one_plan_cannot_hold(small_plans):
    attn = on_flashinfer(MLA, CPU)
    check_short_sequences(attn, 23)
    check_replays(attn, [[(7, 7), (1, 30), (0, 0)], [(3, 40), (0, 9), (9, 100)]])
    layer, lens = Layer(attn, 12, 8), [(3, 128), (8, 120), (1, 7)]
    out = layer(am.Batch(*zip(*lens), [list(range(8))] * 3))
    for start, (queries, keys) in zip((0, 3, 11), lens):
        layer.check(out, slice(start, start + queries), torch.arange(8), keys)


@pytest.mark.extended
def test_mla_serves_more_sequences_than_the_real_plan_holds(mock_gpu):
    check_short_sequences(on_flashinfer(dataclasses.replace(MLA, heads=1), CPU), 17000)


def test_dense_decode_follows_its_batch_without_reading_it(mock_gpu):
    """Meta tensors have no values."""
    graphs, lists = map(pkgutil.resolve_name, [f"{ADAPTER}_graphs", "attnmux.backends.vendors.page_lists"])
    per_sequence = torch.empty(3, dtype=torch.int64, device="meta")
    per_row = per_sequence.int()
    plan = Plan(*[per_sequence] * 4, per_row, per_row, per_row.new_empty(3, 64), 16, (1, 1024))
    planner, sequences = mock.Mock(), graphs.Sequences(plan, per_row.device)
    schedule = graphs.FixedSchedule(planner, sequences, lists.Pages(7, 16, torch.float16), splits=4)
    schedule.refresh(sequences)
    schedule.refresh(sequences)
    assert planner.plan.call_count == 1
