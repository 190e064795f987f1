"""Locations in a cache: checked on the host, or left on a GPU, where those outside the cache are skipped."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from attnmux.batch import Integers, IntegersLike, integers, refuse_repeats
from attnmux.errors import InputError
from attnmux.tensors import check_integers


class Extent(NamedTuple):
    """The locations that a cache has. A slot of states counts as a page with one location."""

    pages: int
    page_size: int
    unit: str = "tokens"

    @property
    def capacity(self) -> int:
        return self.pages * self.page_size

    def check_inside(self, what: str, locations: Integers) -> None:
        """Refuse any location outside the cache, other than the -1 that skips a token."""
        bad = (locations < -1) | (locations >= self.capacity)
        if bad.any():
            raise InputError(
                f"{what}[{bad.argmax()}] is {locations[bad][0]}; the cache holds {self.capacity} {self.unit}"
            )

    def check_distinct(self, locations: Integers) -> None:
        if self.unit == "tokens":
            refuse_repeats(locations, self.page_size)
        elif len(set(slots := locations.tolist())) < len(slots):
            raise InputError(f"two states would be written to one slot: {max(slots, key=slots.count)}")


def taken(what: str, locations: IntegersLike, unfetched_on: torch.device | None) -> Integers | torch.Tensor:
    """A caller's locations as int64: a tensor if they are on that device, and otherwise a host's copy."""
    if isinstance(locations, torch.Tensor) and locations.device == unfetched_on:
        check_integers(what, locations, (locations.numel(),), "tokens", locations.device)
        return locations.long().contiguous()
    return integers(what, locations)


def put_skipping(
    stored: Sequence[torch.Tensor], new: Sequence[torch.Tensor], locations: torch.Tensor
) -> None:
    """Write to tensors of [pages, page_size, ...], skipping the locations outside them without fetching any.

    A skipped token repeats the write of one that is not, or else rewrites what the first location holds.
    """
    page_count, page_size = stored[0].shape[:2]
    if not page_count or not len(locations):
        return
    inside = (locations >= 0) & (locations < page_count * page_size)
    any_inside, one_inside = inside.max(0)
    tokens = torch.where(inside, torch.arange(len(locations), device=locations.device), one_inside)
    locations = locations[tokens] * any_inside
    pages, places = locations // page_size, locations % page_size
    for target, values in zip(stored, new):
        target[pages, places] = torch.where(any_inside, values[tokens], target[0, 0])
