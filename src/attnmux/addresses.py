"""Where tensors lie in memory, and whether they overlap.

Only addresses can tell, since `from_dlpack` and `from_numpy` give the same memory another storage.
"""

import functools
from collections.abc import Iterable
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from attnmux.errors import InputError

Span = tuple[int, int]  # The address of a tensor's first byte, and the one after its last.
_MAX_WORK = 1_000_000  # The most candidates for a common element that numpy may try.


@functools.lru_cache(maxsize=1024)
def _reach(shape: tuple[int, ...], strides: tuple[int, ...]) -> int:
    return 1 + sum((size - 1) * stride for size, stride in zip(shape, strides))


def extent(tensor: torch.Tensor) -> int:
    """The number of bytes from a tensor's first element to the end of its last."""
    if tensor.is_contiguous():  # So is every empty tensor.
        return tensor.nbytes
    return _reach(tensor.shape, tensor.stride()) * tensor.itemsize


def span_of(tensor: torch.Tensor) -> Span:
    """A tensor on the meta device lies nowhere, and gets an empty span."""
    if tensor.is_meta:
        return 0, 0
    begin = tensor.data_ptr()
    return begin, begin + extent(tensor)


def reaches_into(tensor: torch.Tensor, spans: Iterable[Span]) -> bool:
    """Whether a tensor's span meets one of these. Interleaved views do, though they share no element."""
    begin = tensor.data_ptr()
    for other_begin, other_end in spans:  # noqa: SIM110 (A generator would take twice as long, in every call.)
        if begin < other_end and other_begin < begin + extent(tensor):
            return True
    return False


def apart_from(tensor: torch.Tensor, written: Iterable[Span]) -> torch.Tensor:
    """Copy an input that lies in written memory, as it could be overwritten before it is read."""
    return tensor.clone() if reaches_into(tensor, written) else tensor


def as_array(tensor: torch.Tensor) -> np.ndarray[Any, Any]:
    """An array at the tensor's addresses. It does not keep the tensor alive, and a GPU's must not be read."""
    size = tensor.itemsize
    interface = {
        "version": 3,
        "data": (tensor.data_ptr(), False),
        "typestr": f"|V{size}",
        "shape": tuple(tensor.shape),
        "strides": tuple([stride * size for stride in tensor.stride()]),
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))


def share_elements(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Whether some byte belongs to both tensors. Strides too tangled to tell count as sharing."""
    if not (a.numel() and b.numel() and reaches_into(a, [span_of(b)])):
        return False
    try:
        return np.shares_memory(as_array(a), as_array(b), _MAX_WORK)  # type: ignore[call-arg,arg-type,unused-ignore]
    except np.exceptions.TooHardError:
        return True


def is_prefix(part: torch.Tensor, whole: torch.Tensor) -> bool:
    """Whether `part` is the view `whole[..., :n]`, given that the two agree in their other axes."""
    first = whole[..., : part.shape[-1]]
    same_strides = all(a == b or n == 1 for a, b, n in zip(part.stride(), first.stride(), part.shape))
    return part.data_ptr() == first.data_ptr() and part.shape == first.shape and same_strides


def check_writable(what: str, tensor: torch.Tensor) -> None:
    """Refuse a view, such as an expanded one, in which two elements are one place in memory."""
    try:
        _ = tensor.is_inference() or tensor._version
    except RuntimeError:  # torch itself cannot even take a view of such a tensor.
        raise InputError(
            f"{what} was made in inference mode and got other data outside it, as from Module.to()"
        ) from None
    if tensor.is_contiguous():
        return
    reach = 0
    for stride, size in sorted(zip(tensor.stride(), tensor.shape)):
        if size > 1 and stride <= reach:
            raise InputError(
                f"{what} is written to, but its elements overlap (strides {list(tensor.stride())})"
            )
        reach += stride * (size - 1)
