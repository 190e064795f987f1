"""The conformance suite of `attnmux check`, for a backend's own tests.

@pytest.mark.parametrize("case", attnmux.testing.cases("mine"), ids=str)
def test_conformance(case):
    case.run()
"""

from dataclasses import dataclass

import torch

from attnmux.errors import InputError
from attnmux.hardware import device_with_values, generation_of
from attnmux.selection.plugins import registrations
from attnmux.selection.probe_runner import ConformanceCase
from attnmux.testing.runner import CaseRunner
from attnmux.testing.suite import cases_for, title_of

__all__ = ["cases"]


@dataclass(frozen=True)
class Case:
    _target: str
    _device: torch.device
    _trial: ConformanceCase

    def run(self) -> None:
        """In this process, so that a debugger works. A wrong result is an AssertionError."""
        CaseRunner(self._target, self._device, self._trial).run()

    def __str__(self) -> str:
        return title_of(self._trial)


def cases(backend: str, device: str | torch.device = "cpu") -> list[Case]:
    """For every family, feature, type and layout that a registered backend declares."""
    found = device_with_values(device)
    gpu = generation_of(found)
    made = [
        Case(x.target, found, trial)
        for x in registrations(backend)
        for trial in cases_for(x, found.type, gpu)
    ]
    if not made:  # An empty parameter list would pass as a skipped test.
        raise InputError(f"backend {backend!r} declares nothing that the suite can run on {found}")
    return made
