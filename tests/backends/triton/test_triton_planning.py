"""The kernels that plan on the device, against the definitions in torch and numpy."""

from dataclasses import replace
from random import Random

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from planning import CPU, assert_the_kernel_plans_as_torch_does, random_planning
from test_on_device import DENSE
from test_triton_schedule import batches, plan_of, schedulers

import attnmux as am
from attnmux.backends.triton import load
from attnmux.backends.triton.planning.trees import MAX_TREE_TOKENS
from attnmux.plan import Mode
from attnmux.plan.builders import RangeBuilder


@pytest.mark.parametrize("examples", [50, pytest.param(1500, marks=pytest.mark.extended)])
def test_the_planning_kernel_gives_what_torch_gives_whatever_the_tensors_hold(examples):
    for seed in range(examples):
        assert_the_kernel_plans_as_torch_does(*random_planning(Random(seed)))


def planning_of_a_tree(parents, old, max_query_len, **mask):
    count, builder = len(parents), RangeBuilder(Mode.NO_CACHE, 1, **mask)
    bounds = {"max_query_len": max_query_len, "max_kv_len": old + count}
    starts, kv_lens = torch.tensor([0, count]), torch.tensor([old + count])
    batch = am.Batch.on_device(starts, kv_lens, None, parents=torch.tensor(parents), **bounds)
    return builder, builder.recipe(batch._device_tensors, (count, old + count))


def test_the_numbers_of_a_tree_and_where_a_window_begins_on_each_path():
    builder, recipe = planning_of_a_tree([-1, 0, 0, -1, 1, 2, 4], 10, 8, window=2)
    assert_the_kernel_plans_as_torch_does(builder, recipe)
    plan = builder.on_device(recipe).plan
    assert plan.tree.tolist() == [[0, 1, 1, 0, 2, 2, 3], [0, 1, 4, 6, 2, 5, 3], [6, 4, 6, 7, 4, 6, 4]]
    assert plan.key_lo.tolist() == [9, 10, 10, 9, 11, 12, 14]


def test_the_kernel_takes_the_largest_tree_and_leaves_a_larger_bound_to_torch():
    random = Random(0)
    parents = [max(i - random.randint(1, 40), -1) for i in range(MAX_TREE_TOKENS)]
    assert_the_kernel_plans_as_torch_does(*planning_of_a_tree(parents, 50, MAX_TREE_TOKENS, chunk=32))
    builder, recipe = planning_of_a_tree(parents, 50, MAX_TREE_TOKENS + 1)
    assert load(DENSE, CPU)._planning_kernel(recipe, builder.on_device(recipe)) is None


@settings(max_examples=15)
@given(schedulers, batches, st.sampled_from([0, 1000]))
def test_the_kernel_lists_the_tasks_that_the_host_lists(scheduler, lens, slack):
    lens, scheduler = lens[:10], replace(scheduler, group=scheduler.group % 5 + 1)
    plan = plan_of(lens, tuple(max(x) + slack for x in zip(*lens)))
    tasks = scheduler.schedule(plan, load(DENSE, CPU))
    for _ in range(2):
        assert torch.equal(tasks.table, scheduler.tasks(plan, len(tasks.table)))
        plan.kv_lens.copy_(plan.kv_lens.flip(0) // 1000 * 1000)
        tasks.refresh()
