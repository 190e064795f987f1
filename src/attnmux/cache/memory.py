"""Allocating a cache's tensors."""

import contextlib
import math
import mmap

import torch

_HUGE_PAGE = 2 << 20
# A smaller tensor would waste much of its last huge page, and gain less than faulting them in costs.
_MIN_HUGE_BYTES = 4 * _HUGE_PAGE


def zeros(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """Zeros that can be written in or out of inference mode.

    On Linux a large CPU tensor asks for huge pages, since shuffled reads otherwise miss the TLB at
    every 4 KB, and takes no memory until it is written.
    """
    count = math.prod(shape)
    size = count * dtype.itemsize
    with torch.inference_mode(False):
        if device.type != "cpu" or size < _MIN_HUGE_BYTES or not hasattr(mmap, "MADV_HUGEPAGE"):
            return torch.zeros(shape, dtype=dtype, device=device)
        try:
            memory = mmap.mmap(-1, -(-size // _HUGE_PAGE) * _HUGE_PAGE, flags=mmap.MAP_PRIVATE)
        except (OSError, OverflowError) as error:
            raise MemoryError(f"cannot allocate {size:,} bytes for a cache of shape {list(shape)}") from error
        with contextlib.suppress(OSError):  # The kernel was built without huge pages.
            memory.madvise(mmap.MADV_HUGEPAGE)
        return torch.frombuffer(memory, dtype=dtype, count=count).view(shape)
