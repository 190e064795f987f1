"""What takes the place of the functions that transformers' recurrent layers call.

Each has the parameters of theirs that it serves, and raises `Unsupported` before it changes any state.
"""

import math

import torch
from torch.nn.functional import softplus

from attnmux.autocast import autocast_dtype
from attnmux.cache import StateCache
from attnmux.hf.call import MIXED_DTYPES, check_inference
from attnmux.hf.families.linear.layer import ADDITIVE, RunningLayer, batch_of
from attnmux.hf.state import Unsupported

_ACTIVATIONS = {"silu": "silu", "swish": "silu", None: None}


def delta_rule(
    running: RunningLayer,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    g: torch.Tensor,
    beta: torch.Tensor,
    initial_state: torch.Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """Both the chunked and the recurrent rule, also Kimi's, on tensors of [rows, length, heads, dim]."""
    check_inference(query, key, value, g, beta, initial_state)
    heads = value.shape[:3]
    is_known = query.dim() == 4 and query.shape == key.shape and beta.shape == heads
    if not is_known or g.shape not in (heads, (*heads, key.shape[3])):
        raise Unsupported("a delta rule whose gates are not one for each head or channel")
    key, value = _in_dtype_of(query, key, value)
    rule = {"gate": "head" if g.dim() == 3 else "channel", "l2norm": bool(use_qk_l2norm_in_kernel)}
    attn = running.recurrence(key.shape, value.shape, query.dtype, query.device, **rule)
    if initial_state is None:
        state = g.new_zeros((heads[0], heads[2], key.shape[3], value.shape[3]), dtype=torch.float32)
    else:
        state = running.writable(initial_state, output_final_state)
    inputs = query, key, value, g.float(), beta.float()
    out = running.advance(attn, inputs, state, initial_state is not None)
    return out, state if output_final_state else None


def mamba2_scan(
    running: RunningLayer,
    hidden_states: torch.Tensor,
    dt: torch.Tensor,
    A: torch.Tensor,
    B: torch.Tensor,
    C: torch.Tensor,
    chunk_size: int | None = None,
    D: torch.Tensor | None = None,
    z: torch.Tensor | None = None,
    dt_bias: torch.Tensor | None = None,
    initial_states: torch.Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = (0.0, math.inf),
    return_final_states: bool = False,
) -> torch.Tensor | tuple[torch.Tensor, torch.Tensor]:
    """Mamba2 over [rows, length, heads, dim]. Its result is float32, and does not depend on `chunk_size`."""
    x, (rows, _, heads, dim) = hidden_states, hidden_states.shape
    check_inference(x, dt, A, B, C, D, dt_bias, initial_states)
    if any(each is not None and each.shape != (heads,) for each in (A, D, dt_bias)):
        raise Unsupported("a scan whose parameters are not one for each head")
    step = _step_size(dt, dt_bias, dt_softplus, z).clamp_(*dt_limit)
    B, C = _in_dtype_of(x, B, C)
    attn = running.recurrence(B.shape, x.shape, x.dtype, x.device, **ADDITIVE)
    if initial_states is None:
        state = step.new_zeros((rows, heads, dim, B.shape[3]))
    else:
        state = running.writable(initial_states, return_final_states)
    # transformers' state has the value channels first.
    out = running.advance(
        attn, (C, B, x, step * A.float(), step), state.mT, initial_states is not None
    ).float()
    if D is not None:
        out.addcmul_(x, D[:, None])
    return (out, state) if return_final_states else out


def mamba2_step(
    running: RunningLayer,
    state: torch.Tensor,
    hidden_states: torch.Tensor,
    dt: torch.Tensor,
    A: torch.Tensor,
    B: torch.Tensor,
    C: torch.Tensor,
    D: torch.Tensor | None = None,
    dt_bias: torch.Tensor | None = None,
    dt_softplus: bool = False,
    z: torch.Tensor | None = None,
) -> torch.Tensor:
    """Mamba2 for one token of [rows, heads, dim], which updates `state` in place.

    Each head's step, bias and decay rate come expanded over the channels.
    """
    x = hidden_states
    check_inference(state, x, dt, A, B, C, D, dt_bias)
    bias = None if dt_bias is None else _same_along(dt_bias, 1)
    step = _step_size(_same_along(dt, 1), bias, dt_softplus, z)
    g = step * _same_along(A, 2).float()
    B, C = _in_dtype_of(x, B, C)
    attn = running.recurrence(B.shape, x.shape, x.dtype, x.device, **ADDITIVE)
    updated = state.float()
    out = running.advance(attn, [each[:, None] for each in (C, B, x, g, step)], updated.mT, True)[:, 0]
    if updated is not state:
        state.copy_(updated)
    return out if D is None else out.addcmul_(x, D)


def _same_along(x: torch.Tensor, dims: int) -> torch.Tensor:
    """The tensor without its last dimensions, along which it must have been expanded."""
    if any(x.stride(dim) and x.shape[dim] > 1 for dim in range(-dims, 0)):
        raise Unsupported("a scan whose parameters are not one for each head")
    return x.as_strided(x.shape[:-dims], x.stride()[:-dims])


def _step_size(
    dt: torch.Tensor, bias: torch.Tensor | None, has_softplus: bool, gate: torch.Tensor | None
) -> torch.Tensor:
    """Without softplus a step could be negative, and the state would then grow instead of decaying."""
    if not has_softplus or gate is not None:
        raise Unsupported("a scan with a gate of its own, or without softplus")
    return softplus(dt.float() if bias is None else dt.float() + bias.float())


def _in_dtype_of(first: torch.Tensor, *others: torch.Tensor) -> list[torch.Tensor]:
    if all(x.dtype is first.dtype for x in others):
        return list(others)
    if autocast_dtype(first) is None:
        raise Unsupported(MIXED_DTYPES)
    return [x.to(first.dtype) for x in others]


def convolve(
    running: RunningLayer,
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
    if activation not in _ACTIVATIONS:
        raise Unsupported(f"a convolution with the activation {activation}")
    if any(parameter is not None and parameter.dtype is not x.dtype for parameter in (weight, bias)):
        if autocast_dtype(x) is None:
            raise Unsupported("a convolution whose weights and inputs differ in dtype")
        weight, bias = weight.to(x.dtype), None if bias is None else bias.to(x.dtype)
    conv = running.convolution(weight, _ACTIVATIONS[activation])
    running.layer.record(conv)
    if conv_state is None:
        cache = conv.new_cache(rows)
    elif conv_state.dtype is not x.dtype:  # Autocast has been switched since the state was made.
        cache = StateCache(conv_state[..., 1:].to(x.dtype))
        conv_state.copy_(torch.cat([conv_state[..., 1:], x.to(conv_state.dtype)], -1))
    else:  # transformers keeps one input more than a convolution needs, and we shift that one ourselves.
        conv_state[..., :1].copy_(conv_state[..., 1:2])
        cache = StateCache(conv_state[..., 1:])
    batch = batch_of(rows, length, conv_state is not None)
    out: torch.Tensor = conv(x.transpose(1, 2).flatten(0, 1), weight, batch, cache, bias=bias)
    return out.view(rows, length, channels).transpose(1, 2)
