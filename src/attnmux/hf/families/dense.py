"""The handler for plain softmax attention, as in Llama, BERT and ViT: the dense, neo and vision families.

`serve` takes any call. It leaves a `FastPath` behind, which serves later calls while they are alike.
"""

import functools
from typing import Any

import torch

from attnmux.attention import DenseAttention, VisionAttention
from attnmux.hf.bias import bias_for, for_joined_rows, for_pages, split_mask
from attnmux.hf.cache.calibration import scaled_queries, scaled_result
from attnmux.hf.cache.cross import RepeatedRows
from attnmux.hf.cache.layers import CacheUpdate, update_behind
from attnmux.hf.cache.pages import packed
from attnmux.hf.cache.prefixes import reader_for
from attnmux.hf.call import Call
from attnmux.hf.fast_path import attend_fused, dense_bytes, prepare_fast_path
from attnmux.hf.lazy import LazyKV, peek
from attnmux.hf.masks import KeyRanges
from attnmux.specs import DenseSpec, NeoSpec, Spec, VisionSpec


def serve(call: Call) -> torch.Tensor:
    """Check the call, read its mask, choose the attention, and attend to pages or else to the tensors.

    An unquantised prompt is read from its tensors, and `pages_for` stores it for the steps that follow.
    """
    call.check_support(also_served=("position_bias",))
    ranges, mask = split_mask(call)
    call, update = call.cast_for(call.k, call.v), update_behind(call.k, call.v)
    bias = bias_for(call.layer, call.q, call.k.shape[2], mask, call.keywords.get("position_bias"))

    has_spans = _has_spans(call, ranges)
    spec_type, fields = spec_for(call, ranges.causal, ranges.window, has_spans, update, ranges.chunk)
    fields |= {} if bias is None else {"bias": True}
    is_decoder = getattr(call.module, "is_causal", False) if ranges.causal is None else ranges.causal
    attn: DenseAttention | VisionAttention = call.attention(spec_type, fields, update, has_cache=is_decoder)

    q, k, v = peek(call.q), call.k, call.v
    pages = None
    if update and isinstance(attn, DenseAttention):
        pages = update.pages_for(attn, k, v, ranges, dense_bytes(attn), call)
    if pages:
        out, can_repeat = attend_fused(attn, q, k, v, pages, ranges, bias), True
        if out is None:
            q, (bias, table) = scaled_queries(packed(q), pages.calibration), for_pages(bias, pages.table)
            reader = reader_for(attn, table.shares_pages)
            attend = functools.partial(reader, q, None, None, cache=pages.pool, bias=bias)
            out = call.attend_parts(attend, ranges.batches(attn.spec, table))
            out = scaled_result(out, pages.calibration)
    else:
        repeated = RepeatedRows.behind(k, v)
        k, v, repeats = (repeated.k, repeated.v, repeated.repeats) if repeated else (peek(k), peek(v), 1)
        k, v, bias = k.to(q.dtype), v.to(q.dtype), for_joined_rows(bias, q, repeats)
        out = attend_fused(attn, q, k, v, repeats, ranges, bias)
        can_repeat = out is not None
        if out is None:
            # A bias has to cover the gaps too, which for many queries costs more than copying the keys.
            allow_gaps = not attn._without_key_ranges and (bias is None or q.shape[2] == 1)
            k, v, pitch = _packed_views(k, v, allow_gaps)
            if bias is not None and pitch > bias.shape[3]:
                bias = torch.nn.functional.pad(bias, (0, pitch - bias.shape[3]))
            batches = ranges.with_rows_joined(repeats).batches(attn.spec, pitch)
            out = call.attend_parts(functools.partial(attn, packed(q), k, v, bias=bias), batches)
    # A layer that should be quantised and is not gets a new try at each call.
    if can_repeat and (attn.spec.kv_dtype == call.layer.model.kv_dtype or not (is_decoder or update)):
        prepare_fast_path(call, attn, ranges, update is not None)

    group = call.q.shape[1] // call.v.shape[1]
    return call.result(out, ranges.fully_masked, lambda: peek(call.v).mean(2).repeat_interleave(group, dim=1))


def spec_for(
    call: Call,
    causal: bool | None,
    window: int | None = None,
    has_spans: bool = False,
    update: CacheUpdate | None = None,
    chunk: int | None = None,
) -> tuple[type[Spec], dict[str, Any]]:
    """The class and the fields of the call's spec.

    The family is vision for plain bidirectional attention without a cache, in a part of the model that
    reads no text. It is neo if the mask has spans, and otherwise dense.
    """
    (_, heads, _, head_dim), (_, kv_heads, _, value_dim) = call.q.shape, call.v.shape
    scale, softcap, sinks = call.keywords.get("scaling"), call.keywords.get("softcap"), call.sinks is not None
    fields = {
        "heads": heads,
        "head_dim": head_dim,
        "kv_heads": kv_heads,
        "dtype": call.q.dtype,
        "scale": scale,
    }
    is_plain = causal is False and window is None and softcap is None and not sinks and value_dim == head_dim
    if is_plain and update is None and not _reads_text(call.module):
        return VisionSpec, fields
    fields |= {"value_dim": value_dim, "window": window, "chunk": chunk, "softcap": softcap, "sinks": sinks}
    return (NeoSpec, fields) if has_spans else (DenseSpec, fields | {"causal": bool(causal)})


def _reads_text(module: torch.nn.Module) -> bool:
    config = getattr(module, "config", None)
    return config is None or (hasattr(config, "vocab_size") and not hasattr(config, "patch_size"))


def _has_spans(call: Call, ranges: KeyRanges) -> bool:
    """A cache that holds images counts too: its steps stay with neo, whose backend laid out the pages."""
    if ranges.spans is not None and any(map(len, ranges.spans)):
        return True
    pages = call.k.source.pages if type(call.k) is LazyKV and type(call.k.source) is CacheUpdate else None
    return bool(ranges.causal) and pages is not None and pages.attn.spec.family == "neo"


def _packed_views(
    k: torch.Tensor, v: torch.Tensor, allow_gaps: bool
) -> tuple[torch.Tensor, torch.Tensor, int]:
    """The keys and values as [tokens, heads, dim], and a pitch such that row b starts at token b * pitch.

    Where other heads lie in memory between one row and the next, the views run through them as a gap that
    no query sees. That avoids a copy, but needs a backend that takes key ranges.
    """
    rows, _, keys, _ = k.shape
    pitches = {divmod(x.stride(0), max(x.stride(2), 1)) for x in (k, v)} if rows > 1 else {(keys, 0)}
    pitch, remainder = pitches.pop()
    if not allow_gaps or pitches or remainder or pitch < keys or not (k.stride(2) and v.stride(2)):
        return packed(k), packed(v), keys
    tokens = (rows - 1) * pitch + keys
    k, v = (
        x.as_strided((tokens, x.shape[1], x.shape[3]), (x.stride(2), x.stride(1), x.stride(3)))
        for x in (k, v)
    )
    return k, v, pitch
