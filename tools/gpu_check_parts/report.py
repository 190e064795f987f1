"""The report of gpu_check.py, in Markdown."""

import platform
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

import torch

from attnmux import hardware

AIMED = "triton"
"""The backend whose times are held against the two aims below."""
PREFILL_AIM = 0.9
"""Its speed in prefill, as a multiple of that of the fastest other backend or baseline."""
DECODE_AIM = 0.8
"""Its share of the measured memory bandwidth in decode."""
_NO_AIM = ("decode-small",)  # It measures the overhead of a call.
_LIBRARIES = ("attnmux", "torch", "triton", "flash", "fla-core", "xformers")

Row = dict[str, Any]
"""One workload of the JSON report of `attnmux bench`."""


class Finding(NamedTuple):
    """The result of one conformance case, or of one replay."""

    step: str
    backend: str
    family: str
    case: str
    failure: str | None


def _table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    cells = [headers, ["---"] * len(headers), *rows]
    return "\n".join(
        f"| {' | '.join(' '.join(str(x).replace('|', '/').split()) for x in row)} |" for row in cells
    )


def _candidates(row: Row) -> dict[str, Any]:
    """Gives the timings of a workload's backends and baselines, by name."""
    baselines = {f"{name} (baseline)": entry for name, entry in row.get("peers", {}).items()}
    return row.get("backends", {}) | baselines


def against_the_aim(row: Row) -> tuple[str, str, str]:
    """Gives a workload's aim, the measured value, and the verdict."""
    times = {name: entry["seconds"] for name, entry in _candidates(row).items() if entry["seconds"]}
    ours = times.pop(AIMED, None)
    if row["name"] in _NO_AIM or ours is None:
        return "", "", "no aim" if ours else f"{AIMED} was not timed"
    if set(row["query_lens"]) == {1}:
        aim, limits = f"{DECODE_AIM:.0%} of memory bandwidth", row["limit_seconds"]
        if not limits:
            return aim, "", "no bandwidth was measured"
        share = limits["memory"] / ours
        return aim, f"{share:.0%}", "met" if share >= DECODE_AIM else "missed"
    aim = f"{PREFILL_AIM} times the fastest other"
    if not times:
        return aim, "", "nothing else was timed"
    fastest = min(times, key=times.get)
    ratio = times[fastest] / ours
    return aim, f"{ratio:.2f} times {fastest}", "met" if ratio >= PREFILL_AIM else "missed"


class Report:
    def __init__(self, file: Path, device: torch.device) -> None:
        self.file, self.device = file, device
        self.left_out: dict[str, str] = {}
        """Why each backend was not checked."""
        self.expected: Counter[tuple[str, str]] = Counter()
        """The number of cases for each step and backend."""
        self.findings: list[Finding] = []
        self.workloads: dict[str, Row | None] = {}
        """A workload has None until it has run."""
        found = {x.name: x.version for x in metadata.distributions() if (x.name or "").startswith(_LIBRARIES)}
        self.versions = {"Python": platform.python_version()} | dict(sorted(found.items()))

    def failures(self) -> Iterator[tuple[str, str, str, str]]:
        """Gives the step, the backend, the case and the cause of each failure."""
        yield from ((x.step, x.backend, x.case, x.failure) for x in self.findings if x.failure)
        for row in filter(None, self.workloads.values()):
            causes = {"": row["failure"]} | row.get("rejected", {})
            causes |= {name: entry["failure"] for name, entry in row.get("backends", {}).items()}
            yield from (("bench", name, row["name"], cause) for name, cause in causes.items() if cause)

    def not_run(self) -> int:
        return self.expected.total() - len(self.findings) + [*self.workloads.values()].count(None)

    def is_sound(self) -> bool:
        """Whether everything ran, and nothing failed."""
        return not self.not_run() and not any(self.failures())

    def verdict(self) -> str:
        passed = sum(not x.failure for x in self.findings)
        timed = sum(bool(row and not row["failure"]) for row in self.workloads.values())
        failures, left = len(list(self.failures())), self.not_run()
        return f"Cases passed: {passed}. Workloads timed: {timed}. Failures: {failures}. Not run: {left}."

    def save(self) -> None:
        self.file.parent.mkdir(parents=True, exist_ok=True)
        partial = self.file.with_name(f"{self.file.name}.partial")
        partial.write_text("\n\n".join(self._paragraphs()) + "\n", encoding="utf-8")
        partial.replace(self.file)

    def _paragraphs(self) -> Iterator[str]:
        found = hardware.hardware_of(self.device)
        yield f"# attnmux on {found.name}"
        facts = [self.device, hardware.generation_of(self.device), found.driver]
        yield ", ".join(map(str, filter(None, [*facts, *(" ".join(x) for x in self.versions.items())])))
        yield self.verdict()
        eager = "" if self.device.type == "cuda" else ", as eager calls"
        for step, title in {"conformance": "Conformance", "replay": f"Graph replay{eager}"}.items():
            if rows := list(self._counts(step)):
                yield from (f"## {title}", _table(["Backend", "Passed", "Failed", "Not run"], rows))
        if uncaptured := [name for (_, name), count in self.expected.items() if not count]:
            yield f"Not replayed, for want of a decode with `on_device`: {', '.join(uncaptured)}."
        if rows := list(filter(None, self.workloads.values())):
            yield from self._speed(rows)
        if failures := list(self.failures()):
            yield from ("## Failures", _table(["Step", "Backend", "Case", "Cause"], failures))
        checked = {name for _, name in self.expected}
        if left_out := [(name, reason) for name, reason in self.left_out.items() if name not in checked]:
            yield from ("## Left out", _table(["Backend", "Reason"], left_out))

    def _counts(self, step: str) -> Iterator[tuple[str, int, int, int]]:
        for (its_step, name), count in self.expected.items():
            if its_step == step and count:
                failed = [bool(x.failure) for x in self.findings if (x.step, x.backend) == (step, name)]
                yield name, failed.count(False), failed.count(True), count - len(failed)

    def _speed(self, rows: list[Row]) -> Iterator[str]:
        yield f"## Aims of `{AIMED}`"
        yield _table(
            ["Workload", "Aim", "Measured", "Verdict"], [(x["name"], *against_the_aim(x)) for x in rows]
        )
        yield "## Times in ms, and the limits measured in the same rounds"
        names = list(dict.fromkeys(name for row in rows for name in _candidates(row)))
        yield _table(
            ["Workload", "Chosen", *names, "Memory, GB/s", "Arithmetic, TFLOP/s"],
            [self._times(x, names) for x in rows],
        )

    def _times(self, row: Row, names: list[str]) -> tuple[str, ...]:
        entries = (_candidates(row).get(name) for name in names)
        times = [
            "" if x is None else "failed" if x["failure"] else f"{x['seconds'] * 1e3:.4g}" for x in entries
        ]
        rates = ["", ""]
        if limits := row.get("limit_seconds"):
            moved = row["bytes"] * (2 if row["name"].startswith("linear") else 1)  # States are written back.
            rates = [
                f"{moved / limits['memory'] / 1e9:.0f}",
                f"{row['flops'] / limits['arithmetic'] / 1e12:.3g}",
            ]
        return row["name"], row.get("default_backend", ""), *times, *rates
