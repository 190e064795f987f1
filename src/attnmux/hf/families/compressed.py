"""The handler for DeepSeek V4, whose softmax covers a window of tokens, compressed entries and a sink.

An entry sums up `ratio` earlier tokens. The model concatenates the entries onto the window's keys, and a
mask of the chosen entries onto the window's mask. The lazy rules here keep the two halves of each apart, so
that attnmux can read both from their own pages.
"""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from attnmux.attention import SparseAttention
from attnmux.batch import Batch, Integers, with_key_ranges
from attnmux.hf.cache.entries import LazyEntries
from attnmux.hf.cache.layers import update_behind
from attnmux.hf.cache.pages import Pages, packed
from attnmux.hf.cache.table import PageTable
from attnmux.hf.call import Call
from attnmux.hf.lazy import LAZY_RULES, LazyTensor, materialise, peek
from attnmux.hf.masks import Flags, LazyMask, as_boolean
from attnmux.hf.state import Unsupported, cache_with_plans
from attnmux.specs import SparseSpec


class OneHead(LazyTensor):
    """Entries as [rows, 1, entries, dim]."""

    entries: LazyEntries


class Joined(LazyTensor):
    """Keys or a mask: the window's part, and then the entries'. A mask that shows all entries has None."""

    window: torch.Tensor
    entries: torch.Tensor | None

    @classmethod
    def of(cls, window: torch.Tensor, entries: torch.Tensor | None, count: int, dim: int) -> "Joined":
        shape = list(window.shape)
        shape[dim] += count
        return cls.create(shape, window.dtype, window.device, window=window, entries=entries)


def _unsqueeze(entries: torch.Tensor, dim: int) -> OneHead | None:
    if not isinstance(entries, LazyEntries) or not entries.untouched or dim != 1:
        return None
    return OneHead.create(
        (len(entries), 1, *entries.shape[1:]), entries.dtype, entries.device, entries=entries
    )


def _cat(parts: list[torch.Tensor], dim: int = 0) -> Joined | None:
    if len(parts) != 2 or any(x.dim() != 4 or x.requires_grad or x.dtype != parts[0].dtype for x in parts):
        return None
    (window, entries), dim = parts, dim % 4
    is_keys = dim == 2 and isinstance(entries, OneHead) and entries.untouched
    is_mask = dim == 3 and isinstance(window, LazyMask) and window.untouched
    if not (is_keys or is_mask) or any(window.shape[i] != entries.shape[i] for i in range(4) if i != dim):
        return None
    return Joined.of(window, entries, entries.shape[dim], dim)


def _pad(mask: torch.Tensor, amounts: list[int], value: float = 0) -> Joined | None:
    """A mask that is padded with zeros on the right shows all the entries."""
    if not isinstance(mask, LazyMask) or not mask.untouched or len(amounts) != 2:
        return None
    return Joined.of(mask, None, amounts[1], 3) if amounts[0] == value == 0 < amounts[1] else None


_aten = torch.ops.aten
LAZY_RULES.update({_aten.unsqueeze: _unsqueeze, _aten.cat: _cat, _aten.constant_pad_nd: _pad})


def serve(call: Call) -> torch.Tensor:
    call.check_support()
    rows, heads, queries, head_dim = call.q.shape
    if call.k is not call.v or call.k.shape[1] != 1 or call.keywords.get("softcap") is not None:
        raise Unsupported("compressed attention whose heads do not share one row as key and value")
    window_mask, visible = _split_mask(call.mask, rows, queries)
    tokens, entries = _split_keys(call.k, visible.shape[2])
    ranges = call._replace(k=tokens, mask=window_mask).key_ranges()
    call = call.cast_for(tokens, tokens)
    ratio = getattr(call.module.compressor, "compress_rate", None)
    topk = getattr(call.module.config, "index_topk", 1)
    ends, indices = _chosen_entries(visible, topk)
    if not ranges.causal or ranges.window is None or (entries is not None and ratio is None):
        raise Unsupported("compressed attention without a causal window or a ratio")

    fields = {"heads": heads, "head_dim": head_dim, "value_dim": head_dim, "scale": call.scale, "topk": topk}
    fields |= {
        "window": ranges.window,
        "ratio": ratio,
        "sinks": call.sinks is not None,
        "dtype": call.q.dtype,
    }
    update = update_behind(tokens, None)
    attn: SparseAttention = call.attention(SparseSpec, fields, update)
    pages = update.pages_for(attn, tokens, None, ranges, reader=call) if update else None
    needed = int(ends.max()) * (ratio or 0)  # A sequence must be this long to have the entries that are seen.
    if pages is None or pages.table.length < needed:
        pages = Pages.holding(attn, peek(tokens), start=0 if tokens.shape[2] >= needed else needed)
    stored = entries.pages_for(attn) if isinstance(entries, LazyEntries) else None
    if stored is None and entries is not None:
        stored = Pages.holding(attn, entries[:, None])
    q, length, batches = packed(call.q), pages.table.length, ranges.batches(attn.spec, pages.table)
    listed = None if indices is None else torch.from_numpy(indices).to(q.device)

    def attend(batch: Batch, **options: Any) -> Any:
        """Where padding cuts the window into several parts, only the first part sees the entries."""
        is_first, compressed = batch is batches[0], None
        if stored is not None:
            seen = (ends * is_first).tobytes()
            compressed = stored.pool, _entry_batch(stored.table, seen, length, ratio, listed is not None)
        options |= {"compressed": compressed, "indices": listed if is_first else None}
        return attn(q, None, batch, pages.pool, **options)

    return call.result(call.attend_parts(attend, batches))


def _split_mask(mask: torch.Tensor | None, rows: int, queries: int) -> tuple[torch.Tensor | None, Flags]:
    """The window's mask, and which entries each query sees, as [rows, queries, entries]."""
    if not isinstance(mask, Joined) or not mask.untouched or mask.shape[:3] != (rows, 1, queries):
        return mask, np.ones((rows, queries, 0), bool)
    if mask.entries is None:
        return mask.window, np.ones((rows, queries, mask.shape[3] - mask.window.shape[3]), bool)
    if (visible := as_boolean(materialise(mask.entries)[:, 0])) is None:
        raise Unsupported("a bias on the compressed entries")
    return mask.window, visible.numpy(force=True)


def _split_keys(keys: torch.Tensor, count: int) -> tuple[torch.Tensor, torch.Tensor | None]:
    """The window's keys, and the `count` entries after them as [rows, count, dim]."""
    if isinstance(keys, Joined) and keys.untouched:
        head = keys.entries
        if isinstance(head, OneHead) and head.shape[2] == count and head.untouched and head.entries.untouched:
            return keys.window, head.entries if count else None
    if not count:
        return keys, None
    keys = materialise(keys)
    return keys[:, :, :-count], keys[:, 0, -count:]


def _chosen_entries(visible: Flags, topk: int) -> tuple[Integers, NDArray[np.int32] | None]:
    """Where each query's entries end, and their indices unless each query sees all entries before its end."""
    counts = np.count_nonzero(visible, axis=2)
    if not visible.shape[2]:
        return counts, None
    ends = np.where(counts, visible.shape[2] - visible[..., ::-1].argmax(2), 0)
    if np.array_equal(ends, counts):
        return ends, None
    if counts.max() > topk:
        raise Unsupported("more compressed entries than the indexer chooses")
    indices = np.full((counts.size, counts.max()), -1, np.int32)
    indices[np.arange(indices.shape[1]) < counts.reshape(-1, 1)] = np.flatnonzero(visible) % visible.shape[2]
    return ends, indices


@cache_with_plans(maxsize=8)
def _entry_batch(table: PageTable, seen: bytes, tokens: int, ratio: int, indexed: bool) -> Batch:
    """The batch of the entries. It has key ranges only if the spec's own rule would show other entries.

    `seen` is each query's end, as bytes so that layers with equal ends share the batch and its plan.
    """
    rows = len(table.pages)
    ends = np.frombuffer(seen, np.int64).reshape(rows, -1)
    batch = Batch(np.zeros(rows, np.int64), np.full(rows, table.length), table.pages)
    by_spec = np.arange(tokens - ends.shape[1] + 1, tokens + 1) // ratio
    agrees = (ends <= by_spec).all() and ends.any() if indexed else (ends == by_spec).all()
    if agrees and by_spec[-1] <= table.length:
        return batch
    return with_key_ranges(batch, np.zeros(ends.size, np.int64), ends.ravel())
