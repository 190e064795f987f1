"""Checks on the tensors that callers hand in, and the bookkeeping of writes to them."""

import contextlib
from collections.abc import Callable, Iterable, Sequence
from typing import NoReturn, TypeVar

import torch
from torch._C import _increment_version
from torch.autograd import forward_ad

from attnmux.addresses import extent
from attnmux.errors import InputError

R = TypeVar("R")
_NO_DISPATCH = torch.Tensor.__torch_dispatch__


def check_tensor(
    what: str,
    tensor: object,
    shape: tuple[int, ...],
    axes: str,
    dtype: torch.dtype | None,
    device: torch.device,
) -> None:
    """Refuse anything but an ordinary tensor of this shape, dtype and device.

    `what` and `axes` name the tensor and its axes in the error. A `dtype` of None accepts any floating type.
    """
    try:  # Nearly every tensor passes this, in half the time of the checks that can name a fault.
        if (
            type(tensor) is torch.Tensor
            and tensor.dtype is dtype
            and tensor.shape == shape
            and tensor.device == device
            and not (tensor.requires_grad or tensor.is_neg() or forward_ad._current_level >= 0)
            and (begin := (storage := tensor.untyped_storage()).data_ptr())
            and tensor.data_ptr() + extent(tensor) <= begin + storage.nbytes()
        ):
            return
    except RuntimeError:
        pass
    check_ordinary(what, check_form(what, tensor, shape, axes, dtype, device))


def check_form(
    what: str,
    tensor: object,
    shape: tuple[int, ...],
    axes: str,
    dtype: torch.dtype | None,
    device: torch.device,
) -> torch.Tensor:
    """The part of `check_tensor` that is enough for a tensor which only torch's own operations will read."""
    if not isinstance(tensor, torch.Tensor):
        raise InputError(
            f"{what} must be a tensor of shape {list(shape)} ({axes}); got {type(tensor).__name__}"
        )
    if tensor.layout is not torch.strided or tensor.is_nested:
        _refuse_layout(what)
    if tensor.shape != shape:
        raise InputError(f"{what} must have shape {list(shape)} ({axes}); got {list(tensor.shape)}")
    if tensor.dtype is not dtype and (dtype is not None or not tensor.is_floating_point()):
        raise InputError(f"{what} must be {dtype or 'floating-point'}; got {tensor.dtype}")
    if tensor.device != device:
        raise InputError(f"{what} must be on {device}; got {tensor.device}")
    return tensor


def _refuse_layout(what: str) -> NoReturn:
    raise InputError(f"{what} must be an ordinary strided tensor, not a sparse, nested or lazily negated one")


def check_ordinary(what: str, tensor: torch.Tensor) -> None:
    """Refuse a tensor that is more than the values in its memory, since a kernel sees only those."""
    check_memory(what, tensor)
    if tensor.is_neg():
        _refuse_layout(what)
    check_no_derivatives(what, tensor)


def check_memory(what: str, tensor: torch.Tensor) -> None:
    """Refuse a tensor whose elements do not all lie in a storage of its own. torch does not check that."""
    if type(tensor) is not torch.Tensor and type(tensor).__torch_dispatch__ is not _NO_DISPATCH:
        raise InputError(f"{what} is a {type(tensor).__name__}; attnmux needs memory that holds the values")
    try:
        storage, size = tensor.untyped_storage(), extent(tensor)
        begin = storage.data_ptr()
        if not size or (begin and tensor.data_ptr() + size <= begin + storage.nbytes()) or tensor.is_meta:
            return
    except RuntimeError as error:
        raise InputError(f"{what} must be an ordinary strided tensor with memory of its own") from error
    raise InputError(f"{what} has no memory for its elements; its storage may have been freed or shrunk")


def check_no_gradient(what: str, tensor: torch.Tensor) -> None:
    if tensor.requires_grad and torch.is_grad_enabled():
        raise InputError(
            f"{what} requires gradients, and attnmux is for inference only; "
            "call it under torch.no_grad() or torch.inference_mode()"
        )


def check_no_derivatives(what: str, tensor: torch.Tensor) -> None:
    if tensor.requires_grad:
        check_no_gradient(what, tensor)
    check_no_tangent(what, tensor)


def check_no_tangent(what: str, tensor: torch.Tensor) -> None:
    if forward_ad._current_level >= 0 and forward_ad.unpack_dual(tensor).tangent is not None:
        raise InputError(f"{what} has a tangent, and attnmux computes no forward-mode derivatives")


def fingerprint(tensor: torch.Tensor) -> object:
    """All that can change in a tensor but its values. While it stays equal, earlier checks still hold."""
    try:
        room = tensor.untyped_storage().nbytes()
        _ = tensor.is_inference() or tensor._version
        return tensor.data_ptr(), room, tensor.shape, tensor.stride(), tensor.dtype, tensor.is_neg()
    except RuntimeError:  # It has no memory or no version, and gets what equals nothing.
        return object()


def needs_inference_mode(tensors: Iterable[torch.Tensor]) -> bool:
    """Whether one of these was made in inference mode, outside which torch would not write to it."""
    return not torch.is_inference_mode_enabled() and any(map(torch.Tensor.is_inference, tensors))


def writing(tensors: Sequence[torch.Tensor], write: Callable[..., R], *arguments: object) -> R:
    """Call a function that writes to a caller's tensors, perhaps with a kernel that torch does not see.

    Their versions then advance, so that autograd notices if it had saved one.
    """
    if needs_inference_mode(tensors):
        with torch.inference_mode():
            return writing(tensors, write, *arguments)
    try:
        return write(*arguments)
    finally:
        _increment_version(tensors)


def without_autocast(device: torch.device) -> contextlib.AbstractContextManager[object]:
    """Turn autocast off, since it would lower the precision that a spec states."""
    if torch.amp.is_autocast_available(device.type):
        return torch.autocast(device.type, enabled=False)
    return contextlib.nullcontext()


def is_capturing(device: torch.device) -> bool:
    """Whether work is being recorded into a graph, so that no value can be fetched."""
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def may_fetch(device: torch.device, debug: bool) -> bool:
    """Whether values that need not be checked are copied to the host and checked all the same."""
    return debug and device.type != "meta" and not is_capturing(device)


def check_integers(
    what: str, tensor: object, shape: tuple[int, ...], axes: str, device: torch.device
) -> None:
    dtype = torch.int64 if getattr(tensor, "dtype", None) is torch.int64 else torch.int32
    check_tensor(what, tensor, shape, axes, dtype, device)


def shares_storage(tensor: torch.Tensor, others: Iterable[torch.Tensor | None]) -> bool:
    storage = tensor.untyped_storage()
    for other in others:  # noqa: SIM110 (A generator would take twice as long, in every call.)
        if other is not None and other.untyped_storage() is storage:
            return True
    return False
