"""The call of attnmux's indexer, on the inputs that `indexer.py` has recorded from the model's own code."""

from typing import NamedTuple

import numpy as np
import torch

from attnmux.attention import Indexer
from attnmux.batch import Batch, with_key_ranges
from attnmux.errors import SelectionError
from attnmux.hf.cache.entries import LazyEntries
from attnmux.hf.cache.table import PageTable
from attnmux.hf.fetching import narrowed, once_a_step
from attnmux.hf.lazy import peek
from attnmux.hf.masks import Flags, as_ranges
from attnmux.hf.state import LayerState, Unsupported, cache_with_plans
from attnmux.plan.queries import Ranges
from attnmux.specs import IndexerSpec
from attnmux.upload import to_device


class ScoreInputs(NamedTuple):
    """What an indexer's scores are computed from. The fields are filled in as the model reaches them.

    Attributes:
        keys: [rows, keys, dim].
        q: [rows, queries, heads, dim].
        weights: [rows, queries, heads].
        visible: A boolean mask that broadcasts to [rows, queries, keys], or None if all keys are visible.
        hidden_are_infinite: Whether the model gives hidden keys a score of -inf, and not a finite one.
    """

    keys: torch.Tensor
    q: torch.Tensor = torch.empty(0)
    weights: torch.Tensor = torch.empty(0)
    visible: torch.Tensor | None = None
    hidden_are_infinite: bool = True


class _Visible(NamedTuple):
    """What a mask lets each query see. The tensors are on the device.

    Attributes:
        order: [rows, keys], a new order of the keys if padding inside a row has to move to its end.
        ranges: Each query's keys, in that order.
        hidden: [rows, queries, 1], a key that the query does not see, or None if none is needed as filler.
    """

    order: torch.Tensor | None
    ranges: Ranges
    hidden: torch.Tensor | None

    @classmethod
    def of(
        cls, mask: torch.Tensor | None, shape: tuple[int, ...], k: int, device: torch.device
    ) -> "_Visible":
        flags = np.broadcast_to(True if mask is None else mask.numpy(force=True), shape)
        order, (lo, hi) = _in_one_run(flags)
        hidden = (
            to_device(torch.from_numpy(flags.argmin(2)[..., None]), device) if (hi - lo < k).any() else None
        )
        return cls(None if order is None else to_device(order, device), (lo, hi), hidden)


def top_keys(
    layer: LayerState, module: torch.nn.Module, inputs: ScoreInputs, k: int
) -> tuple[torch.Tensor, torch.Tensor, bool]:
    """The [rows, queries, k] indices of the best keys, which are only filler, and whether all see a key.

    As in `torch.topk`, a query that sees fewer than k keys gets hidden ones for the rest.
    """
    keys, q, weights, mask, _ = inputs
    (rows, queries, heads, head_dim), count = q.shape, keys.shape[1]
    if not k or not q.numel():
        indices = q.new_zeros((rows, queries, k), dtype=torch.long)
        return indices, indices.bool(), False
    question = (rows, queries, count), k, q.device
    order, (lo, hi), hidden = once_a_step(mask, question, lambda: _Visible.of(mask, *question))
    ratio = getattr(module, "compress_rate", 1)
    # While the context is short, k grows with it. Asking for the final k gives the same keys and one spec.
    topk = max(k, getattr(module, "index_topk", k)) if k == count else k
    fields = {"heads": heads, "head_dim": head_dim, "topk": topk, "ratio": ratio, "dtype": q.dtype}

    # Models score in float32. We can read the cache's pages if its dtype holds the queries exactly.
    paged = None
    if isinstance(keys, LazyEntries) and keys.untouched and (narrow := narrowed(q, keys.dtype)) is not None:
        q, paged = narrow, keys
        fields |= {"dtype": keys.dtype, "kv_dtype": layer.indexer_kv_dtype}
    attn: Indexer = layer.model.attention(IndexerSpec, q.device, fields)
    pages = None if paged is None else paged.pages_for(attn)
    if pages is not None and order is None:
        packed, pool, table = None, pages.pool, pages.table
    else:
        dense, pool, table = peek(keys).to(q.dtype), None, None
        packed = (
            dense if order is None else dense[torch.arange(rows, device=q.device)[:, None], order]
        ).flatten(0, 1)

    batch = _batch(table, lo.tobytes(), hi.tobytes(), rows, count, ratio)
    try:
        chosen = attn(q.flatten(0, 1), packed, weights.flatten(0, 1), batch, pool)
    except SelectionError as error:
        raise Unsupported(f"padding or an irregular mask ({error})") from None
    layer.record(attn, paged=pages is not None)
    indices = chosen[:, :k].long().unflatten(0, (rows, queries))
    is_filler = indices < 0
    if order is not None:
        indices = order.gather(1, indices.clamp(min=0).flatten(1)).view_as(indices)
    if hidden is not None:
        indices = torch.where(is_filler, hidden, indices)
    return indices, is_filler, bool((lo < hi).all())


def _in_one_run(visible: Flags) -> tuple[torch.Tensor | None, Ranges]:
    """A new order of the keys if padding inside a row has to move to its end, and each query's range."""
    if (ranges := as_ranges(visible)) is not None:
        return None, ranges
    order = np.argsort(~visible.any(1), axis=1, kind="stable")
    if (ranges := as_ranges(np.take_along_axis(visible, order[:, None], 2))) is None:
        raise Unsupported("an indexer's mask that is not one range of keys for each query")
    return torch.from_numpy(order), ranges


@cache_with_plans(maxsize=8)
def _batch(table: PageTable | None, starts: bytes, ends: bytes, rows: int, count: int, ratio: int) -> Batch:
    """A batch without key ranges if some number of tokens gives these ranges by the spec's own rule.

    The ranges come as bytes, so that layers with equal ranges share the batch and its plan.
    """
    lo, hi = (np.frombuffer(bounds, np.int64).reshape(rows, -1) for bounds in (starts, ends))
    queries, pages = hi.shape[1], None if table is None else table.pages
    for tokens in range(count * ratio, (count + 1) * ratio):
        if not lo.any() and (hi == np.arange(tokens - queries + 1, tokens + 1) // ratio).all():
            return Batch(np.full(rows, queries), np.full(rows, tokens), pages)
    batch = Batch(np.full(rows, queries), np.full(rows, (count + 1) * ratio - 1), pages)
    return with_key_ranges(batch, lo.ravel(), hi.ravel())
