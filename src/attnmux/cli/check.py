"""`attnmux check`."""

import contextlib
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from attnmux.backends import registry
from attnmux.backends.registry import Entry
from attnmux.cli.terminal import progress, say, table
from attnmux.errors import InputError
from attnmux.hardware import device_with_values, generation_of
from attnmux.selection import plugins
from attnmux.selection.loading import is_not_installed, unavailable
from attnmux.selection.probe_runner import ConformanceCase, Outcome, run_cases
from attnmux.testing.suite import cases_for, title_of

_MOST_SHOWN = 5
_MOST_SETBACKS = 3
_GIVEN_UP = Outcome(f"not run, after {_MOST_SETBACKS} cases ran out of time or memory")


def check(backend: str | None, device_name: str) -> dict[str, Any]:
    device, broken = device_with_values(device_name), plugins.broken()
    if backend is None:
        entries = [entry for entry in registry.every_entry() if entry.name != registry.REFERENCE]
    else:
        entries, broken = list(plugins.registrations(backend)), {}
    suites = [(entry, cases_for(entry, device.type, generation_of(device))) for entry in entries]
    if backend is not None and not any(trials for _, trials in suites):
        raise InputError(f"backend {backend!r} declares nothing that the suite can run on {device}")

    results: list[dict[str, Any]] = []
    skipped = {entry.name: f"declares nothing for {device}" for entry, _ in suites}
    with progress(sum(len(trials) for _, trials in suites)) as begin:
        for entry, trials in suites:
            absent = unavailable(entry) if trials else None
            failures: Sequence[str | None] = (
                [absent] * len(trials) if absent else _failures(entry, str(device), trials, begin)
            )
            if backend is None and any(is_not_installed(entry, failure) for failure in failures):
                skipped[entry.name] = f"is not installed; {entry.install}"
                continue
            if backend is None and absent:
                skipped[entry.name] = absent
                continue
            results += [
                {
                    "backend": entry.name,
                    "family": trial.spec.family,
                    "case": title_of(trial),
                    "failure": failure,
                }
                for trial, failure in zip(trials, failures)
            ]
    for result in results:
        skipped.pop(result["backend"], None)
    ok = bool(results) and not broken and not any(result["failure"] for result in results)
    return {"ok": ok, "device": str(device), "results": results, "skipped": skipped, "broken_plugins": broken}


def _failures(
    entry: Entry, device: str, trials: list[ConformanceCase], begin: Callable[[str], None]
) -> list[str | None]:
    """For each trial. A backend that hangs in all of them would otherwise take hours."""
    failures, setbacks = [], 0
    with contextlib.closing(run_cases(entry.target, device, trials)) as outcomes:
        for trial in trials:
            begin(f"{entry.name}: {trial.spec.family}")
            outcome = next(outcomes) if setbacks < _MOST_SETBACKS else _GIVEN_UP
            setbacks += bool(outcome.failure and not outcome.lasting)
            failures.append(outcome.failure)
    return failures


def show(report: dict[str, Any]) -> None:
    results = report["results"]
    totals = Counter((result["backend"], result["family"]) for result in results)
    failed = Counter((result["backend"], result["family"]) for result in results if result["failure"])
    table(
        ["backend", "family", "passed", "failed"],
        [(*names, total - failed[names], failed[names]) for names, total in totals.items()],
    )
    for backend in dict.fromkeys(backend for backend, _ in failed):
        # One case for each cause, since a backend that cannot load fails them all alike.
        cases = {x["failure"]: x["case"] for x in results if x["backend"] == backend and x["failure"]}
        for failure, case in list(cases.items())[:_MOST_SHOWN]:
            say(f"\n{backend}, {case}\n  {failure}")
        if len(cases) > _MOST_SHOWN:
            say(f"\n--json lists {backend}'s other failures.")
    for reason in dict.fromkeys(report["skipped"].values()):
        names = [name for name, its_reason in report["skipped"].items() if its_reason == reason]
        say(f"Skipped {', '.join(names)}: {'each' if len(names) > 1 else 'it'} {reason}")
    for name, reason in report["broken_plugins"].items():
        say(f"{name}: {reason}")
    verdict = f"{len(results) - failed.total()} of {len(results)} cases passed on {report['device']}."
    say(f"\n{verdict}", "green" if report["ok"] else "red")
