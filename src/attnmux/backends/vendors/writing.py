"""Cache writes for the adapters. No library stores all our formats, and torch takes many launches for it."""

import functools
import importlib.util
import os
import shutil
from typing import Any

import torch

from attnmux.backends.protocol import Backend, SpecT
from attnmux.cache.latent import LatentCache, write_rows_skipping
from attnmux.cache.paged import PagedCache, write_skipping


def triton_runs_on(device: torch.device) -> bool:
    if device.type != "cuda" or importlib.util.find_spec("triton") is None:
        return False
    return bool(os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang"))  # For its launchers.


class Writing(Backend[SpecT]):
    """With the triton backend's kernel where that can run. Locations outside the cache are skipped."""

    def __init__(self, spec: SpecT, device: torch.device) -> None:
        super().__init__(spec, device)
        self._has_triton = triton_runs_on(device)

    def __reduce__(self) -> tuple[Any, ...]:
        """A cache refers to the backend that writes it, and may be copied or pickled."""
        return type(self), (self.spec, self.device)

    @functools.cached_property
    def _triton(self) -> Backend[Any]:
        from attnmux.backends import triton

        return triton.load(self.spec, self.device)

    def write(self, cache: PagedCache, k: torch.Tensor, v: torch.Tensor, locations: torch.Tensor) -> None:
        (self._triton.write if self._has_triton else write_skipping)(cache, k, v, locations)

    def write_rows(self, cache: LatentCache, kv: torch.Tensor, locations: torch.Tensor) -> None:
        (self._triton.write_rows if self._has_triton else write_rows_skipping)(cache, kv, locations)
