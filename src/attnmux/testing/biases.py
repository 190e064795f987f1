"""Random biases, in each form that a call may pass."""

import math
from typing import NamedTuple

import torch

SEQUENCES, HEADS, QUERIES = range(3)
_MAX_ELEMENTS = 1 << 23  # Beyond this, sequences and then heads share a bias, as they do in real models.


class BiasForm(NamedTuple):
    """How a scenario's bias differs from the usual one.

    Attributes:
        boolean: Whether it is a mask. Otherwise it has the spec's dtype, or float32 in a strided layer.
        shared_by: The axes that have a size of 1.
        hides: Whether it hides single keys, whole rows and whole blocks.
    """

    boolean: bool = False
    shared_by: tuple[int, ...] = ()
    hides: bool = False


def random_bias(
    form: BiasForm, sizes: tuple[int, int, int, int], is_strided: bool, generator: torch.Generator
) -> torch.Tensor:
    """A float32 or boolean bias on the CPU, for so many sequences, heads, queries and keys."""
    shape = [1 if axis in form.shared_by else size for axis, size in enumerate(sizes)]
    for axis in (SEQUENCES, HEADS):
        shape[axis] = 1 if math.prod(shape) > _MAX_ELEMENTS else shape[axis]
    if is_strided:  # It is then larger than needed.
        shape[QUERIES], shape[-1] = shape[QUERIES] + 3 * (QUERIES not in form.shared_by), shape[-1] + 5
    values = torch.randn(shape, generator=generator)
    if not form.hides:
        return values > -0.5 if form.boolean else values
    visible = (torch.rand(shape, generator=generator) > 0.1) & _visible_blocks(shape)
    return visible if form.boolean else values.masked_fill_(~visible, -torch.inf)


def _visible_blocks(shape: list[int]) -> torch.Tensor:
    """A chessboard that all heads share, so that a kernel's tile can lie in one hidden square.

    Some rows see nothing. Others see a single key in a square that is otherwise hidden, so a kernel that
    skips a block without looking at all of it loses that row's whole result.
    """
    sequence, head, query, key = torch.meshgrid(*(torch.arange(size) for size in shape), indexing="ij")
    sequence, head, query = sequence[:, :1, :1, :1], head[:1, :, :1, :1], query[:1, :1, :, :1]
    key, side = key[:1, :1, :1], 1 << max(shape[-1] // 4, 1).bit_length() - 1
    row, rank = sequence + head + query, sequence + query // side
    single = (2 + rank % 2) * side + side // 3
    return torch.where(row % 61 == 2, key == single, ((rank + key // side) % 2 == 1) & (row % 7 != 3))
