"""Turns a transformers mask into ranges of keys."""

import functools
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from transformers import masking_utils

from attnmux.batch import Batch, Integers, with_key_ranges
from attnmux.hf.cache.page_table import PageTable
from attnmux.hf.masks.functions import recognise
from attnmux.plan import Queries
from attnmux.plan.masks import clipped, visible_range

# Each run of real tokens costs a call; a mask with more is as good as arbitrary.
MAX_RUNS = 64
_MASK_ELEMENTS_AT_ONCE = 1 << 22
# Without these, a mask function may return None for a mask that a kernel could imply.
ALWAYS_BUILD = {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}

Ranges = tuple[Integers, Integers]
Flags = NDArray[np.bool_]


@dataclass(frozen=True, eq=False)
class Visibility:
    """Query [b, i] sees keys [lo[b, i], hi[b, i]) of each part. Padding inside a row makes more parts.

    `causal` and `window` go into the spec, and `spans` into the batch. They are the whole mask where the
    ranges agree with them. `causal` is None for a mask of an unknown kind.
    """

    causal: bool | None
    window: int | None
    parts: list[Ranges]
    kv_length: int
    spans: list[Integers] | None = None  # Each row's [start, end) pairs, if the mask can have any.
    _batches: dict[object, list[Batch]] = field(default_factory=dict)

    @functools.cached_property
    def blind(self) -> torch.Tensor | None:
        """[rows, queries]: true for a query that sees no key. None where there is no such query."""
        blind = np.all([hi == 0 for _, hi in self.parts], axis=0)
        return torch.from_numpy(blind) if blind.any() else None

    @functools.cached_property
    def seen(self) -> torch.Tensor:
        """[rows, keys]: false for padding."""
        keys = np.arange(self.kv_length)
        firsts = [np.where(hi, lo, self.kv_length).min(1, keepdims=True) for lo, hi in self.parts]
        ends = [hi.max(1, keepdims=True) for _, hi in self.parts]
        return torch.from_numpy(np.any([(a <= keys) & (keys < b) for a, b in zip(firsts, ends)], axis=0))

    def paged_batches(self, spec: Any, table: PageTable) -> list[Batch]:
        """For keys that are the last `kv_length` of each row of the table."""
        key = table, _rule_of(spec)
        if key not in self._batches:
            kv_lens = np.full(len(table.pages), table.length)
            self._batches[key] = self._make(key[1], kv_lens, table.pages, table.length - self.kv_length)
        return self._batches[key]

    def packed_batches(self, spec: Any, pitch: int) -> list[Batch]:
        """For keys without pages, where row b starts at key b * pitch."""
        key = pitch, _rule_of(spec)
        if key not in self._batches:
            kv_lens = np.full(len(self.parts[0][0]), pitch)
            kv_lens[-1] = self.kv_length
            self._batches[key] = self._make(key[1], kv_lens, None, 0)
        return self._batches[key]

    def _make(
        self, rule: tuple[bool, int | None, bool], kv_lens: Integers, pages: Integers | None, first: int
    ) -> list[Batch]:
        causal, window, reads_spans = rule
        rows, queries = self.parts[0][0].shape
        spans = [row + first for row in self.spans] if self.spans and reads_spans else None
        batch = Batch(np.full(rows, queries), kv_lens, pages, spans=spans)
        parts = [clipped(lo + first, hi + first, 0, kv_lens[:, None]) for lo, hi in self.parts]
        flat = [(lo.ravel(), hi.ravel()) for lo, hi in parts]
        by_spec = Queries(batch).keys_seen(causal, window, spans=reads_spans) if len(flat) == 1 else None
        if by_spec is not None and all(map(np.array_equal, flat[0], by_spec)):
            return [batch]
        return [with_key_ranges(batch, lo, hi) for lo, hi in flat]


def _rule_of(spec: Any) -> tuple[bool, int | None, bool]:
    """What a spec's attention sees without ranges: whether it is causal, its window, and if spans count."""
    return getattr(spec, "causal", True), getattr(spec, "window", None), spec.family == "neo"


@functools.lru_cache(maxsize=8)
def unmasked(rows: int, queries: int, keys: int, causal: bool) -> Visibility:
    positions = np.broadcast_to(np.arange(keys - queries, keys), (rows, queries))
    return Visibility(causal, None, [visible_range(positions, keys, causal, None, None)], keys)


def read_mask(arguments: dict[str, Any]) -> Visibility | str:
    """From the arguments of a mask function. A string is the reason why it cannot be served."""
    rows, keys, first_key = arguments["batch_size"], arguments["kv_length"], arguments["kv_offset"]
    whole = _from_description(arguments) or _evaluate(arguments)
    if whole is None:
        return "a mask that is not one range of keys for each query"
    padding = arguments.get("attention_mask")
    if padding is None:
        return whole
    if padding.dim() != 2 or len(padding) not in (1, rows):
        return f"a padding mask of shape {list(padding.shape)}"
    runs = _runs(padding[:, first_key : first_key + keys].numpy(force=True) != 0)
    if runs is None:
        return f"a padding mask with more than {MAX_RUNS} separate runs of tokens in a row"
    parts = [clipped(*whole.parts[0], begin, end) for begin, end in runs]
    return Visibility(whole.causal, whole.window, parts, keys, whole.spans)


def _from_description(arguments: dict[str, Any]) -> Visibility | None:
    if (known := recognise(arguments["mask_function"])) is None:
        return None
    rows, queries, keys = arguments["batch_size"], arguments["q_length"], arguments["kv_length"]
    first_key = arguments["kv_offset"]
    first_query = arguments["q_offset"] - first_key
    positions = np.broadcast_to(np.arange(queries) + first_query, (rows, queries))
    lo, hi = visible_range(positions, keys, known.causal, known.window, None)
    if known.blocks is None:
        return Visibility(known.causal, known.window, [(lo, hi)], keys)

    blocks = known.blocks.numpy(force=True)[:rows, first_key : first_key + keys]
    if blocks.shape != (rows, keys) or not 0 <= first_query <= keys - queries:
        return None
    spans = []
    for row, numbers in enumerate(blocks):
        edges = np.flatnonzero(np.diff(numbers, prepend=-1, append=-1))
        pairs = np.stack([edges[:-1], edges[1:]], axis=1)[numbers[edges[:-1]] >= 0]
        if len(np.unique(numbers[pairs[:, 0]])) < len(pairs):
            return None  # A block in several pieces.
        spans.append(pairs)
        for start, end in pairs[pairs[:, 1] > first_query].tolist():
            inside = slice(max(start - first_query, 0), end - first_query)
            hi[row, inside] = end
            if not known.window_cuts_blocks:
                lo[row, inside] = np.minimum(lo[row, inside], start)
    return Visibility(True, known.window, [(lo, hi)], keys, spans)


def as_ranges(seen: Flags) -> Ranges | None:
    """If the true values along the last axis are one run everywhere."""
    lo, count = seen.argmax(-1), np.count_nonzero(seen, axis=-1)
    if ((count > 0) & (lo + count != seen.shape[-1] - seen[..., ::-1].argmax(-1))).any():
        return None
    return lo, lo + count


def _evaluate(arguments: dict[str, Any]) -> Visibility | None:
    """Chunks, packed sequences: anything that leaves each query one range."""
    queries, keys = arguments["q_length"], arguments["kv_length"]
    step = max(_MASK_ELEMENTS_AT_ONCE // (arguments["batch_size"] * keys), 1)
    tiles = []
    for first in range(0, queries, step):
        tile = {"q_offset": arguments["q_offset"] + first, "q_length": min(step, queries - first)}
        mask = masking_utils.sdpa_mask(**arguments | tile | ALWAYS_BUILD | {"attention_mask": None})
        assert mask is not None
        if (ranges := as_ranges(mask[:, 0].numpy(force=True))) is None:
            return None
        tiles.append(ranges)
    lo, hi = np.concatenate(tiles, axis=-1)
    return Visibility(None, None, [(lo, hi)], keys)


def _runs(real: Flags) -> list[Ranges] | None:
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
