"""What the linear family's kernels share. They keep rows, heads, channels and slots in int64."""

import triton
import triton.language as tl

_SEARCHED = tl.constexpr(256)
"""The number of sequences or tokens that a search takes at a time."""
_EXPONENT_BITS = tl.constexpr(0x7F800000)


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
def last_token_with(slot: tl.tensor, targets: tl.tensor, length: tl.tensor) -> tl.tensor:
    """Gives the last of a sequence's tokens whose target is the slot, or -1."""
    found, end = tl.full([], -1, tl.int64), length
    while (end > 0) & (found < 0):
        some = end - 1 - tl.arange(0, _SEARCHED)
        found = tl.max(tl.where(tl.load(targets + some, some >= 0, other=-1) == slot, some, -1))
        end -= _SEARCHED
    return found


@triton.jit
def is_chunked(targets: tl.tensor, length: tl.tensor, shortest: tl.tensor) -> tl.tensor:
    """Whether the chunked kernels take the sequence whose targets these are.

    They leave those of fewer than `shortest` tokens. They also leave those whose first two tokens both have a
    target, as in a tree or a chain of drafts, since writing the states then takes most of the time.
    """
    is_long = length >= shortest
    return is_long & ((tl.load(targets, is_long, other=0) < 0) | (tl.load(targets + 1, is_long, other=0) < 0))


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


@triton.jit
def power_below(x: tl.tensor) -> tl.tensor:
    """Gives the largest power of two that is at most x."""
    return (x.to(tl.int32, bitcast=True) & _EXPONENT_BITS).to(tl.float32, bitcast=True)


@triton.jit
def rounded_rows(x: tl.tensor, DTYPE: tl.constexpr, RESCALES: tl.constexpr) -> tl.tuple:
    """Gives x times scales of [rows, 1] in DTYPE, and the scales.

    They are 1, or with RESCALES the powers of two that bring each row to the top of float16's range.
    """
    scales = tl.full([x.shape[0], 1], 1.0, tl.float32)
    if RESCALES:
        scales = 2.0**14 / power_below(tl.maximum(tl.max(tl.abs(x), 1, keep_dims=True), 2.0**-24))
    return (x * scales).to(DTYPE), scales
