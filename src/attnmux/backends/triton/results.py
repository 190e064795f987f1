"""Storing a tile's output and LSE, and merging them where several programs have split the tile's keys."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from attnmux.backends.triton.base import TritonBackend
from attnmux.backends.triton.online_softmax import finalize, lse_of, natural_step
from attnmux.backends.triton.schedule import PlanTensors, locate, this_task
from attnmux.backends.triton.tensors import power_of_two


class Results(NamedTuple):
    """Where a launch leaves its results, as one argument of a kernel."""

    out: torch.Tensor
    token_stride: int
    head_stride: int
    channel_stride: int
    lse: torch.Tensor | None
    split_out: torch.Tensor
    """The splits' outputs, as float32 [split tasks, kv_heads, used_rows, value_dim].

    `used_rows` is the most rows that any tile of the launch really has, which in decode is often below
    BLOCK_M.
    """
    split_totals: torch.Tensor
    """The row_max and row_sum of each of those rows. An LSE would lose the sum beside a very low score."""

    @classmethod
    def of(
        cls, backend: TritonBackend[Any], out: torch.Tensor, lse: torch.Tensor | None, split_rows: int
    ) -> "Results":
        token, head, channel = out.stride()
        splits = backend.scratch(split_rows, out.shape[2]), backend.scratch(split_rows, 2)
        return cls(out, token, head, channel, lse, *splits)


class MergeConstants(NamedTuple):
    """Those compile-time constants of a dense or sparse launch that its merge depends on."""

    heads: int
    group: int
    value_dim: int
    block_m: int


def merge_splits(
    backend: TritonBackend[Any],
    results: Results,
    plan: PlanTensors,
    tasks: torch.Tensor,
    used_rows: int,
    constants: Any,
) -> None:
    """Launches the merge, if there are splits. `constants` are those of the kernel that made them."""
    # Anything that the merge does not read would only make Triton compile it again.
    constants = MergeConstants._make(getattr(constants, name) for name in MergeConstants._fields)
    plan, kv_heads = plan._replace(pages=None), constants.heads // constants.group
    if backend.gpu.generation == "interpreter":
        rows, splits, width = max(power_of_two(constants.block_m) // 2, 1), 4, 256
    else:  # Short tiles are split many ways, and tall ones seldom more than a few.
        rows, splits, width = (2, 16, 128) if constants.block_m <= 32 else (16, 2, 128)
    width = min(width, power_of_two(constants.value_dim))
    blocks = -(-used_rows // rows) * -(-constants.value_dim // width)
    grid = len(results.split_totals) // (kv_heads * used_rows), kv_heads, blocks
    backend.launch(merge_splits_kernel, grid, results, plan, tasks, used_rows, constants, rows, splits, width)


@triton.jit
def _row_of_out(results: tl.tuple, token: tl.tensor, head: tl.tensor) -> tl.tensor:
    return results.out + token.to(tl.int64) * results.token_stride + head.to(tl.int64) * results.head_stride


@triton.jit
def _first_split_row(task: tl.tensor, used_rows: tl.tensor) -> tl.tensor:
    return (task.to(tl.int64) * tl.num_programs(1) + tl.program_id(1)) * used_rows


@triton.jit
def store_results(
    results: tl.tuple,
    acc: tl.tuple,
    factor: tl.tensor,
    totals: tl.tuple,
    token: tl.tensor,
    head: tl.tensor,
    exists: tl.tensor,
    is_split: tl.tensor,
    used_rows: tl.tensor,
    CONST: tl.constexpr,
) -> None:
    """Stores `acc * factor` and the LSE in the call's tensors, or for a split where the merge reads."""
    if is_split:
        split_rows = _first_split_row(tl.program_id(0), used_rows) + tl.arange(0, CONST.block_m)
        tl.store(results.split_totals + 2 * split_rows, totals[0], exists)
        tl.store(results.split_totals + 2 * split_rows + 1, totals[1], exists)
        _store_parts(results.split_out + split_rows * CONST.value_dim, 1, acc, factor, exists, CONST)
    else:
        if results.lse is not None:
            tl.store(results.lse + token.to(tl.int64) * CONST.heads + head, lse_of(totals), exists)
        _store_parts(_row_of_out(results, token, head), results.channel_stride, acc, factor, exists, CONST)


@triton.jit
def _store_parts(
    rows: tl.tensor,
    stride: tl.tensor,
    acc: tl.tuple,
    factor: tl.tensor,
    wanted: tl.tensor,
    CONST: tl.constexpr,
) -> None:
    for i in tl.static_range(len(CONST.value_parts)):
        channels = CONST.value_parts[i][0] + tl.arange(0, CONST.value_parts[i][1])[None, :]
        pointers = rows[:, None] + channels.to(tl.int64) * stride
        tl.store(pointers, acc[i] * factor[:, None], wanted[:, None] & (channels < CONST.value_dim))


@triton.jit(do_not_specialize=["used_rows"])
def merge_splits_kernel(
    results: tl.tuple,
    plan: tl.tuple,
    tasks: tl.tensor,
    used_rows: tl.tensor,
    CONST: tl.constexpr,
    ROWS: tl.constexpr,
    SPLITS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Weighs the outputs of a tile's splits by their totals, SPLITS at a time.

    The grid is tasks, by KV heads, by pieces of ROWS rows and WIDTH channels. Only the programs of a tile's
    first split have work.
    """
    sequence, tile, split, splits = this_task(tasks)
    if (sequence < 0) | (split > 0) | (splits == 1):
        return
    COLUMNS: tl.constexpr = (CONST.value_dim + WIDTH - 1) // WIDTH
    rows = tl.program_id(2) // COLUMNS * ROWS + tl.arange(0, ROWS)
    channels = tl.program_id(2) % COLUMNS * WIDTH + tl.arange(0, WIDTH)[None, :]
    token, head, exists = locate(plan, sequence, tile, rows, tl.program_id(1), CONST.group, CONST.block_m)
    exists &= rows < used_rows
    row_max, row_sum = tl.full((ROWS,), -float("inf"), tl.float32), tl.full((ROWS,), 0, tl.float32)
    acc = tl.full((ROWS, WIDTH), 0, tl.float32)
    for start in range(0, splits, SPLITS):
        numbers = start + tl.arange(0, SPLITS)[None, :]
        split_rows = _first_split_row(tl.program_id(0) + numbers, used_rows) + rows[:, None]
        written = exists[:, None] & (numbers < splits)
        maxima = tl.load(results.split_totals + 2 * split_rows, written, other=-float("inf"))
        sums = tl.load(results.split_totals + 2 * split_rows + 1, written, other=0)
        pointers = results.split_out + split_rows[:, :, None] * CONST.value_dim + channels[None]
        outs = tl.load(pointers, written[:, :, None] & (channels < CONST.value_dim)[None], other=0)
        weights, rescale, row_max, row_sum = natural_step(maxima, sums, row_max, row_sum)
        acc = acc * rescale[:, None] + tl.sum(weights[:, :, None] * outs, 1)
    factor, totals = finalize(row_max, row_sum, None)
    targets = _row_of_out(results, token, head)[:, None] + channels.to(tl.int64) * results.channel_stride
    tl.store(targets, acc * factor[:, None], exists[:, None] & (channels < CONST.value_dim))
    if results.lse is not None and tl.program_id(2) % COLUMNS == 0:
        tl.store(results.lse + token.to(tl.int64) * CONST.heads + head, lse_of(totals), exists)
