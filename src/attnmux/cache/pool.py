"""What the caches that are made of pages share."""

import abc
from typing import Self

import torch

from attnmux.batch import IntegersLike, integers
from attnmux.cache.codec import Codec
from attnmux.errors import InputError
from attnmux.plan import refuse_repeats
from attnmux.tracing import Named


class Pool(Named, abc.ABC):
    @property
    @abc.abstractmethod
    def page_size(self) -> int: ...

    @abc.abstractmethod
    def _tensors(self) -> tuple[torch.Tensor, ...]:
        """Views that torch can index, with pages as their first axis."""

    @abc.abstractmethod
    def _like(self, pages: int) -> Self:
        """An empty cache of the same kind, with the same scales."""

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


def apart_from(new: torch.Tensor, *stored: torch.Tensor) -> torch.Tensor:
    """Tokens that are a view of the cache itself could be overwritten before they are read."""
    storage = new.untyped_storage()
    for tensor in stored:
        if tensor.untyped_storage() is storage:
            return new.clone()
    return new
