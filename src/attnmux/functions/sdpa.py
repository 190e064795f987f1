"""`scaled_dot_product_attention`, with the signature and the meaning of torch's function."""

import functools
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch._C import _is_any_autocast_enabled

from attnmux.attention import DenseAttention, build
from attnmux.autocast import autocast_dtype
from attnmux.batch import Batch
from attnmux.compile_op import define_operator
from attnmux.errors import warn_fallback
from attnmux.functions.kernels import attention_runner
from attnmux.options import variable
from attnmux.selection import select
from attnmux.specs import DTYPES, DenseSpec
from attnmux.specs.base import MAX_FLOAT, MIN_FLOAT
from attnmux.transforms import active_transform, is_eager

if TYPE_CHECKING:
    from attnmux._native import Runner

_DTYPES = tuple(getattr(torch, name) for name in DTYPES)
_MAX_HEAD_DIM = 576
# This is the function behind torch.nn.functional's name, which a program may have pointed at ours.
_torchs = torch._C._nn.scaled_dot_product_attention
_warned: set[str] = set()


def scaled_dot_product_attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> torch.Tensor:
    """Compute what `torch.nn.functional.scaled_dot_product_attention` does, with attnmux's kernels.

    What attnmux cannot serve goes to torch, with one FallbackWarning for each reason: gradients, dropout,
    other dtypes, and tensor subclasses. So do tensors on a GPU, unless `ATTNMUX_BACKEND` names a backend.
    torch raises for arguments that do not fit each other.

    Args:
        query: [..., heads, queries, head_dim], in float32, bfloat16 or float16, with any strides.
        key: [..., kv_heads, keys, head_dim].
        value: [..., kv_heads, keys, value_dim].
        attn_mask: Broadcasts to [..., heads, queries, keys]. It is added to the scores, or is bool with True
            for visible. A query that sees no key gives zeros.
        dropout_p: Anything but 0 goes to torch.
        is_causal: Whether query i sees only the keys up to i. Unlike in a `DenseSpec`, the first query is
            aligned with the first key.
        scale: The factor of the scores. The default is `head_dim ** -0.5`.
        enable_gqa: Whether `kv_heads` may be a divisor of `heads`.

    Returns:
        [..., heads, queries, value_dim].

    Example:
        >>> x = torch.randn(2, 8, 50, 64)
        >>> attnmux.scaled_dot_product_attention(x, x, x, is_causal=True).shape
        torch.Size([2, 8, 50, 64])
    """
    is_plain = not dropout_p and (scale is None or (type(scale) is float and MIN_FLOAT <= scale <= MAX_FLOAT))
    q, k, v, mask = query, key, value, attn_mask
    if torch.compiler.is_compiling() or _is_any_autocast_enabled():
        q, k, v, mask = [_as_autocast_would(x) for x in (q, k, v, mask)]
    if is_plain and is_eager():
        out = _attend_natively(q, k, v, mask, is_causal, scale, enable_gqa)
        if out is not None:
            return out
    given = [q, k, v] if mask is None else [q, k, v, mask]
    reason = _unsupported(given, dropout_p, is_causal, scale, enable_gqa)
    if reason is None and (tensors := _with_four_axes(given, enable_gqa)) is not None:
        attend = _attend if is_eager() else torch.ops.attnmux.sdpa
        out = attend(tensors, is_causal, None if scale is None else float(scale))
        return out if query.dim() == 4 else out.reshape(*query.shape[:-1], -1)
    # torch goes first, so that bad arguments get its error and no warning.
    out = _torchs(q, k, v, mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa)
    if out.numel():
        _warn_once(reason or "the query broadcasts, or there are no keys")
    return out


def _constant(function: Any) -> Any:
    """Have torch.compile run a function while it traces, and leave it out of the graph."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


@_constant
def _warn_once(reason: str) -> None:
    if reason not in _warned:
        _warned.add(reason)
        warn_fallback(f"scaled_dot_product_attention uses torch's own kernel, because {reason}.")


class _Serving(NamedTuple):
    """Whether a backend other than torch's function is chosen, and the cpu's kernels if that one is."""

    is_ours: bool
    runner: "Runner | None" = None


@functools.cache
def _serving(device: torch.device, dtype: torch.dtype) -> _Serving:
    """ATTNMUX_BACKEND is read only once, since that would take a tenth of a small call's time."""
    if device.type == "meta" or dtype not in _DTYPES:
        return _Serving(False)
    spec, is_named = DenseSpec(heads=1, head_dim=64, causal=False, dtype=dtype), variable("ATTNMUX_BACKEND")
    names = {"cpu" if device.type == "cpu" else "sdpa"}
    if is_named:
        selection = select(spec, device)
        names = {selection.prefill.backend, selection.decode.backend}
    if names != {"cpu"}:
        return _Serving("sdpa" not in names)
    runner = attention_runner(spec, even_if_slower=bool(is_named))
    return _Serving(runner is not None, runner)


@_constant
def _has_own_backend(device: torch.device, dtype: torch.dtype) -> bool:
    return _serving(device, dtype).is_ours


def _attend_natively(
    q: object, k: object, v: object, mask: object, is_causal: object, scale: float | None, is_grouped: object
) -> torch.Tensor | None:
    """The result of the cpu backend's one call, or None if that is not chosen or anything is unusual."""
    if not (type(q) is torch.Tensor and type(is_causal) is type(is_grouped) is bool):
        return None
    if (runner := _serving(q.device, q.dtype).runner) is None or (mask is not None and is_causal):
        return None
    return runner.attend_batched(q, k, v, mask, is_causal, scale or 0.0, is_grouped)


def _as_autocast_would(x: Any) -> Any:
    is_cast = isinstance(x, torch.Tensor) and x.is_floating_point() and (dtype := autocast_dtype(x))
    return x.to(dtype) if is_cast else x


def _unsupported(
    given: list[Any], dropout_p: object, is_causal: object, scale: Any, enable_gqa: object
) -> str | None:
    """Why torch must serve the call, or None. The tensors are q, k, v and perhaps a mask."""
    is_ordinary = (type(x) in (torch.Tensor, torch.nn.Parameter) and x.layout is torch.strided for x in given)
    if not all(is_ordinary) or any(x.is_nested for x in given):
        return "an argument is not an ordinary tensor"
    q, k, v = given[:3]
    if torch.is_grad_enabled() and any(x.requires_grad for x in given):
        return "a tensor requires gradients"
    if (transform := active_transform()) is not None:
        return f"it runs under {transform}"
    if dropout_p:
        return "it has dropout"
    if q.dtype not in _DTYPES or not q.dtype == k.dtype == v.dtype:
        return f"the tensors are {q.dtype}"
    if len(given) > 3 and (is_causal or given[3].dtype not in (torch.bool, torch.float32, q.dtype)):
        return "the mask comes with is_causal" if is_causal else f"the mask is {given[3].dtype}"
    if not (scale is None or (isinstance(scale, int | float) and MIN_FLOAT <= scale <= MAX_FLOAT)):
        return "the scale is not a number from 1e-15 to 1e15"
    if not (isinstance(is_causal, bool) and isinstance(enable_gqa, bool)):
        return "is_causal or enable_gqa is not a bool"
    if min(x.dim() for x in given) < 2 or max(q.shape[-1], v.shape[-1]) > _MAX_HEAD_DIM:
        return f"a head has more than {_MAX_HEAD_DIM} channels, or a tensor only one axis"
    if any(x.device != q.device for x in given) or not _has_own_backend(q.device, q.dtype):
        return f"no other backend is chosen on {q.device.type}"
    return None


def _with_four_axes(given: list[torch.Tensor], is_grouped: bool) -> list[torch.Tensor] | None:
    """The tensors as [batch, heads, tokens, last], or None unless their shapes fit those of the query."""
    axes = max(given[0].dim(), 4)
    if any(x.dim() > given[0].dim() or not x.numel() for x in given):
        return None
    q, k, v, *mask = (x.detach().resolve_neg()[(None,) * (axes - x.dim())] for x in given)
    *batch, heads, queries, dim = q.shape
    kv_heads, keys = max(k.shape[-3], v.shape[-3]), k.shape[-2]
    if k.shape[-1] != dim or v.shape[-2] != keys:
        return None
    if heads % kv_heads or not (is_grouped or kv_heads in (1, heads)):
        return None
    ends = [
        (heads, queries, dim),
        (kv_heads, keys, dim),
        (kv_heads, keys, v.shape[-1]),
        (heads, queries, keys),
    ]
    tensors = []
    for x, end in zip((q, k, v, *mask), ends):
        if any(size != 1 and size != wanted for size, wanted in zip(x.shape, (*batch, *end))):
            return None
        # A mask's own axes are broadcast last, since joining the batch's axes may have to copy it.
        own = x.shape[-3:]
        tensors.append(x.expand(*batch, *own).reshape(-1, *own).expand(-1, *end))
    return tensors


def _new_result(tensors: list[torch.Tensor], *_: object) -> torch.Tensor:
    """As in torch, the result is laid out like the query."""
    q, value_dim = tensors[0], tensors[2].shape[-1]
    return torch.empty_like(q) if value_dim == q.shape[-1] else q.new_empty(*q.shape[:-1], value_dim)


@functools.lru_cache(maxsize=64)
def _attention(spec: DenseSpec, device: torch.device) -> DenseAttention:
    return build(spec, device)


def _attend(tensors: list[torch.Tensor], is_causal: bool, scale: float | None) -> torch.Tensor:
    """Serve checked tensors of four axes, on whichever backend is chosen."""
    q, k, v, mask = (*tensors, None)[:4]
    assert q is not None and k is not None and v is not None
    if (out := _attend_natively(q, k, v, mask, is_causal, scale, True)) is not None:
        return out
    (count, heads, queries, dim), (_, kv_heads, keys, value_dim) = q.shape, v.shape
    sizes: dict[str, Any] = {"heads": heads, "kv_heads": kv_heads, "head_dim": dim, "value_dim": value_dim}
    is_square = is_causal and queries == keys  # Only then is our causal mask torch's.
    spec = DenseSpec(**sizes, scale=scale, causal=is_square, bias=mask is not None, dtype=q.dtype)
    ends = np.tile(np.arange(1, queries + 1).clip(max=keys), count)
    key_ranges = (ends * 0, ends) if is_causal and not is_square else None
    batch, out = Batch([queries] * count, [keys] * count, key_ranges=key_ranges), _new_result(tensors)
    q, k, v = (x.transpose(1, 2).flatten(0, 1) for x in (q, k, v))
    packed = _attention(spec, q.device)(q, k, v, batch, bias=mask)
    return out.copy_(packed.unflatten(0, (count, queries)).transpose(1, 2))


define_operator("sdpa(Tensor[] tensors, bool is_causal, float? scale) -> Tensor", _attend, _new_result)
