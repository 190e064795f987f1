"""Storing a tile's results, and merging them where several programs have split its keys."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from attnmux.backends.triton.base import TritonBackend, power_of_two
from attnmux.backends.triton.online import LOG2_E, finish, weigh
from attnmux.backends.triton.schedule import Sequences, locate, this_task


class Results(NamedTuple):
    """One argument of a kernel."""

    out: torch.Tensor
    token_stride: int
    head_stride: int
    channel_stride: int
    lse: torch.Tensor | None
    split_out: torch.Tensor
    """float32 [tasks that are splits, kv_heads, kept rows, value_dim]: the rows that any tile has."""
    split_lse: torch.Tensor

    @classmethod
    def of(cls, out: torch.Tensor, lse: torch.Tensor | None, slots: int) -> "Results":
        """The splits' memory is the call's and not the plan's, which threads and streams may share."""
        split_out = out.new_empty((slots, out.shape[2]), dtype=torch.float32)
        token, head, channel = out.stride()
        return cls(out, token, head, channel, lse, split_out, split_out.new_empty(slots))


def merge_splits(
    backend: TritonBackend[Any],
    results: Results,
    plan: Sequences,
    tasks: torch.Tensor,
    kept_rows: int,
    shape: Any,
) -> None:
    """`shape` has the call's heads, group and value_dim, and the rows of a tile."""
    kv_heads = shape.heads // shape.group
    if backend.gpu.generation == "interpreter":
        rows, splits, width = max(power_of_two(shape.rows) // 2, 1), 4, 256
    else:  # Short tiles are split many ways, and tall ones seldom more than a few.
        rows, splits, width = (2, 16, 128) if shape.rows <= 32 else (16, 2, 128)
    width = min(width, power_of_two(shape.value_dim))
    blocks = -(-kept_rows // rows) * -(-shape.value_dim // width)
    grid = len(results.split_lse) // (kv_heads * kept_rows), kv_heads, blocks
    backend.launch(merge_splits_kernel, grid, results, plan, tasks, kept_rows, shape, rows, splits, width)


@triton.jit
def _row_of_out(results: tl.tensor, token: tl.tensor, head: tl.tensor) -> tl.tensor:
    return results.out + token.to(tl.int64) * results.token_stride + head.to(tl.int64) * results.head_stride


@triton.jit
def _first_slot(task: tl.tensor, kept_rows: tl.tensor) -> tl.tensor:
    return (task.to(tl.int64) * tl.num_programs(1) + tl.program_id(1)) * kept_rows


@triton.jit
def store_results(
    results: tl.tensor,
    sums: tl.tensor,
    factor: tl.tensor,
    lse: tl.tensor,
    token: tl.tensor,
    head: tl.tensor,
    exists: tl.tensor,
    is_split: tl.tensor,
    kept_rows: tl.tensor,
    SHAPE: tl.constexpr,
) -> None:
    if is_split:
        slots = _first_slot(tl.program_id(0), kept_rows) + tl.arange(0, SHAPE.rows)
        tl.store(results.split_lse + slots, lse, exists)
        _store_parts(results.split_out + slots * SHAPE.value_dim, 1, sums, factor, exists, SHAPE)
    else:
        if results.lse is not None:
            tl.store(results.lse + token.to(tl.int64) * SHAPE.heads + head, lse, exists)
        _store_parts(_row_of_out(results, token, head), results.channel_stride, sums, factor, exists, SHAPE)


@triton.jit
def _store_parts(
    rows: tl.tensor,
    stride: tl.tensor,
    sums: tl.tensor,
    factor: tl.tensor,
    wanted: tl.tensor,
    SHAPE: tl.constexpr,
) -> None:
    for i in tl.static_range(len(SHAPE.value_parts)):
        channels = SHAPE.value_parts[i][0] + tl.arange(0, SHAPE.value_parts[i][1])[None, :]
        pointers = rows[:, None] + channels.to(tl.int64) * stride
        tl.store(pointers, sums[i] * factor[:, None], wanted[:, None] & (channels < SHAPE.value_dim))


@triton.jit(do_not_specialize=["kept_rows"])
def merge_splits_kernel(
    results: tl.tensor,
    plan: tl.tensor,
    tasks: tl.tensor,
    kept_rows: tl.tensor,
    SHAPE: tl.constexpr,
    ROWS: tl.constexpr,
    SPLITS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """The grid is tasks, by KV heads, by blocks of ROWS rows and WIDTH channels.

    The programs of a tile's first split merge all of its splits, SPLITS at a time.
    """
    sequence, tile, split, splits = this_task(tasks)
    if (sequence < 0) | (split > 0) | (splits == 1):
        return
    COLUMNS: tl.constexpr = (SHAPE.value_dim + WIDTH - 1) // WIDTH
    rows = tl.program_id(2) // COLUMNS * ROWS + tl.arange(0, ROWS)
    channels = tl.program_id(2) % COLUMNS * WIDTH + tl.arange(0, WIDTH)[None, :]
    token, head, exists = locate(plan, sequence, tile, rows, tl.program_id(1), SHAPE.group, SHAPE.rows)
    exists &= rows < kept_rows
    top, total = tl.full((ROWS,), -float("inf"), tl.float32), tl.full((ROWS,), 0, tl.float32)
    sums = tl.full((ROWS, WIDTH), 0, tl.float32)
    for start in range(0, splits, SPLITS):
        numbers = start + tl.arange(0, SPLITS)[None, :]
        slots = _first_slot(tl.program_id(0) + numbers, kept_rows) + rows[:, None]
        written = exists[:, None] & (numbers < splits)
        lses = tl.load(results.split_lse + slots, written, other=-float("inf"))
        pointers = results.split_out + slots[:, :, None] * SHAPE.value_dim + channels[None]
        outs = tl.load(pointers, written[:, :, None] & (channels < SHAPE.value_dim)[None], other=0)
        weights, kept, top, total = weigh(lses, LOG2_E, top, total)
        sums = sums * kept[:, None] + tl.sum(weights[:, :, None] * outs, 1)
    factor, lse = finish(top, total, None)
    targets = _row_of_out(results, token, head)[:, None] + channels.to(tl.int64) * results.channel_stride
    tl.store(targets, sums * factor[:, None], exists[:, None] & (channels < SHAPE.value_dim))
    if results.lse is not None and tl.program_id(2) % COLUMNS == 0:
        tl.store(results.lse + token.to(tl.int64) * SHAPE.heads + head, lse, exists)
