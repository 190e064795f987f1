"""Choosing each phase's backend from the registry. No backend is known here by name."""

import itertools
import logging
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from attnmux.backends import registry
from attnmux.backends.limits import OTHER_DEVICE, PHASES, facts_of, unmet, wrong_device
from attnmux.backends.registry import Entry
from attnmux.errors import InputError, SelectionError, warn_caller, warn_fallback
from attnmux.hardware import Platform, local_platform, named_platform
from attnmux.options import fold, suggestion
from attnmux.selection import plugins
from attnmux.selection.autotuning import Autotuning, autotuning_for
from attnmux.selection.cache_layout import CacheLayout
from attnmux.selection.loading import is_not_installed, switched_off, unavailable
from attnmux.selection.names import Named, Wishes
from attnmux.selection.probe import Prober
from attnmux.selection.probe_runner import UNREACHABLE
from attnmux.selection.report import OTHER_FAMILY, Choice, Selection
from attnmux.selection.request import Options, Request, read_request
from attnmux.selection.tuning import Setup, Tuning
from attnmux.specs import SPECS, DenseSpec, Spec

if TYPE_CHECKING:
    import torch

    from attnmux.backends.protocol import Backend

Resolved = tuple[Selection, "dict[str, Backend[Any]]"]
"""A selection, and the backends that were loaded for it, by name."""
_logger = logging.getLogger("attnmux")
# Decode chooses first: it reads the whole cache for each token, so the layout matters most to it.
_PHASE_ORDER = ("decode", "prefill")
_OUTRANKED = "lower priority than "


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
    """Say which backends, layout and page size `build` would choose, without making the attention.

    Each phase (prefill and decode) gets the backend that is named for it. If none is, it gets the one that
    `attnmux tune` timed as fastest, or without timings the one of highest priority that can serve the spec.
    On a class of CPU that attnmux has not been measured on, the first call times the candidates itself.
    As in `build`, the chosen backends are loaded, and any but `cpu`, `sdpa` and `reference` is first probed:
    a child process tests it against the reference on random batches, which takes some seconds, once.

    Args:
        spec: What the attention computes, such as a `DenseSpec`.
        device: The torch device that it would run on.
        backend: A backend's name, "auto", a list such as "fa3>triton" for the first that can serve, or an
            exclusion such as "-fa3". Each may have a phase or a family as its scope, as in
            "prefill=sdpa,decode=cpu". Where it names nothing, ATTNMUX_BACKEND applies.
        layout: "NHD" or "HND". With None, ATTNMUX_KV_LAYOUT or else the backends decide. "auto" is like None,
            but also lets the timings of `attnmux tune` decide.
        page_size: The number of tokens in a page. With None the backends decide, and with "auto" the timings
            of `attnmux tune` may.
        strict: Whether it is an error, and not a warning, that a named backend cannot serve. The default is
            ATTNMUX_STRICT, or else False.
        validate: True probes every chosen backend afresh, and False probes none. The default is
            ATTNMUX_VALIDATE, or else to probe as described above unless a verdict is remembered.
        platform: Hardware to answer for in place of `device`, which need not be present: "a100", "l4",
            "h100", "h200", "b200", "mi300x" or "cpu". The answer then comes from declared limits alone, as if
            every library were installed. No backend is probed or loaded, and torch is not imported.

    Returns:
        A `Selection`. Printing it shows the choice, and the reasons against every other backend.

    Raises:
        InputError: The spec, the device, an option or an environment variable is invalid.
        SelectionError: No backend can serve the spec, or `strict` is set and a named one cannot.

    Warns:
        FallbackWarning: A named backend cannot serve, a backend failed its probe or failed to load, or
            ATTNMUX_KV_LAYOUT was overruled.
        UserWarning: A backend serves without its probe, because no child process can run it.

    Example:
        >>> spec = attnmux.DenseSpec(heads=32, kv_heads=8, head_dim=128, dtype="bfloat16")
        >>> attnmux.select(spec, platform="h100").decode.backend
        'fa3'
    """
    hardware = local_platform(device) if platform is None else named_platform(platform)
    return resolve(spec, hardware, Options(backend, layout, page_size, strict, validate))[0]


def resolve(
    spec: Spec, platform: Platform, options: Options, warn: Callable[[str], None] = warn_fallback
) -> Resolved:
    """Chooses, probes and loads the backends for a spec. `warn` gets the message of each fallback."""
    if not isinstance(spec, SPECS):
        kind = type(spec).__name__
        raise InputError(f"spec must be an attnmux.DenseSpec or another of its specs; got {kind}")
    selection, loaded = _Resolver(spec, platform, read_request(spec.family, options)).run(warn)
    _logger.info("%s", selection._summary())
    return selection, loaded


def resolve_fallback(selection: Selection, device: "torch.device", features: tuple[str, ...]) -> Resolved:
    """Chooses again, for batches that need features which a chosen backend lacks. The cache stays the same.

    Lists and exclusions still hold. Raises SelectionError if no backend has the features, if one that lacks
    one was named under `strict`, or as `Options.needs_gpu_kernel` says.
    """
    lists = {phase: named for phase, named in selection._wishes.named.items() if len(named.names) > 1}
    for choice in (getattr(selection, phase) for phase in PHASES if phase not in lists):
        entry = registry.find(choice.backend, selection._spec.family)
        lacked = [x for x in features if entry is not None and x not in entry.limits.features]
        if lacked and selection._strict and choice.source not in ("priority", "tuning"):
            raise SelectionError(f"backend {choice.backend} does not support {lacked[0]}")
    wishes = Wishes(lists, selection._wishes.excluded)
    request = Request(wishes, selection.layout, selection.page_size, selection._validate, selection._strict)
    request = request._replace(features=features, needs_gpu_kernel=selection._needs_gpu_kernel)
    request = request._replace(share_prefixes=selection._share_prefixes)
    return _Resolver(selection._spec, local_platform(device), request).run(warn_fallback)


def resolve_without_cache(selection: Selection, device: "torch.device") -> Resolved:
    """Probes and loads the backends that outrank the chosen ones in calls without a cache."""
    choices: dict[str, Choice] = {phase: getattr(selection, phase) for phase in PHASES}
    named = {phase: Named(x._without_cache or x.backend, x.source) for phase, x in choices.items()}
    wishes = Wishes(named, selection._wishes.excluded)
    request = Request(wishes, selection.layout, selection.page_size, selection._validate)
    return _Resolver(selection._spec, local_platform(device), request).run(warn_fallback)


def check_options(options: Options, warn: Callable[[str], None]) -> None:
    """Refuses invalid options and reports unknown names, as `resolve` will, before any spec is known."""
    any_spec = DenseSpec(heads=1, head_dim=1)
    resolver = _Resolver(any_spec, named_platform("cpu"), read_request(any_spec.family, options))
    if not all(registry.named(one.text) for one in resolver.request.wishes.typed):
        resolver.run(warn)


class _Resolver:
    """One run of selection: attempts until one succeeds, and then the explanation.

    An attempt chooses a setup, and then probes and loads its backends. If one fails, the prober notes it, and
    the next attempt starts over without it. A probe cannot come earlier, since it needs the layout and the
    page size, which depend on both phases' backends.

    Each attempt sets these anew:
        chosen: The backend of each phase, before tuning.
        rejected: For each phase, the reasons against each backend that was tried for it, by name.
        cache_layout: What the request and the chosen backends have fixed about the cache.
        named: By phase, the named backends that can serve.
        refused: The names and lists that cannot, and the unknown names, each with the phases concerned.
        setup: The result, after tuning. `layout_source` and `page_size_source` say what decided its cache.
        autotuning, tuning: This CPU's timings if it is unmeasured, and the timings that choose the backends.
        variants: By backend and phase, the variant that autotuning chose.
    """

    def __init__(self, spec: Spec, platform: Platform, request: Request) -> None:
        self.spec, self.platform, self.request = spec, platform, request
        self.broken_plugins = plugins.broken()  # This also adds the other plugins to the registry.
        self.entries = registry.entries(spec.family)
        self.ranked = {phase: self._by_priority(phase) for phase in _PHASE_ORDER}
        self.prober = Prober(spec, platform.device, request.validate, request.share_prefixes)
        self.stored = None if platform.device is None else Tuning.stored_for(spec, platform.device)
        self.variants: dict[str, dict[str, str]] = {}

    def run(self, warn: Callable[[str], None]) -> Resolved:
        while not self._attempt():
            pass
        if self.request.needs_gpu_kernel and self.platform.device_type == "cuda":
            self._refuse_generic_backends()
        for message in self._fallback_warnings():
            warn(message)
        for name, reason in self.prober.unprobed.items():
            if name in self.prober.loaded and self.platform.device_type != "meta":
                warn_caller(f"backend {name!r} serves without a probe: {reason}", UserWarning)
        self.variants = {name: self.autotuning.apply(name, x) for name, x in self.prober.loaded.items()}
        prefill, decode = map(self._explain, PHASES)
        cache = self.setup.layout, self.setup.page_size
        sources = self.layout_source, self.page_size_source
        request = self.request
        options = request.strict, request.validate
        selection = Selection(prefill, decode, *cache, self.spec, self.platform.name, *sources, *options)
        selection = replace(
            selection,
            _needs_gpu_kernel=request.needs_gpu_kernel,
            _max_decode_len=request.max_decode_len,
            _share_prefixes=request.share_prefixes,
            _decode_limits=self.setup.backends["decode"].limits,
            _wishes=request.wishes,
            _autotuned={phase: words for phase in PHASES if (words := self.autotuning.in_words(phase))},
        )
        return selection, self.prober.loaded

    def _attempt(self) -> bool:
        self._choose()
        # Tuning compares with the setup that would serve without it, so that one must pass its probe first.
        if not self.prober.probe(self.setup):
            return False
        self.autotuning = self._autotuning()
        self.tuning = self.stored or self._tuning_from(self.autotuning)
        if self.tuning is not None:
            self._follow_tuning(self.tuning)
        return self.prober.probe(self.setup) and self.prober.load(self.setup)

    def _autotuning(self) -> Autotuning:
        """Timings are needed only where the choice is a built-in backend that is made for the device."""
        is_open = any(entry.trusted and not entry.is_generic for entry in self.setup.backends.values())
        device = self.platform.device
        return autotuning_for(self.spec, device) if is_open and device is not None else Autotuning()

    def _tuning_from(self, autotuning: Autotuning) -> Tuning | None:
        """A plugin that has won by its priority was not timed, and must not lose for that."""
        tuning = autotuning.tuning_for(self.spec)
        unnamed = [(phase, x.name) for phase, x in self.setup.backends.items() if phase not in self.named]
        return tuning if tuning and all(tuning.has_timed(*x) for x in unnamed) else None

    def _refuse_generic_backends(self) -> None:
        """The error says in one line what stands in the way of each backend that is made for this GPU."""
        for phase, chosen in self.setup.backends.items():
            if not chosen.is_generic or phase in self.named:
                continue
            by_reason: dict[str, list[str]] = {}
            for name, reasons in self._explain(phase).rejected.items():
                if not reasons[0].startswith((OTHER_DEVICE, OTHER_FAMILY, _OUTRANKED)):
                    entry = registry.find(name, self.spec.family)
                    reason = (unavailable(entry) if entry else None) or ", ".join(reasons)
                    by_reason.setdefault(reason, []).append(name)
            causes = "; ".join(f"{', '.join(names)}: {reason}" for reason, names in by_reason.items())
            hints = "".join(dict.fromkeys(self._probe_hint(name) for name, _ in self.prober.failures))
            where = f"{phase} on {self.platform.name}"
            message = f"{where} would fall to {chosen.name}, which is slow on a GPU ({causes}).{hints}"
            raise SelectionError(message.removesuffix("."))

    def _by_priority(self, phase: str, **more_facts: str) -> list[Entry]:
        facts = {**facts_of(self.spec, self.platform.device_type, phase, self.platform.gpu), **more_facts}
        return sorted(self.entries, key=lambda entry: -entry.priority_for(facts))

    def _choose(self) -> None:
        """Sets `setup` from names, limits and priorities, without the backends that have failed so far."""
        request = self.request
        self.cache_layout = CacheLayout(request.layout, page_size=request.page_size)
        self.chosen: dict[str, Entry] = {}
        self.rejected: dict[str, dict[str, list[str]]] = {phase: {} for phase in _PHASE_ORDER}
        self.refused: dict[Named, list[str]] = {}
        # Named backends come first, because a layout that they require wins over the variable's.
        for phase in _PHASE_ORDER:
            if (named := request.wishes.named.get(phase)) and not self._try_named(phase, named):
                self.refused.setdefault(named, []).append(phase)
        for one in request.wishes.typed:  # A misspelt name counts even if another one serves.
            if not registry.named(one.text) and not plugins.failure_of(one.text):
                self.refused.setdefault(one, list(_PHASE_ORDER))
        if self.refused and request.strict:
            raise SelectionError("; ".join(map(self._refusal, self.refused)))
        self.named = {phase: request.wishes.named[phase] for phase in self.chosen}
        if self.cache_layout.layout is None and (layout := request.variable_layout):
            self.cache_layout = replace(self.cache_layout, layout=layout, layout_source="ATTNMUX_KV_LAYOUT")

        for phase in _PHASE_ORDER:
            if phase not in self.chosen and not any(self._try(phase, entry) for entry in self.ranked[phase]):
                lines = "".join(f"\n  {name}: {'; '.join(why)}" for name, why in self.rejected[phase].items())
                where = f"{self.platform.name} ({phase})"
                raise SelectionError(f"no backend can serve {self.spec} on {where}:{lines}")
        layout, self.layout_source = self.cache_layout.settle_layout()
        page_size, self.page_size_source = self.cache_layout.settle_page_size()
        self.setup = Setup({phase: self.chosen[phase] for phase in _PHASE_ORDER}, layout, page_size)

    def _try_named(self, phase: str, named: Named) -> bool:
        """Chooses the first of the names that can serve."""
        for name in named.names:
            if not (entries := self._entries_named(name, phase)):
                self.rejected[phase][name.lower()] = [plugins.failure_of(name) or "no backend has this name"]
            if any(self._try(phase, entry) for entry in entries):
                return True
        return False

    def _entries_named(self, name: str, phase: str) -> list[Entry]:
        """The backends that a name stands for, highest priority first."""
        meant = registry.meanings(name)
        found = (registry.find(x.name, self.spec.family) for x in self.ranked[phase] if fold(x.name) in meant)
        return [entry for entry in found if entry is not None]

    def _try(self, phase: str, entry: Entry) -> bool:
        """Chooses the backend for the phase if it can serve, and otherwise notes the reasons."""
        if reasons := self._reasons_against(phase, entry, self.cache_layout):
            self.rejected[phase][entry.name] = reasons
        else:
            self.chosen[phase], self.cache_layout = entry, self.cache_layout.including(entry)
        return not reasons

    def _reasons_against(self, phase: str, entry: Entry, cache_layout: CacheLayout) -> list[str]:
        """Why the backend cannot serve this phase on this cache. The list is empty if it can."""
        platform, family = self.platform, self.spec.family
        if source := self.request.wishes.excluded.get((phase, fold(entry.name))):
            return [f"excluded by {source}"]
        if family not in entry.families:
            return [*wrong_device(entry.limits, platform.device_type), f"{OTHER_FAMILY}{family} family"]
        if failure := self.prober.failures.get((entry.name, phase)):
            return [failure]
        reasons = unmet(entry.limits, self.spec, platform.device_type, phase, platform.gpu)
        reasons += [f"does not support {x}" for x in self.request.features if x not in entry.limits.features]
        # Only a backend that could serve is looked for on the disk.
        if not reasons and (absent := switched_off(entry) if platform.device is None else unavailable(entry)):
            return [absent]
        return reasons + cache_layout.conflicts(entry)

    def _follow_tuning(self, tuning: Tuning) -> None:
        """Replaces `setup` with the fastest that was timed, as far as the request leaves it open."""
        candidates = {
            phase: [self.chosen[phase]]
            if phase in self.named
            else [entry for entry in self.entries if not self._reasons_against(phase, entry, CacheLayout())]
            for phase in _PHASE_ORDER
        }
        layouts = tuning.layouts if self.request.tunable_layout else []
        sizes = tuning.page_sizes if self.request.tunable_page_size else []
        setup = self.setup
        if fastest := tuning.fastest(
            setup, candidates, layouts or [setup.layout], sizes or [setup.page_size]
        ):
            self.setup = fastest
            self.layout_source = "tuning" if layouts else self.layout_source
            self.page_size_source = "tuning" if sizes else self.page_size_source

    def _tuned_seconds(self, phase: str, entry: Entry) -> float | None:
        """The backend's stored time on the final cache, if timings decide this phase."""
        if self.tuning is None or phase in self.named:
            return None
        return self.tuning.seconds(phase, entry.name, self.setup.layout, self.setup.page_size)

    def _explain(self, phase: str) -> Choice:
        """The phase's backend, with a reason against each of the others, whether it was tried or not."""
        setup, cache_layout, rejected = self.setup, self.cache_layout, dict(self.rejected[phase])
        winner, named = setup.backends[phase], self.named.get(phase)
        best = self._tuned_seconds(phase, winner)
        source = named.source if named else "tuning" if best else "priority"
        outranked = f"{source} names {winner.name}" if named else _OUTRANKED + winner.name
        if best:  # The reasons that were noted before tuning may have been about another cache.
            rejected = {name: why for name, why in rejected.items() if not registry.named(name)}
            cache_layout = CacheLayout(
                setup.layout, self.layout_source, setup.page_size, self.page_size_source
            )
        for entry in self.ranked[phase]:
            if best and (seconds := self._tuned_seconds(phase, entry)):
                outranked = f"measured {seconds * 1e3:.3g} ms against {winner.name}'s {best * 1e3:.3g} ms"
            elif best:
                outranked = "not timed by `attnmux tune`" if self.stored else "not timed"
            if entry.name != winner.name and entry.name not in rejected:
                rejected[entry.name] = self._reasons_against(phase, entry, cache_layout) or [outranked]
        if without_cache := self._first_without_cache(phase) if source == "priority" else None:
            rejected[without_cache] = [f"{outranked}, but serves the calls without a cache"]
        # Both phases list the backends in one order, so that the report can merge two equal choices.
        rejected |= {entry.name: rejected.pop(entry.name) for entry in self.entries if entry.name in rejected}
        rejected |= {name: [failure] for name, failure in self.broken_plugins.items()}
        detail = self.prober.loaded[winner.name].detail if winner.name in self.prober.loaded else ""
        detail = self.variants.get(winner.name, {}).get(phase, detail)
        reasons = tuple((name, tuple(why)) for name, why in rejected.items())
        return Choice(winner.name, source, detail, reasons, self.prober.status(winner), without_cache)

    def _first_without_cache(self, phase: str) -> str | None:
        """The backend that outranks the chosen one in calls without a cache, if there is one."""
        chosen = self.setup.backends[phase]
        higher = itertools.takewhile(lambda x: x is not chosen, self._by_priority(phase, cache="none"))
        return next((x.name for x in higher if not self._reasons_against(phase, x, self.cache_layout)), None)

    def _fallback_warnings(self) -> list[str]:
        """A message for each refused name, for each better backend that is broken, and for a lost layout."""
        messages = [f"{self._refusal(x)}. {self._instead(x, self.refused[x])}" for x in self.refused]
        reported = {meant for named in self.refused for meant in named.meanings}
        unnamed, failures = [x for x in _PHASE_ORDER if x not in self.named], self.prober.failures
        for entry in self.entries:
            phases = [phase for phase in unnamed if (entry.name, phase) in failures]
            causes = "; ".join(dict.fromkeys(failures[entry.name, phase] for phase in phases))
            if phases and fold(entry.name) not in reported and not is_not_installed(entry, causes):
                instead = self._instead(Named(entry.name, "priority"), phases)
                messages.append(f"backend {entry.name!r} {causes}. {instead}")
        wanted, layout = self.request.variable_layout, self.cache_layout.layout
        if wanted not in (None, layout):
            source = self.cache_layout.layout_source
            messages.append(f"ATTNMUX_KV_LAYOUT={wanted} is overruled: the layout is {layout} by {source}")
        return messages

    def _refusal(self, named: Named) -> str:
        """Why a named backend, or each of a list, does not serve, with hints on what to do about it."""
        phases, subject = self.refused[named], f"backend {named.text!r} (by {named.source})"
        if not (entries := [x for name in named.names for x in self._entries_named(name, phases[0])]):
            failure = plugins.failure_of(named.text)
            hint = suggestion(named.text, registry.spellings())
            return f"{subject} is {f'unusable: {failure}' if failure else f'unknown{hint}'}"
        if len(entries) > 1:
            causes = "; ".join(f"{entry.name}: {self._causes(entry, phases)}" for entry in entries)
            return f"{subject} cannot serve {self.spec}: {causes}"
        valid = [
            other.name
            for other in self.entries
            if other.name != entries[0].name
            if not any(self._reasons_against(phase, other, self.cache_layout) for phase in phases)
        ]
        causes = self._causes(entries[0], phases)
        return f"{subject} cannot serve {self.spec}: {causes}{suggestion(named.text, valid)}"

    def _causes(self, entry: Entry, phases: list[str]) -> str:
        reasons = dict.fromkeys(reason for phase in phases for reason in self.rejected[phase][entry.name])
        text = "; ".join(reasons)
        if entry.interpreter and self.platform.device_type == "cpu" and wrong_device(entry.limits, "cpu"):
            text += f"; {entry.interpreter}=1 would interpret it"
        return f"{text} ({entry.install})" if is_not_installed(entry, next(iter(reasons))) else text

    def _instead(self, named: Named, phases: list[str]) -> str:
        """The end of a warning about a backend: what serves its phases in its place."""
        uses = (f"{self.setup.backends[phase].name} for {phase}" for phase in reversed(phases))
        hints = dict.fromkeys(map(self._probe_hint, named.names))
        return f"Using {' and '.join(uses)} instead.{''.join(hints)}"

    def _probe_hint(self, name: str) -> str:
        """What the user can do about a backend's failure, where the backend may not be to blame."""
        names, prober = {entry.name for entry in registry.named(name)}, self.prober
        if names & prober.remembered:
            return " This verdict is a remembered one; `attnmux cache clear` forgets it."
        if any(x in names and why.startswith(UNREACHABLE) for (x, _), why in prober.failures.items()):
            return " Where a GPU admits only one process, ATTNMUX_VALIDATE=0 serves without a probe."
        return ""
