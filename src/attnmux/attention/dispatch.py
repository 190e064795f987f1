"""Which backend serves which sequences of a batch, and which one stores the new tokens."""

import contextlib
import functools
from dataclasses import dataclass
from typing import Any

import torch

from attnmux.backends import registry
from attnmux.backends.limits import PHASES
from attnmux.backends.protocol import Backend, store_rows_skipping, store_skipping
from attnmux.cache.pool import Store
from attnmux.errors import SelectionError, warn_fallback
from attnmux.plan import Plan, SparsePlan
from attnmux.plan.metadata import AnyMetadata
from attnmux.selection import Selection, resolve_fallback, resolve_without_cache
from attnmux.specs.latent import LatentSpec
from attnmux.upload import Upload

ByPhase = dict[str, Backend[Any]]


@dataclass(slots=True)
class PreparedBatch:
    """A batch that is ready for one kind of call, by any number of layers.

    Attributes:
        metadata: What was planned, with the tensors that a call needs already on the device.
        parts: Each backend that has sequences to serve, with what its `prepare` returned.
        store: What writes the new tokens.
        upload: The copy that took the plan to the device, which a call on another stream must join.
        may_fuse: Whether one backend both serves and writes the whole batch, and has yet to be asked
            for a fused call.
    """

    metadata: AnyMetadata
    parts: list[tuple[Backend[Any], Any]]
    store: Store
    upload: Upload | None = None
    may_fuse: bool = False


class Dispatch:
    """An attention's backend for each phase, and the fallbacks for batches that need a feature it lacks.

    Attributes:
        on_device: The backends in use that declare "on_device".
        without_key_ranges: The phases whose backend does not declare "key_ranges".
        store: The decode backend's write, for checked locations.
    """

    def __init__(self, selection: Selection, device: torch.device, loaded: dict[str, Backend[Any]]) -> None:
        self._selection, self.device = selection, device
        self.names = {phase: getattr(selection, phase).backend for phase in PHASES}
        self.chosen = {phase: loaded[name] for phase, name in self.names.items()}
        self.on_device = [self.chosen[phase] for phase in _phases_where(selection, "on_device", True)]
        self.without_key_ranges = _phases_where(selection, "key_ranges", False)
        self._fallbacks: dict[tuple[str, ...], ByPhase] = {}
        self._refusals: dict[str, str] = {}
        self._write = "write_rows" if isinstance(selection._spec, LatentSpec) else "write"
        self.store: Store = getattr(self.chosen["decode"], self._write)

    def unchecked_store(self) -> Store:
        """A write that skips locations outside the cache. The methods that Backend gives do not."""
        for backend in reversed(self.on_device):
            if getattr(type(backend), self._write) is not getattr(Backend, self._write):
                return getattr(backend, self._write)  # type: ignore[no-any-return]
        return store_skipping if self._write == "write" else store_rows_skipping

    def prepare(self, metadata: AnyMetadata, prefill: Backend[Any], decode: Backend[Any]) -> PreparedBatch:
        """Divide a plan on the host between the two backends. A sequence with one query is in decode."""
        plan = metadata.plan
        query_lens = (plan.either if isinstance(plan, SparsePlan) else plan).query_lens.numpy()
        shares = [(prefill, plan)] if len(query_lens) else []
        if prefill is not decode and (is_decode := query_lens == 1).any():
            shares = [(decode, plan)]
            if not is_decode.all():
                shares = [(prefill, plan._only(~is_decode)), (decode, plan._only(is_decode))]
        if self.device.type == "cpu":
            return PreparedBatch(metadata, [(x, x.prepare(share)) for x, share in shares], self.store)
        with Upload(self.device, _room_for(metadata)) as upload:
            for name in ("locations", "stored_rows", "is_padding"):
                if isinstance(tensor := getattr(metadata, name), torch.Tensor):
                    setattr(metadata, name, upload.add(tensor))
            parts = [(x, x.prepare(share)) for x, share in shares]
        return PreparedBatch(metadata, parts, self.store, upload)

    def for_key_ranges(self) -> ByPhase:
        return (
            self._fallback("key_ranges", self.without_key_ranges) if self.without_key_ranges else self.chosen
        )

    @functools.cached_property
    def without_cache(self) -> ByPhase:
        """The backends for calls without a cache. One that serves only those is probed at the first."""
        phases = [phase for phase in PHASES if getattr(self._selection, phase)._without_cache]
        if not phases:
            return self.chosen
        selection, loaded = resolve_without_cache(self._selection, self.device)
        return self.chosen | {phase: loaded[getattr(selection, phase).backend] for phase in phases}

    def for_device_batch(self, phase: str) -> Backend[Any]:
        """The backend that serves a whole `Batch.on_device`.

        On a GPU, a backend that lacks the feature gives way unless it was named. Otherwise, installing a
        library of high priority would end graph capture.
        """
        is_named = getattr(self._selection, phase).source not in ("priority", "tuning")
        if self.chosen[phase] in self.on_device or is_named or self.device.type == "cpu":
            return self.chosen[phase]
        with contextlib.suppress(SelectionError):
            return self._fallback("on_device", [phase])[phase]
        return self._fallbacks.setdefault(("on_device", phase), self.chosen)[phase]

    def _fallback(self, feature: str, phases: list[str]) -> ByPhase:
        """The fallback is selected at the first batch that needs it, since most programs never have one."""
        key = (feature, *phases)
        if feature in self._refusals:
            raise SelectionError(self._refusals[feature])
        if key not in self._fallbacks:
            try:
                selection, loaded = resolve_fallback(self._selection, self.device, feature)
            except SelectionError as error:  # Asking again might cost a probe in every call.
                self._refusals[feature] = str(error)
                raise
            names = {phase: getattr(selection, phase).backend for phase in phases}
            lacking = " and ".join(dict.fromkeys(repr(self.names[phase]) for phase in phases))
            uses = " and ".join(f"{name} for {phase}" for phase, name in names.items())
            warn_fallback(f"backend {lacking} does not support {feature}. Such batches use {uses} instead.")
            self._fallbacks[key] = self.chosen | {phase: loaded[name] for phase, name in names.items()}
            self.on_device += [
                loaded[names[x]] for x in _phases_where(selection, "on_device", True) if x in names
            ]
        return self._fallbacks[key]


def _room_for(metadata: AnyMetadata) -> int:
    """The bytes that a plan takes on the device, with room for what backends derive from it."""
    room, plan = (1 << 16) + 8 * sum(x.nbytes for x in metadata.tensors()), metadata.plan
    if isinstance(plan, Plan):  # A backend may gather the keys of a prefill, by an int64 location for each.
        room += 8 * int(plan.kv_lens.numpy()[plan.query_lens.numpy() > 1].sum())
    return room


def _phases_where(selection: Selection, feature: str, declared: bool) -> list[str]:
    """The phases whose backend does, or does not, declare the feature.

    A backend that is not in the registry is one under test. It counts as neither, and so gets every batch.
    """
    entries = {x: registry.find(getattr(selection, x).backend, selection._spec.family) for x in PHASES}
    return [x for x, entry in entries.items() if entry and (feature in entry.limits.features) == declared]
