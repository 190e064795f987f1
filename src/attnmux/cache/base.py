"""What all caches share: their tensors are the caller's to change, so every use checks them again."""

import abc
from collections.abc import Sequence

import torch
from torch.autograd import forward_ad

from attnmux.addresses import Span, span_of
from attnmux.compile_op import Opaque
from attnmux.tensors import check_no_derivatives, fingerprint


class Cache(Opaque, abc.ABC):
    """One layer's cache. `.data =`, `resize_` and `Module.half()` change its tensors without telling it."""

    _accepted: Sequence[object] = ()  # The fingerprints of its tensors when they last passed the checks.
    _spans: Sequence[Span] = ()  # Where the tensors that a call may write lay then.

    @abc.abstractmethod
    def _stored(self) -> tuple[torch.Tensor, ...]:
        """The tensors that a call may write."""

    def _held(self) -> Sequence[torch.Tensor]:
        """Every tensor that a call reads."""
        return self._stored()

    @abc.abstractmethod
    def _check_tensors(self) -> None:
        """Refuse tensors that do not fit each other or the cache's format."""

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
