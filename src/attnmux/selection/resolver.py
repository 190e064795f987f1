"""Picks each phase's backend from the catalog. It knows no backend by name."""

import importlib
import logging
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from attnmux.backends import catalog
from attnmux.backends.catalog import Entry
from attnmux.backends.limits import unmet
from attnmux.errors import FallbackWarning, InputError, SelectionError, warn_fallback
from attnmux.options import nearest
from attnmux.platform import Platform, local_platform, named_platform
from attnmux.selection.report import Choice, Selection
from attnmux.selection.request import Named, Request, read_request
from attnmux.selection.storage import Storage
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
    platform: str | None = None,
) -> Selection:
    """What `build` would choose. With `platform`, for absent hardware, from declared limits alone."""
    hardware = local_platform(device) if platform is None else named_platform(platform)
    return resolve(spec, hardware, backend, layout, page_size, strict)[0]


def resolve(
    spec: Spec,
    platform: Platform,
    backend: str | None,
    layout: str | None,
    page_size: int | str | None,
    strict: bool | None,
    warn: Callable[[str], None] = warn_fallback,
) -> "tuple[Selection, dict[str, Backend[Any]]]":
    """The selection, and the backends that were loaded for it by name."""
    if not isinstance(spec, Spec):
        raise InputError(
            f"spec must be an attnmux.DenseSpec or another of its specs; got {type(spec).__name__}"
        )
    resolver = _Resolver(spec, platform, read_request(spec.family, backend, layout, page_size, strict))
    selection = resolver.run(warn)
    _logger.info("%s", selection._summary())
    return selection, resolver.loaded


def check_options(
    backend: str | None,
    layout: str | None,
    page_size: int | str | None,
    strict: bool | None,
    warn: Callable[[str], None],
) -> None:
    """Before any spec is known: refuses invalid options, and reports unknown names as `resolve` will."""
    any_spec = DenseSpec(heads=1, head_dim=1)
    request = read_request(any_spec.family, backend, layout, page_size, strict)
    if any(catalog.find(named.name, any_spec.family) is None for named in request.named.values()):
        _Resolver(any_spec, named_platform("cpu"), request).run(warn)


class _Resolver:
    def __init__(self, spec: Spec, platform: Platform, request: Request) -> None:
        self.spec, self.platform, self.request = spec, platform, request
        self.entries = catalog.entries(spec.family)
        self.storage = Storage(request.layout, "argument", request.page_size)
        self.chosen: dict[str, Entry] = {}
        self.rejected: dict[str, dict[str, list[str]]] = {phase: {} for phase in _ORDER}
        self.loaded: dict[str, Backend[Any]] = {}
        self.load_failures: dict[str, str] = {}

    def run(self, warn: Callable[[str], None]) -> Selection:
        # Named backends come first, because a layout that they require wins over the variable's.
        refused = {}
        for phase in _ORDER:
            if (named := self.request.named.get(phase)) and not self._try_named(phase, named):
                refused[phase] = named
        if refused and self.request.strict:
            raise SelectionError("; ".join(self._refusal(*item) for item in _by_request(refused).items()))
        overruled = self._apply_variable_layout()
        for phase in _ORDER:
            if phase not in self.chosen and not any(self._try(phase, entry) for entry in self.entries):
                raise SelectionError(self._nothing_serves(phase))
        for warning in [*self._fallbacks(refused), *overruled]:
            warn(warning)

        layout, layout_source = self.storage.settle_layout()
        page_size, page_size_source = self.storage.settle_page_size()
        prefill, decode = (self._choice(phase, phase in refused) for phase in ("prefill", "decode"))
        return Selection(
            prefill, decode, layout, page_size, self.spec, self.platform.name, layout_source, page_size_source
        )

    def _try_named(self, phase: str, named: Named) -> bool:
        entry = catalog.find(named.name, self.spec.family)
        if entry is None:
            self.rejected[phase][named.name.lower()] = ["no backend has this name"]
        return entry is not None and self._try(phase, entry)

    def _try(self, phase: str, entry: Entry) -> bool:
        reasons = self._declared_reasons(phase, entry) or self._load(entry)
        if reasons:
            self.rejected[phase][entry.name] = reasons
        else:
            self.chosen[phase], self.storage = entry, self.storage.including(entry)
        return not reasons

    def _declared_reasons(self, phase: str, entry: Entry) -> list[str]:
        if self.spec.family not in entry.families:
            return [f"does not serve the {self.spec.family} family"]
        reasons = unmet(entry.limits, self.spec, self.platform.device_type, phase)
        return reasons + self.storage.conflicts(entry)

    def _load(self, entry: Entry) -> list[str]:
        device = self.platform.device
        if device is not None and entry.name not in self.loaded and entry.name not in self.load_failures:
            from attnmux.backends.protocol import Backend

            module, _, name = entry.target.partition(":")
            try:
                backend = getattr(importlib.import_module(module), name)(self.spec, device)
                if not isinstance(backend, Backend):
                    raise TypeError(f"{entry.target} is not a subclass of attnmux.Backend")
                self.loaded[entry.name] = backend
            except (InputError, FallbackWarning):  # The user's own setting, or warning made an error.
                raise
            except (Exception, SystemExit) as error:
                self.load_failures[entry.name] = f"failed to load: {type(error).__name__}: {error}"
        return [self.load_failures[entry.name]] if entry.name in self.load_failures else []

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

    def _choice(self, phase: str, refused: bool) -> Choice:
        winner, rejected = self.chosen[phase], dict(self.rejected[phase])
        named = None if refused else self.request.named.get(phase)
        outranked = f"{named.source} names {winner.name}" if named else f"lower priority than {winner.name}"
        for entry in self.entries:
            if entry is not winner and entry.name not in rejected:
                rejected[entry.name] = self._declared_reasons(phase, entry) or [outranked]
        detail = self.loaded[winner.name].detail if winner.name in self.loaded else ""
        reasons = tuple((name, tuple(why)) for name, why in rejected.items())
        return Choice(winner.name, named.source if named else "priority", detail, reasons)

    def _refusal(self, named: Named, phases: list[str]) -> str:
        entry = catalog.find(named.name, self.spec.family)
        request = f"backend {named.name!r} (by {named.source})"
        valid = [
            other.name
            for other in self.entries
            if other is not entry
            and other.name not in self.load_failures
            and not any(self._declared_reasons(phase, other) for phase in phases)
        ]
        hint = f"; the nearest valid name is {nearest(named.name, valid)!r}" if valid else ""
        if entry is None:
            return f"{request} is unknown{hint}"
        reasons = dict.fromkeys(reason for phase in phases for reason in self.rejected[phase][entry.name])
        return f"{request} cannot serve {self.spec}: {'; '.join(reasons)}{hint}"

    def _fallbacks(self, refused: dict[str, Named]) -> list[str]:
        """One message for each name that was refused, and for each better backend that is broken."""
        messages = [
            f"{self._refusal(named, phases)}. {self._instead(phases)}"
            for named, phases in _by_request(refused).items()
        ]
        told = {
            entry.name for named in refused.values() if (entry := catalog.find(named.name, self.spec.family))
        }
        for name, failure in self.load_failures.items():
            if name not in told:
                phases = [phase for phase in _ORDER if failure in self.rejected[phase].get(name, [])]
                messages.append(f"backend {name!r} {failure}. {self._instead(phases)}")
        return messages

    def _instead(self, phases: list[str]) -> str:
        uses = (f"{self.chosen[phase].name} for {phase}" for phase in reversed(phases))
        return f"Using {' and '.join(uses)} instead."

    def _nothing_serves(self, phase: str) -> str:
        lines = [f"  {name}: {'; '.join(reasons)}" for name, reasons in self.rejected[phase].items()]
        return "\n".join([f"no backend can serve {self.spec} on {self.platform.name} ({phase}):", *lines])


def _by_request(refused: dict[str, Named]) -> dict[Named, list[str]]:
    return {named: [phase for phase in refused if refused[phase] == named] for named in refused.values()}
