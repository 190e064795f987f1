"""Marked memory on both sides of a cache. A kernel that writes to page or slot -1 would otherwise pass."""

import torch

from attnmux.addresses import extent
from attnmux.cache.base import Cache
from attnmux.testing.comparing import Mismatch

_MARK = 0x55  # It is a finite number in every type, since arithmetic may leave a NaN's bits as they are.
_ALIGNMENT = 512  # The cache stays as aligned as torch allocates it, and so gets the same kernels.


def add_margins(cache: Cache) -> None:
    """Moves each of the cache's tensors into memory that has two more pages or slots at each end."""
    for tensor in cache._stored():
        margin = -(-2 * tensor.stride(0) * tensor.itemsize // _ALIGNMENT) * _ALIGNMENT
        memory = torch.full((2 * margin + extent(tensor),), _MARK, dtype=torch.uint8, device=tensor.device)
        memory[margin : len(memory) - margin] = _bytes_of(tensor)[_offset_of(tensor) :][: extent(tensor)]
        tensor.set_(memory.untyped_storage(), margin // tensor.itemsize, tensor.shape, tensor.stride())


def check_margins(cache: Cache) -> None:
    """Raises Mismatch if the cache has margins, and they have been written to."""
    for tensor in cache._stored():
        memory, margin = _bytes_of(tensor), _offset_of(tensor)
        if margin and (torch.cat([memory[:margin], memory[-margin:]]) != _MARK).any():
            raise Mismatch("it writes to the memory before or after the cache")


def _bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.new_empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())


def _offset_of(tensor: torch.Tensor) -> int:
    return int(tensor.storage_offset()) * tensor.itemsize
