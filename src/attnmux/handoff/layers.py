"""Checking the caller's layers, and finding one sequence in them."""

import contextlib
import operator
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch

from attnmux.attention import Attention, DenseAttention, SparseAttention
from attnmux.attention.latent import LatentAttention
from attnmux.batch import Batch, DeviceBatch, Integers, check_batch, fetched, fetched_keys
from attnmux.cache import LatentCache, PagedCache, StateCache
from attnmux.cache.pool import Pool
from attnmux.errors import InputError
from attnmux.handoff import schema
from attnmux.handoff.regions import Region, Slot, Tokens

Layer: TypeAlias = (
    tuple[Attention[Any], PagedCache | LatentCache | StateCache, Batch]
    | tuple[SparseAttention, LatentCache, Batch, tuple[LatentCache, Batch] | None]
)


class Located(NamedTuple):
    record: schema.Record
    regions: list[Region]


@contextlib.contextmanager
def in_layer(number: int) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"layer {number}: {error}") from None


def index_of(what: str, value: Any, count: int) -> int:
    with contextlib.suppress(TypeError):
        if not isinstance(value, bool) and 0 <= operator.index(value) < count:
            return operator.index(value)
    raise InputError(f"there is no {what} {value!r} among {count}, counted from 0")


def locate(layers: Sequence[Layer], sequence: int) -> list[Located]:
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
    prefix: str, sequence: int, attn: Any, cache: Any, batch: Batch, compressed: Any = None
) -> Located:
    if not isinstance(attn, Attention):
        raise InputError(f"attn must come from attnmux.build; got {type(attn).__name__}")
    spec, kind = attn.spec, schema.kind_of(attn.spec)
    check_batch(batch)
    given = batch
    if isinstance(batch, DeviceBatch):
        batch = fetched(batch._metadata)
    sequence = index_of("sequence", sequence, len(batch._kv_lens))
    kv_len = int(batch._kv_lens[sequence])
    layout, page_size = attn.layout if spec._has_layout else None, attn.page_size if spec._has_pages else None
    if compressed is not None and not isinstance(attn, SparseAttention):
        raise InputError(f"a {kind} layer has no compressed entries")

    regions: list[Region]
    if isinstance(attn, DenseAttention):
        attn._check_cache(cache)
        places = _places(cache, batch, sequence, schema.held(spec, kv_len))
        regions = [
            Tokens(prefix + name, (pages,), codec, places, has_offset=name == "k")
            for name, pages, codec in zip("kv", cache._as_nhd(), cache._codecs)
        ]
    elif isinstance(attn, LatentAttention):
        attn._check_cache(cache)
        if cache.page_size != page_size:
            raise InputError(f"the cache's page size is {cache.page_size}, not {page_size}")
        places = _places(cache, batch, sequence, schema.held(spec, kv_len))
        regions = [Tokens(prefix + "kv", cache._tensors(), cache._codec, places)]
        if isinstance(attn, SparseAttention):
            regions += _entries(
                prefix + "entries", attn, cache, batch, attn._check_compressed(compressed, given), sequence
            )
    else:
        regions = [_slot(prefix + "state", attn, cache, batch, sequence)]
    return Located(schema.Record(kind, spec, kv_len, layout, page_size), regions)


def _places(cache: Pool, batch: Batch, sequence: int, keys: range, what: str = "the") -> Integers:
    """Entries of the page table that hold none of these keys are not looked at."""
    if not keys:
        return np.empty(0, np.int64)
    if batch._page_table is None:
        raise InputError(f"{what} batch needs a page_table")
    size, row, pages = cache.page_size, batch._page_table[sequence], cache._page_count()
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
    places: Integers = row[columns] * size + offsets
    return places


def _entries(
    name: str, attn: SparseAttention, raw: LatentCache, batch: Batch, compressed: Any, sequence: int
) -> list[Tokens]:
    cache, entry_batch = compressed
    if attn.spec.ratio is None:
        return []
    if isinstance(entry_batch, DeviceBatch):
        entry_batch = fetched_keys(entry_batch._metadata)
    count = int(batch._kv_lens[sequence]) // attn.spec.ratio
    has = 0 if entry_batch is None else entry_batch._kv_lens[sequence]
    if has < count:
        but = "compressed is not given" if cache is None else f"the compressed batch's kv_len is {has}"
        raise InputError(f"the sequence has {count} compressed entries, but {but}")
    cache = cache or raw  # For the shape of no entries.
    places = _places(cache, entry_batch or batch, sequence, range(count), "the compressed")
    return [Tokens(name, cache._tensors(), cache._codec, places)]


def _slot(name: str, attn: Any, cache: StateCache, batch: Batch, sequence: int) -> Slot:
    state = attn._checked_state(cache)
    if batch._slots is None:
        raise InputError("the linear family needs a Batch with slots")
    slot = int(batch._slots[sequence])
    if slot >= 0 and batch._snapshots and batch._snapshots[sequence] and batch._query_lens[sequence]:
        slot = batch._snapshots[sequence][-1]  # It holds the state after all kv_len tokens.
    return Slot(name, state, np.array([index_of("slot", slot, len(state))]))
