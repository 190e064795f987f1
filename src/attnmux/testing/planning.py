"""Comparing a backend's planning kernel with torch's planning, on batches that are large and partly invalid.

No attention runs on these batches, so their sizes cost next to nothing.
"""

from typing import Any

import torch

from attnmux.attention import Attention
from attnmux.batch import Batch, DeviceBatch
from attnmux.plan import Plan
from attnmux.plan.builders import PlanBuilder, SparseBuilder
from attnmux.plan.device import Recipe
from attnmux.testing.comparing import Mismatch
from attnmux.testing.problems import Problem

_LONG = 1100  # The page table has this many columns, and the long sequences twice as many new keys.
_LONG_DRAFT = 600  # A kernel may leave far larger trees to torch.
# These are the indices of sequences that are given one trait each, and no other fault.
# Of each pair, one is bad in its first row and one in its last.
_BAD_PARENTS, _BAD_SNAPSHOTS = (7, 9), (10, 12)
_PLAIN_CHAIN, _CHAIN_WITH_GAP, _TREE_WITH_GAP, _TREE_ON_OWN_SLOT = 23, 13, 17, 18
_TOO_FEW_ENTRIES = 19


def check_planning(problem: Problem[Any], attn: Attention[Any], reference: Attention[Any]) -> None:
    """Raises Mismatch unless both plan alike, for the problem's kind of call on a batch of another size."""
    small = problem.on_device(problem.batch(attn.page_size))
    assert isinstance(small, DeviceBatch)
    problem.call(attn, small, problem.cache(reference))
    (builder,) = attn._planner.buffers(small)._builders
    given = _faulty_batch(problem, small, attn.page_size)._device_tensors
    tokens = int(given.query_starts[-1]) + 3
    rows = tokens, tokens if problem.scenario.cached else int(given.kv_lens.abs().sum())
    # A sequence may also lack what it needs because the call leaves out the snapshots or the entries.
    if given.parents is not None and given.snapshots is not None:
        _compare_plans(attn, builder, builder.recipe(given._replace(snapshots=None), rows))
    if isinstance(builder, SparseBuilder) and builder.entries is not None:
        builder = builder._replace(entries=None)
        _compare_plans(attn, builder, builder.recipe(given, rows))
        entries = _faulty_batch(problem, small, attn.page_size)
        entries._device_tensors.kv_lens[_TOO_FEW_ENTRIES] = 1
        builder = builder._replace(entries=entries)
    _compare_plans(attn, builder, builder.recipe(given, rows))


def _compare_plans(attn: Attention[Any], builder: PlanBuilder, recipe: Recipe) -> None:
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
    count, tokens_per_entry = problem.scenario.planned_sequences, getattr(problem.spec, "ratio", None) or 1
    ratio = min(tokens_per_entry, 4)

    def draw(low: int, high: int, *shape: int) -> torch.Tensor:
        return torch.randint(low, high, shape, generator=problem.generator)

    given, query_lens, slots = like._device_tensors, draw(1, 9, count), draw(0, 99, count)
    if given.parents is None and given.snapshots is None:
        query_lens[[0, -1]] = 2 * _LONG * ratio
    else:
        query_lens[:] = 8
        query_lens[[0, *_BAD_PARENTS, *_BAD_SNAPSHOTS]] = _LONG_DRAFT
    kv_lens = query_lens + draw(0, 4 * ratio, count)
    kv_lens[[0, -1]] += _LONG * min(page_size, 256) // 2
    kv_lens[_TOO_FEW_ENTRIES] += 2 * tokens_per_entry
    if given.parents is not None and (chunk := getattr(problem.spec, "chunk", None)):
        kv_lens[0] = _LONG_DRAFT + max(min(chunk, _LONG * page_size) - 20, 0)  # A chunk begins in its tree.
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

    parents, snapshots = _faulty_drafts(query_lens, slots, problem.generator)
    starts, kv_lens, table, slots, parents, snapshots = (
        problem.as_input(x, given.kv_lens.dtype) for x in (starts, kv_lens, table, slots, parents, snapshots)
    )
    batch = Batch.on_device(
        starts,
        kv_lens,
        None if given.page_table is None else table,
        max_query_len=int(query_lens.max()),
        max_kv_len=int(kv_lens.max()),
        slots=None if given.slots is None else slots,
        snapshots=None if given.snapshots is None else snapshots,
        parents=None if given.parents is None else parents,
    )
    assert isinstance(batch, DeviceBatch)
    return batch


def _faulty_drafts(
    query_lens: torch.Tensor, slots: torch.Tensor, generator: torch.Generator
) -> tuple[torch.Tensor, torch.Tensor]:
    """Parents and snapshots for each row. Most sequences are trees with a snapshot of every token."""
    lens = (*query_lens.tolist(), 3)
    parents = [(torch.arange(n) - torch.randint(1, 4, (n,), generator=generator)).clamp(min=-1) for n in lens]
    snapshots = [torch.randint(100, 999, (n,), generator=generator) for n in lens]
    for chain in (_PLAIN_CHAIN, _CHAIN_WITH_GAP):
        parents[chain] = torch.arange(lens[chain]) - 1
    parents[_BAD_PARENTS[0]][0], parents[_BAD_PARENTS[1]][-1] = 0, -2
    snapshots[_BAD_SNAPSHOTS[0]][0], snapshots[_BAD_SNAPSHOTS[1]][-1] = -2, -1
    snapshots[_PLAIN_CHAIN][:] = snapshots[_CHAIN_WITH_GAP][0] = snapshots[_TREE_WITH_GAP][0] = -1
    snapshots[_TREE_ON_OWN_SLOT][0] = slots[_TREE_ON_OWN_SLOT]
    return torch.cat(parents), torch.cat(snapshots)
