"""What the caches that are made of pages share."""

import abc
import functools
from collections.abc import Callable, Sequence
from typing import Self

import torch

from attnmux.addresses import apart_from, check_writable
from attnmux.batch import Integers, IntegersLike
from attnmux.cache.base import Cache
from attnmux.cache.codec import Codec, format_of
from attnmux.cache.formats import FP8
from attnmux.cache.locations import Extent
from attnmux.cache.write_check import WriteCheck
from attnmux.errors import InputError
from attnmux.tensors import check_tensor, writing

Store = Callable[..., None]  # It takes a cache, the new tokens and their locations, as `Backend.write` does.
_NewTokens = tuple[torch.Tensor, tuple[int, ...], str]  # With one token's shape, and the names of the axes.


class Pool(Cache):
    """A pool of pages. A token's location in it is `page * page_size + offset`.

    A pickled cache names its attributes and the functions that write to it, so those names must stay.
    """

    _store: Store  # This one trusts its locations.
    _store_unchecked: Store  # This one skips the locations that lie outside the cache.

    @property
    @abc.abstractmethod
    def page_size(self) -> int: ...

    @abc.abstractmethod
    def _tensors(self) -> tuple[torch.Tensor, ...]:
        """Views that torch can index, with pages as their first axis."""

    @abc.abstractmethod
    def _like(self, pages: int) -> Self:
        """An empty cache of the same kind, with the same scales."""

    @abc.abstractmethod
    def _all_codecs(self) -> Sequence[Codec]:
        """The codec of each tensor that a write takes."""

    @functools.cached_property
    def _write_check(self) -> WriteCheck | None:
        return None if self._all_codecs()[0].plain else WriteCheck(self._all_codecs())

    def _check_takes(self, source: Self) -> None:
        super()._check_takes(source)
        for ours, theirs in zip(self._all_codecs(), source._all_codecs()):
            if name := ours.differing_calibration(theirs):
                raise InputError(f"into has another {name} than the cache, so the copy would not be exact")

    def _check_new(self, *new: torch.Tensor) -> None:
        """Refuse new tokens that have the right shapes and types, but that this cache cannot hold."""

    def _write_checked(self, new: Sequence[torch.Tensor], locations: torch.Tensor, store: Store) -> None:
        """Store new tokens. They and the cache have been checked."""
        if self._write_check is not None and self._may_fetch(new[0]):
            self._write_check(new, locations)
        writing(self._stored(), store, self, *[apart_from(x, self._spans) for x in new], locations)

    def _writing(self, store: Store, store_unchecked: Store, debug: bool) -> Self:
        """Say what is to write to this cache."""
        self._store, self._store_unchecked, self._debug = store, store_unchecked, debug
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

    def _write(self, stored: torch.Tensor, codec: Codec, locations: IntegersLike, **new: _NewTokens) -> None:
        """Check the arguments of a cache's `write` against its `stored` tensor, and store them."""
        kept: torch.Tensor | slice = slice(None)
        device, dtype = stored.device, stored.dtype
        given = self._taken("locations", locations)
        if isinstance(given, torch.Tensor):
            places, store = given, self._store_unchecked
        else:
            (kept, places), store = self._checked_locations(given), self._store
        tokens = [x for x, _, _ in new.values()]
        if not codec.plain:  # A quantised cache takes any of the specs' dtypes.
            is_half = getattr(tokens[0], "dtype", None) in (torch.bfloat16, torch.float16)
            dtype = tokens[0].dtype if is_half else torch.float32
        for name, (x, shape, axes) in new.items():
            check_tensor(name, x, (len(given), *shape), axes, dtype, device)
        self._check_new(*tokens)
        self._write_checked([x[kept] for x in tokens], apart_from(places.to(device), self._spans), store)

    def _checked_locations(self, places: Integers) -> tuple[torch.Tensor | slice, torch.Tensor]:
        """Which tokens are not skipped, and where those go."""
        extent, kept = Extent(self._page_count(), self.page_size), places >= 0
        extent.check_inside("locations", places)
        extent.check_distinct(places[kept])
        return slice(None) if kept.all() else torch.from_numpy(kept), torch.from_numpy(places[kept])


def check_encoded(what: str, pages: torch.Tensor, codec: Codec, heads: int) -> None:
    """Refuse pages that cannot be written, or that do not fit their codec. Their form has been checked."""
    check_writable(what, pages)
    stored_as = codec.format
    if stored_as.stored_dtype is torch.int8:
        fits = pages.dtype is torch.int8
    else:
        fits = format_of(pages).stored_dtype is (None if codec.plain else FP8)
    if not fits or pages.shape[-1] != stored_as.width:
        raise InputError(
            f"{what} was made for {stored_as.name} rows of width {stored_as.width}, "
            f"but is now {pages.dtype} of shape {list(pages.shape)}"
        )
    if stored_as.stored_dtype not in (None, FP8) and pages.stride(-1) != 1:
        raise InputError(f"{what} needs contiguous {stored_as.name} rows; got strides {list(pages.stride())}")
    for name, x, shape in (
        ("scale", codec.scale, (heads,)),
        ("offset", codec.offset, (heads, stored_as.dim)),
    ):
        if x is not None:
            check_tensor(f"the {name} of {what}", x, shape, "heads first", torch.float32, pages.device)
            if not x.is_contiguous():
                raise InputError(f"the {name} of {what} must be contiguous")


def with_calibration(stored: tuple[torch.Tensor, ...], *codecs: Codec) -> Sequence[torch.Tensor]:
    """A cache's tensors, followed by the scales and offsets that it has."""
    return [*stored, *(x for codec in codecs for x in (codec.scale, codec.offset) if x is not None)]
