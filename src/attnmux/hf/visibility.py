"""Turns a transformers mask into ranges of keys."""

import functools
import inspect
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from transformers import masking_utils

from attnmux.batch import Batch, Integers, with_key_ranges
from attnmux.hf.page_table import PageTable
from attnmux.masks import clipped, visible_range

# Each run of real tokens costs a call; a mask with more is as good as arbitrary.
MAX_RUNS = 64
_MASK_ELEMENTS_AT_ONCE = 1 << 22
# Without these, a mask function may return None for a mask that a kernel could imply.
ALWAYS_BUILD = {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}

Ranges = tuple[Integers, Integers]


@dataclass(frozen=True, eq=False)
class Visibility:
    """Query [b, i] sees keys [lo[b, i], hi[b, i]) of each part. Padding inside a row makes more parts.

    `causal` and `window` go into the spec. They are the whole mask where the ranges agree with them.
    """

    causal: bool
    window: int | None
    parts: list[Ranges]
    kv_length: int
    _batches: dict[object, list[Batch]] = field(default_factory=dict)

    @functools.cached_property
    def blind(self) -> torch.Tensor | None:
        """[rows, queries]: true for a query that sees no key. None where there is no such query."""
        blind = np.all([hi == 0 for _, hi in self.parts], axis=0)
        return torch.from_numpy(blind) if blind.any() else None

    def paged_batches(self, table: PageTable) -> list[Batch]:
        """For keys that are the last `kv_length` of each row of the table."""
        if table not in self._batches:
            kv_lens = np.full(len(table.pages), table.length)
            self._batches[table] = self._make(kv_lens, table.pages, table.length - self.kv_length)
        return self._batches[table]

    def packed_batches(self, pitch: int) -> list[Batch]:
        """For keys without pages, where row b starts at key b * pitch."""
        if pitch not in self._batches:
            kv_lens = np.full(len(self.parts[0][0]), pitch)
            kv_lens[-1] = self.kv_length
            self._batches[pitch] = self._make(kv_lens, None, 0)
        return self._batches[pitch]

    def _make(self, kv_lens: Integers, pages: Integers | None, first: int) -> list[Batch]:
        rows, queries = self.parts[0][0].shape
        batch = Batch(np.full(rows, queries), kv_lens, pages)
        ends = kv_lens[:, None]
        parts = [clipped(lo + first, hi + first, 0, ends) for lo, hi in self.parts]
        by_spec = visible_range(ends - queries + np.arange(queries), ends, self.causal, self.window, None)
        if len(parts) == 1 and all(map(np.array_equal, parts[0], by_spec)):
            return [batch]
        return [with_key_ranges(batch, lo.ravel(), hi.ravel()) for lo, hi in parts]


@functools.lru_cache(maxsize=8)
def unmasked(rows: int, queries: int, keys: int, causal: bool) -> Visibility:
    positions = np.broadcast_to(np.arange(keys - queries, keys), (rows, queries))
    return Visibility(causal, None, [visible_range(positions, keys, causal, None, None)], keys)


def read_mask(arguments: dict[str, Any]) -> Visibility | str:
    """From the arguments of a mask function. A string is the reason why it cannot be served."""
    rows, queries, keys = arguments["batch_size"], arguments["q_length"], arguments["kv_length"]
    first_key = arguments["kv_offset"]
    known = _recognise(arguments["mask_function"])
    causal, window = known or (False, None)
    if known:
        positions = np.arange(queries) + arguments["q_offset"] - first_key
        ranges = visible_range(np.broadcast_to(positions, (rows, queries)), keys, causal, window, None)
    elif (evaluated := _evaluate(arguments)) is not None:
        ranges = evaluated
    else:
        return "a mask that is not one range of keys for each query"

    padding = arguments.get("attention_mask")
    if padding is None:
        return Visibility(causal, window, [ranges], keys)
    if padding.dim() != 2 or len(padding) not in (1, rows):
        return f"a padding mask of shape {list(padding.shape)}"
    runs = _runs(padding[:, first_key : first_key + keys].numpy(force=True) != 0)
    if runs is None:
        return f"a padding mask with more than {MAX_RUNS} separate runs of tokens in a row"
    return Visibility(causal, window, [clipped(*ranges, begin, end) for begin, end in runs], keys)


def _recognise(function: Any) -> tuple[bool, int | None] | None:
    """(causal, window) of the common mask functions, which then need no evaluating."""
    if function is masking_utils.causal_mask_function:
        return True, None
    if function is masking_utils.bidirectional_mask_function:
        return False, None
    match _closure(function, masking_utils.and_masks()).get("mask_functions"):
        case (overlay, masking_utils.causal_mask_function):
            window = _closure(overlay, masking_utils.sliding_window_overlay(1)).get("sliding_window")
            return (True, window) if isinstance(window, int) and window > 0 else None
        case (overlay, masking_utils.bidirectional_mask_function):
            reach = _closure(overlay, masking_utils.sliding_window_bidirectional_overlay(1)).get(
                "sliding_window"
            )
            return (False, reach + 1) if isinstance(reach, int) and reach >= 0 else None
    return None


def _closure(function: Any, example: Any) -> dict[str, Any]:
    """The variables that a function closes over, if it has the example's code."""
    if not inspect.isfunction(function) or function.__code__ is not example.__code__:
        return {}
    cells = function.__closure__ or ()
    return {name: cell.cell_contents for name, cell in zip(function.__code__.co_freevars, cells)}


def _evaluate(arguments: dict[str, Any]) -> Ranges | None:
    """Chunks, packed sequences, image spans: anything that leaves each query one range."""
    queries, keys = arguments["q_length"], arguments["kv_length"]
    step = max(_MASK_ELEMENTS_AT_ONCE // (arguments["batch_size"] * keys), 1)
    starts, ends = [], []
    for first in range(0, queries, step):
        tile = {"q_offset": arguments["q_offset"] + first, "q_length": min(step, queries - first)}
        mask = masking_utils.sdpa_mask(**arguments | tile | ALWAYS_BUILD | {"attention_mask": None})
        assert mask is not None
        seen = mask[:, 0].numpy(force=True)
        lo, count = seen.argmax(-1), np.count_nonzero(seen, axis=-1)
        if ((count > 0) & (lo + count != keys - seen[..., ::-1].argmax(-1))).any():
            return None
        starts.append(lo)
        ends.append(lo + count)
    return np.concatenate(starts, axis=1), np.concatenate(ends, axis=1)


def _runs(real: NDArray[np.bool_]) -> list[Ranges] | None:
    """Each row's first run of real tokens, then each one's second, ... as [rows, 1] bounds."""
    framed = np.zeros((len(real), real.shape[1] + 2), bool)
    framed[:, 1:-1] = real
    edges = [np.flatnonzero(row) for row in framed[:, 1:] != framed[:, :-1]]
    count = max(2, *map(len, edges))
    if count > 2 * MAX_RUNS:
        return None
    bounds = np.zeros((len(real), count), np.int64)
    for row, found in zip(bounds, edges):
        row[: len(found)] = found
    return [(bounds[:, i, None], bounds[:, i + 1, None]) for i in range(0, count, 2)]
