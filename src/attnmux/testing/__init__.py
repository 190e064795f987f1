"""The conformance suite of `attnmux check`, for a backend's own tests. `cases` is its one public name.

The probe, `attnmux tune` and `attnmux bench` share the modules below it:

    suite              the conformance cases that cover what a backend declares
    scenarios          the batches that a case runs, as sequence lengths and switches
    modifiers          the table of spec fields that change the scores or the mask
    biases, trees      random ones
    problems           a scenario's random inputs, and the check of a backend's results on them
    comparing          tolerances
    chunked_reference  linear attention for long prompts
    planning           the check of a backend's planning kernel
    attentions         attentions on given backends, without selection
    runner             runs a case, in this process or in a child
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
    """One case of the conformance suite, for one backend and device. `str()` of it is a title."""

    _target: str
    _device: torch.device
    _case: ConformanceCase

    def run(self) -> None:
        """Compare the backend with the reference, in this process, so that a debugger works.

        Raises:
            AssertionError: An output, an LSE or a write to the cache is wrong. The text says which, and on
                what batch. An exception from the backend itself passes through unchanged.
        """
        CaseRunner(self._target, self._device, self._case).run()

    def __str__(self) -> str:
        return title_of(self._case)


def cases(backend: str, device: str | torch.device = "cpu") -> list[Case]:
    """List the conformance cases of a backend, which are those that `attnmux check` runs.

    A case compares the backend with the reference on random batches, for one spec, layout and page size, in
    prefill, in decode or in both at once. Together the cases cover every family, feature, dtype and layout
    that the backend declares. Listing them does not import the backend.

    Args:
        backend: The name of a built-in backend, of a plugin's, or of one added by `attnmux.register`.
        device: The torch device to run on.

    Returns:
        The cases, of which there is at least one. `case.run()` runs one in this process, and raises an
        AssertionError for a wrong result. `str(case)` is its title.

    Raises:
        InputError: The name is unknown or its plugin is broken, the device is unusable or "meta", or the
            backend declares nothing that can run on it.

    Example:
        @pytest.mark.parametrize("case", attnmux.testing.cases("mine"), ids=str)
        def test_conformance(case):
            case.run()
    """
    device = device_with_values(device)
    found = [
        Case(entry.target, device, case)
        for entry in registrations(backend)
        for case in cases_for(entry, device.type, generation_of(device))
    ]
    if not found:  # An empty parameter list would pass as a skipped test.
        raise InputError(f"backend {backend!r} declares nothing that the suite can run on {device}")
    return found
