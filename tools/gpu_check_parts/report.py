"""The report of gpu_check.py, in Markdown, and the results that a later run resumes from."""

import contextlib
import hashlib
import json
import platform
from collections.abc import Iterable, Iterator, Sequence
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

import torch

import attnmux
from attnmux import hardware
from attnmux.atomic_file import replacing

AIMED = "triton"
"""The backend whose times are held against the two aims below."""
PREFILL_AIM = 0.9
"""Its speed in prefill, as a multiple of that of the fastest other backend or baseline."""
DECODE_AIM = 0.8
"""Its share of the measured memory bandwidth in decode."""
_NO_AIM = ("decode-small",)  # It measures the overhead of a call.
_LIBRARIES = ("attnmux", "torch", "triton", "flash", "fla-core", "xformers", "transformers")
_FORMAT = 1
_TITLES = {"conformance": "Conformance", "replay": "Graph replay", "model": "transformers", "ranks": "Ranks"}

Row = dict[str, Any]
"""One workload of the JSON report of `attnmux bench`."""


class Check(NamedTuple):
    """Something that passes or fails, such as a conformance case or a replay."""

    step: str
    backend: str
    case: str


def _write_whole(file: Path, text: str) -> None:
    with replacing(file) as new:
        new.write_text(text, encoding="utf-8")


def _digest_of_code() -> str:
    """It is of the files' contents, so that a copy of the checkout on another machine can resume too."""
    files = [x for module in (attnmux.__file__, __file__) for x in sorted(Path(module).parent.rglob("*.py"))]
    return hashlib.sha256(b"".join(x.read_bytes() for x in files)).hexdigest()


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
    """What this run was asked for, and the results of all runs on the same code, libraries and hardware."""

    def __init__(self, file: Path, device: torch.device) -> None:
        self.file, self.device = file, device
        self.left_out: dict[str, str] = {}
        """Why each backend or step was not checked."""
        self.expected: dict[Check, None] = {}
        self.workloads: list[str] = []
        self.failure_of: dict[Check, str | None] = {}
        self.rows: dict[str, Row] = {}
        found = {x.name: x.version for x in metadata.distributions() if (x.name or "").startswith(_LIBRARIES)}
        self.versions = {"Python": platform.python_version()} | dict(sorted(found.items()))
        self._results_file = file.with_name(f"{file.name}.json")
        self._conditions = [_FORMAT, hardware.hardware_of(device).name, self.versions, _digest_of_code()]

    def resume(self) -> None:
        """Takes over the results of earlier runs, unless they are damaged or from other conditions."""
        with contextlib.suppress(OSError, ValueError, TypeError, KeyError):
            saved = json.loads(self._results_file.read_bytes())
            if saved["conditions"] == self._conditions:
                self.failure_of, self.rows = {Check(*x): y for x, y in saved["checks"]}, dict(saved["rows"])

    def expect(self, check: Check) -> bool:
        """Notes that the check was asked for, and says whether it has yet to run."""
        self.expected[check] = None
        return check not in self.failure_of

    def _timed(self) -> list[Row]:
        return [self.rows[name] for name in self.workloads if name in self.rows]

    def failures(self) -> Iterator[tuple[str, str, str, str]]:
        """Gives the step, the backend, the case and the cause of each failure."""
        yield from ((*check, failure) for check in self.expected if (failure := self.failure_of.get(check)))
        for row in self._timed():
            causes = {"": row["failure"]} | row.get("rejected", {})
            causes |= {name: entry["failure"] for name, entry in row.get("backends", {}).items()}
            yield from (("bench", name, row["name"], cause) for name, cause in causes.items() if cause)

    def not_run(self) -> int:
        return len(self.expected.keys() - self.failure_of.keys()) + len(self.workloads - self.rows.keys())

    def is_sound(self) -> bool:
        """Whether everything ran, and nothing failed."""
        return not self.not_run() and not any(self.failures())

    def verdict(self) -> str:
        passed, timed = self._counts(self.expected)[0], sum(not row["failure"] for row in self._timed())
        failures, left = len(list(self.failures())), self.not_run()
        return f"Cases passed: {passed}. Workloads timed: {timed}. Failures: {failures}. Not run: {left}."

    def save(self) -> None:
        self.file.parent.mkdir(parents=True, exist_ok=True)
        saved = {"conditions": self._conditions, "checks": list(self.failure_of.items()), "rows": self.rows}
        _write_whole(self._results_file, json.dumps(saved))
        _write_whole(self.file, "\n\n".join(self._paragraphs()) + "\n")

    def _paragraphs(self) -> Iterator[str]:
        found = hardware.hardware_of(self.device)
        yield f"# attnmux on {found.name}"
        facts = [self.device, hardware.generation_of(self.device), found.driver]
        yield ", ".join(map(str, filter(None, [*facts, *(" ".join(x) for x in self.versions.items())])))
        yield self.verdict()
        titles = _TITLES | ({} if self.device.type == "cuda" else {"replay": "Graph replay, as eager calls"})
        for step, title in titles.items():
            checks = [x for x in self.expected if x.step == step]
            if names := dict.fromkeys(x.backend for x in checks):
                rows = [(name, *self._counts(x for x in checks if x.backend == name)) for name in names]
                yield from (f"## {title}", _table(["Backend", "Passed", "Failed", "Not run"], rows))
        if rows := self._timed():
            yield from self._speed(rows)
        if failures := list(self.failures()):
            yield from ("## Failures", _table(["Step", "Backend", "Case", "Cause"], failures))
        checked = {x.backend for x in self.expected}
        if left_out := [(name, reason) for name, reason in self.left_out.items() if name not in checked]:
            yield from ("## Left out", _table(["Name", "Reason"], left_out))

    def _counts(self, checks: Iterable[Check]) -> tuple[int, int, int]:
        """Counts the checks that have passed, that have failed, and that have not run."""
        failed = [bool(self.failure_of[x]) if x in self.failure_of else None for x in checks]
        return failed.count(False), failed.count(True), failed.count(None)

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
