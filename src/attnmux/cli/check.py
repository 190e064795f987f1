"""`attnmux check`."""

from collections import Counter
from typing import Any

from attnmux.backends import catalog
from attnmux.cli.terminal import progress, say, table
from attnmux.errors import InputError
from attnmux.platform import device_with_values
from attnmux.selection import plugins
from attnmux.selection.loading import is_not_installed
from attnmux.selection.trials import run_trials
from attnmux.testing.suite import title_of, trials_for

_MOST_SHOWN = 5


def check(backend: str | None, device_name: str) -> dict[str, Any]:
    device, broken = device_with_values(device_name), plugins.broken()
    if backend is None:
        entries = [entry for entry in catalog.every_entry() if entry.name != catalog.REFERENCE]
    else:
        entries, broken = list(plugins.registrations(backend)), {}
    suites = [(entry, trials_for(entry, device.type)) for entry in entries]
    if backend is not None and not any(trials for _, trials in suites):
        raise InputError(f"backend {backend!r} declares nothing that the suite can run on {device}")

    results, skipped = (
        [],
        {entry.name: f"declares nothing for {device}" for entry, trials in suites if not trials},
    )
    with progress(sum(len(trials) for _, trials in suites)) as begin:
        for entry, trials in suites:
            outcomes = run_trials(entry.target, str(device), trials)
            for trial in trials:
                begin(f"{entry.name}: {trial.spec.family}")
                failure = next(outcomes).failure
                if backend is None and is_not_installed(entry, failure):
                    skipped[entry.name] = f"is not installed; {entry.install}"
                else:
                    names = {"backend": entry.name, "family": trial.spec.family, "case": title_of(trial)}
                    results.append(names | {"failure": failure})
            outcomes.close()
    ok = not broken and not any(result["failure"] for result in results)
    return {"ok": ok, "device": str(device), "results": results, "skipped": skipped, "broken_plugins": broken}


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
    for name, reason in report["skipped"].items():
        say(f"Skipped {name}: it {reason}")
    for name, reason in report["broken_plugins"].items():
        say(f"{name}: {reason}")
    verdict = f"{len(results) - failed.total()} of {len(results)} cases passed on {report['device']}."
    say(f"\n{verdict}", "green" if report["ok"] else "red")
