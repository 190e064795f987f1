"""The attention function that transformers calls."""

from typing import Any

import torch

from attnmux.hf.batching import serving
from attnmux.hf.batching.step import StepMask, through_cache
from attnmux.hf.cache.layers import replace_layers
from attnmux.hf.call import Call
from attnmux.hf.fallback import run_stock
from attnmux.hf.families import compressed, dense, latent, ragged, sparse
from attnmux.hf.state import Layer, Unserved, attach, layer_of, routing_for_config
from attnmux.hf.support import screen_keywords, screen_tensors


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
    if (last := layer.last_decode) is not None and not args:
        if (out := last.again(module, query, key, value, attention_mask, kwargs)) is not None:
            return out, None
        layer.last_decode = None
    key, value = through_cache(module, key, value, kwargs)
    sinks = kwargs.get("s_aux") if kwargs.get("sinks") is None else kwargs["sinks"]
    try:
        if args:
            raise Unserved("options passed by position")
        return _serve(Call(layer, module, query, key, value, attention_mask, sinks, kwargs)), None
    except Unserved as unserved:
        if ragged.is_running(module):
            raise
        reason = str(unserved)
    layer.refuse(reason, f"on transformers' {layer.stock} attention")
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


def _serve(call: Call) -> torch.Tensor:
    module, keywords = call.module, call.keywords
    screen_tensors(call.q, call.k, call.v, call.sinks)
    if isinstance(call.mask, StepMask):
        return serving.serve(call)
    if ragged.is_running(module) and keywords.get("cu_seq_lens_q") is not None:
        screen_keywords(module, keywords, also_served=("cu_seq_lens_q", "cu_seq_lens_k"))
        return ragged.serve(call)
    if (expansion := latent.expansion_behind(call)) is not None:
        screen_keywords(module, keywords, also_served=("indices",))
        if keywords.get("indices") is not None:
            return sparse.serve(call, expansion)
        if call.sinks is None:
            return latent.serve(call, expansion)
    screen_keywords(module, keywords)
    return compressed.serve(call) if compressed.has_compressor(module) else dense.serve(call)
