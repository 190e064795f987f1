"""Gated delta layers, such as Qwen3-Next's: a short convolution, and then linear attention over a state.

These layers bypass the attention interface, and call four functions of their own modelling file. `forward`
runs a copy of the layer's code that calls ours instead. The states stay in transformers' cache layer, where
the kernels update them in place.
"""

import functools
import inspect
from contextvars import ContextVar
from typing import Any

import torch
from transformers import Cache

from attnmux.attention import Convolution, LinearAttention
from attnmux.autocast import autocast_dtype
from attnmux.batch import Batch
from attnmux.cache import StateCache
from attnmux.hf.call import MIXED_DTYPES, check_inference
from attnmux.hf.compat import CONVOLUTIONS, DELTA_RULES, overwritten_states
from attnmux.hf.compiled.breaks import breaks_graph
from attnmux.hf.lazy import materialise
from attnmux.hf.patching import Function, underlying, with_globals
from attnmux.hf.state import LayerState, Unsupported, cache_with_plans, layer_of
from attnmux.hf.switching import is_switched_off
from attnmux.specs import ConvSpec, LinearSpec

_PACKING_KEYWORDS = {"cu_seqlens", "cu_seq_lens_q", "seq_idx"}
_running: ContextVar[tuple[LayerState, list[torch.Tensor]]] = ContextVar("linear_layer")
"""The layer whose `forward` is running, and the cached states that it is about to overwrite."""


@functools.partial(breaks_graph, reports=True)
def forward(module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    if (layer := layer_of(module)) is None or is_switched_off(layer.model):
        return type(module).forward(module, *args, **kwargs)
    cache: Any = next((value for value in (*args, *kwargs.values()) if isinstance(value, Cache)), None)
    index = getattr(module, "layer_idx", None)
    is_cached = cache is not None and index is not None and index < len(cache.layers)
    token = _running.set((layer, overwritten_states(cache.layers[index]) if is_cached else []))
    try:
        return _forward_on_attnmux(type(module).forward)(module, *args, **kwargs)
    finally:
        _running.reset(token)


@functools.cache
def _forward_on_attnmux(original: Function) -> Function:
    ours: dict[str, Function] = dict.fromkeys(DELTA_RULES, _delta_rule)
    ours |= dict.fromkeys(CONVOLUTIONS, _convolve)
    return with_globals(original, {name: functools.partial(_with_fallback, ours[name]) for name in ours})


def _with_fallback(ours: Function, theirs: Function) -> Function:
    """A function that is called as theirs is. It runs ours if that can serve the call, and else theirs."""

    def run(*args: Any, **kwargs: Any) -> Any:
        layer, _ = _running.get()
        args, kwargs = tuple(map(materialise, args)), {name: materialise(x) for name, x in kwargs.items()}
        try:
            return ours(layer, **_arguments_for(ours, theirs, args, kwargs))
        except Unsupported as reason:
            layer.report_unsupported(str(reason), "as before")
        return theirs(*args, **kwargs)

    return run


def _arguments_for(
    ours: Function, theirs: Function, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> dict[str, Any]:
    """The arguments that ours takes, by name. Any other that theirs reads must have its default value."""
    known, read = _defaults(ours), _defaults(theirs)
    named = dict(zip(read, args)) | kwargs
    if len(args) > len(read):
        raise Unsupported("options passed by position")
    for name, value in named.items():
        if name in _PACKING_KEYWORDS and value is not None:
            raise Unsupported("sequences packed by cu_seq_lens")
        if name in read and name not in known and value is not read[name]:
            raise Unsupported(f"the keyword {name}")
    return {name: value for name, value in named.items() if name in known}


@functools.cache
def _defaults(function: Function) -> dict[str, Any]:
    """The function's parameters in order, each with its default value."""
    found = inspect.signature(underlying(function))
    return {name: p.default for name, p in found.parameters.items() if p.kind is p.POSITIONAL_OR_KEYWORD}


@cache_with_plans(maxsize=8)
def _batch(rows: int, length: int, has_past: bool) -> Batch:
    """A sequence starts from its stored state if it has any past, so one earlier token stands for all."""
    return Batch([length] * rows, [length + has_past] * rows, slots=list(range(rows)))


def _delta_rule(
    layer: LayerState,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    g: torch.Tensor,
    beta: torch.Tensor,
    initial_state: torch.Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """Both the chunked and the recurrent rule, on tensors of [rows, length, heads, dim]."""
    check_inference(query, key, value, g, beta, initial_state)
    if query.dim() != 4 or query.shape != key.shape or not g.shape == beta.shape == value.shape[:3]:
        raise Unsupported("a delta rule whose gates are not one for each head")
    if not query.dtype is key.dtype is value.dtype:
        if autocast_dtype(query) is None:
            raise Unsupported(MIXED_DTYPES)
        key, value = key.to(query.dtype), value.to(query.dtype)
    (_, _, key_heads, key_dim), (rows, length, value_heads, value_dim) = key.shape, value.shape
    sizes = {"key_heads": key_heads, "value_heads": value_heads, "key_dim": key_dim, "value_dim": value_dim}
    fields = sizes | {"l2norm": bool(use_qk_l2norm_in_kernel), "dtype": query.dtype}
    attn: LinearAttention = layer.model.attention(LinearSpec, query.device, fields)
    if initial_state is None:
        state = g.new_zeros((rows, value_heads, key_dim, value_dim), dtype=torch.float32)
    else:
        is_overwritten = output_final_state and any(initial_state is x for x in _running.get()[1])
        state = initial_state.to(torch.float32, copy=not is_overwritten)
    q, k, v, g, beta = (x.flatten(0, 1) for x in (query, key, value, g.float(), beta.float()))
    out: torch.Tensor = attn(
        q, k, v, g, beta, _batch(rows, length, initial_state is not None), StateCache(state)
    )
    layer.record(attn)
    return out.view(value.shape), state if output_final_state else None


def _convolve(
    layer: LayerState,
    hidden_states: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None = None,
    activation: str | None = None,
    conv_state: torch.Tensor | None = None,
) -> torch.Tensor:
    """The causal convolution of [rows, channels, length].

    A decode step passes its one token with `conv_state`, which is updated in place. Any other call has no
    state, because transformers' cache has already put the earlier inputs in front of the new ones.
    """
    x, (rows, channels, length) = hidden_states, hidden_states.shape
    check_inference(x, weight, bias, conv_state)
    if conv_state is not None and (length, conv_state.shape) != (1, (rows, *weight.shape)):
        raise Unsupported("a convolution state of an unknown form")
    if activation not in ("silu", "swish"):
        raise Unsupported(f"a convolution with the activation {activation}")
    if any(parameter is not None and parameter.dtype is not x.dtype for parameter in (weight, bias)):
        if autocast_dtype(x) is None:
            raise Unsupported("a convolution whose weights and inputs differ in dtype")
        weight, bias = weight.to(x.dtype), None if bias is None else bias.to(x.dtype)
    fields = {"channels": weight.shape[0], "width": weight.shape[1], "dtype": x.dtype}
    conv: Convolution = layer.model.attention(ConvSpec, x.device, fields)
    layer.record(conv)
    if conv_state is None:
        cache = conv.new_cache(rows)
    elif conv_state.dtype is not x.dtype:  # Autocast has been switched since the state was made.
        cache = StateCache(conv_state[..., 1:].to(x.dtype))
        conv_state.copy_(torch.cat([conv_state[..., 1:], x.to(conv_state.dtype)], -1))
    else:  # transformers keeps one input more than a convolution needs, and we shift that one ourselves.
        conv_state[..., :1].copy_(conv_state[..., 1:2])
        cache = StateCache(conv_state[..., 1:])
    batch = _batch(rows, length, conv_state is not None)
    out: torch.Tensor = conv(x.transpose(1, 2).flatten(0, 1), weight, batch, cache, bias=bias)
    return out.view(rows, length, channels).transpose(1, 2)
