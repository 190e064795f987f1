"""The attention function that transformers calls."""

from typing import Any

import torch

from attnmux.attention import DenseAttention
from attnmux.batch import Batch
from attnmux.cache import PagedCache
from attnmux.errors import SelectionError
from attnmux.hf.cache import PagedStates, Snapshot, layer_that_returned, replace_layers
from attnmux.hf.deferred import real
from attnmux.hf.masks import Mask
from attnmux.hf.routing import Layer, attach, layer_of, routing_for_config
from attnmux.hf.stock import eager_keywords, run_stock
from attnmux.hf.visibility import Visibility, unmasked
from attnmux.lse import merge

_SERVED = {"scaling", "is_causal", "sliding_window", "softcap", "s_aux", "sinks"}
_UNSERVED = {
    "position_bias": "a position bias",
    "indices": "sparse attention (indices)",
    "block_indices": "block-sparse attention (block_indices)",
    "cu_seq_lens_q": "sequences packed by cu_seq_lens",
    "cu_seq_lens_k": "sequences packed by cu_seq_lens",
    "dropout": "dropout",
    "output_attentions": "output_attentions",
}


class _Unserved(Exception):
    """Its text is the reason."""


@torch.compiler.disable
def attend(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: Any = None,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """[batch, heads, length, dim] tensors in; ([batch, queries, heads, value_dim], None) out."""
    layer = layer_of(module) or _first_call(module)
    try:
        if args:
            raise _Unserved("options passed by position")
        return _serve(layer, module, query, key, value, attention_mask, kwargs), None
    except _Unserved as unserved:
        reason = str(unserved)
    layer.reasons[reason] = None
    layer.routing.refuse(layer.name, reason, f"on transformers' {layer.stock} attention")
    return run_stock(layer.stock, module, (query, key, value), attention_mask, args, kwargs)


def _first_call(module: torch.nn.Module) -> Layer:
    """Of a module that `enable` has not seen."""
    routing = routing_for_config(getattr(module, "config", module))
    index = getattr(module, "layer_idx", None)
    layer = Layer(routing, type(module).__name__ + ("" if index is None else f" {index}"), "eager")
    attach(module, layer)
    if isinstance(module, torch.nn.Module):
        routing.hooks.append(module.register_forward_pre_hook(replace_layers, with_kwargs=True))
    return layer


def _serve(
    layer: Layer,
    module: Any,
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    mask: Any,
    kwargs: dict[str, Any],
) -> torch.Tensor:
    _check_keywords(module, kwargs)
    sinks = kwargs.get("s_aux") if kwargs.get("sinks") is None else kwargs["sinks"]
    _check_tensors(q, k, v, sinks)
    rows, heads, queries, head_dim = q.shape
    _, kv_heads, keys, value_dim = v.shape
    visibility = _visibility(layer, module, mask, (rows, 1, queries, keys), kwargs)
    attn = layer.routing.attention(
        q.device,
        heads=heads,
        head_dim=head_dim,
        kv_heads=kv_heads,
        value_dim=value_dim,
        scale=_number(kwargs.get("scaling")),
        causal=visibility.causal,
        window=visibility.window,
        softcap=_number(kwargs.get("softcap")),
        sinks=sinks is not None,
        dtype=q.dtype,
    )
    if isinstance(attn, str):
        raise _Unserved(attn)

    packed_q = q.transpose(1, 2).flatten(0, 1)
    snapshot = _pages_behind(k, v, attn)
    if snapshot is not None:
        out = _run(attn, packed_q, None, None, visibility.paged_batches(snapshot.table), snapshot.pool, sinks)
        layer.served_by[attn] = True
    else:
        packed_k, packed_v, pitch = _packed(real(k), real(v))
        out = _run(attn, packed_q, packed_k, packed_v, visibility.packed_batches(pitch), None, sinks)
        layer.served_by.setdefault(attn, False)
        if (cache_layer := layer_that_returned(k, v)) is not None:
            cache_layer.enter_pages(attn)
            layer.served_by[attn] = True
    return out.view(rows, queries, heads, value_dim)


def _check_keywords(module: Any, kwargs: dict[str, Any]) -> None:
    """Models pass much that no attention reads. What the model's own attention would read must be served."""
    read_by_eager = eager_keywords(type(module))
    for name, value in kwargs.items():
        if name in _UNSERVED or (name in read_by_eager and name not in _SERVED):
            switched_off = value is None or (name in ("dropout", "output_attentions") and not value)
            if not switched_off:
                raise _Unserved(_UNSERVED.get(name, f"the keyword {name}"))
    if "output_attentions" not in kwargs and getattr(
        getattr(module, "config", None), "output_attentions", False
    ):
        raise _Unserved("output_attentions")


def _check_tensors(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, sinks: torch.Tensor | None) -> None:
    if torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in (q, k, v, sinks)):
        raise _Unserved("gradients (attnmux is for inference: use torch.no_grad())")
    if not q.dim() == k.dim() == v.dim() == 4 or (k.shape[0], k.shape[3]) != (q.shape[0], q.shape[3]):
        raise _Unserved("queries and keys that are not [batch, heads, length, dim] alike")
    if k.shape[:3] != v.shape[:3] or not q.numel() or not v.numel():
        raise _Unserved("keys and values that are empty or differ in shape")
    if not q.dtype is k.dtype is v.dtype:
        raise _Unserved("queries, keys and values of different dtypes")
    if (
        not {type(q), type(k), type(v)} <= {torch.Tensor, torch.nn.Parameter, PagedStates}
        or torch.jit.is_tracing()
    ):
        raise _Unserved("tracing or a tensor subclass")
    if sinks is not None and sinks.shape != q.shape[1:2]:
        raise _Unserved("sinks that are not one for each head")


def _number(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        raise _Unserved("a scale or softcap that is a tensor")
    return value


def _visibility(
    layer: Layer, module: Any, mask: Any, shape: tuple[int, int, int, int], kwargs: dict[str, Any]
) -> Visibility:
    if mask is not None:
        if not isinstance(mask, Mask) or not mask.untouched or mask.shape != shape:
            raise _Unserved("an arbitrary mask (a tensor that the caller or the model built)")
        if isinstance(mask.visibility, str):
            raise _Unserved(mask.visibility)
        return mask.visibility

    # Without a mask, the stock implementations disagree except in these cases.
    rows, _, queries, keys = shape
    flag = kwargs.get("is_causal")
    causal = queries > 1 and bool(
        getattr(module, "is_causal", layer.stock != "eager") if flag is None else flag
    )
    if causal and queries != keys:
        raise _Unserved("causal attention without a mask, where it is unclear which keys are the past")
    if (kwargs.get("sliding_window") or keys) < keys:
        raise _Unserved("a sliding window without a mask")
    return unmasked(rows, queries, keys, causal)


def _pages_behind(k: torch.Tensor, v: torch.Tensor, attn: DenseAttention) -> Snapshot | None:
    if not isinstance(k, PagedStates) or not isinstance(v, PagedStates):
        return None
    snapshot = k.snapshot
    if v.snapshot is not snapshot or (k.which, v.which) != (0, 1) or snapshot.gathered is not None:
        return None
    snapshot.check_current()
    if (snapshot.pool.layout, snapshot.table.page_size) != (attn.layout, attn.page_size):
        snapshot.layer.leave_pages()  # They are another attention's. The next step makes new ones.
        return None
    return snapshot


def _packed(k: torch.Tensor, v: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, int]:
    """[tokens, heads, dim] views in which row b starts at token b * pitch, so that nothing is copied.

    Where heads lie between the rows, the views run through them as tokens that no query sees.
    """
    rows, _, keys, _ = k.shape
    pitches = {divmod(x.stride(0), max(x.stride(2), 1)) for x in (k, v)} if rows > 1 else {(keys, 0)}
    pitch, remainder = pitches.pop()
    if pitches or remainder or pitch < keys or not (k.stride(2) and v.stride(2)):
        return k.transpose(1, 2).flatten(0, 1), v.transpose(1, 2).flatten(0, 1), keys
    tokens = (rows - 1) * pitch + keys
    k, v = (
        x.as_strided((tokens, x.shape[1], x.shape[3]), (x.stride(2), x.stride(1), x.stride(3)))
        for x in (k, v)
    )
    return k, v, pitch


def _run(
    attn: DenseAttention,
    q: torch.Tensor,
    k: torch.Tensor | None,
    v: torch.Tensor | None,
    batches: list[Batch],
    cache: PagedCache | None,
    sinks: torch.Tensor | None,
) -> torch.Tensor:
    try:
        if len(batches) == 1:
            return attn(q, k, v, batches[0], cache, sinks=sinks)
        out, lse = attn(q, k, v, batches[0], cache, sinks=sinks, return_lse=True)
    except SelectionError as error:
        raise _Unserved(f"padding or an irregular mask ({error})") from None
    no_sinks = None if sinks is None else torch.full_like(sinks, -torch.inf)
    for batch in batches[1:]:
        part, part_lse = attn(q, k, v, batch, cache, sinks=no_sinks, return_lse=True)
        out, lse = merge(out.float(), lse, part.float(), part_lse)
    return out.to(q.dtype)
