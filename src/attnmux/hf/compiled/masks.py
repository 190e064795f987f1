"""Reading the ranges of keys out of a mask's values.

`summarise` runs once for each mask of a forward pass, and gives a small tensor whose shape does not depend on
the values. Each layer turns that into `KeyRanges`, and the layers share the plan because its bytes are equal.
"""

from typing import Any

import numpy as np
import torch

from attnmux.compile_op import define_operator
from attnmux.hf.lazy import materialise
from attnmux.hf.masks import Flags, KeyRanges, LazyMask, as_boolean, as_ranges, with_padding
from attnmux.hf.state import Unsupported, cache_with_plans

_BYTES_PER_QUERY = 8
_HIDDEN = np.finfo(np.float32).min


class ReadMask(LazyMask):
    """A real mask together with its `key_ranges`, which handlers serve as they do any lazy mask."""

    tensor: torch.Tensor

    def built_for(self, implementation: str) -> torch.Tensor:
        return self.tensor

    def _compute(self) -> torch.Tensor:
        return self.tensor

    def _sliced(self, dim: int, part: range) -> "ReadMask | None":
        return with_ranges(self.tensor, self.key_ranges) if len(part) == self.shape[dim] else None


def with_ranges(mask: torch.Tensor, ranges: KeyRanges | Unsupported) -> ReadMask:
    return ReadMask.create(mask.shape, mask.dtype, mask.device, tensor=mask, key_ranges=ranges)


@cache_with_plans(maxsize=8)
def bare_mask(ranges: KeyRanges) -> LazyMask:
    """A mask with nothing but these ranges, for a `FastPath`, which never asks for values."""
    rows, queries = ranges.parts[0][0].shape
    shape = rows, 1, queries, ranges.kv_length
    return LazyMask.create(shape, torch.float32, torch.device("cpu"), key_ranges=ranges)


def read(mask: torch.Tensor, causal: bool, window: int | None = None) -> torch.Tensor:
    """A mask of [rows, 1, queries, keys] as a `ReadMask`, or as it is if attnmux cannot serve it.

    `window` goes into the spec, if no query sees more keys than that.
    """
    mask = materialise(mask)
    ranges = ranges_in(summarise(mask), mask.shape, causal, trim=False)
    if ranges is not None and window and (ranges.parts[-1][1] - ranges.parts[0][0] <= window).all():
        ranges = KeyRanges(ranges.causal, window, ranges.parts, ranges.kv_length)
    return mask if ranges is None else with_ranges(mask, ranges)


def summarise(mask: torch.Tensor) -> torch.Tensor:
    """For each row, the bytes of each query's first key and end, and then a bit for each key but padding.

    The first keys are -1 unless the mask hides just the padding and what lies outside those bounds.
    """
    rows, _, queries, keys = mask.shape
    bounds = np.full((rows, 2, queries), -1, np.int32)
    real: Flags = np.ones((rows, keys), bool)
    if (visible := _visible(mask)) is not None:
        if (ranges := as_ranges(visible)) is None:
            real, counts = np.any(visible, axis=1), np.count_nonzero(visible, axis=2)
            lo, hi = visible.argmax(2), np.where(counts, keys - visible[..., ::-1].argmax(2), 0)
            before = np.pad(real.cumsum(1), ((0, 0), (1, 0)))
            within = np.take_along_axis(before, hi, 1) - np.take_along_axis(before, lo, 1)
            ranges = (lo, hi) if np.array_equal(within, counts) else None
        if ranges is not None:
            bounds[:, 0], bounds[:, 1] = ranges
    return torch.from_numpy(
        np.concatenate([bounds.reshape(rows, -1).view(np.uint8), np.packbits(real, 1)], 1)
    )


def _visible(mask: torch.Tensor) -> Flags | None:
    """`as_boolean` as an array of [rows, queries, keys]. Where numpy can do it, that takes half the time."""
    if not mask.is_cpu or mask.dtype is not torch.float32:
        return None if (flags := as_boolean(mask)) is None else flags.numpy(force=True)[:, 0]
    values = mask.numpy(force=True)[:, 0]
    visible: Flags = values == 0
    return visible if np.count_nonzero(visible) + np.count_nonzero(values <= _HIDDEN) == values.size else None


def _empty_summary(mask: torch.Tensor) -> torch.Tensor:
    rows, _, queries, keys = mask.shape
    return mask.new_empty(
        (rows, _BYTES_PER_QUERY * queries + (keys + 7) // 8), dtype=torch.uint8, device="cpu"
    )


def ranges_in(summary: torch.Tensor, shape: torch.Size, causal: bool, trim: bool) -> KeyRanges | None:
    """The ranges of a mask of that shape, or None if it has none that attnmux can serve.

    They count as causal if the layer is and the mask agrees. With `trim`, their `kv_length` leaves out the
    keys after the last visible one, which are the empty part of a static cache.
    """
    return _decode(summary.numpy().tobytes(), shape, causal, trim)


@cache_with_plans(maxsize=8)
def _decode(summary: bytes, shape: torch.Size, causal: bool, trim: bool) -> KeyRanges | None:
    rows, _, queries, keys = shape
    by_row, split = np.frombuffer(summary, np.uint8).reshape(rows, -1), _BYTES_PER_QUERY * queries
    bounds = by_row[:, :split].copy().view(np.int32).astype(np.int64)
    lo, hi = bounds[:, :queries], bounds[:, queries:]
    if lo[0, 0] < 0:
        return None
    # Rows that are all padded on the right see no key at the last queries' own positions.
    filled = min(max(int((hi - np.arange(queries)).max()) + queries - 1, queries), keys)
    causal = causal and bool((hi <= np.arange(filled - queries, filled) + 1).all())
    length = max(filled if causal else int(hi.max()), min(queries, keys)) if trim else keys
    real = torch.from_numpy(np.unpackbits(by_row[:, split:], axis=1, count=length).view(bool))
    padding: dict[str, Any] = {"attention_mask": real, "batch_size": rows, "kv_offset": 0}
    try:
        return with_padding(KeyRanges(causal and queries <= length, None, [(lo, hi)], length), padding)
    except Unsupported:
        return None


define_operator("hf_summarise(Tensor mask) -> Tensor", summarise, _empty_summary)
