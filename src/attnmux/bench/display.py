"""A report as a table, with what did not run beneath it."""

import statistics
from collections.abc import Iterator
from typing import Any

from attnmux.bench import WRONG
from attnmux.cli.terminal import say, table


def show(report: dict[str, Any]) -> None:
    rows = report["workloads"]
    columns = entrants_of(report)
    headers = [name if kind == "peers" else f"attnmux\n{name}" for kind, name in columns]
    table(
        ["workload, ms", *headers, "vs fastest\npeer", "share of\nlimit"],
        [
            [
                row["name"],
                *(_milliseconds(row[kind].get(name)) for kind, name in columns),
                f"{row['ratio']:.2f}x" if row["ratio"] else "-",
                _share(row),
            ]
            for row in rows
        ],
    )
    say()
    for spec in dict.fromkeys(row["spec"] for row in rows) if report["model"] is not None else ():
        say(f"{', '.join(row['name'] for row in rows if row['spec'] == spec)}: {spec}")
    places: dict[str, list[str]] = {}
    for row in rows:
        for trouble in _troubles(row):
            places.setdefault(trouble, []).append(row["name"])
    for trouble, names in places.items():
        say(f"{trouble} ({'all workloads' if len(names) == len(rows) > 1 else ', '.join(names)})", "yellow")
    for note in report["notes"]:
        say(f"Note: {note}.")
    if compared := [row for row in rows if row["ratio"]]:
        ours = " or ".join(dict.fromkeys(row["default_backend"] for row in compared))
        mean = statistics.geometric_mean(row["ratio"] for row in compared)
        say(f"The default backend, {ours}, is {mean:.2f} times as fast as the fastest peer (geometric mean).")
    say(f"{conditions_of(report)}; medians of up to {report['rounds']} rounds.")
    say(", ".join(f"{name} {version or '(unknown version)'}" for name, version in report["versions"].items()))
    if "error" in report:
        say(f"error: {report['error']}", "red")


def entrants_of(report: dict[str, Any]) -> list[tuple[str, str]]:
    """As ("backends" or "peers", name): the default backend first, and in an order that times do not sway."""
    rows = report["workloads"]
    defaults = {row["default_backend"] for row in rows}
    found = {(kind, name) for row in rows for kind in ("backends", "peers") for name in row[kind]}
    return sorted(found, key=lambda x: (x[0], x[1] not in defaults, x[1]))


def conditions_of(report: dict[str, Any]) -> str:
    rows, threads = report["workloads"], report["threads"]
    types = [row["dtype"] for row in rows]
    types += [f"{row['kv_dtype']} cache" for row in rows if row["kv_dtype"] != "auto"]
    place = f"{threads} thread{'s' * (threads != 1)}" if report["device"] == "cpu" else report["device"]
    return ", ".join([report["hardware"]["name"], place, *dict.fromkeys(types)])


def _milliseconds(entry: dict[str, Any] | None) -> str:
    if entry is None or entry["failure"]:
        return "-" if entry is None else "failed"
    value = entry["seconds"] * 1e3
    return f"{value:,.0f}" if value >= 99.95 else f"{value:#.3g}"


def _share(row: dict[str, Any]) -> str:
    if row["share_of_limit"] is None:
        return "-"
    return f"{row['share_of_limit']:.0%} {max(row['limit_seconds'], key=row['limit_seconds'].get)}"


def _troubles(row: dict[str, Any]) -> Iterator[str]:
    if row["failure"]:
        yield f"Nothing was timed: {row['failure']}"
    for name, reasons in row["rejected"].items():
        yield f"Backend {name} did not pass selection: {reasons}"
    for label, kind in (("Backend", "backends"), ("Peer", "peers")):
        for name, entry in row[kind].items():
            # Another way of calling it may have been timed.
            others = {f"{name} ({way})": x for way, x in entry["other_ways"].items() if entry["seconds"]}
            for who, way in {name: entry, **others}.items():
                if failure := way["failure"]:
                    verdict = "is not timed" if failure.startswith(WRONG) else "did not run"
                    yield f"{label} {who} {verdict}: {failure}"
