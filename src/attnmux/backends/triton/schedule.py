"""Cutting a plan into tasks. A task is the work of one program, and is repeated for each KV head.

The query heads that share a KV head are a group. A sequence's rows for one KV head go token by token, and
within a token through the heads of the group (FlashAttention's PackGQA). A task is one tile of those rows,
with all of its keys or with one split of them.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl

from attnmux.backends.triton.base import TritonBackend
from attnmux.batch import Integers
from attnmux.options import MAX_LENGTH
from attnmux.plan import Plan
from attnmux.upload import to_device

_NO_TASKS = torch.empty(0, 4, dtype=torch.int32, device="cpu")


class PlanTensors(NamedTuple):
    """A plan's tensors on the device, as one argument of a kernel."""

    query_starts: torch.Tensor
    query_lens: torch.Tensor
    kv_lens: torch.Tensor
    key_starts: torch.Tensor
    """See `first_key`."""
    key_lo: torch.Tensor
    key_hi: torch.Tensor
    pages: torch.Tensor | None
    """On the host the entries of `Plan.pages`, and on the device the dense table."""

    @classmethod
    def of(cls, plan: Plan, device: torch.device) -> "PlanTensors":
        starts, pages = plan.key_starts, None
        if plan.on_device:  # Anything derived from the table would have to be refreshed with it.
            pages = plan.page_table
        elif plan.pages is not None:
            starts, pages = plan.pages.starts, to_device(plan.pages.entries, device)
        fields = plan.query_starts, plan.query_lens, plan.kv_lens, starts, plan.key_lo, plan.key_hi
        return cls._make([*(to_device(x, device) for x in fields), pages])

    @property
    def table_stride(self) -> int:
        return self.pages.stride(0) if self.pages is not None and self.pages.dim() == 2 else 0


@triton.jit
def first_key(plan: tl.tuple, table_stride: tl.tensor, sequence: tl.tensor) -> tl.tensor:
    """Points to the page of a sequence's key 0, which may not be there. Without a cache, gives its row in k.

    A ragged table has a stride of 0, and a dense one has starts of 0, so that one kernel serves both.
    """
    start = tl.load(plan.key_starts + sequence)
    if plan.pages is not None:
        start = plan.pages + (start + sequence.to(tl.int64) * table_stride)
    return start


@dataclass(frozen=True)
class Scheduler:
    """Makes the tasks of one launch. For a plan on the device, `tasks_kernel` does what `tasks` does."""

    query_lens: range
    """Only sequences with such a number of queries get tasks."""
    group: int
    block_m: int
    max_keys: int = MAX_LENGTH
    """Roughly the most keys that a tile can see, given the window or the chunk."""
    target_tasks: int = 1
    """The number of tasks that keeps the GPU busy. Keys are split until no task is far above its share."""
    min_split_keys: int = 1
    """The fewest keys that are worth a split."""
    max_splits: int = 1
    """With the default, keys are never split."""

    def schedule(self, plan: Plan, backend: TritonBackend[Any]) -> "Tasks":
        count, split_tasks = self.counts(plan)
        if not count:
            return Tasks(self, _NO_TASKS, 0)
        if not plan.on_device:
            return Tasks(self, to_device(self.tasks(plan, count), backend.device), split_tasks)
        table = torch.empty(count, 4, dtype=torch.int32, device=backend.device)
        lens = self.query_lens[0], self.query_lens[-1]
        splitting = self.max_keys, self.target_tasks, self.min_split_keys, self.max_splits
        policy = _Policy(*lens, self.group, self.block_m, *splitting, backend.planning_block)
        grid = (len(plan.query_lens),)
        refresh = backend.bound(tasks_kernel, grid, plan.query_lens, plan.kv_lens, table, count, policy)
        refresh()
        return Tasks(self, table, split_tasks, refresh)

    def _cut(self, plan: Plan) -> tuple[Integers, Integers, Integers]:
        """Gives each sequence's numbers of tiles, of keys that a tile sees, and of splits of a tile."""
        lens, keys = plan.query_lens.numpy(), np.minimum(plan.kv_lens.numpy(), self.max_keys)
        tiles = (lens * self.group + (self.block_m - 1)) // self.block_m
        tiles *= (lens >= self.query_lens[0]) & (lens <= self.query_lens[-1])
        share = (int((tiles * keys).sum()) + (self.target_tasks - 1)) // self.target_tasks
        return (
            tiles,
            keys,
            np.maximum(np.minimum(keys // max(share, self.min_split_keys), self.max_splits), 1),
        )

    def counts(self, plan: Plan) -> tuple[int, int]:
        """Counts the tasks, and those among them that are splits.

        For a plan on the device these are upper bounds, so that a CUDA graph keeps its grid as lengths
        change.
        """
        if plan.max_query_len < self.query_lens[0]:
            return 0, 0
        if not plan.on_device:
            tiles, _, splits = self._cut(plan)
            return int((tiles * splits).sum()), int((tiles * splits)[splits > 1].sum())
        tokens, longest = len(plan.key_lo), min(plan.max_query_len, self.query_lens[-1])
        sequences = min(len(plan.query_lens), tokens // self.query_lens[0])
        each = -(-longest * self.group // self.block_m)
        most_tiles = min(sequences * each, tokens * self.group // self.block_m + sequences)
        most_splits = min(min(plan.max_kv_len, self.max_keys) // self.min_split_keys, self.max_splits)
        split_tasks = min(most_tiles * most_splits, self.target_tasks) if most_splits > 1 else 0
        return min(most_tiles + split_tasks, most_tiles * max(most_splits, 1)), split_tasks

    def tasks(self, plan: Plan, count: int) -> torch.Tensor:
        """Lists the tasks as int32 [count, 4]: the sequence, the tile, the split, and the number of splits.

        A spare task is all -1. Long sequences come first, which puts all splits at the start.
        Within a sequence the last tiles come first, because a causal mask makes them the slowest.
        """
        tiles, keys, splits = self._cut(plan)
        order = np.argsort(-keys, kind="stable")
        each = (tiles * splits)[order]
        sequences = np.repeat(order, each)
        left = np.repeat(each.cumsum(), each) - 1 - np.arange(len(sequences))
        splits, table = splits[sequences], np.full((count, 4), -1, np.int32)
        table[: len(sequences)].T[:] = sequences, left // splits, splits - 1 - left % splits, splits
        return torch.from_numpy(table)


class Tasks(NamedTuple):
    """The tasks of one launch."""

    scheduler: Scheduler
    table: torch.Tensor
    """What `Scheduler.tasks` gives, on the device."""
    split_tasks: int
    """Only this many tasks, at the start of the table, may be splits."""
    refresh: Callable[[], None] = lambda: None
    """Updates the table after its plan has changed on the device."""


class _Policy(NamedTuple):
    """A Scheduler's fields, as compile-time constants."""

    shortest: int
    longest: int
    group: int
    block_m: int
    max_keys: int
    target_tasks: int
    min_split_keys: int
    max_splits: int
    block: int


@triton.jit
def _tiles_and_keys(
    query_lens: tl.tensor, kv_lens: tl.tensor, sequence: tl.tensor, POLICY: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    exists = sequence < tl.num_programs(0)
    length = tl.load(query_lens + sequence, exists, other=0)
    tiles = (length * POLICY.group + (POLICY.block_m - 1)) // POLICY.block_m
    keys = tl.minimum(tl.load(kv_lens + sequence, exists, other=0), POLICY.max_keys)
    return tl.where((length >= POLICY.shortest) & (length <= POLICY.longest), tiles, 0), keys


@triton.jit
def _splits(keys: tl.tensor, work: tl.tensor, POLICY: tl.constexpr) -> tl.tensor:
    share = tl.maximum((work + (POLICY.target_tasks - 1)) // POLICY.target_tasks, POLICY.min_split_keys)
    return tl.maximum(tl.minimum(keys // share, POLICY.max_splits), 1)


@triton.jit(do_not_specialize=["count"])
def tasks_kernel(
    query_lens: tl.tensor, kv_lens: tl.tensor, tasks: tl.tensor, count: tl.tensor, POLICY: tl.constexpr
) -> None:
    """Fills the `count` tasks. A program takes one sequence, and counts the tasks of those that go first."""
    BLOCK: tl.constexpr = POLICY.block
    sequence, sequences, steps = tl.program_id(0), tl.num_programs(0), tl.arange(0, BLOCK)
    work = tl.full((), 0, tl.int64)
    for first in range(0, sequences, BLOCK):
        their_tiles, their_keys = _tiles_and_keys(query_lens, kv_lens, first + steps, POLICY)
        work += tl.sum(their_tiles * their_keys)
    tiles, keys = _tiles_and_keys(query_lens, kv_lens, sequence, POLICY)
    start, total = tl.full((), 0, tl.int64), tl.full((), 0, tl.int64)
    for first in range(0, sequences, BLOCK):
        their_tiles, their_keys = _tiles_and_keys(query_lens, kv_lens, first + steps, POLICY)
        theirs = their_tiles * _splits(their_keys, work, POLICY)
        goes_first = (their_keys > keys) | ((their_keys == keys) & (first + steps < sequence))
        start += tl.sum(tl.where(goes_first, theirs, 0))
        total += tl.sum(theirs)

    splits = _splits(keys, work, POLICY)
    end = start + tiles * splits
    for number in range(start, end, BLOCK):
        left, task = end - 1 - number - steps, tasks + 4 * (number + steps.to(tl.int64))
        wanted = (left >= 0) & (number + steps < count)
        tl.store(task, sequence, wanted)
        tl.store(task + 1, left // splits, wanted)
        tl.store(task + 2, splits - 1 - left % splits, wanted)
        tl.store(task + 3, splits, wanted)
    # A turn clears only four tasks, so that even the probe's few spare tasks need several turns.
    fields, last = tl.arange(0, 16), 4 * count.to(tl.int64)
    for spare in range(4 * total + sequence * 16, last, sequences * 16):
        tl.store(tasks + spare + fields, -1, spare + fields < last)


@triton.jit
def this_task(tasks: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Loads this program's row of `Scheduler.tasks`."""
    task = tasks + 4 * tl.program_id(0)
    return tl.load(task), tl.load(task + 1), tl.load(task + 2), tl.load(task + 3)


@triton.jit
def locate(
    plan: tl.tuple,
    sequence: tl.tensor,
    tile: tl.tensor,
    rows: tl.tensor,
    kv_head: tl.tensor,
    GROUP: tl.constexpr,
    BLOCK_M: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Gives the token in the call and the head of some rows of a tile, and whether those rows exist."""
    first = tile.to(tl.int64) * BLOCK_M
    rows += (first % GROUP).to(tl.int32)
    query = (first // GROUP).to(tl.int32) + rows // GROUP
    token = tl.load(plan.query_starts + sequence).to(tl.int32) + query
    head = kv_head * GROUP + rows % GROUP
    return token, head, query < tl.load(plan.query_lens + sequence).to(tl.int32)
