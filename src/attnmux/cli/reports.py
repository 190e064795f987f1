"""Prints each command's report as text. It needs only the report, and imports no torch."""

import itertools
import statistics
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from attnmux.backends.limits import PHASES
from attnmux.bench.report import BACKENDS, BASELINES, WRONG_OUTPUT, candidates_in, conditions_of
from attnmux.cli.terminal import say, table

_MOST_FAILURES_SHOWN = 5


def show_cleared(report: dict[str, Any]) -> None:
    counts = ", ".join(f"{count} of {kind}" for kind, count in report["removed"].items())
    say(f"Removed from {report['folder']} these records: {counts}.")


def show_doctor(report: dict[str, Any]) -> None:
    table(["", ""], _machine_facts(report))
    say()
    usable = [x for x in report["backends"] if x["state"] != "no device"]
    rows = [
        [x["name"], x["device"] or "-", x["state"], " ".join(x["families"]), x["cause"] or ""] for x in usable
    ]
    table(["backend", "device", "state", "families", "cause"], rows)
    listed = {x["name"] for x in usable}
    if others := dict.fromkeys(x["name"] for x in report["backends"] if x["name"] not in listed):
        say(f"No device here for {', '.join(others)}.")
    installs = {x["name"]: x["mend"] for x in usable if x["state"] == "not installed"}
    advice = report["advice"] + [{"cause": f"{x} is not installed", "mend": installs[x]} for x in installs]
    for label, colour, findings in (("Problem", "red", report["problems"]), ("Advice", "yellow", advice)):
        for finding in findings:
            say(f"\n{label}: {finding['cause']}", colour)
            say(f"  {finding['mend']}")
    if report["ok"]:
        say("\nNo problem found.", "green")


def _machine_facts(report: dict[str, Any]) -> Iterator[tuple[str, str]]:
    yield "versions", _names_and_values(report["versions"])
    for x in report["devices"]:
        details = [] if x["device"] == "cpu" else [x["features"], f"driver {x['driver']}"]
        yield x["device"], ", ".join([x["name"], *details])
    if threads := report["threads"]:
        limit = "no CPU limit" if threads["cpu_limit"] is None else f"a CPU limit of {threads['cpu_limit']:g}"
        yield "instruction set", _names_and_values(report["instruction_set"])
        yield "threads", f"{threads['torch']}, with {threads['cores']} cores and {limit}"
    counts = {kind: count for kind, count in report["cache"].items() if kind not in ("folder", "failure")}
    yield "cache", f"{report['cache']['folder']} ({_names_and_values(counts)})"
    yield "variables", " ".join(map("=".join, report["variables"].items())) or "none"


def _names_and_values(values: dict[str, Any]) -> str:
    return ", ".join(f"{name} {'none' if value is None else value}" for name, value in values.items())


def show_check(report: dict[str, Any]) -> None:
    results = report["results"]
    totals = Counter((result["backend"], result["family"]) for result in results)
    failed = Counter((result["backend"], result["family"]) for result in results if result["failure"])
    rows = [(*names, total - failed[names], failed[names]) for names, total in totals.items()]
    table(["backend", "family", "passed", "failed"], rows)
    for backend in dict.fromkeys(backend for backend, _ in failed):
        # A backend that cannot load fails all its cases alike, so one case is shown for each cause.
        cases = {x["failure"]: x["case"] for x in results if x["backend"] == backend and x["failure"]}
        for failure, case in list(cases.items())[:_MOST_FAILURES_SHOWN]:
            say(f"\n{backend}, {case}\n  {failure}")
        if len(cases) > _MOST_FAILURES_SHOWN:
            say(f"\n--json lists {backend}'s other failures.")
    for reason in dict.fromkeys(report["skipped"].values()):
        names = [name for name, its_reason in report["skipped"].items() if its_reason == reason]
        say(f"Skipped {', '.join(names)}: {'each' if len(names) > 1 else 'it'} {reason}")
    for name, reason in report["broken_plugins"].items():
        say(f"{name}: {reason}")
    summary = f"{len(results) - failed.total()} of {len(results)} cases passed on {report['device']}."
    say(f"\n{summary}", "green" if report["ok"] else "red")


def show_explain(report: dict[str, Any]) -> None:
    say(f"{report['model']}: {report['architecture']}, on {report['platform']}\n", "bold")
    headers = ["", "layers", "family", "prefill", "decode", "layout", "page size", "KV bytes/token"]
    table(headers, itertools.starmap(_group_row, enumerate(report["groups"], 1)))
    new, old = report["kv_bytes_per_token"], report["kv_bytes_per_old_token"]
    later = f", and {old:,.0f} once it is out of the window" if old != new else ""
    say(f"\nKV cache: {new:,.0f} bytes per token{later}")
    if state := report["state_bytes_per_sequence"]:
        say(f"State: {state:,} bytes per sequence")
    _show_notes(report)
    for number, group in enumerate(report["groups"], 1):
        say(f"\n[{number}] {group['explanation']}")


def _group_row(number: int, group: dict[str, Any]) -> list[object]:
    selection, part = group["selection"], "" if group["part"] == "model" else f"{group['part']} "
    backends = [selection[phase]["backend"] if selection else "none" for phase in PHASES]
    size = f"{group['kv_bytes_per_token']:,.0f}" if group["kv_bytes_per_token"] else "-"
    cache = [group["layout"] or "-", group["page_size"] or "-", size]
    family = " ".join([group["family"], *(x for x in ("indexer", "convolution") if x in group["spec"])])
    return [f"[{number}]", part + _as_ranges(group["layers"]), family, *backends, *cache]


def _as_ranges(layers: Sequence[int]) -> str:
    """[0, 1, 2, 5] gives "0-2, 5". More than three ranges are cut short."""
    firsts, lasts = (sorted(set(layers) - {x + step for x in layers}) for step in (1, -1))
    texts = [f"{first}-{last}" if first < last else str(first) for first, last in zip(firsts, lasts)]
    return ", ".join(texts) if len(texts) <= 3 else f"{texts[0]}, {texts[1]}, ... ({len(layers)})"


def _show_notes(report: dict[str, Any]) -> None:
    for note in report["notes"]:
        say(f"Note: {note}.")


def show_tune(report: dict[str, Any]) -> None:
    for spec in report["specs"]:
        cells: dict[tuple[object, ...], dict[str, str]] = {}
        for x in spec["timings"]:
            cell = f"{x['seconds'] * 1e3:.3f}" if x["seconds"] else "failed"
            cells.setdefault((x["backend"], x["layout"] or "-", x["page_size"] or "-"), {})[x["phase"]] = cell
        say(spec["explanation"] + "\n")
        rows = [(*names, *(times.get(phase, "-") for phase in PHASES)) for names, times in cells.items()]
        table(["backend", "layout", "page size", "prefill ms", "decode ms"], rows)
        for line in dict.fromkeys(f"{x['backend']}: {x['failure']}" for x in spec["timings"] if x["failure"]):
            say(line)
        say()
    _show_notes(report)
    say(f"Context {report['context']:,}, batch {report['batch']}, {report['threads']} threads.")
    say(f"Stored in {report['folder']}.")


def show_bench(report: dict[str, Any]) -> None:
    rows, columns = report["workloads"], candidates_in(report)
    headers = [name if section == BASELINES else f"attnmux\n{name}" for section, name in columns]
    headers = ["workload, ms", *headers, "vs fastest\nbaseline", "share of\nroofline"]
    table(headers, (_workload_row(row, columns) for row in rows))
    say()
    for spec in dict.fromkeys(row["spec"] for row in rows) if report["model"] is not None else ():
        say(f"{', '.join(row['name'] for row in rows if row['spec'] == spec)}: {spec}")
    affected: dict[str, list[str]] = {}
    for row in rows:
        for failure in _workload_failures(row):
            affected.setdefault(failure, []).append(row["name"])
    for failure, names in affected.items():
        say(f"{failure} ({'all workloads' if len(names) == len(rows) > 1 else ', '.join(names)})", "yellow")
    _show_notes(report)
    if compared := [row for row in rows if row["ratio"]]:
        default = " or ".join(dict.fromkeys(row["default_backend"] for row in compared))
        speed = f"{statistics.geometric_mean(row['ratio'] for row in compared):.2f} times as fast"
        say(f"The default backend, {default}, is {speed} as the fastest baseline (geometric mean).")
    say(f"{conditions_of(report)}; medians of up to {report['rounds']} rounds.")
    say(", ".join(f"{name} {version or '(unknown version)'}" for name, version in report["versions"].items()))
    if "error" in report:
        say(f"error: {report['error']}", "red")


def _workload_row(row: dict[str, Any], columns: list[tuple[str, str]]) -> list[str]:
    times = [_milliseconds(row[section][name]) if name in row[section] else "-" for section, name in columns]
    ratio = f"{row['ratio']:.2f}x" if row["ratio"] else "-"
    share, roofline = row["share_of_limit"], row["limit_seconds"]
    return [row["name"], *times, ratio, f"{share:.0%} {max(roofline, key=roofline.get)}" if share else "-"]


def _milliseconds(entry: dict[str, Any]) -> str:
    if entry["failure"]:
        return "failed"
    value = entry["seconds"] * 1e3
    return f"{value:,.0f}" if value >= 99.95 else f"{value:#.3g}"


def _workload_failures(row: dict[str, Any]) -> Iterator[str]:
    if row["failure"]:
        yield f"Nothing was timed: {row['failure']}"
    for name, reasons in row["rejected"].items():
        yield f"Backend {name} did not pass selection: {reasons}"
    for label, section in (("Backend", BACKENDS), ("Baseline", BASELINES)):
        for name, entry in row[section].items():
            # Where one variant was timed, the table does not show that others failed.
            others = entry["other_ways"] if entry["seconds"] else {}
            for who, result in {name: entry, **{f"{name} ({x})": others[x] for x in others}}.items():
                if failure := result["failure"]:
                    outcome = "is not timed" if failure.startswith(WRONG_OUTPUT) else "did not run"
                    yield f"{label} {who} {outcome}: {failure}"
