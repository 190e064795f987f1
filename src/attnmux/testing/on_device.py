"""A problem's batch as an engine with CUDA graphs gives it: planned, changed in place, and planned again."""

from typing import Any

import torch

from attnmux.device_batch import DeviceBatch
from attnmux.testing.comparing import Mismatch
from attnmux.testing.problems.base import FAR_OUTSIDE, Problem


def check_on_device(problem: Problem[Any], attn: Any, reference: Any) -> None:
    batch = problem.on_device(problem.batch(attn.page_size))
    assert isinstance(batch, DeviceBatch)
    given = batch._metadata
    tensors = [x for x in given if isinstance(x, torch.Tensor)]
    values = [x.clone() for x in tensors]
    for x in tensors:
        x.zero_()
    problem.call(attn, batch, problem.cache(reference))  # A warm-up, of nothing but padding.
    for x, value in zip(tensors, values):
        x.copy_(value)
    attn.plan(batch)
    problem.check(attn, reference, batch)

    places = given.slots if given.page_table is None else given.page_table
    if places is not None and problem.scenario.cached and not problem.is_odd:
        cache = problem.cache(reference)
        before = [x.clone() for x in problem.stored(cache)]
        outside = torch.tensor([len(before[0]), -2, FAR_OUTSIDE], device=problem.device)
        places.view(-1).copy_(outside[torch.arange(places.numel()) % len(outside)])
        attn.plan(batch)
        problem.call(attn, batch, cache)
        if not all(map(torch.equal, before, problem.stored(cache))):
            raise Mismatch("it writes to the cache for pages or slots that lie outside it")
