"""What the caches that are made of pages share."""

import abc
from collections.abc import Callable, Sequence
from typing import Self

import torch

from attnmux.batch import IntegersLike, integers
from attnmux.cache.codec import Codec
from attnmux.compile_op import Named
from attnmux.errors import InputError
from attnmux.plan import refuse_repeats
from attnmux.tensors import check_integers, is_capturing


class Pool(Named, abc.ABC):
    _debug = False  # Whether values on a GPU are fetched to be checked.
    _store_unchecked: Callable[..., None] | None = None  # A backend's store that skips bad locations itself.

    @property
    @abc.abstractmethod
    def page_size(self) -> int: ...

    @abc.abstractmethod
    def _tensors(self) -> tuple[torch.Tensor, ...]:
        """Views that torch can index, with pages as their first axis."""

    @abc.abstractmethod
    def _like(self, pages: int) -> Self:
        """An empty cache of the same kind, with the same scales."""

    def _writing(self, store_unchecked: Callable[..., None] | None, debug: bool) -> Self:
        self._store_unchecked, self._debug = store_unchecked, debug
        return self

    def _page_count(self) -> int:
        return self._tensors()[0].shape[0]

    def _grown(self, pages: int) -> Self:
        """A larger cache that starts with a copy of this one's pages."""
        larger = self._like(pages)
        for target, source in zip(larger._tensors(), self._tensors()):
            target[: len(source)] = source
        return larger

    def _copy_pages(self, targets: list[int], sources: list[int]) -> None:
        for tensor in self._tensors():
            tensor[targets] = tensor[sources]

    @staticmethod
    def _input_dtype(stored: torch.Tensor, codec: Codec, new: object) -> torch.dtype:
        """A quantised cache takes any of the specs' dtypes."""
        if codec.plain:
            return stored.dtype
        dtype = getattr(new, "dtype", None)
        return dtype if dtype in (torch.bfloat16, torch.float16) else torch.float32

    def _may_fetch(self, tensor: torch.Tensor) -> bool:
        return tensor.is_cpu or (self._debug and not tensor.is_meta and not is_capturing(tensor.device))

    def _unchecked(self, locations: IntegersLike) -> torch.Tensor | None:
        """For `write`: the locations as int64, if they are to stay on the GPU."""
        if not isinstance(locations, torch.Tensor) or self._may_fetch(locations):
            return None
        device = self._tensors()[0].device
        if locations.device != device:
            return None
        check_integers("locations", locations, (locations.numel(),), "tokens", device)
        return locations.long().contiguous()

    def _kept(self, locations: IntegersLike) -> tuple[torch.Tensor | slice, torch.Tensor, int]:
        """For `write`: which tokens are not skipped, their checked locations, and how many were given."""
        places = integers("locations", locations)
        capacity = self._page_count() * self.page_size
        bad = (places < -1) | (places >= capacity)
        if bad.any():
            raise InputError(
                f"locations[{bad.argmax()}] is {places[bad][0]}; the cache holds {capacity} tokens"
            )
        kept = places >= 0
        refuse_repeats(places[kept], self.page_size)
        tokens = slice(None) if kept.all() else torch.from_numpy(kept)
        return tokens, torch.from_numpy(places[kept]).to(self._tensors()[0].device), len(places)


def put_skipping(
    stored: Sequence[torch.Tensor], new: Sequence[torch.Tensor], locations: torch.Tensor
) -> None:
    """Into tensors of [pages, page_size, ...], skipping locations outside them, with no value fetched.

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


def apart_from(new: torch.Tensor, *stored: torch.Tensor) -> torch.Tensor:
    """Tokens that are a view of the cache itself could be overwritten before they are read."""
    storage = new.untyped_storage()
    for tensor in stored:
        if tensor.untyped_storage() is storage:
            return new.clone()
    return new
