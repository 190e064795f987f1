"""The tasks of the dense kernel, and that making them never waits for the device."""

import collections
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from test_on_device import DENSE, MLA, NoTransfers

import attnmux as am
from attnmux.backends.triton import load
from attnmux.backends.triton.base import TritonBackend
from attnmux.backends.triton.schedule import Scheduler
from attnmux.plan import Plan
from attnmux.testing.attentions import attention_on, reference_for
from attnmux.testing.problems import problem_for
from attnmux.testing.scenarios import Scenario

schedulers = st.builds(
    Scheduler,
    query_lens=st.sampled_from([range(1, 5), range(5, 1 << 30)]),
    group=st.integers(1, 40),
    block_m=st.sampled_from([16, 128]),
    max_keys=st.sampled_from([300, 1 << 30]),
    target_tasks=st.integers(1, 200),
    min_split_keys=st.just(128),
    max_splits=st.integers(1, 50),
)
batches = st.lists(st.tuples(st.integers(0, 6) | st.integers(0, 60), st.integers(0, 9000)), min_size=1)


def plan_of(lens, maxima=None):
    query_lens, kv_lens = torch.tensor(lens).T.contiguous()
    rows = torch.zeros(int(query_lens.sum()), dtype=torch.int32)
    return Plan(query_lens.cumsum(0) - query_lens, query_lens, kv_lens, kv_lens, rows, rows, None, 1, maxima)


@settings(max_examples=150)
@given(schedulers, batches, st.sampled_from([None, 0, 1000]))
def test_each_tile_has_all_its_splits_side_by_side(scheduler, lens, slack):
    plan = plan_of(lens, None if slack is None else tuple(max(x) + slack for x in zip(*lens)))
    count, split_tasks = scheduler.counts(plan)
    found = collections.defaultdict(list)
    for number, (sequence, tile, split, splits) in enumerate(scheduler.tasks(plan, count).tolist()):
        if sequence >= 0:
            found[sequence, tile].append((number - split, splits))
            assert split < splits and (splits == 1 or number < split_tasks)
    tiles = [-(-m * scheduler.group // scheduler.block_m) * (m in scheduler.query_lens) for m, _ in lens]
    assert set(found) == {(sequence, tile) for sequence, n in enumerate(tiles) for tile in range(n)}
    assert all(tasks == [tasks[0]] * tasks[0][1] for tasks in found.values())


def test_one_long_sequence_among_short_ones_is_split_alone():
    scheduler = Scheduler(range(1, 2), 4, 16, 1 << 30, target_tasks=66, min_split_keys=128, max_splits=132)
    plan = plan_of([(1, 500)] * 200 + [(1, 100_000)])
    tasks = scheduler.tasks(plan, scheduler.counts(plan)[0])
    assert tasks[:32, 0].eq(200).all() and tasks[32:, 3].tolist() == [1] * 200


@pytest.mark.parametrize("on_device", [True, False])
@pytest.mark.parametrize(
    "spec",
    [replace(DENSE, kv_dtype="int4"), am.VisionSpec(heads=2, head_dim=8), replace(MLA, kv_dtype="fp8")],
    ids=str,
)
def test_after_planning_no_value_is_fetched_or_sent(monkeypatch, spec, on_device):
    """The meta device has no values to fetch."""
    launches, device = [], torch.device("meta")
    monkeypatch.setattr(TritonBackend, "launch", lambda self, kernel, *x, **y: launches.append((kernel, x)))
    scenario = Scenario("", ((40, 40), (1, 600), (2, 2)), spec.family != "vision", on_device=on_device)
    problem, backend = problem_for(spec, device, scenario), load(spec, device)
    attn = attention_on({"prefill": backend, "decode": backend}, spec, device, "NHD", 4, on_device)
    batch, cache = problem.batch(4), problem.cache(reference_for(spec, device, "NHD", 4))
    batch = problem.on_device(batch) if on_device else batch

    def plans():
        launches.clear()
        problem.call(attn, batch, cache)
        return [
            x for kernel, arguments in launches if kernel.__name__ == "attend_kernel" for x in arguments[7:9]
        ]

    before = plans()
    with NoTransfers():
        attn.plan(batch)
        after = plans()
    assert before and list(map(id, after)) == list(map(id, before))
