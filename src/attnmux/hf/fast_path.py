"""Repeating a layer's last call without deciding it again.

The model's matrix products push all of Python out of the CPU's caches, so each function that is called here
costs microseconds. With a short context, that is most of attention's time. So `families/dense.py` leaves a
`FastPath` behind, which checks only what may differ from call to call. Where the backend offers it, the call
itself is a `FusedRead`, which needs neither a `Batch` nor a packed view of the keys.
"""

from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch

from attnmux.attention import DenseAttention, VisionAttention
from attnmux.autocast import autocast_dtype
from attnmux.backends.protocol import Backend, FusedRead
from attnmux.hf.bias import bias_for, for_joined_rows, for_pages
from attnmux.hf.cache.calibration import scaled_queries, scaled_result
from attnmux.hf.cache.cross import RepeatedRows
from attnmux.hf.cache.layers import CacheUpdate, update_behind
from attnmux.hf.cache.pages import KVMeta, Pages, packed
from attnmux.hf.cache.prefixes import reader_for
from attnmux.hf.cache.table import PageTable
from attnmux.hf.call import SERVED_KEYWORDS, UNSUPPORTED_KEYWORDS, Call, working_dtype
from attnmux.hf.compat import weights_are_wanted
from attnmux.hf.lazy import LazyKV
from attnmux.hf.masks import KeyRanges, LazyMask, without_mask
from attnmux.hf.state import Unsupported, layer_of
from attnmux.plan.masks import clipped
from attnmux.transforms import active_transform

_COMPARED_BY_VALUE = frozenset({float, int, bool, type(None)})
_READ_KEYWORDS = frozenset({*SERVED_KEYWORDS, *UNSUPPORTED_KEYWORDS}) - {"position_bias"}
_UNPLANNED: Any = object()
# Up to here, copying a layer's keys and values takes less time than the lazy tensors and the write of pages.
_MAX_DENSE_BYTES = 256 << 10
_is_any_autocast_enabled = torch._C._is_any_autocast_enabled

Grouped = DenseAttention | VisionAttention


class PlannedRead(NamedTuple):
    """The backend's one call for all the layers of a step, with the shapes of its q, k and v."""

    call: FusedRead
    shapes: tuple[tuple[int, ...], ...]
    out_shape: tuple[int, ...]


def dense_bytes(attn: Grouped) -> int:
    """The size up to which a cache layer is left out of pages. Whoever names a page size gets pages."""
    has_fused_read = (
        type(attn._dispatch.chosen["decode"])._prepare_fused_read is not Backend._prepare_fused_read
    )
    is_ours_to_choose = attn.selection._page_size_source != "argument"
    return _MAX_DENSE_BYTES if has_fused_read and is_ours_to_choose and attn.spec.family == "dense" else 0


def attend_fused(
    attn: Grouped,
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    where: Pages[Any] | int,
    ranges: KeyRanges,
    bias: torch.Tensor | None,
) -> torch.Tensor | None:
    """The result as [rows, queries, heads, dim], or None if this call has to take the ordinary way.

    `where` is the pages that hold `k` and `v`. For keys that are in no pages, it says how many consecutive
    rows of `q` read each of their rows, and the `bias` is that of those joined rows. The backend checks all
    that is not checked here.
    """
    stored: Any
    key: tuple[Grouped, PageTable | int]
    if not isinstance(where, int):
        if where.calibration is not None:
            return None
        table = where.table
        if bias is not None:
            bias, table = for_pages(bias, table)
        stored, key = where.pool, (attn, table)
    elif type(k) is type(v) is torch.Tensor and not (k.is_neg() or v.is_neg()):
        stored, key = SimpleNamespace(k=k, v=v), (attn, where)
    else:
        return None
    if (fused := ranges.fused.get(key, _UNPLANNED)) is _UNPLANNED:
        fused = ranges.fused[key] = _plan(attn, key[1], ranges)
    if fused is None or (q.shape, k.shape, v.shape) != fused.shapes:
        return None
    rows, queries, heads, _ = out_shape = fused.out_shape
    if queries == 1:
        tokens = q.squeeze(2)
    elif rows == 1:  # This is one of torch's operations, where `packed` takes two.
        _, head_stride, query_stride, channel_stride = q.stride()
        tokens = q.as_strided(
            (queries, heads, attn._spec.head_dim), (query_stride, head_stride, channel_stride)
        )
    else:
        tokens = packed(q)
    out = fused.call(tokens, None, None, stored, None, bias)
    return None if out is None else out.view(out_shape)


def _plan(attn: Grouped, where: PageTable | int, ranges: KeyRanges) -> PlannedRead | None:
    spec, keys, (lo, hi) = attn._spec, ranges.kv_length, ranges.parts[0]
    (rows, queries), dispatch = lo.shape, attn._dispatch
    if len(ranges.parts) > 1 or getattr(spec, "sinks", False) or not (lo.size and keys):
        return None
    if type(ranges) is not KeyRanges:  # A row of packed tokens holds several sequences.
        return None
    if isinstance(where, PageTable):
        backends, page_size, layout = dispatch.chosen, attn.page_size, attn.layout
        table, length, shares_pages = where.pages, where.length, where.shares_pages
        if len(table) != rows or length < keys:
            return None
        if length > keys:
            lo, hi = clipped(lo + (length - keys), hi + (length - keys), 0, length)
    else:  # [rows, heads, keys, dim] is a pool in the layout HND, with one long page for each row.
        backends, page_size, layout = dispatch.without_cache, keys, "HND"
        table, length, shares_pages = np.arange(rows // where)[:, None], keys, False
        if rows % where:
            return None
    backend = backends["decode" if lo.size == len(table) else "prefill"]
    if (call := backend._prepare_fused_read(lo, hi, length, table, page_size, layout, shares_pages)) is None:
        return None
    q_shape, stored = (rows, spec.heads, queries, spec.head_dim), (len(table), spec.kv_heads, keys)
    shapes = q_shape, (*stored, spec.head_dim), (*stored, spec.value_dim)
    return PlannedRead(call, shapes, (rows, queries, spec.heads, spec.value_dim))


def prepare_fast_path(call: Call, attn: Grouped, ranges: KeyRanges, has_update: bool) -> None:
    """Let the next call repeat this one, unless something here has to be looked at each time."""
    keywords, spec = _comparable(call.keywords), attn.spec
    if attn._without_key_ranges or ... in map(keywords.get, _READ_KEYWORDS):
        return
    is_causal = getattr(call.module, "is_causal", None)
    sees_all = call.mask is None and not keywords.get("sliding_window") and not call.is_causal_without_mask
    call.layer.fast_path = FastPath(
        attn,
        keywords,
        (ranges.causal, ranges.window, ranges.chunk),
        KVMeta.of(call.k, call.v) if has_update else None,
        takes_tensors=spec.family != "neo" and spec.kv_dtype == "auto",
        sees_all_if=is_causal if sees_all else ...,
        gives_mean_value=call.gives_mean_value,
    ).run


def _comparable(keywords: dict[str, Any]) -> dict[str, object]:
    """Replace all but numbers and None with `...`, as the support check asks only whether they exist."""
    return {name: x if type(x) in _COMPARED_BY_VALUE else ... for name, x in keywords.items()}


class FastPath(NamedTuple):
    """What was decided for a layer's last call.

    Attributes:
        attn: A `DenseAttention` if there is a `meta`. Otherwise it may also be a `VisionAttention`.
        mask_kind: Whether the mask was causal, and its window and its chunk.
        meta: That of the keys, if they came from a layer that can be paged, and otherwise None.
        takes_tensors: Whether `attn` is also the choice for keys that are not in pages yet.
        sees_all_if: The module's `is_causal` with which a call without a mask sees every key, or else `...`.
        gives_mean_value: That of the `Call`. Only the handler computes that mean.
    """

    attn: Any
    keywords: dict[str, object]
    mask_kind: tuple[bool | None, int | None, int | None]
    meta: KVMeta | None
    takes_tensors: bool
    sees_all_if: object
    gives_mean_value: bool

    def run(
        self,
        module: torch.nn.Module,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        mask: object,
        keywords: dict[str, Any],
    ) -> torch.Tensor | None:
        """Attend, or do nothing and return None if the call differs in anything but its lengths and rows."""
        attn, expected_keywords, mask_kind, meta, takes_tensors, sees_all_if, gives_mean_value = self
        if (
            type(q) is not torch.Tensor
            or _comparable(keywords) != expected_keywords
            or active_transform()
            or weights_are_wanted(module)
        ):
            return None
        if isinstance(mask, LazyMask) and mask.untouched:
            ranges, mask = mask.key_ranges, None
        elif q.dim() != 4 or k.dim() != 4:
            return None
        elif mask is None and getattr(module, "is_causal", None) is sees_all_if:
            ranges = without_mask(q.shape[0], q.shape[2], k.shape[2], False)
        elif type(mask) is torch.Tensor and attn._spec.bias and not mask_kind[0]:
            ranges = without_mask(q.shape[0], q.shape[2], k.shape[2], mask_kind[0])
        else:
            return None
        if (
            isinstance(ranges, Unsupported)
            or (ranges.causal, ranges.window, ranges.chunk) != mask_kind
            or (ranges.spans is not None and any(map(len, ranges.spans)))
            or (gives_mean_value and ranges.fully_masked is not None)
        ):
            return None

        if autocast := _is_any_autocast_enabled() and autocast_dtype(q):
            if working_dtype(q, k, v, autocast) is not attn._dtype:
                return None
            q = q.to(attn._dtype)
        bias = None
        if attn._spec.bias and (bias := _bias(module, q, ranges, mask, keywords)) is None:
            return None

        if type(k) is not LazyKV:
            update = update_behind(k, v)
            if not takes_tensors or (update is not None and meta is None):
                return None
            keys, values = (k.to(q.dtype), v.to(q.dtype)) if autocast else (k, v)
            out = attend_fused(attn, q, keys, values, 1, ranges, bias)
            if out is not None and update is not None:
                update.pages_for(attn, k, v, None, dense_bytes(attn))
        elif meta is None:
            if (repeated := RepeatedRows.behind(k, v)) is None:
                return None
            if bias is not None:
                if len(q) != len(k):
                    return None
                bias = for_joined_rows(bias, q, repeated.repeats)
            out = attend_fused(attn, q, repeated.k, repeated.v, repeated.repeats, ranges, bias)
        else:
            update = CacheUpdate.behind(k, v)
            if update is None or (pages := update.pages) is None or not update.is_latest:
                return None
            # A fork's pages may have been made for another layer's attention.
            if pages.attn is not attn and not (
                pages.meta == meta and pages.attn.spec.family == attn.spec.family and pages.readable_by(attn)
            ):
                return None
            if (out := attend_fused(attn, q, k, v, pages, ranges, bias)) is None:
                out = _attend_pages(attn, q, k, pages, ranges, bias)
        return out.to(autocast) if autocast and out is not None else out


def _bias(
    module: torch.nn.Module, q: torch.Tensor, ranges: KeyRanges, mask: object, keywords: dict[str, Any]
) -> torch.Tensor | None:
    """The call's bias, or None if it has none or the handler has to report on it."""
    if (layer := layer_of(module)) is None or q.dim() != 4:
        return None
    try:
        return bias_for(layer, q, ranges.kv_length, mask, keywords.get("position_bias"))
    except Unsupported:
        return None


def _attend_pages(
    attn: Grouped,
    q: torch.Tensor,
    k: torch.Tensor,
    pages: Pages[Any],
    ranges: KeyRanges,
    bias: torch.Tensor | None,
) -> torch.Tensor | None:
    """The call on a backend that offers no fused read, or on quantised pages."""
    spec, (rows, queries) = attn._spec, ranges.parts[0][0].shape
    if (
        q.shape != (rows, spec.heads, queries, spec.head_dim)
        or k.shape[::2] != (rows, ranges.kv_length)
        or q.dtype is not attn._dtype
        or q.requires_grad
        or len(ranges.parts) > 1
        or not queries
    ):
        return None
    q, (bias, table) = scaled_queries(packed(q), pages.calibration), for_pages(bias, pages.table)
    (batch,), modifiers = ranges.batches(spec, table), None if bias is None else {"bias": bias}
    out: Any = reader_for(attn, table.shares_pages)._attend(
        q, None, None, batch, pages.pool, modifiers=modifiers
    )
    return scaled_result(out, pages.calibration).view(rows, queries, spec.heads, -1)
