"""Checks on the tensors that callers hand in."""

import contextlib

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
    """`dtype` None accepts any floating-point type."""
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
    """Autocast would lower the precision that a spec states."""
    if torch.amp.is_autocast_available(device.type):
        return torch.autocast(device.type, enabled=False)
    return contextlib.nullcontext()


def is_capturing(device: torch.device) -> bool:
    """Whether work is being recorded into a graph, so that no value can be fetched."""
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def check_integers(
    what: str, tensor: object, shape: tuple[int, ...], axes: str, device: torch.device
) -> None:
    dtype = torch.int64 if getattr(tensor, "dtype", None) is torch.int64 else torch.int32
    check_tensor(what, tensor, shape, axes, dtype, device)


def share_storage(a: torch.Tensor, b: torch.Tensor) -> bool:
    return a.untyped_storage() is b.untyped_storage()
