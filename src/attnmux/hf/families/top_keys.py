"""The call of attnmux's indexer, from what `indexer` has noted."""

import functools
from typing import Any, NamedTuple

import numpy as np
import torch

from attnmux.batch import Batch, with_key_ranges
from attnmux.errors import SelectionError
from attnmux.hf.cache.entries import Entries
from attnmux.hf.cache.page_table import PageTable
from attnmux.hf.lazy import peek
from attnmux.hf.masks.key_ranges import Flags, Ranges, as_ranges
from attnmux.hf.state import Layer, Unserved
from attnmux.specs import IndexerSpec


class Scoring(NamedTuple):
    keys: torch.Tensor  # [rows, keys, dim]
    q: Any = None  # [rows, queries, heads, dim]
    weights: Any = None  # [rows, queries, heads]
    shown: torch.Tensor | None = None  # Broadcasts to [rows, queries, keys].
    hidden_are_infinite: bool = True


def top_keys(layer: Layer, module: Any, scoring: Scoring, k: int) -> tuple[torch.Tensor, torch.Tensor]:
    """[rows, queries, k] indices, and which of them name a hidden key because too few are shown."""
    q, keys = scoring.q, scoring.keys
    (rows, queries, heads, head_dim), count = q.shape, keys.shape[1]
    if not k or not q.numel():
        return q.new_zeros((rows, queries, k), dtype=torch.long), q.new_zeros(
            (rows, queries, k), dtype=torch.bool
        )
    shown = np.broadcast_to(
        True if scoring.shown is None else scoring.shown.numpy(force=True), (rows, queries, count)
    )
    order, (lo, hi) = _in_one_run(shown)
    ratio = getattr(module, "compress_rate", 1)
    # While the context is short, k follows it. Asking for more than there is gives the same keys.
    topk = max(k, getattr(module, "index_topk", k)) if k == count else k
    fields = {"heads": heads, "head_dim": head_dim, "topk": topk, "ratio": ratio}

    # Models score in float32, from queries that were in the cache's dtype.
    narrow, pages = q.to(keys.dtype), None
    if isinstance(keys, Entries) and keys.untouched and (narrow is q or torch.equal(narrow.float(), q)):
        attn = layer.routing.attention(
            IndexerSpec, q.device, **fields, dtype=keys.dtype, kv_dtype=layer.indexer_kv_dtype
        )
        pages, q = keys.pages_for(attn), narrow
    else:
        attn = layer.routing.attention(IndexerSpec, q.device, **fields, dtype=q.dtype)
    packed, pool, table = None, None, None
    if pages is not None and order is None:
        pool, table = pages.pool, pages.table
    else:
        packed = peek(keys).to(q.dtype)
        packed = (packed if order is None else packed[torch.arange(rows)[:, None], order]).flatten(0, 1)

    batch = _batch(table, lo.tobytes(), hi.tobytes(), rows, count, ratio)
    try:
        chosen = attn(q.flatten(0, 1), packed, scoring.weights.flatten(0, 1), batch, pool)
    except SelectionError as error:
        raise Unserved(f"padding or an irregular mask ({error})") from None
    layer.record(attn, paged=pages is not None)
    indices = chosen[:, :k].long().unflatten(0, (rows, queries))
    missing = indices < 0
    if order is not None:
        indices = order.to(q.device).gather(1, indices.clamp(min=0).flatten(1)).view_as(indices)
    if missing.any():
        indices = torch.where(missing, torch.from_numpy(shown.argmin(2)).to(q.device)[..., None], indices)
    return indices, missing


def _in_one_run(shown: Flags) -> tuple[torch.Tensor | None, Ranges]:
    """Each query's range of keys. With padding inside a row, in a new order of the keys that puts it last."""
    if (ranges := as_ranges(shown)) is not None:
        return None, ranges
    order = np.argsort(~shown.any(1), axis=1, kind="stable")
    if (ranges := as_ranges(np.take_along_axis(shown, order[:, None], 2))) is None:
        raise Unserved("an indexer's mask that is not one range of keys for each query")
    return torch.from_numpy(order), ranges


@functools.lru_cache(maxsize=8)
def _batch(table: PageTable | None, starts: bytes, ends: bytes, rows: int, count: int, ratio: int) -> Batch:
    """Every layer finds its ranges anew, so it is by their values that they share a batch."""
    lo, hi = (np.frombuffer(bounds, np.int64).reshape(rows, -1) for bounds in (starts, ends))
    queries, pages = hi.shape[1], None if table is None else table.pages
    for tokens in range(count * ratio, (count + 1) * ratio):
        if not lo.any() and (hi == np.arange(tokens - queries + 1, tokens + 1) // ratio).all():
            return Batch(np.full(rows, queries), np.full(rows, tokens), pages)
    batch = Batch(np.full(rows, queries), np.full(rows, (count + 1) * ratio - 1), pages)
    return with_key_ranges(batch, lo.ravel(), hi.ravel())
