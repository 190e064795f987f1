"""Whether attnmux can serve one call of the attention interface. Nothing that changes a result is dropped."""

import inspect
from collections.abc import Container
from typing import Any

import torch
from transformers.utils import output_capturing

from attnmux.hf.fallback import code_of
from attnmux.hf.lazy import Deferred
from attnmux.hf.masks.description import Mask
from attnmux.hf.masks.key_ranges import Visibility, unmasked
from attnmux.hf.state import Layer, Unserved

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
MEANINGFUL_KEYWORDS = (*_SERVED, *_UNSERVED)
_PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)


def screen_keywords(module: Any, kwargs: dict[str, Any], also_served: Container[str] = ()) -> None:
    """Models pass much that no attention reads. What the model's own attention would read must be served."""
    read_by_eager = code_of(module).eager_keywords
    for name, value in kwargs.items():
        if value is None or name in also_served or (name in ("dropout", "output_attentions") and not value):
            continue
        if name in _UNSERVED or (name in read_by_eager and name not in _SERVED):
            raise Unserved(_UNSERVED.get(name, f"the keyword {name}"))
        if name in ("scaling", "softcap") and isinstance(value, torch.Tensor):
            raise Unserved(f"{name} given as a tensor")
    if weights_are_wanted(module):
        raise Unserved("output_attentions")


def weights_are_wanted(module: Any) -> bool:
    """Some models keep that keyword to themselves. GPT-2 collects the weights by hook, and Falcon by hand."""
    collector = getattr(output_capturing, "_active_collector", None)
    if collector is not None and any(name.endswith("attentions") for name in collector.get() or ()):
        return True
    frame = inspect.currentframe() if code_of(module).names_output_attentions else None
    while frame is not None and not (
        "output_attentions" in frame.f_code.co_varnames and frame.f_locals.get("self") is module
    ):
        frame = frame.f_back
    return frame is not None and bool(frame.f_locals.get("output_attentions"))


def screen_plain(*tensors: torch.Tensor | None) -> None:
    wants_gradients, is_tracing = torch.is_grad_enabled(), torch._C._get_tracing_state()
    for x in tensors:
        if wants_gradients and x is not None and x.requires_grad:
            raise Unserved("gradients (attnmux is for inference: use torch.no_grad())")
        if is_tracing or not (x is None or type(x) in _PLAIN_TYPES or isinstance(x, Deferred)):
            raise Unserved("tracing or a tensor subclass")


def screen_tensors(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, sinks: torch.Tensor | None) -> None:
    screen_plain(q, k, v, sinks)
    q_shape, k_shape, v_shape = tuple(q.shape), tuple(k.shape), tuple(v.shape)
    if not len(q_shape) == len(k_shape) == len(v_shape) == 4 or k_shape[::3] != q_shape[::3]:
        raise Unserved("queries and keys that are not [batch, heads, length, dim] alike")
    if k_shape[:3] != v_shape[:3] or 0 in q_shape or 0 in v_shape:
        raise Unserved("keys and values that are empty or differ in shape")
    if not q.dtype is k.dtype is v.dtype:
        raise Unserved("queries, keys and values of different dtypes")
    if sinks is not None and sinks.shape != q.shape[1:2]:
        raise Unserved("sinks that are not one for each head")


def visibility_of(
    layer: Layer, module: Any, mask: Any, shape: tuple[int, int, int, int], kwargs: dict[str, Any]
) -> Visibility:
    if mask is not None:
        if not isinstance(mask, Mask) or not mask.untouched or mask.shape != shape:
            raise Unserved("an arbitrary mask (a tensor that the caller or the model built)")
        if isinstance(mask.visibility, str):
            raise Unserved(mask.visibility)
        return mask.visibility

    # Without a mask, eager attention sees every key, sdpa follows is_causal from the first key, and flash
    # attention from the last and with the window.
    rows, _, queries, keys = shape
    flag = kwargs.get("is_causal")
    if flag is None:
        flag = getattr(module, "is_causal", layer.stock != "eager")
    causal = bool(flag) and queries > 1
    was_eager = layer.stock == "eager" and layer.routing.switched
    if causal and (queries != keys or was_eager):
        raise Unserved("causal attention without a mask, where it is unclear which keys are the past")
    if (kwargs.get("sliding_window") or keys) < keys:
        raise Unserved("a sliding window without a mask")
    return unmasked(rows, queries, keys, causal)
