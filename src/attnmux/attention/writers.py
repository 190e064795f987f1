"""What stores a call's new tokens: a backend, or one of these where the call has padding."""

from typing import Any, NamedTuple, Protocol

import torch

from attnmux.backends.protocol import Backend
from attnmux.cache.latent import LatentCache, store_rows_skipping
from attnmux.cache.paged import PagedCache, store_skipping
from attnmux.specs.latent import LatentSpec


class Writer(Protocol):
    def write(self, cache: PagedCache, k: torch.Tensor, v: torch.Tensor, locations: torch.Tensor) -> None: ...

    def write_rows(self, cache: LatentCache, kv: torch.Tensor, locations: torch.Tensor) -> None: ...


class SomeRows(NamedTuple):
    """The locations are those of `rows` alone."""

    writer: Writer
    rows: torch.Tensor | slice

    def write(self, cache: PagedCache, k: torch.Tensor, v: torch.Tensor, locations: torch.Tensor) -> None:
        self.writer.write(cache, k[self.rows], v[self.rows], locations)

    def write_rows(self, cache: LatentCache, kv: torch.Tensor, locations: torch.Tensor) -> None:
        self.writer.write_rows(cache, kv[self.rows], locations)


class _Skipping:
    write = staticmethod(store_skipping)
    write_rows = staticmethod(store_rows_skipping)


SKIPPING: Writer = _Skipping()


def skips_by_itself(backend: Backend[Any]) -> bool:
    """Of a backend that declares "on_device". The inherited methods trust their locations."""
    method = "write_rows" if isinstance(backend.spec, LatentSpec) else "write"
    return getattr(type(backend), method) is not getattr(Backend, method)
