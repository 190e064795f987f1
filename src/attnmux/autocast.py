"""Autocast, under which torch's attention takes tensors of mixed dtypes and works in a 16-bit one."""

import torch


def autocast_dtype(x: torch.Tensor) -> torch.dtype | None:
    """The dtype to which autocast would now round this operand of a matrix product, or else None."""
    if x.dtype is torch.float64 or x.is_meta or not torch.is_autocast_enabled(device := x.device.type):
        return None
    return torch.get_autocast_dtype(device)
