"""The mask rule, which gives each query one range [lo, hi) of its own sequence's keys.

It takes numpy arrays for a batch on the host, and torch tensors for one on the device.
"""

from typing import TypeVar

import numpy as np
import torch

from attnmux.batch import Integers

ArrayT = TypeVar("ArrayT", Integers, torch.Tensor)


def visible_range(
    positions: ArrayT,
    kv_lens: ArrayT | int,
    causal: bool,
    window: int | None,
    chunk: int | None,
    ratio: int = 1,
) -> tuple[ArrayT, ArrayT]:
    """The keys that the query at each position sees, or [0, 0) if it sees none.

    With a `ratio` the keys are compressed entries. An entry stands for that many tokens, and is visible from
    the last of them on.
    """
    xp = torch if isinstance(positions, torch.Tensor) else np
    lo, hi = xp.zeros_like(positions), kv_lens
    if causal:
        hi = xp.minimum(hi, positions + 1)
    if window:
        lo, hi = xp.maximum(lo, positions + (1 - window)), xp.minimum(hi, positions + window)
    if chunk:
        start = positions // chunk * chunk
        lo, hi = xp.maximum(lo, start), xp.minimum(hi, start + chunk)
    if ratio > 1:
        hi = hi // ratio
    is_visible = lo < hi
    return lo * is_visible, hi * is_visible


def clipped(
    lo: Integers, hi: Integers, begin: Integers | int, end: Integers | int
) -> tuple[Integers, Integers]:
    """The part of each range inside [begin, end), or [0, 0) where there is none."""
    lo, hi = np.maximum(lo, begin), np.minimum(hi, end)
    is_visible = lo < hi
    return lo * is_visible, hi * is_visible
