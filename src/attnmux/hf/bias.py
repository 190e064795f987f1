"""What a call adds to its scores: a position bias, and a mask that is not known to be ranges of keys.

A mask that transformers has made stays `KeyRanges`, with a position bias on top. Any other mask becomes the
bias itself, and every key is then in range. Its values are never fetched, so a GPU does not wait.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.nn.functional import pad
from torch.utils.weak import WeakIdKeyDictionary

from attnmux.hf.cache.table import PageTable
from attnmux.hf.call import Call, check_inference
from attnmux.hf.eager import adds_position_bias
from attnmux.hf.lazy import materialise
from attnmux.hf.masks import KeyRanges, LazyMask, NotRanges, without_mask
from attnmux.hf.state import LayerState, Unsupported

BOOLEAN_FOR_EAGER = "a boolean mask, which the model's eager attention adds to the scores"
_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
# A smaller bias is copied in less time than it takes to find an earlier copy.
_MIN_SHARED_ELEMENTS = 1 << 14
# With fewer queries or keys, a kernel has too few blocks to skip.
_MIN_SKIPPING_LENGTH = 192


class _Converted(NamedTuple):
    """A tensor's converted copy, what that depends on, and the ids of the layers that have read it."""

    tensor: torch.Tensor
    stamp: tuple[object, ...]
    layers: set[int]


_converted: Any = WeakIdKeyDictionary()


def split_mask(call: Call) -> tuple[KeyRanges, torch.Tensor | None]:
    """The call's mask as ranges, and as a tensor for `bias_for` if the ranges do not say it all."""
    if call.keywords.get("position_bias") is not None:
        if call.keywords.get("softcap") is not None:
            raise Unsupported("a position bias together with a softcap")
        if not adds_position_bias(type(call.module)):
            raise Unsupported("a position bias that the model's eager attention does not just add")
    try:
        return call.key_ranges(), None
    except NotRanges:
        mask = call.mask
    if type(mask) is LazyMask and mask.untouched:
        mask = mask.tensor_for(call.layer.fallback)
    (rows, _, queries, _), causal = call.q.shape, None if getattr(call.module, "is_causal", False) else False
    return without_mask(rows, queries, call.k.shape[2], causal), mask


def bias_for(
    layer: LayerState, q: torch.Tensor, keys: int, mask: object, position_bias: object
) -> torch.Tensor | None:
    """The two as one [rows or 1, heads or 1, queries or 1, keys], in a dtype that goes with that of `q`."""
    if mask is not None:
        mask = _checked("a mask", mask, q, keys, (*_DTYPES, torch.bool))
        if mask.dtype is torch.bool and layer.stock == "eager":
            raise Unsupported(BOOLEAN_FOR_EAGER)
    if position_bias is not None:
        bias = _with_adjacent_keys(layer, _checked("a position bias", position_bias, q, keys, _DTYPES))
        if mask is not None:  # transformers gives a hidden key this finite score under sdpa too.
            bias = bias.where(mask, torch.finfo(bias.dtype).min) if mask.dtype is torch.bool else bias + mask
    elif mask is None:
        return None
    elif mask.dtype is not torch.bool and mask.shape[1] == 1 and min(mask.shape[2:]) >= _MIN_SKIPPING_LENGTH:
        bias = _once_a_pass(layer, _with_infinities, mask)
    else:
        bias = _with_adjacent_keys(layer, mask)
    return bias if bias.dtype in (q.dtype, torch.float32, torch.bool) else bias.float()


def _checked(name: str, x: object, q: torch.Tensor, keys: int, dtypes: tuple[object, ...]) -> torch.Tensor:
    """The real tensor with four axes, if it broadcasts to the scores."""
    if not isinstance(x, torch.Tensor):
        raise Unsupported(f"{name} that is not a tensor")
    if type(x) is not torch.Tensor or x.requires_grad:
        check_inference(x)
        x = materialise(x)
        x = x.detach() if x.requires_grad else x
    if x.dtype not in dtypes or x.device != q.device or x.layout is not torch.strided:
        raise Unsupported(f"{name} that is {x.dtype} on {x.device}")
    if 2 <= x.dim() < 4:
        x = x[(None,) * (4 - x.dim())]
    (rows, heads, queries, _), shape = q.shape, x.shape
    if not (
        len(shape) == 4
        and shape[0] in (1, rows)
        and shape[1] in (1, heads)
        and shape[2] in (1, queries)
        and shape[3] in (1, keys)
    ):
        raise Unsupported(f"{name} that does not broadcast to [batch, heads, queries, keys]")
    return x if shape[3] == keys else x.expand(-1, -1, -1, keys)


def _with_adjacent_keys(layer: LayerState, x: torch.Tensor) -> torch.Tensor:
    """Reading a bias across its strides, as T5's would need, takes longer than copying it first."""
    if x.stride(3) == 1 or x.shape[3] == 1:
        return x
    return x.contiguous() if x.numel() < _MIN_SHARED_ELEMENTS else _once_a_pass(layer, _copied, x)


def _unexpanded(x: torch.Tensor) -> torch.Tensor:
    return x[tuple(slice(None if stride else 1) for stride in x.stride()[:3])]


def _copied(x: torch.Tensor) -> torch.Tensor:
    return _unexpanded(x).clone(memory_format=torch.contiguous_format)


def _with_infinities(mask: torch.Tensor) -> torch.Tensor:
    """transformers hides a key with the dtype's lowest value, but a kernel can skip only -inf.

    The two give the same weights, except in a row that hides every key. Such a row stays as it is.
    """
    mask, lowest = _unexpanded(mask), torch.finfo(mask.dtype).min
    limits = torch.where(mask.amax(3, keepdim=True) > lowest / 2, lowest, -torch.inf).to(mask.dtype)
    return mask.masked_fill(mask <= limits, -torch.inf).contiguous()


def _once_a_pass(
    layer: LayerState, convert: Callable[[torch.Tensor], torch.Tensor], x: torch.Tensor
) -> torch.Tensor:
    """`convert(x)`, which the later layers of a forward pass reuse as long as `x` has not changed.

    torch counts changes only outside inference mode, and misses those made through numpy. So a copy does not
    outlast its pass, which has ended when one of its layers comes again.
    """
    if x.is_inference():
        return convert(x)
    stamp, known = (convert, id(layer.model), x._version, x.data_ptr()), _converted.get(x)
    if known is None or known.stamp != stamp or id(layer) in known.layers:
        known = _converted[x] = _Converted(convert(x), stamp, set())
    known.layers.add(id(layer))
    return known.tensor  # type: ignore[no-any-return]


def for_pages(bias: torch.Tensor | None, table: PageTable) -> tuple[torch.Tensor | None, PageTable]:
    """The bias and a table that count keys alike. A sliding layer's bias has only the table's last keys."""
    if bias is None or table.length <= bias.shape[3]:
        return bias, table
    pages, offset = divmod(table.length - bias.shape[3], table.page_size)
    return pad(bias, (offset, 0)), table.without_first(pages)


def for_joined_rows(bias: torch.Tensor | None, q: torch.Tensor, count: int) -> torch.Tensor | None:
    """The bias where each `count` consecutive rows of `q` are one sequence, as beams over an encoder are."""
    if bias is None or count == 1 or bias.shape[0] == bias.shape[2] == 1:
        return bias
    rows = count if len(bias) == 1 else len(bias)
    by_sequence: torch.Tensor = bias.expand(rows, -1, q.shape[2], -1).unflatten(0, (-1, count))
    return by_sequence.transpose(1, 2).flatten(2, 3)
