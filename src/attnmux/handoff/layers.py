"""Checking the caller's layers, and finding one sequence in them."""

import contextlib
import operator
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch

from attnmux.attention import Attention, DenseAttention, SparseAttention
from attnmux.attention.latent import LatentAttention
from attnmux.attention.linear import StatefulAttention
from attnmux.batch import NEEDS_SLOTS, Batch, DeviceBatch, Integers, check_batch, fetched, fetched_keys
from attnmux.cache import LatentCache, PagedCache, StateCache
from attnmux.cache.pool import Pool
from attnmux.errors import InputError
from attnmux.handoff import schema
from attnmux.handoff.regions import Region, Slot, Tokens
from attnmux.transforms import refuse_recording

Layer: TypeAlias = (
    tuple[Attention[Any], PagedCache | LatentCache | StateCache, Batch]
    | tuple[SparseAttention, LatentCache, Batch, tuple[LatentCache, Batch] | None]
)


class Located(NamedTuple):
    """One layer's record for the export, and the regions of its caches that hold the sequence."""

    record: schema.Record
    regions: list[Region]


@contextlib.contextmanager
def in_layer(number: int) -> Iterator[None]:
    """Put the layer's number in front of any InputError from the block."""
    try:
        yield
    except InputError as error:
        raise InputError(f"layer {number}: {error}") from None


def checked_index(what: str, value: Any, count: int) -> int:
    with contextlib.suppress(TypeError):
        if not isinstance(value, bool) and 0 <= operator.index(value) < count:
            return operator.index(value)
    raise InputError(f"there is no {what} {value!r} among {count}, counted from 0")


def locate(layers: Sequence[Layer], sequence: int) -> list[Located]:
    """Check every layer and find the sequence in it. No cache is read or written yet."""
    refuse_recording()
    if not isinstance(layers, Sequence) or not 0 < len(layers) <= schema.MAX_LAYERS:
        raise InputError(f"layers must be a list of 1 to {schema.MAX_LAYERS} (attn, cache, batch)")
    found = []
    for number, layer in enumerate(layers):
        with in_layer(number), torch.no_grad():
            if not isinstance(layer, tuple | list) or len(layer) not in (3, 4):
                raise InputError("a layer must be (attn, cache, batch) or (attn, cache, batch, compressed)")
            found.append(_locate(f"{number}.", sequence, *layer))
    return found


def _locate(
    prefix: str, sequence: int, attn: object, cache: Any, batch: Batch, compressed: Any = None
) -> Located:
    if not isinstance(attn, Attention):
        raise InputError(f"attn must come from attnmux.build; got {type(attn).__name__}")
    spec, kind = attn.spec, schema.kind_of(attn.spec)
    check_batch(batch)
    on_host = fetched(batch._device_tensors) if isinstance(batch, DeviceBatch) else batch
    sequence = checked_index("sequence", sequence, len(on_host._kv_lens))
    if on_host._branches is not None and on_host._branches[sequence]:
        raise InputError(f"parents[{sequence}] is a tree; keep its accepted path with cache.copy first")
    kv_len = int(on_host._kv_lens[sequence])
    layout, page_size = attn.layout if spec._has_layout else None, attn.page_size if spec._has_pages else None
    if compressed is not None and not isinstance(attn, SparseAttention):
        raise InputError(f"a {kind} layer has no compressed entries")

    regions: list[Region]
    if isinstance(attn, DenseAttention):
        attn._check_cache(cache)
        locations = _locations(cache, on_host, sequence, schema.exported_keys(spec, kv_len))
        regions = [
            Tokens(prefix + name, (pages,), codec, locations, has_offset=name == "k")
            for name, pages, codec in zip("kv", cache._as_nhd(), cache._codecs)
        ]
    elif isinstance(attn, LatentAttention):
        attn._check_cache(cache)
        if cache.page_size != page_size:
            raise InputError(f"the cache's page size is {cache.page_size}, not {page_size}")
        locations = _locations(cache, on_host, sequence, schema.exported_keys(spec, kv_len))
        regions = [Tokens(prefix + "kv", cache._tensors(), cache._codec, locations)]
    else:
        assert isinstance(attn, StatefulAttention)
        regions = [_slot(prefix + "state", attn._checked_state(cache), on_host, sequence)]
    if isinstance(attn, SparseAttention):
        entries, entry_batch = attn._check_compressed(compressed, batch)
        if spec.ratio is not None:
            # Without entries there is nothing to copy, and the tokens' cache gives the empty tensor's shape.
            regions.append(_entries(prefix, entries or cache, entry_batch, sequence, kv_len // spec.ratio))
    return Located(schema.Record(kind, spec, kv_len, layout, page_size), regions)


def _locations(cache: Pool, batch: Batch | None, sequence: int, keys: range, what: str = "the") -> Integers:
    """Where a sequence's `keys` are stored. Only the pages that hold them are checked."""
    if not keys:
        return np.empty(0, np.int64)
    if batch is None or batch._page_table is None:
        raise InputError(f"{what} batch needs a page_table")
    size, row, pages = cache.page_size, batch._page_table.row(sequence), cache._page_count()
    first, end = keys.start // size, -(-keys.stop // size)
    bad = np.flatnonzero((row[first:end] < 0) | (row[first:end] >= pages)) + first
    if len(bad) or end > len(row):
        column = bad[0] if len(bad) else max(first, len(row))
        is_missing = column >= len(row) or row[column] == -1
        raise InputError(
            f"a later query sees {what} page_table[{sequence}][{column}] (pages hold {size} tokens), "
            + ("which is missing" if is_missing else f"which is {row[column]}; the cache has {pages} pages")
        )
    columns, offsets = np.divmod(np.arange(keys.start, keys.stop), size)
    locations: Integers = row[columns] * size + offsets
    return locations


def _entries(prefix: str, cache: LatentCache, batch: Batch | None, sequence: int, count: int) -> Tokens:
    """A sparse layer's `count` compressed entries, which have a cache and a batch of their own."""
    batch = fetched_keys(batch._device_tensors) if isinstance(batch, DeviceBatch) else batch
    held = 0 if batch is None else batch._kv_lens[sequence]
    if held < count:
        but = "compressed is not given" if batch is None else f"the compressed batch's kv_len is {held}"
        raise InputError(f"the sequence has {count} compressed entries, but {but}")
    locations = _locations(cache, batch, sequence, range(count), "the compressed")
    return Tokens(prefix + "entries", cache._tensors(), cache._codec, locations)


def _slot(name: str, states: torch.Tensor, batch: Batch, sequence: int) -> Slot:
    if batch._slots is None:
        raise InputError(NEEDS_SLOTS)
    slot = int(batch._slots[sequence])
    if slot >= 0 and batch._snapshots and batch._snapshots[sequence] and batch._query_lens[sequence]:
        slot = batch._snapshots[sequence][-1]  # This one holds the state after all kv_len tokens.
    return Slot(name, states, np.array([checked_index("slot", slot, len(states))]))
