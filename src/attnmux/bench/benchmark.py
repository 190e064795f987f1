"""Runs a whole benchmark and writes its report, for `attnmux bench`."""

import contextlib
import math
import platform
from collections.abc import Callable, Sequence
from typing import Any

import torch

from attnmux import __version__
from attnmux.bench import baselines, cold_cache, workloads
from attnmux.bench.backends import case_for
from attnmux.bench.candidate import BenchmarkCase
from attnmux.bench.report import BACKENDS, BASELINES, FORMAT
from attnmux.bench.runner import measure_in_child
from attnmux.bench.worker import Settings
from attnmux.errors import InputError
from attnmux.hardware import device_with_values, hardware_of
from attnmux.selection import plugins

_ROUNDS = 9
_SAMPLE_SECONDS = 0.03


def benchmark(
    model: str | None,
    only: Sequence[str],
    device_name: str,
    dtype: str,
    kv_dtype: str,
    progress: Callable[[str, int], None] = lambda *_: None,
) -> dict[str, Any]:
    """Time a model's workloads, or the standard ones, and return the report.

    `only` has prefixes of the workloads' names, or is empty for all. `progress` is called as each step
    begins, with its title and the number of steps in all. A baseline's failure leaves the report "ok".
    """
    device = device_with_values(device_name)
    available, notes = _workloads(model, dtype, kv_dtype, device.type == "cuda")
    chosen, installed = workloads.starting_with(only, available), baselines.installed(device)
    threads, rows = torch.get_num_threads(), []
    settings = Settings(device, threads, _ROUNDS, _SAMPLE_SECONDS, cold_cache.cold_bytes(device))
    progress("selecting backends", 1 + len(chosen))
    cases = [case_for(workload, device, installed) for workload in chosen]
    with contextlib.closing(measure_in_child(cases, settings)) as outcomes:
        for case in cases:
            progress(case.workload.name, 1 + len(chosen))
            rows.append(_row(case, next(outcomes)))
    if quantised := [x.name for x in chosen if x.spec.kv_dtype != "auto"]:
        notes.append(f"attnmux's cache is quantised in {', '.join(quantised)}; the baselines' never are")
    notes += [f"plugin {name} is left out: {reason}" for name, reason in plugins.broken().items()]
    versions = {"python": platform.python_version(), "attnmux": __version__}
    return {
        "format": FORMAT,
        "ok": not any(x["failure"] for row in rows for x in (row, *row[BACKENDS].values())),
        "model": model,
        "device": str(device),
        "hardware": hardware_of(device)._asdict(),
        "threads": threads,
        "rounds": settings.rounds,
        "versions": versions | {baseline.name: baseline.version() for baseline in installed},
        "workloads": rows,
        "notes": notes,
    }


def _workloads(
    model: str | None, dtype: str, kv_dtype: str, for_gpu: bool
) -> tuple[list[workloads.Workload], list[str]]:
    """The workloads, and notes for the user."""
    if model is None:
        return workloads.standard(dtype, kv_dtype, for_gpu), []
    from attnmux.model_specs.layer_groups import specs_of  # Only a model needs transformers.

    _, groups, notes = specs_of(model, dtype, kv_dtype)
    if not groups:
        raise InputError(f"{model} has no attention layer to time")
    return workloads.of_model([group.spec for group in groups], for_gpu), notes


def _row(case: BenchmarkCase, outcome: dict[str, Any]) -> dict[str, Any]:
    """One workload's part of the report. A candidate's entry is its fastest variant, and holds the rest."""
    workload, roofline = case.workload, outcome.get("roofline")
    sections: dict[str, dict[str, Any]] = {BACKENDS: {}, BASELINES: {}}
    fastest_first = sorted(outcome["results"], key=lambda x: x[3] or math.inf)
    for section, name, variant, seconds, failure in fastest_first:
        result = {"seconds": seconds, "failure": failure}
        if name in sections[section]:
            sections[section][name]["other_ways"][variant] = result
        else:
            sections[section][name] = result | {"way": variant, "other_ways": {}}
    ours = sections[BACKENDS].get(case.default, {}).get("seconds")
    fastest = next((name for name, entry in sections[BASELINES].items() if entry["seconds"]), None)
    return {
        "name": workload.name,
        "spec": str(workload.spec),
        "dtype": workload.spec.dtype,
        "kv_dtype": workload.spec.kv_dtype,
        "query_lens": [new for new, _ in workload.lens],
        "kv_lens": [keys for _, keys in workload.lens],
        "flops": outcome.get("flops"),
        "bytes": outcome.get("bytes"),
        BACKENDS: sections[BACKENDS],
        "rejected": case.rejected,
        BASELINES: sections[BASELINES],
        "default_backend": case.default,
        "fastest_peer": fastest,
        "ratio": sections[BASELINES][fastest]["seconds"] / ours if fastest and ours else None,
        "limit_seconds": roofline,
        "share_of_limit": max(roofline.values()) / ours if roofline and ours else None,
        "failure": outcome.get("failure"),
    }
