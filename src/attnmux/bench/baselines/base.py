"""The base classes of the baselines, and helpers for their inputs."""

import abc
import itertools
from collections.abc import Iterable
from importlib import machinery, metadata
from pathlib import Path

import torch

from attnmux.bench.candidate import Candidate
from attnmux.bench.report import BASELINES


class Baseline(Candidate):
    section = BASELINES

    @abc.abstractmethod
    def runs_on(self, device: torch.device) -> bool: ...

    @abc.abstractmethod
    def version(self) -> str | None: ...


class LibraryBaseline(Baseline):
    """CPU kernels in a shared library of the package `name`, which pip knows as one of `distributions`.

    The package itself is never imported: it may lack its dependencies, patch torch or start an engine.
    """

    distributions: tuple[str, ...]

    @abc.abstractmethod
    def libraries(self) -> list[str]:
        """The paths that the library may have inside the package. The first that exists is loaded."""

    def _library(self) -> Path | None:
        package = machinery.PathFinder.find_spec(self.name)
        folders = (package and package.submodule_search_locations) or ()
        files = (Path(folder, library) for folder in folders for library in self.libraries())
        return next((file for file in files if file.is_file()), None)

    def runs_on(self, device: torch.device) -> bool:
        return device.type == "cpu" and self._library() is not None

    def version(self) -> str | None:
        found = (x for name in self.distributions for x in metadata.distributions(name=name))
        return next((distribution.version for distribution in found), None)

    def load(self) -> None:
        torch.ops.load_library(str(self._library()))


def int32(values: Iterable[int]) -> torch.Tensor:
    return torch.tensor(list(values), dtype=torch.int32)


def starts_of(lens: Iterable[int]) -> torch.Tensor:
    """The running sums from 0, which other libraries call cu_seqlens."""
    return int32(itertools.accumulate(lens, initial=0))
