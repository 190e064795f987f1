"""attnmux's own backends as candidates of a benchmark."""

import copy
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from attnmux.attention import Attention
from attnmux.backends import registry
from attnmux.backends.limits import PHASES, unmet
from attnmux.batch import Batch
from attnmux.bench.candidate import BenchmarkCase, Candidate, PreparedCall, Variants
from attnmux.bench.report import BACKENDS
from attnmux.bench.workloads import Workload
from attnmux.hardware import generation_of, local_platform
from attnmux.selection import Options, Selection, plugins, resolve
from attnmux.selection.autotuning import autotuning_for
from attnmux.selection.loading import is_not_installed, load
from attnmux.specs import Spec
from attnmux.testing.attentions import attention_on
from attnmux.testing.problems import Problem
from attnmux.testing.problems.sparse import SparseProblem


@dataclass
class BackendCandidate(Candidate):
    """`targets` has each phase's import string, since decode's backend also writes a prefill's tokens."""

    section = BACKENDS
    name: str
    variant: str
    targets: dict[str, str]
    layout: str
    page_size: int

    def variants(self, problem: Problem[Any]) -> Variants:
        loaded = {target: load(target, problem.spec, problem.device) for target in {*self.targets.values()}}
        backends = {phase: loaded[target] for phase, target in self.targets.items()}
        for backend in loaded.values():
            autotuning_for(problem.spec, problem.device).apply(self.name, backend)
        attn = attention_on(backends, problem.spec, problem.device, self.layout, self.page_size)
        return {self.variant: functools.partial(prepare_call, attn, problem, problem.batch(self.page_size))}


class _Binder:
    """Looks like an attention to a problem, but returns the call with its arguments bound, and not yet made.

    That keeps the problem's work of gathering the arguments out of the time.
    """

    def __init__(self, attn: Any) -> None:
        self._attn, self.spec, self.page_size = attn, attn.spec, attn.page_size

    def __call__(self, *arguments: Any, **options: Any) -> Callable[[], Any]:
        return functools.partial(self._attn, *arguments, **options)


def prepare_call(attn: Attention[Any], problem: Problem[Any], batch: Batch) -> PreparedCall:
    if isinstance(problem, SparseProblem):  # It holds the compressed cache, of which each call needs its own.
        problem = copy.copy(problem)
        problem.compressed = {}
    return PreparedCall(problem.call(_Binder(attn), batch, problem.cache(attn)))


def backends_declaring(spec: Spec, device: torch.device) -> dict[registry.Entry, list[str]]:
    """The backends whose declared limits allow the spec, each with its phases. The reference is left out."""
    gpu = generation_of(device)
    return {
        entry: phases
        for entry in registry.entries(spec.family)
        if spec.family in entry.families and entry.name != registry.REFERENCE
        if (phases := [phase for phase in PHASES if not unmet(entry.limits, spec, device.type, phase, gpu)])
    }


def case_for(workload: Workload, device: torch.device, baselines: Sequence[Candidate] = ()) -> BenchmarkCase:
    """The candidates are each backend that selection accepts when it is named, and then the baselines."""
    spec, phase = workload.spec, workload.phase

    def select(name: str | None) -> Selection:
        # The report gives the reasons of a backend that is passed over, so it needs no warning.
        return resolve(spec, local_platform(device), Options(name, strict=False), warn=lambda _: None)[0]

    plugins.discover()
    usual, candidates, rejected = select(None), [], {}
    default = getattr(usual, phase).backend
    for entry, phases in backends_declaring(spec, device).items():
        if phase in phases:
            selection = usual if entry.name == default else select(entry.name)
            if (choice := getattr(selection, phase)).backend == entry.name:
                candidates.append(_candidate(spec, selection, phase))
            elif not is_not_installed(entry, reasons := "; ".join(choice.rejected[entry.name])):
                rejected[entry.name] = reasons
    return BenchmarkCase(workload, [*candidates, *baselines], default, rejected)


def _candidate(spec: Spec, selection: Selection, phase: str) -> BackendCandidate:
    entries = {entry.name: entry for entry in registry.entries(spec.family)}
    targets = {x: entries[getattr(selection, x).backend].target for x in PHASES}
    choice, cache = (
        getattr(selection, phase),
        (f"{what} {value}" for what, value, _ in selection._cache_settings()),
    )
    variant = ", ".join(filter(None, [choice._detail, *cache]))
    return BackendCandidate(choice.backend, variant, targets, selection.layout, selection.page_size)
