"""Masks as data: each query sees one range of keys."""

import numpy as np

from attnmux.batch import Integers


def visible_range(
    positions: Integers, kv_lens: Integers | int, causal: bool, window: int | None, chunk: int | None
) -> tuple[Integers, Integers]:
    """[lo, hi) for the query at each position."""
    lo = np.zeros_like(positions)
    hi = np.minimum(kv_lens, positions + 1) if causal else lo + kv_lens
    if window:
        lo, hi = np.maximum(lo, positions - window + 1), np.minimum(hi, positions + window)
    if chunk:
        start = positions // chunk * chunk
        lo, hi = np.maximum(lo, start), np.minimum(hi, start + chunk)
    return clipped(lo, hi, 0, kv_lens)


def clipped(
    lo: Integers, hi: Integers, begin: Integers | int, end: Integers | int
) -> tuple[Integers, Integers]:
    """The part of each range inside [begin, end), or [0, 0) where there is none."""
    lo, hi = np.maximum(lo, begin), np.minimum(hi, end)
    sees = lo < hi
    return lo * sees, hi * sees
