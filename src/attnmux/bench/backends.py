"""attnmux's backends as entrants."""

import copy
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from attnmux import hardware
from attnmux.backends import registry
from attnmux.backends.limits import PHASES, unmet
from attnmux.batch import Batch
from attnmux.bench.candidate import Entrant, Step, Ways
from attnmux.bench.workloads import Workload
from attnmux.hardware import local_platform
from attnmux.selection import Options, Selection, plugins, resolve
from attnmux.selection.loading import is_not_installed, load
from attnmux.testing.attentions import attention_on
from attnmux.testing.problems import Problem
from attnmux.testing.problems.sparse import SparseProblem


@dataclass
class BackendEntrant(Entrant):
    name: str
    detail: str
    targets: dict[str, str]  # By phase. Decode's also writes a prefill's tokens.
    layout: str
    page_size: int

    def ways(self, problem: Problem[Any]) -> Ways:
        loaded = {target: load(target, problem.spec, problem.device) for target in {*self.targets.values()}}
        backends = {phase: loaded[target] for phase, target in self.targets.items()}
        attn = attention_on(backends, problem.spec, problem.device, self.layout, self.page_size)
        return {self.detail: functools.partial(step_of, attn, problem, problem.batch(self.page_size))}


class _Binder:
    """Stands in for an attention, so that putting the arguments together is not timed."""

    def __init__(self, attn: Any) -> None:
        self._attn, self.spec, self.page_size = attn, attn.spec, attn.page_size

    def __call__(self, *arguments: Any, **options: Any) -> Callable[[], Any]:
        return functools.partial(self._attn, *arguments, **options)


def step_of(attn: Any, problem: Problem[Any], batch: Batch) -> Step:
    if isinstance(problem, SparseProblem):  # It keeps its second cache itself.
        problem = copy.copy(problem)
        problem.compressed = {}
    return Step(problem.call(_Binder(attn), batch, problem.cache(attn)))


class Field(NamedTuple):
    default: str  # What `build` would use.
    entrants: list[BackendEntrant]
    rejected: dict[str, str]  # Backends that declare the workload and fail selection, with the reasons.


def field_for(workload: Workload, device: torch.device) -> Field:
    spec, phase = workload.spec, workload.phase

    def selected(name: str | None) -> Selection:
        # A backend that is passed over is reported with its reasons, so it needs no warning.
        return resolve(spec, local_platform(device), Options(name, strict=False), warn=lambda _: None)[0]

    plugins.discover()
    usual, gpu = selected(None), hardware.generation_of(device)
    field = Field(getattr(usual, phase).backend, [], {})
    for entry in registry.entries(spec.family):
        declares = spec.family in entry.families and not unmet(entry.limits, spec, device.type, phase, gpu)
        if not declares or entry.name == registry.REFERENCE:
            continue
        selection = usual if entry.name == field.default else selected(entry.name)
        if (choice := getattr(selection, phase)).backend == entry.name:
            field.entrants.append(_entrant(selection, phase))
        elif not is_not_installed(entry, reasons := "; ".join(choice.rejected[entry.name])):
            field.rejected[entry.name] = reasons
    return field


def _entrant(selection: Selection, phase: str) -> BackendEntrant:
    entries = {entry.name: entry for entry in registry.entries(selection._spec.family)}
    targets = {x: entries[getattr(selection, x).backend].target for x in PHASES}
    choice, storage = getattr(selection, phase), (f"{what} {x}" for what, x, _ in selection._storage())
    detail = ", ".join(filter(None, [choice._detail, *storage]))
    return BackendEntrant(choice.backend, detail, targets, selection.layout, selection.page_size)
