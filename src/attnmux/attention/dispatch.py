"""An attention's backends, and those that stand in for them on batches that they cannot serve."""

import contextlib
from typing import Any, NamedTuple, Protocol

import torch

from attnmux.backends import registry
from attnmux.backends.limits import PHASES
from attnmux.backends.protocol import Backend
from attnmux.cache.latent import LatentCache, write_rows_skipping
from attnmux.cache.paged import PagedCache, write_skipping
from attnmux.errors import SelectionError, warn_fallback
from attnmux.selection import Selection, resolve_fallback
from attnmux.specs.latent import LatentSpec

ByPhase = dict[str, Backend[Any]]


class Dispatch:
    def __init__(self, selection: Selection, device: torch.device, loaded: dict[str, Backend[Any]]) -> None:
        self._selection, self._device = selection, device
        self.names = {phase: getattr(selection, phase).backend for phase in PHASES}
        self.chosen = {phase: loaded[name] for phase, name in self.names.items()}
        self.on_device = [self.chosen[phase] for phase in self._phases(selection, "on_device", True)]
        self.without_key_ranges = self._phases(selection, "key_ranges", False)
        self._stand_ins: dict[tuple[str, ...], ByPhase] = {}

    @staticmethod
    def _phases(selection: Selection, feature: str, declared: bool) -> list[str]:
        """A backend that is not in the catalog is one under test, and is given what it is given."""
        entries = {x: registry.find(getattr(selection, x).backend, selection._spec.family) for x in PHASES}
        return [x for x, entry in entries.items() if entry and (feature in entry.limits.features) == declared]

    def _standing_in(self, feature: str, phases: list[str]) -> ByPhase:
        """Found at the first such batch, since most programs never have one."""
        key = (feature, *phases)
        if key not in self._stand_ins:
            selection, loaded = resolve_fallback(self._selection, self._device, feature)
            names = {phase: getattr(selection, phase).backend for phase in phases}
            lacking = " and ".join(dict.fromkeys(repr(self.names[phase]) for phase in phases))
            uses = " and ".join(f"{name} for {phase}" for phase, name in names.items())
            warn_fallback(f"backend {lacking} does not support {feature}. Such batches use {uses} instead.")
            self._stand_ins[key] = self.chosen | {phase: loaded[name] for phase, name in names.items()}
            self.on_device += [
                loaded[names[x]] for x in self._phases(selection, "on_device", True) if x in names
            ]
        return self._stand_ins[key]

    def for_key_ranges(self) -> ByPhase:
        return (
            self._standing_in("key_ranges", self.without_key_ranges)
            if self.without_key_ranges
            else self.chosen
        )

    def for_device_batch(self, phase: str) -> Backend[Any]:
        """On a GPU, installing a library that outranks the others must not end graph capture."""
        backend, is_named = (
            self.chosen[phase],
            getattr(self._selection, phase).source not in ("priority", "tuning"),
        )
        if backend in self.on_device or is_named or self._device.type == "cpu":
            return backend
        with contextlib.suppress(SelectionError):
            return self._standing_in("on_device", [phase])[phase]
        return self._stand_ins.setdefault(("on_device", phase), self.chosen)[phase]

    def unchecked_writer(self) -> "Writer":
        """For locations that may lie outside the cache."""
        return next((x for x in reversed(self.on_device) if skips_by_itself(x)), SKIPPING)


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
    write = staticmethod(write_skipping)
    write_rows = staticmethod(write_rows_skipping)


SKIPPING: Writer = _Skipping()


def skips_by_itself(backend: Backend[Any]) -> bool:
    """Of a backend that declares "on_device". The inherited methods trust their locations."""
    method = "write_rows" if isinstance(backend.spec, LatentSpec) else "write"
    return getattr(type(backend), method) is not getattr(Backend, method)
