"""What all caches share: their tensors are the caller's to change, so every use checks them again."""

import abc
from collections.abc import Sequence
from typing import ClassVar, Self

import torch
from torch.autograd import forward_ad

from attnmux.addresses import Span, span_of
from attnmux.batch import Integers, IntegersLike
from attnmux.cache.copying import copy_between
from attnmux.cache.locations import taken
from attnmux.compile_op import Opaque, as_operator
from attnmux.errors import InputError
from attnmux.tensors import check_no_derivatives, fingerprint, may_fetch, writing


class Cache(Opaque, abc.ABC):
    """One layer's cache. `.data =`, `resize_` and `Module.half()` change its tensors without telling it."""

    _accepted: Sequence[object] = ()  # The fingerprints of its tensors when they last passed the checks.
    _spans: Sequence[Span] = ()  # Where the tensors that a call may write lay then.
    _debug = False  # Whether values on a GPU are fetched to be checked.
    _unit: ClassVar[str] = "tokens"

    @abc.abstractmethod
    def _stored(self) -> tuple[torch.Tensor, ...]:
        """The tensors that a call may write."""

    def _held(self) -> Sequence[torch.Tensor]:
        """Every tensor that a call reads."""
        return self._stored()

    @abc.abstractmethod
    def _check_tensors(self) -> None:
        """Refuse tensors that do not fit each other or the cache's format."""

    @abc.abstractmethod
    def _by_location(self) -> tuple[torch.Tensor, ...]:
        """Views that torch can index, as [pages, page_size, ...]. A slot is a page with one location."""

    @abc.abstractmethod
    def _contents(self) -> str:
        """What one location holds, in words. Caches that agree in this differ only in where they keep it."""

    def _check(self, what: str = "the cache") -> None:
        """Refuse a cache that is no longer valid. This is quick unless one of its tensors has changed."""
        held = self._held()
        if (found := list(map(fingerprint, held))) != self._accepted:
            self._check_tensors()
            self._spans = [span_of(x) for x in self._stored()]
            self._accepted = found
        for tensor in held:
            if tensor.requires_grad or forward_ad._current_level >= 0:
                check_no_derivatives(what, tensor)

    def _may_fetch(self, tensor: torch.Tensor) -> bool:
        return tensor.is_cpu or may_fetch(tensor.device, self._debug)

    def _taken(self, what: str, locations: IntegersLike) -> Integers | torch.Tensor:
        stored = self._stored()[0]
        return taken(what, locations, None if self._may_fetch(stored) else stored.device)

    @as_operator
    def copy(self, src: IntegersLike, dst: IntegersLike, *, into: Self | None = None) -> None:
        """Copy stored tokens between locations, or states between slots, byte for byte.

        All reads come before any write, so the two lists may overlap, and the two caches may share memory.

        Args:
            src: [count], the locations to read, each `page * page_size + offset`, or a `StateCache`'s slots.
            dst: [count], where each of them goes. A -1 in either list skips that pair. A tensor on a GPU is
                not fetched, and any pair with an end outside its cache is then skipped.
            into: The cache that `dst` is in, if it is not this one. It has the same spec, scales and offsets,
                but may have any layout, page size and device.

        Raises:
            InputError: If `into` does not fit, a location is outside its cache, or one of `dst` is repeated.
                Nothing has been written then.
        """
        self._check()
        target = self if into is None else into
        if target is not self:
            if not isinstance(target, Cache):
                raise InputError(f"into must be a {type(self).__name__}; got {type(target).__name__}")
            target._check("into")
            target._check_takes(self)
        writing(target._stored(), self._copy, target, self._taken("src", src), target._taken("dst", dst))

    def _check_takes(self, source: Self) -> None:
        """Refuse a source whose bytes would mean something else in this cache."""
        if self._contents() != source._contents():
            raise InputError(f"the cache holds {source._contents()}, but into holds {self._contents()}")
        if source._stored()[0].is_meta and not self._stored()[0].is_meta:
            raise InputError("the cache is on the meta device, and has no values to copy")

    def _copy(self, target: Self, src: Integers | torch.Tensor, dst: Integers | torch.Tensor) -> None:
        sources = self._by_location()
        copy_between(sources, sources if target is self else target._by_location(), src, dst, self._unit)
