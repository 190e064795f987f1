"""Picks each phase's backend from the catalog. It knows no backend by name."""

import logging
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from attnmux.backends import registry
from attnmux.backends.limits import facts_of, unmet, wrong_device
from attnmux.backends.registry import Entry
from attnmux.errors import InputError, SelectionError, warn_caller, warn_fallback
from attnmux.hardware import Platform, local_platform, named_platform
from attnmux.options import nearest
from attnmux.selection import plugins
from attnmux.selection.cache_layout import CacheLayout
from attnmux.selection.loading import is_not_installed, switched_off, unavailable
from attnmux.selection.probe import Prober
from attnmux.selection.report import OTHER_FAMILY, Choice, Selection
from attnmux.selection.request import Named, Options, Request, read_request
from attnmux.selection.tuning import Setup, Tuning
from attnmux.specs import DenseSpec, Spec

if TYPE_CHECKING:
    import torch

    from attnmux.backends.protocol import Backend

_logger = logging.getLogger("attnmux")
# Decode chooses first: it reads the whole cache for each token, so the layout matters most to it.
_ORDER = ("decode", "prefill")


def select(
    spec: Spec,
    device: "str | torch.device" = "cpu",
    *,
    backend: str | None = None,
    layout: str | None = None,
    page_size: int | str | None = None,
    strict: bool | None = None,
    validate: bool | None = None,
    platform: str | None = None,
) -> Selection:
    """What `build` would choose. With `platform`, for absent hardware, from declared limits alone."""
    hardware = local_platform(device) if platform is None else named_platform(platform)
    return resolve(spec, hardware, Options(backend, layout, page_size, strict, validate))[0]


def resolve(
    spec: Spec, platform: Platform, options: Options, warn: Callable[[str], None] = warn_fallback
) -> "tuple[Selection, dict[str, Backend[Any]]]":
    """The selection, and the backends that were loaded for it by name."""
    if not isinstance(spec, Spec):
        raise InputError(
            f"spec must be an attnmux.DenseSpec or another of its specs; got {type(spec).__name__}"
        )
    resolver = _Resolver(spec, platform, read_request(spec.family, options))
    selection = resolver.run(warn)
    _logger.info("%s", selection._summary())
    return selection, resolver.proving.loaded


def resolve_fallback(
    selection: Selection, device: "torch.device", feature: str
) -> "tuple[Selection, dict[str, Backend[Any]]]":
    """As `resolve`, on the same cache, for the batches that need a feature which a chosen backend lacks."""
    spec = selection._spec
    for choice in (selection.prefill, selection.decode):
        entry = registry.find(choice.backend, spec.family)
        lacks_it = entry is not None and feature not in entry.limits.features
        if lacks_it and selection._strict and choice.source not in ("priority", "tuning"):
            raise SelectionError(f"backend {choice.backend} does not support {feature}")
    layout, size, validate = selection.layout, selection.page_size, selection._validate
    resolver = _Resolver(
        spec, local_platform(device), Request({}, layout, None, size, False, validate, False, False, feature)
    )
    return resolver.run(warn_fallback), resolver.proving.loaded


def check_options(options: Options, warn: Callable[[str], None]) -> None:
    """Before any spec is known: refuses invalid options, and reports unknown names as `resolve` will."""
    any_spec = DenseSpec(heads=1, head_dim=1)
    resolver = _Resolver(any_spec, named_platform("cpu"), read_request(any_spec.family, options))
    if not all(registry.named(named.name) for named in resolver.request.named.values()):
        resolver.run(warn)


class _Resolver:
    def __init__(self, spec: Spec, platform: Platform, request: Request) -> None:
        self.spec, self.platform, self.request = spec, platform, request
        self.broken_plugins = plugins.broken()
        self.entries = registry.entries(spec.family)
        self.ranked = {phase: self._ranked(phase) for phase in _ORDER}
        self.proving = Prober(spec, platform.device, request.validate)
        self.tuning = None if platform.device is None else Tuning.stored_for(spec, platform.device)

    def _ranked(self, phase: str) -> list[Entry]:
        facts = facts_of(self.spec, self.platform.device_type, phase, self.platform.gpu)
        return sorted(self.entries, key=lambda entry: -entry.priority_for(facts))

    def run(self, warn: Callable[[str], None]) -> Selection:
        # A probe needs the layout and page size, which both phases decide. So a failure starts all over.
        while not self._attempt():
            pass
        for warning in [*self._fallbacks(), *self.overruled]:
            warn(warning)
        for name, reason in self.proving.out_of_reach.items():
            if name in self.proving.loaded and self.platform.device_type != "meta":
                warn_caller(f"backend {name!r} serves without a probe: {reason}", UserWarning)
        prefill, decode = map(self._choice, ("prefill", "decode"))
        sources, options = self.storage_sources, (self.request.strict, self.request.validate)
        return Selection(prefill, decode, *self.setup[1:], self.spec, self.platform.name, *sources, *options)

    def _attempt(self) -> bool:
        self._choose()
        # Tuning starts from what would serve without it, so that has to be proved first.
        if not self.proving.probes(self.setup):
            return False
        self._follow_tuning()
        return self.proving.probes(self.setup) and self.proving.loads(self.setup)

    def _choose(self) -> None:
        """By names, limits and priorities, without the backends that have failed so far."""
        self.storage = CacheLayout(self.request.layout, "argument", self.request.page_size)
        self.chosen: dict[str, Entry] = {}
        self.rejected: dict[str, dict[str, list[str]]] = {phase: {} for phase in _ORDER}
        # Named backends come first, because a layout that they require wins over the variable's.
        self.refused = {
            phase: named
            for phase in _ORDER
            if (named := self.request.named.get(phase)) and not self._try_named(phase, named)
        }
        if self.refused and self.request.strict:
            raise SelectionError("; ".join(self._refusal(*item) for item in self._by_request().items()))
        self.named = {phase: self.request.named[phase] for phase in self.chosen}
        self.overruled = self._apply_variable_layout()
        for phase in _ORDER:
            if phase not in self.chosen and not any(self._try(phase, entry) for entry in self.ranked[phase]):
                raise SelectionError(self._nothing_serves(phase))
        layout, layout_source = self.storage.settle_layout()
        page_size, page_size_source = self.storage.settle_page_size()
        self.setup = Setup({phase: self.chosen[phase] for phase in _ORDER}, layout, page_size)
        self.storage_sources = layout_source, page_size_source

    def _try_named(self, phase: str, named: Named) -> bool:
        entry = registry.find(named.name, self.spec.family)
        if entry is None:
            reason = plugins.failure_of(named.name) or "no backend has this name"
            self.rejected[phase][named.name.lower()] = [reason]
        return entry is not None and self._try(phase, entry)

    def _try(self, phase: str, entry: Entry) -> bool:
        reasons = self._reasons(phase, entry, self.storage)
        if reasons:
            self.rejected[phase][entry.name] = reasons
        else:
            self.chosen[phase], self.storage = entry, self.storage.including(entry)
        return not reasons

    def _reasons(self, phase: str, entry: Entry, storage: CacheLayout) -> list[str]:
        platform, feature = self.platform, self.request.feature
        if self.spec.family not in entry.families:
            return [
                *wrong_device(entry.limits, platform.device_type),
                f"{OTHER_FAMILY}{self.spec.family} family",
            ]
        if failure := self.proving.failures.get((entry.name, phase)):
            return [failure]
        reasons = unmet(entry.limits, self.spec, platform.device_type, phase, platform.gpu)
        if feature is not None and feature not in entry.limits.features:
            reasons.append(f"does not support {feature}")
        # Only a backend that could serve is looked for on the disk.
        if not reasons and (absent := switched_off(entry) if platform.device is None else unavailable(entry)):
            return [absent]
        return reasons + storage.conflicts(entry)

    def _apply_variable_layout(self) -> list[str]:
        wanted, storage = self.request.variable_layout, self.storage
        if wanted is None or wanted == storage.layout:
            return []
        if storage.layout is None:
            self.storage = replace(storage, layout=wanted, layout_source="ATTNMUX_KV_LAYOUT")
            return []
        return [
            f"ATTNMUX_KV_LAYOUT={wanted} is overruled: "
            f"the layout is {storage.layout} by {storage.layout_source}"
        ]

    def _follow_tuning(self) -> None:
        if (tuning := self.tuning) is None:
            return
        candidates = {
            phase: [self.chosen[phase]]
            if phase in self.named
            else [entry for entry in self.entries if not self._reasons(phase, entry, CacheLayout())]
            for phase in _ORDER
        }
        layouts = tuning.layouts if self.request.tunable_layout else []
        sizes = tuning.page_sizes if self.request.tunable_page_size else []
        usual = self.setup
        found = tuning.fastest(usual, candidates, layouts or [usual.layout], sizes or [usual.page_size])
        if found is not None:
            layout_source, page_size_source = self.storage_sources
            self.storage_sources = (
                "tuning" if layouts else layout_source,
                "tuning" if sizes else page_size_source,
            )
            self.setup = found

    def _seconds(self, phase: str, entry: Entry) -> float | None:
        """Where measurements decide the phase."""
        if self.tuning is None or phase in self.named:
            return None
        return self.tuning.seconds(phase, entry.name, self.setup.layout, self.setup.page_size)

    def _choice(self, phase: str) -> Choice:
        winner, named = self.setup.backends[phase], self.named.get(phase)
        best = self._seconds(phase, winner)
        source = named.source if named else "tuning" if best else "priority"
        outranked = f"{source} names {winner.name}" if named else f"lower priority than {winner.name}"
        rejected, storage = dict(self.rejected[phase]), self.storage
        if best:  # The reasons that counted before tuning may have been about another cache.
            rejected = {name: why for name, why in rejected.items() if not registry.named(name)}
            layout_source, page_size_source = self.storage_sources
            storage = CacheLayout(self.setup.layout, layout_source, self.setup.page_size, page_size_source)
        for entry in self.ranked[phase]:
            if best and (seconds := self._seconds(phase, entry)):
                outranked = f"measured {seconds * 1e3:.3g} ms against {winner.name}'s {best * 1e3:.3g} ms"
            elif best:
                outranked = "not timed by `attnmux tune`"
            if entry.name != winner.name and entry.name not in rejected:
                rejected[entry.name] = self._reasons(phase, entry, storage) or [outranked]
        # In one order for both phases, which the report then shows as one if they agree.
        rejected |= {entry.name: rejected.pop(entry.name) for entry in self.entries if entry.name in rejected}
        rejected |= {name: [failure] for name, failure in self.broken_plugins.items()}
        loaded = self.proving.loaded.get(winner.name)
        reasons = tuple((name, tuple(why)) for name, why in rejected.items())
        detail = "" if loaded is None else loaded.detail
        return Choice(winner.name, source, detail, reasons, self.proving.note_for(winner))

    def _by_request(self) -> dict[Named, list[str]]:
        refused = self.refused
        return {named: [phase for phase in refused if refused[phase] == named] for named in refused.values()}

    def _refusal(self, named: Named, phases: list[str]) -> str:
        entry = registry.find(named.name, self.spec.family)
        request = f"backend {named.name!r} (by {named.source})"
        valid = [
            other.name
            for other in self.entries
            if entry is None or other.name != entry.name
            if not any(self._reasons(phase, other, self.storage) for phase in phases)
        ]
        hint = f"; the nearest valid name is {nearest(named.name, valid)!r}" if valid else ""
        if entry is None:
            failure = plugins.failure_of(named.name)
            return f"{request} is {f'unusable: {failure}' if failure else 'unknown'}{hint}"
        reasons = dict.fromkeys(reason for phase in phases for reason in self.rejected[phase][entry.name])
        if is_not_installed(entry, next(iter(reasons))):
            hint = f" ({entry.install}){hint}"
        if entry.interpreter and self.platform.device_type == "cpu" and wrong_device(entry.limits, "cpu"):
            hint = f"; {entry.interpreter}=1 would interpret it{hint}"
        return f"{request} cannot serve {self.spec}: {'; '.join(reasons)}{hint}"

    def _fallbacks(self) -> list[str]:
        """One message for each name that was refused, and for each better backend that is broken."""
        messages = [
            f"{self._refusal(named, phases)}. {self._instead(named.name, phases)}"
            for named, phases in self._by_request().items()
        ]
        told = {entry.name for named in self.refused.values() for entry in registry.named(named.name)}
        failures = self.proving.failures
        for entry in self.entries:
            causes = {
                x: failures[entry.name, x]
                for x in _ORDER
                if (entry.name, x) in failures and x not in self.named
            }
            text = "; ".join(dict.fromkeys(causes.values()))
            if causes and entry.name not in told and not is_not_installed(entry, text):
                messages.append(f"backend {entry.name!r} {text}. {self._instead(entry.name, list(causes))}")
        return messages

    def _instead(self, name: str, phases: list[str]) -> str:
        uses = (f"{self.setup.backends[phase].name} for {phase}" for phase in reversed(phases))
        is_old = any(entry.name in self.proving.remembered for entry in registry.named(name))
        hint = " This verdict is a remembered one; `attnmux cache clear` forgets it." if is_old else ""
        return f"Using {' and '.join(uses)} instead.{hint}"

    def _nothing_serves(self, phase: str) -> str:
        lines = [f"  {name}: {'; '.join(reasons)}" for name, reasons in self.rejected[phase].items()]
        return "\n".join([f"no backend can serve {self.spec} on {self.platform.name} ({phase}):", *lines])
