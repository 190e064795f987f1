"""Running trials. `examine` is what the child process of a probe, `check` or `doctor` does."""

import pickle
import pkgutil
import re
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from attnmux.backends.limits import PHASES
from attnmux.errors import InputError, describe
from attnmux.selection.loading import LOAD_FAILURE, load
from attnmux.selection.trials import MIXED, Trial
from attnmux.selection.worker import is_shortage
from attnmux.testing.attentions import attention_on, reference_for
from attnmux.testing.comparing import Mismatch
from attnmux.testing.on_device import check_on_device
from attnmux.testing.problems import problem_for
from attnmux.testing.scenarios import scenarios_for

_LAYERS = 2


class Examination:
    """One trial. If it fails, `scenario` names where, or is None if the backend was being made."""

    def __init__(self, target: Any, device: torch.device, trial: Trial) -> None:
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


def examine(target: str | bytes, device_name: str, trials: Sequence[Trial]) -> Iterator[Any]:
    """The messages that `run_trials` expects."""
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
        examination, failure, lasting = Examination(factory, device, trial), None, True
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
