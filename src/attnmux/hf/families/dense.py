"""Softmax attention over keys and values as the model gives them: the dense, neo and vision families."""

from typing import Any

import torch

from attnmux.hf.cache.layers import PagedStates, snapshot_behind
from attnmux.hf.cache.pages import packed
from attnmux.hf.cache.placement import place
from attnmux.hf.call import Call, over_parts, sinks_once
from attnmux.hf.decode_fast_path import DecodeStep
from attnmux.hf.lazy import peek
from attnmux.hf.masks.key_ranges import Visibility
from attnmux.specs import DenseSpec, NeoSpec, Spec, VisionSpec


def serve(call: Call) -> torch.Tensor:
    visibility = call.visibility()
    kind, fields = spec_for(call, visibility.causal, visibility.window, _has_spans(call, visibility))
    decodes = visibility.causal or (visibility.causal is None and getattr(call.module, "is_causal", False))
    if kind is VisionSpec:
        attn, pages = call.layer.routing.attention(kind, call.q.device, **fields), None
        call.layer.record(attn)
    else:
        attn, pages = place(call, call.k, call.v, kind, fields, visibility, has_cache=bool(decodes))

    q, k, v, pool = call.packed_q, None, None, None
    if pages is None:
        k, v, pitch = _packed(peek(call.k), peek(call.v), gaps=not attn._without_key_ranges)
        batches = visibility.packed_batches(attn.spec, pitch)
    else:
        batches, pool = visibility.paged_batches(attn.spec, pages.table), pages.pool

    if kind is VisionSpec:
        out = over_parts(batches, lambda batch, _, lse: attn(q, k, v, batch, return_lse=lse))
    else:
        out = over_parts(
            batches,
            lambda batch, first, lse: attn(
                q, k, v, batch, pool, sinks=sinks_once(call.sinks, first), return_lse=lse
            ),
        )
    if pages is not None and call.q.shape[2] == 1 and attn.spec.kv_dtype == call.layer.routing.kv_dtype:
        call.layer.last_decode = DecodeStep.of(call, attn, visibility)
    group = call.q.shape[1] // call.v.shape[1]
    return call.unpacked(out, visibility.blind, lambda: peek(call.v).mean(2).repeat_interleave(group, dim=1))


def spec_for(
    call: Call, causal: bool | None, window: int | None = None, spans: bool = False
) -> tuple[type[Spec], dict[str, Any]]:
    _, heads, _, head_dim = call.q.shape
    _, kv_heads, _, value_dim = call.v.shape
    softcap, sinks = call.keywords.get("softcap"), call.sinks is not None
    fields = {"heads": heads, "head_dim": head_dim, "kv_heads": kv_heads, "dtype": call.q.dtype}
    fields["scale"] = call.keywords.get("scaling")
    plain = causal is False and window is None and softcap is None and not sinks and value_dim == head_dim
    if plain and not _reads_text(call.module) and snapshot_behind(call.k, call.v) is None:
        return VisionSpec, fields
    fields |= {"value_dim": value_dim, "window": window, "softcap": softcap, "sinks": sinks}
    return (NeoSpec, fields) if spans else (DenseSpec, fields | {"causal": bool(causal)})


def _reads_text(module: Any) -> bool:
    config = getattr(module, "config", None)
    return config is None or (hasattr(config, "vocab_size") and not hasattr(config, "patch_size"))


def _has_spans(call: Call, visibility: Visibility) -> bool:
    """Once a cache holds images, its steps stay with their family, whose backend laid out the pages."""
    if visibility.spans is not None and any(map(len, visibility.spans)):
        return True
    pages = call.k.snapshot.pages if isinstance(call.k, PagedStates) else None
    return bool(visibility.causal) and pages is not None and pages.attn.spec.family == "neo"


def _packed(k: torch.Tensor, v: torch.Tensor, gaps: bool) -> tuple[torch.Tensor, torch.Tensor, int]:
    """[tokens, heads, dim] views in which row b starts at token b * pitch, so that nothing is copied.

    Where heads lie between the rows, the views run through them as gaps that no query sees.
    """
    rows, _, keys, _ = k.shape
    pitches = {divmod(x.stride(0), max(x.stride(2), 1)) for x in (k, v)} if rows > 1 else {(keys, 0)}
    pitch, remainder = pitches.pop()
    if not gaps or pitches or remainder or pitch < keys or not (k.stride(2) and v.stride(2)):
        return packed(k), packed(v), keys
    tokens = (rows - 1) * pitch + keys
    k, v = (
        x.as_strided((tokens, x.shape[1], x.shape[3]), (x.stride(2), x.stride(1), x.stride(3)))
        for x in (k, v)
    )
    return k, v, pitch
