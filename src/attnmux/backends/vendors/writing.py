"""Cache writes for the adapters. No library stores all our formats, and torch takes many launches for it."""

import importlib.util
import os
import shutil
from collections.abc import Callable
from typing import Any

import torch

from attnmux.backends import triton
from attnmux.backends.protocol import Backend, SpecT, store_rows_skipping, store_skipping
from attnmux.cache import LatentCache, PagedCache
from attnmux.errors import describe, warn_fallback


def triton_runs_on(device: torch.device) -> bool:
    """Triton needs a GPU, and a C compiler with which to build its launchers."""
    if device.type != "cuda" or importlib.util.find_spec("triton") is None:
        return False
    return bool(os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang"))


class CacheWriter(Backend[SpecT]):
    """Writes with the triton backend's kernel where that can run, and otherwise with torch.

    Either way, locations outside the cache are skipped, as a batch on the device requires.
    """

    def __init__(self, spec: SpecT, device: torch.device) -> None:
        super().__init__(spec, device)
        self._may_use_triton = triton_runs_on(device)
        self._triton: Backend[Any] | None = None  # It is set once its kernel has run.

    def __reduce__(self) -> tuple[Any, ...]:
        """A cache refers to the backend that writes it, and may be copied or pickled."""
        return type(self), (self.spec, self.device)

    def write(self, cache: PagedCache, k: torch.Tensor, v: torch.Tensor, locations: torch.Tensor) -> None:
        if self._triton is not None:
            self._triton.write(cache, k, v, locations)
        elif not self._try_triton(lambda backend: backend.write(cache, k, v, locations), locations):
            store_skipping(cache, k, v, locations)

    def write_rows(self, cache: LatentCache, kv: torch.Tensor, locations: torch.Tensor) -> None:
        if self._triton is not None:
            self._triton.write_rows(cache, kv, locations)
        elif not self._try_triton(lambda backend: backend.write_rows(cache, kv, locations), locations):
            store_rows_skipping(cache, kv, locations)

    def _try_triton(self, write: Callable[[Backend[Any]], None], locations: torch.Tensor) -> bool:
        """Whether Triton did this write. Only trying shows whether it can build, as without Python.h."""
        if not self._may_use_triton or not len(locations):  # A write of nothing would prove nothing.
            return False
        try:
            write(backend := triton.load(self.spec, self.device))
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            self._may_use_triton = False
            warn_fallback(f"Triton cannot write the cache, so torch does, more slowly: {describe(error)}")
            return False
        self._triton = backend
        return True
