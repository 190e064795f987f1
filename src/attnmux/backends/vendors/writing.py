"""Cache writes for the adapters. No library stores all our formats, and torch takes many launches for it."""

import functools
import importlib.util
import os
import shutil
from typing import Any

import torch

from attnmux.backends import triton
from attnmux.backends.protocol import Backend, SpecT, store_rows_skipping, store_skipping
from attnmux.cache import LatentCache, PagedCache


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
        self._has_triton = triton_runs_on(device)

    def __reduce__(self) -> tuple[Any, ...]:
        """A cache refers to the backend that writes it, and may be copied or pickled."""
        return type(self), (self.spec, self.device)

    @functools.cached_property
    def _triton(self) -> Backend[Any]:
        return triton.load(self.spec, self.device)

    def write(self, cache: PagedCache, k: torch.Tensor, v: torch.Tensor, locations: torch.Tensor) -> None:
        (self._triton.write if self._has_triton else store_skipping)(cache, k, v, locations)

    def write_rows(self, cache: LatentCache, kv: torch.Tensor, locations: torch.Tensor) -> None:
        (self._triton.write_rows if self._has_triton else store_rows_skipping)(cache, kv, locations)
