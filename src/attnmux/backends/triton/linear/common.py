"""What the linear family's kernels share. They keep rows, heads, channels and slots in int64."""

import triton
import triton.language as tl

_SEARCHED = tl.constexpr(256)
"""The number of sequences that `block_at` searches at a time."""


def blocks_in(tokens: int, sequences: int, block: int) -> int:
    """Gives the most block numbers that `block_at` needs for so many sequences within so many tokens."""
    return tokens // block + sequences


@triton.jit
def block_at(number: tl.tensor, starts: tl.tensor, sequences: tl.tensor, BLOCK: tl.constexpr) -> tl.tuple:
    """Gives a block's sequence, and how many of that sequence's tokens come before the block.

    Sequence i's blocks are numbered from starts[i] // BLOCK + i on. That leaves room for each sequence, and
    needs no table that would have to follow a batch on the device. Some numbers are spare, and for those the
    result is at least the sequence's length.
    """
    begun = 0
    for first in range(0, sequences, _SEARCHED):
        some = first + tl.arange(0, _SEARCHED)
        first_blocks = tl.load(starts + some, some < sequences, other=0) // BLOCK + some
        begun += tl.sum(((first_blocks <= number) & (some < sequences)).to(tl.int32))
    sequence = tl.maximum(begun - 1, 0)
    before = (number - tl.load(starts + sequence) // BLOCK - sequence) * BLOCK
    return sequence, tl.where(begun > 0, before, 1 << 40)


@triton.jit
def is_slot(slot: tl.tensor, slots: tl.tensor) -> tl.tensor:
    return (slot >= 0) & (slot < slots)


@triton.jit
def load_state(
    state: tl.tensor, slot_stride: tl.tensor, slot: tl.tensor, slots: tl.tensor, mask: tl.tensor
) -> tl.tensor:
    """Loads a slot's state, where `state` points into slot 0. A slot that does not exist gives zeros."""
    held = tl.full(mask.shape, 0.0, tl.float32)
    if is_slot(slot, slots):
        held = tl.load(state + slot * slot_stride, mask, other=0.0)
    return held


@triton.jit
def inverse_norm(x: tl.tensor) -> tl.tensor:
    """Gives 1 over the L2 norm along the last axis."""
    x = x.to(tl.float32)
    return tl.rsqrt(tl.sum(x * x, -1) + 1e-6)
