"""Which backend serves which sequences of a batch, and which one stores the new tokens."""

import contextlib
import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from attnmux.backends import registry
from attnmux.backends.cascade import Cascade
from attnmux.backends.limits import PHASES, Entry
from attnmux.backends.protocol import Backend, store_rows_skipping, store_skipping
from attnmux.batch import DeviceTensors
from attnmux.cache.pool import Store
from attnmux.errors import SelectionError, warn_fallback
from attnmux.plan import Plan, SparsePlan
from attnmux.plan.metadata import AnyMetadata
from attnmux.plan.sharing import with_shared_keys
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
        sharing: Those that declare "shared_keys".
        without_key_ranges: The phases whose backend does not declare "key_ranges".
        store: The decode backend's write, for checked locations.
    """

    def __init__(self, selection: Selection, device: torch.device, loaded: dict[str, Backend[Any]]) -> None:
        self._selection, self.device = selection, device
        self.names = {phase: getattr(selection, phase).backend for phase in PHASES}
        self.chosen = {phase: loaded[name] for phase, name in self.names.items()}
        self.on_device: list[Backend[Any]] = []
        self.sharing: list[Backend[Any]] = []
        self._entries: dict[Backend[Any], Entry] = {}
        for phase, backend in self.chosen.items():
            self._note(backend, self.names[phase])
        self.without_key_ranges = self._phases_lacking(["key_ranges"])
        self._fallbacks: dict[tuple[str, ...], ByPhase] = {}
        self._refusals: dict[tuple[str, ...], str] = {}
        self._warned_unshared = False
        self._write = "write_rows" if isinstance(selection._spec, LatentSpec) else "write"
        self.store: Store = getattr(self.chosen["decode"], self._write)

    def _note(self, backend: Backend[Any], name: str) -> None:
        if (entry := registry.find(name, self._selection._spec.family)) is not None:
            self._entries[backend] = entry
            self.on_device += [backend] if "on_device" in entry.limits.features else []
            self.sharing += [backend] if "shared_keys" in entry.limits.features else []

    def _lacks(self, backend: Backend[Any], feature: str) -> bool:
        """A backend that is not in the registry is one under test. It lacks nothing, and gets every batch."""
        return backend in self._entries and feature not in self._entries[backend].limits.features

    def _phases_lacking(self, features: Sequence[str]) -> list[str]:
        return [x for x in PHASES if any(self._lacks(self.chosen[x], feature) for feature in features)]

    def decode_len(self, backend: Backend[Any]) -> int:
        """The most queries of a sequence in the decode phase, if this backend serves that."""
        wanted = self._selection._max_decode_len
        return (
            min(wanted, self._entries[backend].limits.max_decode_len) if backend in self._entries else wanted
        )

    def unchecked_store(self) -> Store:
        """A write that skips locations outside the cache. The methods that Backend gives do not."""
        for backend in reversed(self.on_device):
            if getattr(type(backend), self._write) is not getattr(Backend, self._write):
                return getattr(backend, self._write)  # type: ignore[no-any-return]
        return store_skipping if self._write == "write" else store_rows_skipping

    def prepare(self, metadata: AnyMetadata, backends: ByPhase) -> PreparedBatch:
        """Divide a plan on the host between the phases' backends."""
        plan = metadata.plan
        query_lens = (plan.either if isinstance(plan, SparsePlan) else plan).query_lens.numpy()
        by_phase = {"prefill": plan} if len(query_lens) else {}
        if (
            backends["prefill"] is not backends["decode"]
            and (is_decode := query_lens <= self.decode_len(backends["decode"])).any()
        ):
            by_phase = {"decode": plan}
            if not is_decode.all():
                by_phase = {"prefill": plan._only(~is_decode), "decode": plan._only(is_decode)}
        shares = [(backends[phase], share) for phase, share in by_phase.items()]
        if self._selection._share_prefixes:
            shares = [
                x for phase, share in by_phase.items() for x in self._sharing(phase, backends[phase], share)
            ]
        if self.device.type == "cpu":
            return PreparedBatch(metadata, [(x, x.prepare(share)) for x, share in shares], self.store)
        with Upload(self.device, _room_for(metadata)) as upload:
            for name in ("locations", "stored_rows", "is_padding"):
                if isinstance(tensor := getattr(metadata, name), torch.Tensor):
                    setattr(metadata, name, upload.add(tensor))
            parts = [(x, x.prepare(share)) for x, share in shares]
        return PreparedBatch(metadata, parts, self.store, upload)

    def _sharing(self, phase: str, backend: Backend[Any], plan: Any) -> list[tuple[Backend[Any], Any]]:
        """Serve one phase's sequences so that the pages which several of them hold are read once."""
        if (shared := with_shared_keys(plan)).shared_keys is None:
            return [(backend, plan)]
        if backend in self.sharing:
            return [(backend, shared)]
        if getattr(self._selection._spec, "bias", False):
            self.warn_unshared(backend, "cannot join the queries of sequences that each have a bias")
            return [(backend, plan)]
        needs = ("key_ranges",) if plan.tree is None else ("key_ranges", "trees")
        inner = self.serving(needs)[phase] if self._lacks(backend, "key_ranges") else backend
        is_alone = ~np.isin(np.arange(len(plan.kv_lens)), shared.shared_keys.numpy()[:, 0])
        return [(Cascade(inner), shared), *([(backend, plan._only(is_alone))] if is_alone.any() else [])]

    def warn_unshared(self, backend: Backend[Any], reason: str) -> None:
        if self._selection._share_prefixes and not self._warned_unshared and backend in self._entries:
            self._warned_unshared = True
            warn_fallback(
                f"share_prefixes saves nothing here: backend {self._entries[backend].name!r} {reason}. "
                "Each sequence reads all of its keys, to the same result."
            )

    def serving(self, features: tuple[str, ...]) -> ByPhase:
        """The backends for a batch that needs these features."""
        phases = self._phases_lacking(features) if features else []
        return self._fallback(features, phases) if phases else self.chosen

    @functools.cached_property
    def without_cache(self) -> ByPhase:
        """The backends for calls without a cache. One that serves only those is probed at the first."""
        phases = [phase for phase in PHASES if getattr(self._selection, phase)._without_cache]
        if not phases:
            return self.chosen
        selection, loaded = resolve_without_cache(self._selection, self.device)
        return self.chosen | {phase: loaded[getattr(selection, phase).backend] for phase in phases}

    def for_device_batch(self, given: DeviceTensors) -> tuple[str, Backend[Any]]:
        """The phase of a whole `Batch.on_device`, and the backend that serves it."""
        max_query_len, features = given.max_query_len, self._features_of(given)
        if max_query_len <= self.decode_len(self.chosen["decode"]):
            backend = self._on_device("decode", features)
            if max_query_len <= self.decode_len(backend):  # A fallback may take fewer queries.
                return "decode", backend
        return "prefill", self._on_device("prefill", features)

    def _features_of(self, given: DeviceTensors) -> tuple[str, ...]:
        """What the batch may come to need, whatever values its tensors are given."""
        trees = () if given.parents is None else ("trees",)
        if self._selection._spec.family != "linear":
            return trees
        return () if given.snapshots is None else (*trees, "checkpoints")  # A tree needs snapshots here.

    def _on_device(self, phase: str, features: tuple[str, ...]) -> Backend[Any]:
        """On a GPU, a backend that lacks "on_device" gives way unless it was named.

        Otherwise, installing a library of high priority would end graph capture.
        """
        chosen = self.chosen[phase]
        lacks_any = any(self._lacks(chosen, feature) for feature in features)
        is_named = getattr(self._selection, phase).source not in ("priority", "tuning")
        if self.device.type != "cpu" and (lacks_any or not (chosen in self.on_device or is_named)):
            with contextlib.suppress(SelectionError):
                return self._fallback(("on_device", *features), [phase])[phase]
        return self._fallback(features, [phase])[phase] if lacks_any else chosen

    def _fallback(self, features: tuple[str, ...], phases: list[str]) -> ByPhase:
        """The fallback is selected at the first batch that needs it, since most programs never have one."""
        key = (*features, *phases)
        if features in self._refusals:
            raise SelectionError(self._refusals[features])
        if key not in self._fallbacks:
            try:
                selection, loaded = resolve_fallback(self._selection, self.device, features)
            except SelectionError as error:  # Asking again might cost a probe in every call.
                self._refusals[features] = str(error)
                raise
            names = {phase: getattr(selection, phase).backend for phase in phases}
            lacking = " and ".join(dict.fromkeys(repr(self.names[phase]) for phase in phases))
            lacked = [x for x in features if any(self._lacks(self.chosen[phase], x) for phase in phases)]
            uses = " and ".join(f"{name} for {phase}" for phase, name in names.items())
            warn_fallback(
                f"backend {lacking} does not support {' or '.join(lacked or features)}. "
                f"Such batches use {uses} instead."
            )
            self._fallbacks[key] = self.chosen | {phase: loaded[name] for phase, name in names.items()}
            for name in names.values():
                self._note(loaded[name], name)
        return self._fallbacks[key]


def _room_for(metadata: AnyMetadata) -> int:
    """The bytes that a plan takes on the device, with room for what backends derive from it."""
    room, plan = (1 << 16) + 8 * sum(x.nbytes for x in metadata.tensors()), metadata.plan
    if isinstance(plan, Plan):  # A backend may gather the keys of a prefill, by an int64 location for each.
        room += 8 * int(plan.kv_lens.numpy()[plan.query_lens.numpy() > 1].sum())
    return room
