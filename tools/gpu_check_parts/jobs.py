"""The jobs of gpu_check.py. Each runs in child processes, so this one launches no kernel."""

import os
import pkgutil
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from attnmux.backends.limits import Entry
from attnmux.bench.benchmark import benchmark
from attnmux.errors import describe
from attnmux.isolation.process import Child, ChildFailed
from attnmux.options import probe_timeout
from attnmux.selection.probe_runner import ConformanceCase, run_cases
from gpu_check_parts.report import Row

Failures = Iterator[str | None]
"""What a job yields for each of its cases: the failure, or None. It may end early."""
_WORKLOAD_SECONDS = 1800


def _in_child(function: str, arguments: tuple[object, ...], seconds: float) -> tuple[Any, str | None]:
    """Runs a generator in a child process. Gives its one result and None, or None and why there is none."""
    try:
        with Child(f"{__name__}:{function}", arguments, "attnmux", seconds) as child:
            return child.receive(), None
    except ChildFailed as end:
        return None, f"its process {end}"


def conformance(entry: Entry, device: torch.device, cases: list[ConformanceCase]) -> Failures:
    for outcome in run_cases(entry.target, str(device), cases):
        yield outcome.failure
        if outcome.failure and not outcome.lasting:  # After a time-out, each other case might time out too.
            return


def check(function: str, device: torch.device, *arguments: object) -> Failures:
    """Calls a function of this package, named as "module:name", with the device and the arguments."""
    failure, crash = _in_child("_check_in_child", (function, str(device), arguments), probe_timeout())
    yield failure or crash


def _check_in_child(function: str, device_name: str, arguments: tuple[object, ...]) -> Iterator[str | None]:
    device = torch.empty(0, device=device_name).device
    if device.index:
        torch.accelerator.set_device_index(device.index)
    torch.set_grad_enabled(False)
    yield "ready"
    try:
        pkgutil.resolve_name(f"{__package__}.{function}")(device, *arguments)
    except Exception as error:
        yield describe(error)
    else:
        yield None


def context_parallel(devices: list[torch.device]) -> Failures:
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(len(devices)) as pool:
        ranks = [
            check("context_parallel:check_rank", device, rank, len(devices), f"{folder}/store")
            for rank, device in enumerate(devices)
        ]
        yield next(filter(None, pool.map(next, ranks)), None)


def bench(name: str, device: torch.device) -> Row:
    row, crash = _in_child("_bench_in_child", (name, str(device)), _WORKLOAD_SECONDS)
    return row or {"name": name, "failure": crash}


def _bench_in_child(name: str, device: str) -> Iterator[str | Row]:
    yield "ready"
    os.environ.pop("ATTNMUX_VALIDATE")  # As for a user, probes keep a broken library out of this process.
    try:
        yield benchmark(None, [name], device, "auto", "auto")["workloads"][0]
    except Exception as error:
        yield {"name": name, "failure": describe(error)}
