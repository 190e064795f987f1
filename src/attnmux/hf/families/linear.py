"""Gated delta layers, such as Qwen3-Next's.

They bypass the attention interface and call four functions of their own file. A copy of the layer's code
calls these instead. The states stay in the stock cache layer, which the kernels use in place.
"""

import functools
import inspect
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from transformers import Cache

from attnmux.batch import Batch
from attnmux.cache import StateCache
from attnmux.hf.patching import Function, rebound, underlying
from attnmux.hf.state import Layer, Unserved, layer_of
from attnmux.hf.support import screen_plain
from attnmux.specs import ConvSpec, LinearSpec

_PACKING = {"cu_seqlens", "cu_seq_lens_q", "seq_idx"}


class _Running(NamedTuple):
    layer: Layer
    disposable: list[torch.Tensor]  # States that the layer is about to overwrite with its result.


_running: ContextVar[_Running] = ContextVar("linear_layer")


def is_gated_delta(module: torch.nn.Module) -> bool:
    code = getattr(inspect.unwrap(type(module).forward), "__code__", None)
    return code is not None and "torch_chunk_gated_delta_rule" in code.co_names


@torch.compiler.disable
def forward(module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    kind: Any = type(module)
    if (layer := layer_of(module)) is None:
        return kind.forward(module, *args, **kwargs)
    token = _running.set(_Running(layer, _disposable_states(module, (*args, *kwargs.values()))))
    try:
        return _routed_forward(kind)(module, *args, **kwargs)
    finally:
        _running.reset(token)


def _disposable_states(module: Any, arguments: tuple[Any, ...]) -> list[torch.Tensor]:
    cache = next((value for value in arguments if isinstance(value, Cache)), None)
    index = getattr(module, "layer_idx", None)
    if cache is None or index is None or index >= len(cache.layers):
        return []
    held = cache.layers[index]
    # For speculative decoding, the layer keeps earlier states to roll back to.
    return [] if getattr(held, "record_past", True) else list(getattr(held, "recurrent_states", {}).values())


@functools.cache
def _routed_forward(kind: Any) -> Function:
    served: dict[str, Function] = {
        "torch_chunk_gated_delta_rule": _delta_rule,
        "torch_recurrent_gated_delta_rule": _delta_rule,
        "causal_conv1d_fn": _convolve,
        "causal_conv1d_update": _convolve_step,
    }
    return rebound(kind.forward, {name: functools.partial(_try, ours) for name, ours in served.items()})


def _try(ours: Function, stock: Function, /, *args: Any, **kwargs: Any) -> Any:
    layer = _running.get().layer
    try:
        return ours(layer, **_named(ours, stock, args, kwargs))
    except Unserved as unserved:
        reason = str(unserved)
    layer.refuse(reason, "as before")
    return stock(*args, **kwargs)


@functools.cache
def _parameters(function: Function) -> dict[str, Any]:
    """With their defaults."""
    found = inspect.signature(underlying(function))
    return {name: p.default for name, p in found.parameters.items() if p.kind is p.POSITIONAL_OR_KEYWORD}


def _named(ours: Function, stock: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """The arguments that ours takes. Of the rest, the stock function must not read any."""
    known, read = _parameters(ours), _parameters(stock)
    named = dict(zip(read, args)) | kwargs
    if len(args) > len(read):
        raise Unserved("options passed by position")
    for name, value in named.items():
        if name in _PACKING and value is not None:
            raise Unserved("sequences packed by cu_seq_lens")
        if name in read and name not in known and value is not read[name]:
            raise Unserved(f"the keyword {name}")
    return {name: value for name, value in named.items() if name in known}


@functools.lru_cache(maxsize=8)
def _batch(rows: int, length: int, has_past: bool) -> Batch:
    return Batch([length] * rows, [length + has_past] * rows, slots=list(range(rows)))


def _delta_rule(
    layer: Layer,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    g: torch.Tensor,
    beta: torch.Tensor,
    initial_state: torch.Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
) -> tuple[torch.Tensor, torch.Tensor | None]:
    screen_plain(query, key, value, g, beta, initial_state)
    if query.dim() != 4 or query.shape != key.shape or not g.shape == beta.shape == value.shape[:3]:
        raise Unserved("a delta rule whose gates are not one for each head")
    if not query.dtype is key.dtype is value.dtype:
        raise Unserved("queries, keys and values of different dtypes")
    rows, length, value_heads, value_dim = value.shape
    attn = layer.routing.attention(
        LinearSpec,
        query.device,
        key_heads=key.shape[2],
        value_heads=value_heads,
        key_dim=key.shape[3],
        value_dim=value_dim,
        l2norm=bool(use_qk_l2norm_in_kernel),
        dtype=query.dtype,
    )
    if initial_state is None:
        state = g.new_zeros((rows, value_heads, key.shape[3], value_dim), dtype=torch.float32)
    else:
        disposable = any(initial_state is held for held in _running.get().disposable)
        state = initial_state.to(torch.float32, copy=not (disposable and output_final_state))
    packed = (x.flatten(0, 1) for x in (query, key, value, g.float(), beta.float()))
    out = attn(*packed, _batch(rows, length, initial_state is not None), StateCache(state))
    layer.record(attn)
    return out.view(value.shape), state if output_final_state else None


def _convolve(
    layer: Layer,
    hidden_states: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None = None,
    activation: str | None = None,
) -> torch.Tensor:
    """The cache has already put the earlier inputs in front of these."""
    conv = _convolution(layer, hidden_states, weight, bias, activation)
    return _run(conv, hidden_states, weight, bias, conv.new_cache(len(hidden_states)), has_past=False)


def _convolve_step(
    layer: Layer,
    hidden_states: torch.Tensor,
    conv_state: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None = None,
    activation: str | None = None,
) -> torch.Tensor:
    screen_plain(conv_state)
    rows, _, length = hidden_states.shape
    if length != 1 or conv_state.shape != (rows, *weight.shape) or conv_state.dtype is not weight.dtype:
        raise Unserved("a convolution state of an unknown form")
    conv = _convolution(layer, hidden_states, weight, bias, activation)
    # The stock state is one input longer than a convolution needs.
    oldest, needed = conv_state[..., :1], conv_state[..., 1:]
    oldest.copy_(needed[..., :1])
    return _run(conv, hidden_states, weight, bias, StateCache(needed), has_past=True)


def _convolution(
    layer: Layer, x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, activation: str | None
) -> Any:
    screen_plain(x, weight, bias)
    if activation not in ("silu", "swish"):
        raise Unserved(f"a convolution with the activation {activation}")
    if any(parameter is not None and parameter.dtype is not x.dtype for parameter in (weight, bias)):
        raise Unserved("a convolution whose weights and inputs differ in dtype")
    channels, width = weight.shape
    conv = layer.routing.attention(ConvSpec, x.device, channels=channels, width=width, dtype=x.dtype)
    layer.record(conv)
    return conv


def _run(
    conv: Any, x: torch.Tensor, weight: torch.Tensor, bias: Any, cache: StateCache, has_past: bool
) -> torch.Tensor:
    rows, channels, length = x.shape
    batch = _batch(rows, length, has_past)
    out: torch.Tensor = conv(x.transpose(1, 2).flatten(0, 1), weight, batch, cache, bias=bias)
    return out.view(rows, length, channels).transpose(1, 2)
