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

from attnmux.backends.triton import load


@pytest.mark.parametrize("examples", [50, pytest.param(1500, marks=pytest.mark.extended)])
def test_the_planning_kernel_gives_what_torch_gives_whatever_the_tensors_hold(examples):
    for seed in range(examples):
        assert_the_kernel_plans_as_torch_does(*random_planning(Random(seed)))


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
