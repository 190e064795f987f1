"""Which attention serves a call, given where its keys are, and whether it reads them from pages."""

from typing import Any

import torch

from attnmux.hf.cache.layers import PagedLayer, Snapshot, snapshot_behind
from attnmux.hf.cache.pages import Form, Pages
from attnmux.hf.call import Call
from attnmux.hf.lazy import peek
from attnmux.hf.masks.key_ranges import Visibility
from attnmux.hf.state import Unserved
from attnmux.specs import Spec

_NOT_OURS = (
    "its keys do not come straight from a DynamicCache (no cache, another kind, or changed on the way)"
)
_READ = "other code reads the cache's keys at every step"


def place(
    call: Call,
    keys: torch.Tensor,
    values: torch.Tensor | None,
    kind: type[Spec],
    fields: dict[str, Any],
    calibrate_on: Visibility | None = None,
    has_cache: bool = True,
) -> tuple[Any, Pages | None]:
    """Without pages, the caller attends to the tensors. No values: the keys serve as both.

    `has_cache` is false for attention that would have nothing to quantise in any kind of cache.
    """
    layer, snapshot = call.layer, snapshot_behind(keys, values)
    routing, device = layer.routing, keys.device
    holder = None if snapshot is None else snapshot.layer()
    attn = None
    if routing.kv_dtype != "auto" and (has_cache or snapshot is not None):
        try:
            if holder is None or holder.is_read_at_each_step:
                raise Unserved(_NOT_OURS if holder is None else _READ)
            attn = routing.attention(kind, device, **fields, kv_dtype=routing.kv_dtype)
        except Unserved as unserved:
            obstacle = str(unserved)
        if attn is None:
            layer.refuse_kv_dtype(obstacle)
    attn = attn or routing.attention(kind, device, **fields)

    pages = None if snapshot is None else snapshot.pages
    if pages is None or not pages.suit(attn):
        pages = None
        if snapshot is not None and holder is not None:
            pages = _enter(holder, snapshot, attn, keys, values, calibrate_on)
    layer.record(attn, paged=snapshot is not None)
    return attn, pages


def _enter(
    holder: PagedLayer,
    snapshot: Snapshot,
    attn: Any,
    keys: torch.Tensor,
    values: torch.Tensor | None,
    calibrate_on: Visibility | None,
) -> Pages | None:
    """Moves the cache layer into pages. Quantised ones serve this step too: it sees what is stored."""
    form = Form.of(keys, values)
    if attn.spec.kv_dtype == "auto":
        holder.enter_pages(attn, form)
        return None
    keys, values = peek(keys), None if values is None else peek(values)
    sample = {} if calibrate_on is None else _sample(keys, calibrate_on)
    blank, holds_just_these = holder.blank(attn, form, **sample), holder.keys is keys
    holder.enter_pages(attn, form)
    # A sliding layer has already dropped the keys that only this step needs.
    start = max(holder.get_seq_length() - snapshot.count, 0)
    snapshot.pages = holder._pages if holds_just_these else Pages.holding(attn, blank, keys, values, start)
    return snapshot.pages


def _sample(keys: torch.Tensor, visibility: Visibility) -> dict[str, torch.Tensor]:
    real = keys.transpose(1, 2)[visibility.seen.to(keys.device)]
    return {"k_sample": real} if len(real) and bool(real.isfinite().all()) else {}
