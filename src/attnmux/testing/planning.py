"""Comparing a backend's planning kernel with torch's planning, on batches that are large and partly invalid.

No attention runs on these batches, so their sizes cost next to nothing.
"""

from typing import Any

import torch

from attnmux.attention import Attention
from attnmux.batch import Batch, DeviceBatch
from attnmux.plan import Plan
from attnmux.plan.builders import SparseBuilder
from attnmux.testing.comparing import Mismatch
from attnmux.testing.problems import Problem

_LONG = 1100  # The page table has this many columns, and the long sequences twice as many new keys.


def check_planning(problem: Problem[Any], attn: Attention[Any], reference: Attention[Any]) -> None:
    """Raises Mismatch unless both plan alike, for the problem's kind of call on a batch of another size."""
    small = problem.on_device(problem.batch(attn.page_size))
    assert isinstance(small, DeviceBatch)
    problem.call(attn, small, problem.cache(reference))
    (builder,) = attn._planner.buffers(small)._builders
    batch = _faulty_batch(problem, small, attn.page_size)
    if isinstance(builder, SparseBuilder) and builder.entries is not None:
        builder = builder._replace(entries=_faulty_batch(problem, small, attn.page_size))
    given = batch._device_tensors
    tokens = int(given.query_starts[-1]) + 3
    recipe = builder.recipe(
        given, (tokens, tokens if problem.scenario.cached else int(given.kv_lens.abs().sum()))
    )
    wanted, found = builder.on_device(recipe), builder.on_device(recipe)
    # A plan with pages has no use for these, so a kernel need not write them.
    unused = [x.key_starts for x in found.plans() if isinstance(x, Plan) and x.page_table is not None]
    for tensor in found.tensors():
        if not any(tensor is x for x in unused):
            tensor.bitwise_not_()
    if (kernel := attn._dispatch.on_device[0]._planning_kernel(recipe, found)) is not None:
        kernel()
        if not all(map(torch.equal, found.tensors(), wanted.tensors())):
            raise Mismatch("its planning kernel does not give the plan that torch's operations give")


def _faulty_batch(problem: Problem[Any], like: DeviceBatch, page_size: int) -> DeviceBatch:
    """A batch with the tensors that `like` has. The sequences at its ends are long, and some are invalid."""
    count, ratio = problem.scenario.planned_sequences, min(getattr(problem.spec, "ratio", None) or 1, 4)

    def draw(low: int, high: int, *shape: int) -> torch.Tensor:
        return torch.randint(low, high, shape, generator=problem.generator)

    query_lens, slots = draw(1, 9, count), draw(0, 99, count)
    query_lens[[0, -1]] = 2 * _LONG * ratio
    kv_lens = query_lens + draw(0, 4 * ratio, count)
    kv_lens[[0, -1]] += _LONG * min(page_size, 256) // 2
    starts, table = (
        torch.cat([torch.zeros(1, dtype=torch.int64), query_lens.cumsum(0)]),
        draw(0, 999, count, _LONG),
    )
    # These have fewer keys than queries, a negative length, a start out of order, and no slot.
    kv_lens[1::7] = query_lens[1::7] - 1
    kv_lens[2:-1:9] = -5
    starts[4:-2:11] += 12
    slots[6:-1:5] = -1
    table[:, ::3] += 1 << 32  # In int64 these pages are invalid, although their lower halves are not.

    given, parents, snapshots = like._device_tensors, None, None
    indices = torch.cat([torch.arange(length) for length in (*query_lens.tolist(), 3)])
    if given.snapshots is not None:
        snapshots = draw(100, 999, len(indices))
        snapshots[starts[3:-2:4] - 1], snapshots[starts[8:-2:12]] = -1, -2  # These are invalid.
        snapshots = problem.as_input(snapshots, given.snapshots.dtype)
    if given.parents is not None:
        parents = (indices - draw(1, 4, len(indices))).clamp(min=-1)
        parents[starts[3:-2:8]], parents[starts[5:-2:10]] = 0, -2  # These are invalid.
        parents = problem.as_input(parents, given.parents.dtype)
    starts, kv_lens, table, slots = (
        problem.as_input(x, given.kv_lens.dtype) for x in (starts, kv_lens, table, slots)
    )
    batch = Batch.on_device(
        starts,
        kv_lens,
        None if given.page_table is None else table,
        max_query_len=int(query_lens.max()),
        max_kv_len=int(kv_lens.max()),
        slots=None if given.slots is None else slots,
        snapshots=snapshots,
        parents=parents,
    )
    assert isinstance(batch, DeviceBatch)
    return batch
