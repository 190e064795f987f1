"""DeepSeek V4: a window of tokens, compressed entries and a sink in one softmax.

The model joins the entries onto the window's keys, and a mask of the chosen entries onto the window's
mask. Stand-ins keep the halves of both apart.
"""

import functools
from typing import Any

import numpy as np
import torch

from attnmux.batch import Batch, Integers, with_key_ranges
from attnmux.hf.cache.entries import Entries, paged
from attnmux.hf.cache.page_table import PageTable
from attnmux.hf.cache.pages import Pages
from attnmux.hf.cache.placement import place
from attnmux.hf.call import Call, over_parts, sinks_once
from attnmux.hf.lazy import Deferred, concrete, follows, peek
from attnmux.hf.masks.description import Mask, shown_by
from attnmux.hf.masks.key_ranges import Flags
from attnmux.hf.state import Unserved
from attnmux.hf.support import visibility_of
from attnmux.specs import SparseSpec

_aten = torch.ops.aten


class OneHead(Deferred):
    """Entries as [rows, 1, entries, dim]."""

    entries: Entries


class Joined(Deferred):
    """The window's part, then the entries'. A mask's second part is None where it shows them all."""

    window: torch.Tensor
    entries: torch.Tensor | None

    @classmethod
    def of(cls, window: torch.Tensor, entries: torch.Tensor | None, count: int, dim: int) -> "Joined":
        shape = list(window.shape)
        shape[dim] += count
        joined = cls._shell(shape, window.dtype, window.device)
        joined.window, joined.entries = window, entries
        return joined


@follows(_aten.unsqueeze)
def _one_head(entries: torch.Tensor, dim: int) -> OneHead | None:
    if not isinstance(entries, Entries) or not entries.untouched or dim != 1:
        return None
    head = OneHead._shell((len(entries), 1, *entries.shape[1:]), entries.dtype, entries.device)
    head.entries = entries
    return head


@follows(_aten.cat)
def _join(parts: list[torch.Tensor], dim: int = 0) -> Joined | None:
    if len(parts) != 2 or any(
        x.dim() != 4 or x.requires_grad or x.dtype is not parts[0].dtype for x in parts
    ):
        return None
    (window, entries), dim = parts, dim % 4
    is_keys = dim == 2 and isinstance(entries, OneHead) and entries.untouched
    is_mask = dim == 3 and isinstance(window, Mask) and window.untouched
    if not (is_keys or is_mask) or any(window.shape[i] != entries.shape[i] for i in range(4) if i != dim):
        return None
    return Joined.of(window, entries, entries.shape[dim], dim)


@follows(_aten.constant_pad_nd)
def _show_all(mask: torch.Tensor, amounts: list[int], value: float = 0) -> Joined | None:
    if not isinstance(mask, Mask) or not mask.untouched or len(amounts) != 2:
        return None
    return Joined.of(mask, None, amounts[1], 3) if amounts[0] == value == 0 < amounts[1] else None


def has_compressor(module: Any) -> bool:
    """It is None in the layers that have only the window."""
    return "sinks" in getattr(module, "_parameters", ()) and hasattr(module, "compressor")


def serve(call: Call) -> torch.Tensor:
    rows, heads, queries, head_dim = call.q.shape
    if call.k is not call.v or call.k.shape[1] != 1 or call.keywords.get("softcap") is not None:
        raise Unserved("compressed attention whose heads do not share one row as key and value")
    mask, shown = _split_mask(call.mask, rows, queries)
    tokens, entries = _split_keys(call.k, shown.shape[2])
    visibility = visibility_of(
        call.layer, call.module, mask, (rows, 1, queries, tokens.shape[2]), call.keywords
    )
    ratio = getattr(call.module.compressor, "compress_rate", None)
    topk = getattr(call.module.config, "index_topk", 1)
    ends, indices = _chosen(shown, topk)
    if not visibility.causal or visibility.window is None or (entries is not None and ratio is None):
        raise Unserved("compressed attention without a causal window or a ratio")

    fields = {"heads": heads, "head_dim": head_dim, "value_dim": head_dim, "scale": call.scale, "topk": topk}
    fields |= {
        "window": visibility.window,
        "ratio": ratio,
        "sinks": call.sinks is not None,
        "dtype": call.q.dtype,
    }
    attn, pages = place(call, tokens, None, SparseSpec, fields)
    needed = int(ends.max()) * (ratio or 0)  # Tokens that must lie before the entries that are seen.
    if pages is None or pages.table.length < needed:
        start = 0 if tokens.shape[2] >= needed else needed
        pages = Pages.holding(attn, attn.new_cache(1), peek(tokens), None, start)
    stored = None
    if entries is not None:
        stored = entries.pages_for(attn) if isinstance(entries, Entries) else paged(entries, attn)
    q, length = call.packed_q, pages.table.length
    listed = None if indices is None else torch.from_numpy(indices).to(q.device)

    def attend(batch: Batch, is_first: bool, return_lse: bool) -> Any:
        compressed = None
        if stored is not None:
            seen = (ends * is_first).tobytes()
            compressed = stored.pool, _entry_batch(stored.table, seen, length, ratio, listed is not None)
        options = {"indices": listed if is_first else None, "sinks": sinks_once(call.sinks, is_first)}
        return attn(q, None, batch, pages.pool, compressed=compressed, return_lse=return_lse, **options)

    out = over_parts(visibility.paged_batches(attn.spec, pages.table), attend)
    return out.view(rows, queries, heads, head_dim)


def _split_mask(mask: Any, rows: int, queries: int) -> tuple[Any, Flags]:
    """The window's mask, and which entries each query sees."""
    if not isinstance(mask, Joined) or not mask.untouched or mask.shape[:3] != (rows, 1, queries):
        return mask, np.ones((rows, queries, 0), bool)
    if mask.entries is None:
        return mask.window, np.ones((rows, queries, mask.shape[3] - mask.window.shape[3]), bool)
    if (shown := shown_by(concrete(mask.entries)[:, 0])) is None:
        raise Unserved("a bias on the compressed entries")
    return mask.window, shown.numpy(force=True)


def _split_keys(keys: torch.Tensor, count: int) -> tuple[torch.Tensor, torch.Tensor | None]:
    """The window's, and the last `count` as [rows, count, dim]."""
    if isinstance(keys, Joined) and keys.untouched:
        head = keys.entries
        if isinstance(head, OneHead) and head.shape[2] == count and head.untouched and head.entries.untouched:
            return keys.window, head.entries if count else None
    if not count:
        return keys, None
    keys = concrete(keys)
    return keys[:, :, :-count], keys[:, 0, -count:]


def _chosen(shown: Flags, topk: int) -> tuple[Integers, Any]:
    """Where each query's entries end, and their indices unless each query sees all before that."""
    counts = np.count_nonzero(shown, axis=2)
    if not shown.shape[2]:
        return counts, None
    ends = np.where(counts, shown.shape[2] - shown[..., ::-1].argmax(2), 0)
    if np.array_equal(ends, counts):
        return ends, None
    if counts.max() > topk:
        raise Unserved("more compressed entries than the indexer chooses")
    indices = np.full((counts.size, counts.max()), -1, np.int32)
    indices[np.arange(indices.shape[1]) < counts.reshape(-1, 1)] = np.flatnonzero(shown) % shown.shape[2]
    return ends, indices


@functools.lru_cache(maxsize=8)
def _entry_batch(table: PageTable, seen: bytes, tokens: int, ratio: int, indexed: bool) -> Batch:
    rows = len(table.pages)
    ends = np.frombuffer(seen, np.int64).reshape(rows, -1)
    batch = Batch(np.zeros(rows, np.int64), np.full(rows, table.length), table.pages)
    by_spec = np.arange(tokens - ends.shape[1] + 1, tokens + 1) // ratio
    agrees = (ends <= by_spec).all() and ends.any() if indexed else (ends == by_spec).all()
    if agrees and by_spec[-1] <= table.length:
        return batch
    return with_key_ranges(batch, np.zeros(ends.size, np.int64), ends.ravel())
