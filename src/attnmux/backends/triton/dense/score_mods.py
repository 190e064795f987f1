"""What changes a score between the product of q and k and the softmax: the softcap and ALiBi.

A new modifier needs only this file: a field of ScoreMods, and its step in `modify_scores`.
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
    mods: tl.tuple, plan: tl.tuple, sequence: tl.tensor, token: tl.tensor, head: tl.tensor, scale: float
) -> tl.tuple:
    """Loads what `modify_scores` needs for each row, once for all blocks of keys.

    The first term is the factor that takes modified scores to base 2. Without modifiers it includes the
    scale, which saves a multiplication for each score.
    """
    slope, position = 0.0, 0
    if mods.slopes is not None:
        slope = tl.load(mods.slopes + head)
        end_token = tl.load(plan.query_starts + sequence) + tl.load(plan.query_lens + sequence)
        position = token + (tl.load(plan.kv_lens + sequence) - end_token).to(tl.int32)
    return scale * LOG2_E if mods.softcap is None and mods.slopes is None else LOG2_E, slope, position


@triton.jit
def modify_scores(
    scores: tl.tensor, keys: tl.tensor, mods: tl.tuple, terms: tl.tuple, scale: float, offset_score: tl.tensor
) -> tl.tensor:
    """Applies the scale and the modifiers to a block's dot products, or does nothing if there are none.

    `offset_score` is what the cache's key offset adds to all scores of a row. Only a softcap needs it here.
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
