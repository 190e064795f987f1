"""Checks on the tensors that callers hand in."""

import contextlib
from collections.abc import Iterable

import torch
from torch.compiler import is_compiling

from attnmux.errors import InputError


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
    if not isinstance(tensor, torch.Tensor):
        raise InputError(
            f"{what} must be a tensor of shape {list(shape)} ({axes}); got {type(tensor).__name__}"
        )
    if tensor.layout is not torch.strided or tensor.is_nested or (not is_compiling() and tensor.is_neg()):
        raise InputError(
            f"{what} must be an ordinary strided tensor, not a sparse, nested or lazily negated one"
        )
    if tensor.shape != shape:
        raise InputError(f"{what} must have shape {list(shape)} ({axes}); got {list(tensor.shape)}")
    if tensor.dtype is not dtype and (dtype is not None or not tensor.is_floating_point()):
        raise InputError(f"{what} must be {dtype or 'floating-point'}; got {tensor.dtype}")
    if tensor.device != device:
        raise InputError(f"{what} must be on {device}; got {tensor.device}")
    if tensor.requires_grad and torch.is_grad_enabled():
        raise InputError(
            f"{what} requires gradients, and attnmux is for inference only; "
            "call it under torch.no_grad() or torch.inference_mode()"
        )


def check_writable(what: str, tensor: torch.Tensor) -> None:
    """Refuse a view, such as an expanded one, in which two elements are one place in memory."""
    if tensor.is_contiguous():
        return
    reach = 0
    for stride, size in sorted(zip(tensor.stride(), tensor.shape)):
        if size > 1 and stride <= reach:
            raise InputError(
                f"{what} is written to, but its elements overlap (strides {list(tensor.stride())})"
            )
        reach += stride * (size - 1)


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


def apart_from(new: torch.Tensor, *stored: torch.Tensor) -> torch.Tensor:
    """Copy new tokens that are a view of the cache, as they could be overwritten before they are read."""
    return new.clone() if shares_storage(new, stored) else new
