"""Runs the conformance suite on backends, for `attnmux check`."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from attnmux.backends import registry
from attnmux.backends.registry import Entry
from attnmux.errors import InputError
from attnmux.hardware import device_with_values, generation_of
from attnmux.selection import plugins
from attnmux.selection.loading import is_not_installed, unavailable
from attnmux.selection.probe_runner import ConformanceCase, Outcome, run_cases
from attnmux.testing.suite import cases_for, title_of

_MOST_SHORTAGES = 3  # A backend that hangs in every case would otherwise take hours.
_NOT_RUN = Outcome(f"not run, after {_MOST_SHORTAGES} cases ran out of time or memory")


def check(backend: str | None, device_name: str, progress: Callable[[str, int], None]) -> dict[str, Any]:
    """Test one backend, or all. One that is missing or turned off is skipped, but fails if it was named."""
    device, broken = device_with_values(device_name), plugins.broken()
    if backend is None:
        entries = [entry for entry in registry.every_entry() if entry.name != registry.REFERENCE]
    else:
        entries, broken = list(plugins.registrations(backend)), {}
    suites = [(entry, cases_for(entry, device.type, generation_of(device))) for entry in entries]
    total = sum(len(cases) for _, cases in suites)
    if backend is not None and not total:
        raise InputError(f"backend {backend!r} declares nothing that the suite can run on {device}")

    def run(entry: Entry, cases: list[ConformanceCase]) -> Iterator[str | None]:
        """Yield each case's failure, or None for a pass."""
        shortages = 0
        with contextlib.closing(run_cases(entry.target, str(device), cases)) as outcomes:
            for case in cases:
                progress(f"{entry.name}: {case.spec.family}", total)
                outcome = next(outcomes) if shortages < _MOST_SHORTAGES else _NOT_RUN
                shortages += bool(outcome.failure and not outcome.lasting)
                yield outcome.failure

    results: list[dict[str, Any]] = []
    skipped = {entry.name: f"declares nothing for {device}" for entry in entries}
    for entry, cases in suites:
        absent = unavailable(entry) if cases else None
        failures = [absent for _ in cases] if absent else list(run(entry, cases))
        if backend is None and any(is_not_installed(entry, failure) for failure in failures):
            skipped[entry.name] = f"is not installed; {entry.install}"
        elif backend is None and absent:
            skipped[entry.name] = absent
        else:
            results += [
                {"backend": entry.name, "family": case.spec.family, "case": title_of(case), "failure": cause}
                for case, cause in zip(cases, failures)
            ]
    for result in results:  # A backend may have several entries, and is skipped only if all of them are.
        skipped.pop(result["backend"], None)
    ok = bool(results) and not broken and not any(result["failure"] for result in results)
    return {"ok": ok, "device": str(device), "results": results, "skipped": skipped, "broken_plugins": broken}
