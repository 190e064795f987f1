"""Running trials. `examine` is what the child process of a probe, `check` or `doctor` does."""

import pickle
import pkgutil
import re
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from attnmux.backends.limits import PHASES
from attnmux.batch import DeviceBatch
from attnmux.errors import InputError, describe
from attnmux.isolation.worker import is_shortage
from attnmux.selection.loading import LOAD_FAILURE, load
from attnmux.selection.probe_runner import MIXED, ConformanceCase
from attnmux.testing.attentions import attention_on, reference_for
from attnmux.testing.comparing import Mismatch
from attnmux.testing.problems import problem_for
from attnmux.testing.problems.base import FAR_OUTSIDE, Problem
from attnmux.testing.scenarios import scenarios_for

_LAYERS = 2


class CaseRunner:
    """One trial. If it fails, `scenario` names where, or is None if the backend was being made."""

    def __init__(self, target: Any, device: torch.device, trial: ConformanceCase) -> None:
        self._target, self._device, self._trial = target, device, trial
        self.scenario: str | None = None
        self.detail = ""

    @torch.no_grad()
    def run(self) -> None:
        trial, device, made_for = self._trial, self._device, None
        for spec, scenario in scenarios_for(trial):
            if spec != made_for:
                backend, made_for = load(self._target, spec, device), spec
                self.detail = str(backend.detail)
                backends = dict.fromkeys(PHASES if trial.stage == MIXED else [trial.stage], backend)
                attn = attention_on(backends, spec, device, trial.layout, trial.page_size, trial.on_device)
                reference = reference_for(spec, device, trial.layout, trial.page_size)
            self.scenario, batch = scenario.name, None
            for layer in range(_LAYERS):
                problem = problem_for(spec, device, scenario, layer)
                try:
                    if scenario.on_device:
                        check_on_device(problem, attn, reference)
                    else:
                        batch = batch or problem.batch(trial.page_size)
                        problem.check(attn, reference, batch)
                except Mismatch as mismatch:
                    where = scenario.name + ", in a second layer with strided inputs" * problem.is_odd
                    raise Mismatch(trial.failed(f"{mismatch} ({where})")) from None

    def failure(self, error: BaseException) -> str:
        if isinstance(error, Mismatch):
            return str(error)
        if self.scenario is None:
            return LOAD_FAILURE + describe(error)
        return self._trial.failed(f"it raised {describe(error)} ({self.scenario})")


def examine(target: str | bytes, device_name: str, trials: Sequence[ConformanceCase]) -> Iterator[Any]:
    """The messages that `run_cases` expects."""
    device = torch.empty(0, device=device_name).device
    if device.index:
        torch.accelerator.set_device_index(device.index)
    yield "ready"
    try:
        factory = pickle.loads(target) if isinstance(target, bytes) else pkgutil.resolve_name(target)
    except BaseException as error:
        package = None if isinstance(target, bytes) else re.split("[.:]", target)[0]
        is_absent = package is not None and isinstance(error, ModuleNotFoundError) and error.name == package
        yield "absent" if is_absent else "unimportable", describe(error), not is_shortage(error)
        return
    yield ["imported"]
    for trial in trials:
        examination, failure, lasting = CaseRunner(factory, device, trial), None, True
        try:
            examination.run()
        except BaseException as error:
            # An InputError is about one of the user's settings.
            failure, lasting = (
                examination.failure(error),
                not (is_shortage(error) or isinstance(error, InputError)),
            )
        # After some errors an accelerator fails every later call of the process.
        yield failure, lasting, examination.detail, failure is not None and device.type != "cpu"


def check_on_device(problem: Problem[Any], attn: Any, reference: Any) -> None:
    batch = problem.on_device(problem.batch(attn.page_size))
    assert isinstance(batch, DeviceBatch)
    given = batch._metadata
    tensors = [x for x in given if isinstance(x, torch.Tensor)]
    values = [x.clone() for x in tensors]
    for x in tensors:
        x.zero_()
    problem.call(attn, batch, problem.cache(reference))  # A warm-up, of nothing but padding.
    for x, value in zip(tensors, values):
        x.copy_(value)
    attn.plan(batch)
    problem.check(attn, reference, batch)

    places = given.slots if given.page_table is None else given.page_table
    if places is not None and problem.scenario.cached and not problem.is_odd:
        cache = problem.cache(reference)
        before = [x.clone() for x in problem.stored(cache)]
        outside = torch.tensor([len(before[0]), -2, FAR_OUTSIDE], device=problem.device)
        places.view(-1).copy_(outside[torch.arange(places.numel()) % len(outside)])
        attn.plan(batch)
        problem.call(attn, batch, cache)
        if not all(map(torch.equal, before, problem.stored(cache))):
            raise Mismatch("it writes to the cache for pages or slots that lie outside it")
