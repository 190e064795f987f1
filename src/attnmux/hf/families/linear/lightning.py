"""Lightning attention, as in MiniMax: the additive rule, with a constant decay for each head.

Its recurrence is written out in the layer's `forward`, so we replace all of that. Another release or model
may do something else under the same names. So each class's code is first compared with ours on a tiny layer.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes

from attnmux.autocast import autocast_dtype
from attnmux.hf.call import MIXED_DTYPES, check_inference
from attnmux.hf.families.linear.layer import ADDITIVE, RunningLayer
from attnmux.hf.lazy import materialise
from attnmux.hf.patching import by_name
from attnmux.hf.state import Unsupported
from attnmux.hf.weak import cache_by_class
from attnmux.tensors import without_autocast

Recurrence = Callable[..., torch.Tensor]
"""It gets q, k, v and g as [rows, length, heads, ...], and a state in float32, which it updates in place."""


def serve(
    running: RunningLayer, module: Any, cache: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[torch.Tensor, torch.Tensor]:
    """The result of the layer's `forward`, which is its output and its new state."""
    arguments = by_name(module, "forward", args, kwargs)
    x, mask = arguments.get("hidden_states"), arguments.get("attention_mask")
    check_inference(x, mask, module.slope_rate, *module.qkv_proj.parameters())
    if x is None or not _is_as_ours(type(module)):
        raise Unsupported("lightning attention of an unknown form")
    heads, dtype = (module.num_attention_heads, module.head_dim), autocast_dtype(x) or x.dtype
    attn = running.recurrence(heads, heads, dtype, x.device, **ADDITIVE)

    def recurrence(*inputs: torch.Tensor, state: torch.Tensor) -> torch.Tensor:
        check_inference(*inputs, state)
        if inputs[0].dtype is not dtype:
            raise Unsupported(MIXED_DTYPES)
        return running.advance(attn, (*inputs, torch.ones_like(inputs[3])), state, True)

    return _forward(module, x, mask, cache, recurrence)


def _forward(
    module: Any, x: torch.Tensor, mask: torch.Tensor | None, cache: Any, recurrence: Recurrence
) -> tuple[torch.Tensor, torch.Tensor]:
    (rows, length, _), heads, dim = x.shape, module.num_attention_heads, module.head_dim
    projected = module.act_fn(module.qkv_proj(x))
    if mask is not None:
        projected = (projected * mask[:, :, None]).to(projected.dtype)
    q, k, v = materialise(projected).unflatten(-1, (heads, 3, dim)).unbind(-2)
    g = -module.slope_rate.float().view(heads).expand(rows, length, heads)
    # The layer returns its state, so a caller may still hold the earlier one.
    past = None if cache is None else cache.get_linear_cache(module.layer_idx)
    state = g.new_zeros(rows, heads, dim, dim) if past is None else past.to(torch.float32, copy=True)
    out = module.norm(recurrence(q, k, v, g, state=state).flatten(2))
    out = module.out_proj(module.output_gate(x).sigmoid() * out)
    # The model's own code needs this dtype, if it goes on with the cache.
    state = state.to(torch.promote_types(v.dtype, module.slope_rate.dtype))
    if cache is not None:
        cache.set_linear_cache(module.layer_idx, state)
    return out, state


@cache_by_class
def _is_as_ours(kind: Any) -> bool:
    """Whether the class's `forward` agrees with ours on a padded prompt and on the two calls after it."""
    with _disable_current_modes(), without_autocast(torch.device("cpu")), torch.device("cpu"):
        try:
            layer, theirs, ours = _TinyLayer(kind), _TinyCache(), _TinyCache()
            for length, is_padded in (5, True), (1, False), (3, True):
                x, mask = _values(2, length, 4), _values(2, length) < 0.5 if is_padded else None
                found, expected = (
                    kind.forward(layer, x, None, mask, theirs),
                    _forward(layer, x, mask, ours, _token_by_token),
                )
                for a, b in zip((*found, theirs.state), (*expected, ours.state), strict=True):
                    if a.shape != b.shape or not torch.allclose(a, b, atol=1e-4, rtol=1e-4):
                        return False
        except (AttributeError, LookupError, RuntimeError, TypeError, ValueError):
            return False
    return True


def _values(*shape: int) -> torch.Tensor:
    return torch.arange(torch.Size(shape).numel(), dtype=torch.float32).square().add(1).sin().view(shape)


def _token_by_token(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, g: torch.Tensor, state: torch.Tensor
) -> torch.Tensor:
    outputs = []
    for t in range(q.shape[1]):
        state.mul_(g[:, t, :, None, None].exp()).add_(k[:, t, :, :, None] * v[:, t, :, None])
        outputs.append((q[:, t, :, :, None] * state).sum(-2))
    return torch.stack(outputs, 1)


class _TinyLayer:
    """What the trial passes as `self`. Any other attribute could stand for work that ours leaves out."""

    layer_idx, num_attention_heads, head_dim, block_size = 0, 2, 3, 2

    def __init__(self, kind: Any) -> None:
        self.qkv_proj, self.output_gate, self.out_proj = (
            functools.partial(torch.nn.functional.linear, weight=_values(*shape))
            for shape in ((18, 4), (6, 4), (4, 6))
        )
        self.act_fn, self.norm = torch.cos, torch.asinh
        self.slope_rate = torch.tensor([0.7, 0.2], dtype=torch.float32).view(2, 1, 1)
        self.query_decay, self.key_decay, self.diagonal_decay = kind.decay_factors(self, self.slope_rate)

    def __getattr__(self, name: str) -> object:
        raise LookupError(name)  # `getattr` with a default would swallow an `AttributeError`.


class _TinyCache:
    state: Any = None

    def get_linear_cache(self, layer_idx: int) -> Any:
        return self.state

    def set_linear_cache(self, layer_idx: int, state: torch.Tensor) -> None:
        self.state = state
