"""Cutting a plan into tasks. A task is the work of one program, and is repeated for each KV head.

The query heads that share a KV head are a group. A sequence's rows for one KV head go token by token, and
within a token through the heads of the group (FlashAttention's PackGQA). A task is one tile of those rows,
with all of its keys or with one split of them.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from attnmux.options import MAX_LENGTH
from attnmux.plan import Plan


class PlanTensors(NamedTuple):
    """A plan's tensors on the device, as one argument of a kernel."""

    query_starts: torch.Tensor
    query_lens: torch.Tensor
    kv_lens: torch.Tensor
    key_starts: torch.Tensor
    key_lo: torch.Tensor
    key_hi: torch.Tensor
    page_table: torch.Tensor | None

    @classmethod
    def of(cls, plan: Plan, device: torch.device) -> "PlanTensors":
        return cls._make(x if (x := getattr(plan, name)) is None else x.to(device) for name in cls._fields)

    @property
    def table_stride(self) -> int:
        return 0 if self.page_table is None else self.page_table.stride(0)


@dataclass(frozen=True)
class Scheduler:
    """Makes the tasks of one launch. It never fetches a value of a plan that is on the device."""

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

    def schedule(self, plan: Plan, device: torch.device) -> "Tasks":
        count, split_tasks = self.counts(plan)
        table = self.tasks(plan, count) if count else torch.empty(0, 4, dtype=torch.int32, device=device)
        return Tasks(self, table.to(device), split_tasks)

    def _cut(self, plan: Plan) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """Gives each sequence's numbers of tiles, of keys that a tile sees, and of splits of a tile."""
        lens, keys = plan.query_lens, plan.kv_lens.clamp(max=self.max_keys)
        tiles = (lens * self.group + (self.block_m - 1)) // self.block_m
        tiles *= (lens >= self.query_lens[0]) & (lens <= self.query_lens[-1])
        share = ((tiles * keys).sum() + (self.target_tasks - 1)) // self.target_tasks
        return tiles, keys, (keys // share.clamp(min=self.min_split_keys)).clamp(1, self.max_splits)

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

        A spare task has the sequence -1. Long sequences come first, which puts all splits at the start.
        Within a sequence the last tiles come first, because a causal mask makes them the slowest.
        """
        tiles, keys, splits = self._cut(plan)
        order = keys.argsort(descending=True, stable=True)
        ends = (tiles * splits)[order].cumsum(0)
        numbers = torch.arange(count, device=ends.device)
        ranks = torch.searchsorted(ends, numbers, right=True).clamp(max=len(ends) - 1)
        sequences, left = order[ranks], ends[ranks] - 1 - numbers
        splits = splits[sequences]
        columns = sequences.masked_fill(left < 0, -1), left // splits, splits - 1 - left % splits, splits
        return torch.stack(columns, 1).int()


class Tasks(NamedTuple):
    """The tasks of one launch."""

    scheduler: Scheduler
    table: torch.Tensor
    """What `Scheduler.tasks` gives, on the device."""
    split_tasks: int
    """Only this many tasks, at the start of the table, may be splits."""

    def refresh(self, plan: Plan) -> None:
        self.table.copy_(self.scheduler.tasks(plan, len(self.table)))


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
