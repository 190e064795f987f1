"""Finding the places that an import would write twice."""

from collections.abc import Sequence

import numpy as np

from attnmux.addresses import share_elements, span_of
from attnmux.batch import Integers
from attnmux.errors import InputError
from attnmux.handoff.layers import Located
from attnmux.handoff.regions import Region, Slot


def refuse_overlaps(located: Sequence[Located]) -> None:
    """Refuse an import that would write a byte twice. Layers may share memory, in any views of it."""
    regions = [(number, x) for number, layer in enumerate(located) for x in layer.regions if len(x.indices)]
    begins, ends = np.array([span_of(x.memory) for _, x in regions], np.int64).reshape(-1, 2).T
    for i, (number, region) in enumerate(regions):
        near = np.flatnonzero((begins[:i] < ends[i]) & (begins[i] < ends[:i]))
        repeats = len(np.unique(region.indices)) < len(region.indices)
        if repeats or any(_collide(regions[j][1], region) for j in near):
            raise InputError(
                f"layer {number}: a page or a slot would be written twice; a page table repeats it, "
                "a cache is listed twice, or two caches overlap"
            )


def _collide(a: Region, b: Region) -> bool:
    if a.memory.device != b.memory.device or not share_elements(a.memory, b.memory):
        return False
    (ours, our_bytes), (theirs, their_bytes) = _runs(a), _runs(b)
    ours.sort()
    # Of our runs, some must begin before one of theirs ends without having ended when it begins.
    return bool(
        (ours.searchsorted(theirs + their_bytes) > ours.searchsorted(theirs - our_bytes, "right")).any()
    )


def _runs(region: Region) -> tuple[Integers, int]:
    """The addresses of the runs of consecutive bytes that a region writes, and the length of each."""
    memory = region.memory
    index = (region.indices,) if isinstance(region, Slot) else np.divmod(region.indices, memory.shape[1])
    starts, length = np.dot(memory.stride()[: len(index)], index), 1
    for stride, size in sorted(zip(memory.stride()[len(index) :], memory.shape[len(index) :])):
        if stride == length:
            length *= size
        else:
            starts = np.add.outer(starts, stride * np.arange(size)).ravel()
    return memory.data_ptr() + starts * memory.itemsize, length * memory.itemsize
