"""The attention function that transformers calls."""

from typing import Any

import torch

from attnmux.attention import DenseAttention
from attnmux.batch import Batch
from attnmux.cache import PagedCache
from attnmux.errors import SelectionError
from attnmux.hf.cache import PagedStates, Snapshot, layer_that_returned, replace_layers
from attnmux.hf.deferred import concrete
from attnmux.hf.routing import Layer, attach, layer_of, routing_for_config
from attnmux.hf.screening import Unserved, screen_keywords, screen_tensors, visibility_of
from attnmux.hf.stock import run_stock
from attnmux.lse import merge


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
            raise Unserved("options passed by position")
        return _serve(layer, module, query, key, value, attention_mask, kwargs), None
    except Unserved as unserved:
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
    screen_keywords(module, kwargs)
    sinks = kwargs.get("s_aux") if kwargs.get("sinks") is None else kwargs["sinks"]
    screen_tensors(q, k, v, sinks)
    rows, heads, queries, head_dim = q.shape
    _, kv_heads, keys, value_dim = v.shape
    visibility = visibility_of(layer, module, mask, (rows, 1, queries, keys), kwargs)
    attn = layer.routing.attention(
        q.device,
        heads=heads,
        head_dim=head_dim,
        kv_heads=kv_heads,
        value_dim=value_dim,
        scale=kwargs.get("scaling"),
        causal=visibility.causal,
        window=visibility.window,
        softcap=kwargs.get("softcap"),
        sinks=sinks is not None,
        dtype=q.dtype,
    )
    if isinstance(attn, str):
        raise Unserved(attn)

    packed_q = q.transpose(1, 2).flatten(0, 1)
    snapshot = _pages_behind(k, v, attn)
    if snapshot is not None:
        out = _run(attn, packed_q, None, None, visibility.paged_batches(snapshot.table), snapshot.pool, sinks)
        layer.served_by[attn] = True
    else:
        packed_k, packed_v, pitch = _packed(concrete(k), concrete(v), gaps=not attn._without_key_ranges)
        out = _run(attn, packed_q, packed_k, packed_v, visibility.packed_batches(pitch), None, sinks)
        layer.served_by.setdefault(attn, False)
        if (cache_layer := layer_that_returned(k, v)) is not None:
            cache_layer.enter_pages(attn)
            layer.served_by[attn] = True
    out = out.view(rows, queries, heads, value_dim)
    if layer.stock == "eager" and sinks is None and (blind := visibility.blind) is not None:
        # Where sdpa gives zeros, eager attention's finite mask weighs all keys alike. Recurrent
        # models carry that from the padding into real tokens.
        mean = concrete(v).mean(2).repeat_interleave(heads // kv_heads, dim=1)
        out = torch.where(blind.to(out.device)[..., None, None], mean[:, None], out)
    return out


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


def _packed(k: torch.Tensor, v: torch.Tensor, gaps: bool) -> tuple[torch.Tensor, torch.Tensor, int]:
    """[tokens, heads, dim] views in which row b starts at token b * pitch, so that nothing is copied.

    Where heads lie between the rows, the views run through them as gaps that no query sees.
    """
    rows, _, keys, _ = k.shape
    pitches = {divmod(x.stride(0), max(x.stride(2), 1)) for x in (k, v)} if rows > 1 else {(keys, 0)}
    pitch, remainder = pitches.pop()
    if not gaps or pitches or remainder or pitch < keys or not (k.stride(2) and v.stride(2)):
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
        raise Unserved(f"padding or an irregular mask ({error})") from None
    no_sinks = None if sinks is None else torch.full_like(sinks, -torch.inf)
    for batch in batches[1:]:
        part, part_lse = attn(q, k, v, batch, cache, sinks=no_sinks, return_lse=True)
        out, lse = merge(out.float(), lse, part.float(), part_lse)
    return out.to(q.dtype)
