"""Reading a call's bias or boolean mask in place, a block at a time."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

_CODE = tl.constexpr((1 << 32) + 1)


class BiasLayout(NamedTuple):
    """Where a bias has each row, as one argument of the kernel.

    Its strides follow the batch's lengths, and Triton compiles for whether an integer in a tuple is 1, is a
    multiple of 16 or needs 64 bits. So a stride s is passed as 2 * s + _CODE, which is always odd and wide.
    """

    batch_indices: torch.Tensor | None
    sequence_stride: int
    head_stride: int
    query_stride: int
    key_stride: int | None
    """None stands for 1, which lets neighbouring threads load neighbouring keys."""

    @classmethod
    def of(cls, bias: torch.Tensor, batch_indices: torch.Tensor | None) -> "BiasLayout":
        sequence, head, query, key = (2 * stride + _CODE.value for stride in bias.stride())
        return cls(batch_indices, sequence, head, query, None if bias.stride(3) == 1 else key)


@triton.jit
def _decoded(stride: tl.tensor) -> tl.tensor:
    return (stride - _CODE) >> 1


@triton.jit
def bias_rows(
    bias: tl.tensor, layout: tl.tuple, plan: tl.tuple, sequence: tl.tensor, token: tl.tensor, head: tl.tensor
) -> tl.tensor:
    """Points to key 0 of each row."""
    index = sequence if layout.batch_indices is None else tl.load(layout.batch_indices + sequence)
    query = token - tl.load(plan.query_starts + sequence)
    bias += index * _decoded(layout.sequence_stride)
    return bias + head * _decoded(layout.head_stride) + query * _decoded(layout.query_stride)


@triton.jit
def load_bias(
    rows: tl.tensor, layout: tl.tuple, keys: tl.tensor, visible: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Gives what to add to a block's scores, and which of the `visible` ones the bias leaves so.

    No other entry is read, since it may hold NaN or lie outside the tensor.
    """
    steps = keys if layout.key_stride is None else keys * _decoded(layout.key_stride)
    pointers = rows[:, None] + steps[None, :]
    if rows.dtype.element_ty == tl.int1:
        terms, visible = 0.0, tl.load(pointers, visible, other=0) != 0
    else:
        terms = tl.load(pointers, visible, other=-float("inf")).to(tl.float32)
        visible = terms != -float("inf")
    return terms, visible
