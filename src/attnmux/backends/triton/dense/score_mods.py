"""What changes a score between the product of q and k and the softmax: the softcap and ALiBi.

A new modifier needs only this file: a field of ScoreMods, and its step in `modify_scores`. A bias comes after
them all and has a file of its own, since it also decides which keys are read.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from attnmux.backends.protocol import DenseCall
from attnmux.backends.triton.online_softmax import LOG2_E
from attnmux.specs.softmax import GroupedSpec


class ScoreMods(NamedTuple):
    """A call's modifiers, as one argument of the kernel. One that is None is compiled out."""

    softcap: float | None
    slopes: torch.Tensor | None

    @classmethod
    def of(cls, spec: GroupedSpec, call: DenseCall) -> "ScoreMods":
        return cls(spec.softcap, call.alibi_slopes)


@triton.jit
def load_row_terms(
    mods: tl.tuple,
    plan: tl.tuple,
    tree: tl.tensor,
    sequence: tl.tensor,
    token: tl.tensor,
    head: tl.tensor,
    exists: tl.tensor,
    scale: float,
) -> tl.tuple:
    """Loads what `modify_scores` needs for each row, once for all blocks of keys. `tree` may be None.

    The first term is the factor that modified scores still lack. Without modifiers that is the scale, which
    the softmax then applies at no cost.
    """
    slope, position = 0.0, 0
    if mods.slopes is not None:
        slope = tl.load(mods.slopes + head)
        if tree is None:
            depth = token - tl.load(plan.query_starts + sequence).to(tl.int32)
        else:
            depth = tl.load(tree + token, exists, other=0)
        old = tl.load(plan.kv_lens + sequence) - tl.load(plan.query_lens + sequence)
        position = old.to(tl.int32) + depth
    return scale if mods.softcap is None and mods.slopes is None else 1.0, slope, position


@triton.jit
def modify_scores(
    scores: tl.tensor, keys: tl.tensor, mods: tl.tuple, terms: tl.tuple, scale: float, offset_score: tl.tensor
) -> tl.tensor:
    """Applies the scale and the modifiers to a block's dot products, or does nothing if there are none.

    `keys` are the keys' positions. `offset_score` is what the cache's key offset adds to all scores of a row.
    Only a softcap needs it here.
    """
    _, slope, position = terms
    if mods.softcap is not None:
        scores = _soft_capped(scores * scale + offset_score[:, None], mods.softcap)
    elif mods.slopes is not None:
        scores *= scale
    if mods.slopes is not None:
        scores -= slope[:, None] * tl.abs(position[:, None] - keys[None, :]).to(tl.float32)
    return scores


@triton.jit
def _soft_capped(scores: tl.tensor, cap: tl.tensor) -> tl.tensor:
    """Gives cap * tanh(scores / cap). A series is used near zero, where the exponential loses digits."""
    x = scores * (1 / cap)
    square = x * x
    near = 1 + square * (-1 / 3 + square * (2 / 15 + square * (-17 / 315)))
    far = 1 - 2 / (tl.exp2(x * (2 * LOG2_E)) + 1)
    return tl.where(square < 1 / 16, scores * near, cap * far)
