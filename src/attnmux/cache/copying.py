"""Copying tokens or states between locations. Sources and targets are tensors of [pages, page_size, ...]."""

import functools
from collections.abc import Sequence

import numpy as np
import torch
from torch._C import _len_torch_dispatch_stack

from attnmux.addresses import as_array
from attnmux.batch import Integers
from attnmux.cache.locations import Extent, put_skipping
from attnmux.errors import InputError

Tensors = Sequence[torch.Tensor]
_Index = tuple[Integers, Integers]  # These are pages, and offsets in them.


def copy_between(
    sources: Tensors, targets: Tensors, src: Integers | torch.Tensor, dst: Integers | torch.Tensor, unit: str
) -> None:
    """Check the locations that are on the host, read all sources, and only then write the targets."""
    if len(src) != len(dst):
        raise InputError(f"src has {len(src)} entries, but dst has {len(dst)}")
    read, written = (Extent(x.shape[0], x.shape[1], unit) for x in (sources[0], targets[0]))
    if isinstance(src, torch.Tensor) or isinstance(dst, torch.Tensor):
        if not isinstance(src, torch.Tensor):
            read.check_inside("src", src)
        if not isinstance(dst, torch.Tensor):
            written.check_inside("dst", dst)
            written.check_distinct(dst[dst >= 0])
        on_device = (torch.as_tensor(x, device=y[0].device) for x, y in ((src, sources), (dst, targets)))
        _copy_skipping(sources, targets, read, *on_device)
    else:
        _copy_checked(sources, targets, *_checked(src.tobytes(), dst.tobytes(), read, written))


@functools.lru_cache(maxsize=4)
def _checked(src: bytes, dst: bytes, read: Extent, written: Extent) -> tuple[_Index, _Index]:
    """Where the pairs that are not skipped lie. All layers of a step ask the same, so the answer is kept."""
    origins, ends = np.frombuffer(src, np.int64), np.frombuffer(dst, np.int64)
    read.check_inside("src", origins)
    written.check_inside("dst", ends)
    kept = (origins >= 0) & (ends >= 0)
    written.check_distinct(ends[kept])
    return np.divmod(origins[kept], read.page_size), np.divmod(ends[kept], written.page_size)


def _copy_checked(sources: Tensors, targets: Tensors, read: _Index, written: _Index) -> None:
    if not len(read[0]):
        return
    # numpy copies whole rows where torch goes element by element, but a dispatch mode would not see it.
    if sources[0].is_cpu and targets[0].is_cpu and not _len_torch_dispatch_stack():
        arrays = list(map(as_array, sources))
        copies = [array[read] for array in arrays]
        for array, values in zip(arrays if targets is sources else map(as_array, targets), copies):
            array[written] = values
        return
    origins, ends = (
        tuple(torch.from_numpy(np.stack(index)).to(tensors[0].device))
        for index, tensors in ((read, sources), (written, targets))
    )
    for target, rows in zip(targets, [source[origins] for source in sources]):
        target[ends] = rows.to(target.device)


def _copy_skipping(
    sources: Tensors, targets: Tensors, read: Extent, src: torch.Tensor, dst: torch.Tensor
) -> None:
    """Copy without fetching a location. A pair is skipped if either of its ends lies outside its cache."""
    if not read.pages:
        return
    inside = (src >= 0) & (src < read.capacity)
    src = src * inside
    origins = src // read.page_size, src % read.page_size
    rows = [source[origins].to(dst.device) for source in sources]
    put_skipping(targets, rows, torch.where(inside.to(dst.device), dst, -1))
