"""Cutting a plan into tasks, each the work of one program for one KV head.

A sequence has a row for each query token and each head of a group, token by token. A tile is a run of
those rows, and a task is a tile with all of its keys or with one split of them.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from attnmux.plan import Plan


class Sequences(NamedTuple):
    """A plan's tensors on the device, as one argument of a kernel."""

    query_starts: torch.Tensor
    query_lens: torch.Tensor
    kv_lens: torch.Tensor
    key_starts: torch.Tensor
    key_lo: torch.Tensor
    key_hi: torch.Tensor
    page_table: torch.Tensor | None

    @classmethod
    def of(cls, plan: Plan, device: torch.device) -> "Sequences":
        return cls._make(x if (x := getattr(plan, name)) is None else x.to(device) for name in cls._fields)


@dataclass(frozen=True)
class Scheduler:
    """For the sequences whose query_len is in `lens`. It reads no value of a plan that is on the device."""

    lens: range
    group: int
    rows: int
    reach: int
    """About the most keys that a tile sees."""
    enough: int
    """The number of tasks that keeps the GPU busy. Keys are split until no task is far above its share."""
    split_keys: int
    """The fewest keys that are worth a split."""
    most_splits: int

    def _cut(self, plan: Plan) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """Each sequence's tiles, keys and splits."""
        lens, keys = plan.query_lens, plan.kv_lens.clamp(max=self.reach)
        tiles = (lens * self.group + (self.rows - 1)) // self.rows
        tiles *= (lens >= self.lens[0]) & (lens <= self.lens[-1])
        share = (((tiles * keys).sum() + (self.enough - 1)) // self.enough).clamp(min=self.split_keys)
        return tiles, keys, (keys // share).clamp(1, self.most_splits)

    def counts(self, plan: Plan) -> tuple[int, int]:
        """The tasks, and those among them that are splits. On the device, the most that there can be."""
        if plan.max_query_len < self.lens[0]:
            return 0, 0
        if not plan.on_device:
            tiles, _, splits = self._cut(plan)
            return int((tiles * splits).sum()), int((tiles * splits)[splits > 1].sum())
        tokens, longest = len(plan.key_lo), min(plan.max_query_len, self.lens[-1])
        sequences = min(len(plan.query_lens), tokens // self.lens[0])
        each = -(-longest * self.group // self.rows)
        most_tiles = min(sequences * each, tokens * self.group // self.rows + sequences)
        most_splits = min(min(plan.max_kv_len, self.reach) // self.split_keys, self.most_splits)
        split_tasks = min(most_tiles * most_splits, self.enough) if most_splits > 1 else 0
        return min(most_tiles + split_tasks, most_tiles * max(most_splits, 1)), split_tasks

    def tasks(self, plan: Plan, count: int) -> torch.Tensor:
        """int32 [count, 4]: the sequence (-1 in a spare task), its tile, the split, and the tile's splits.

        Long sequences come first, and so do the last tiles of each, which a causal mask makes the
        slowest. That also puts all splits at the start.
        """
        tiles, keys, splits = self._cut(plan)
        order = keys.argsort(descending=True, stable=True)
        ends = (tiles * splits)[order].cumsum(0)
        slots = torch.arange(count, device=ends.device)
        ranks = torch.searchsorted(ends, slots, right=True).clamp(max=len(ends) - 1)
        sequences, left = order[ranks], ends[ranks] - 1 - slots
        splits = splits[sequences]
        columns = sequences.masked_fill(left < 0, -1), left // splits, splits - 1 - left % splits, splits
        return torch.stack(columns, 1).int()


def has_gaps(plan: Plan) -> bool:
    """Whether keys that no row sees may lie between those of a tile, as only key ranges can arrange."""
    if plan.on_device or plan.max_query_len < 2:
        return False
    rows = (plan.key_lo < plan.key_hi).nonzero()[:, 0]
    owners = torch.searchsorted(plan.query_starts, rows, right=True)
    lo, hi = plan.key_lo[rows], plan.key_hi[rows]
    return bool(((owners[1:] == owners[:-1]) & ((lo[1:] > hi[:-1]) | (hi[1:] < lo[:-1]))).any())


@triton.jit
def this_task(tasks: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    task = tasks + 4 * tl.program_id(0)
    return tl.load(task), tl.load(task + 1), tl.load(task + 2), tl.load(task + 3)


@triton.jit
def locate(
    plan: tl.tensor,
    sequence: tl.tensor,
    tile: tl.tensor,
    rows: tl.tensor,
    kv_head: tl.tensor,
    GROUP: tl.constexpr,
    ROWS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """For some rows of a tile: the token in the call, the head, and whether the sequence has that row."""
    first = tile.to(tl.int64) * ROWS
    rows += (first % GROUP).to(tl.int32)
    query = (first // GROUP).to(tl.int32) + rows // GROUP
    token = tl.load(plan.query_starts + sequence).to(tl.int32) + query
    head = kv_head * GROUP + rows % GROUP
    return token, head, query < tl.load(plan.query_lens + sequence).to(tl.int32)
