"""The steps of gpu_check.py, cut into jobs. Each runs in a child process, so this one launches no kernel."""

import argparse
import itertools
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed
from functools import partial
from typing import Any

import torch

from attnmux import hardware
from attnmux.backends import registry
from attnmux.backends.limits import Entry
from attnmux.bench import workloads
from attnmux.bench.benchmark import benchmark
from attnmux.errors import InputError, describe
from attnmux.hardware import device_with_values
from attnmux.isolation.process import Child, ChildFailed
from attnmux.options import one_of, probe_timeout
from attnmux.selection import plugins
from attnmux.selection.loading import unavailable
from attnmux.selection.probe_runner import ConformanceCase, run_cases
from attnmux.specs import FAMILIES
from attnmux.testing.suite import cases_for, title_of
from gpu_check_parts.report import Finding, Report, Row

_CASES_IN_A_JOB = 12
_WORKLOAD_SECONDS = 1800


def in_child(function: str, arguments: tuple[object, ...], seconds: float) -> tuple[Any, str | None]:
    """Runs a generator in a child process. Gives its one result and None, or None and why there is none."""
    try:
        with Child(function, arguments, "attnmux", seconds) as child:
            return child.receive(), None
    except ChildFailed as end:
        return None, f"its process {end}"


def conformance(entry: Entry, device: torch.device, cases: list[ConformanceCase]) -> list[Finding]:
    findings = []
    for case, outcome in zip(cases, outcomes := run_cases(entry.target, str(device), cases)):
        findings.append(Finding("conformance", entry.name, case.spec.family, title_of(case), outcome.failure))
        if outcome.failure and not outcome.lasting:  # After a time-out, each other case might time out too.
            break
    outcomes.close()
    return findings


def replay(entry: Entry, device: torch.device, case: ConformanceCase) -> list[Finding]:
    failure, crash = in_child(
        "gpu_check_parts.graph_replay:replay_in_child", (entry.target, str(device), case), probe_timeout()
    )
    return [Finding("replay", entry.name, case.spec.family, title_of(case), failure or crash)]


def replayed(cases: list[ConformanceCase], device: torch.device) -> list[ConformanceCase]:
    """Chooses the first decode case of each kind of spec and cache, in bfloat16 where there is one."""
    chosen = {}
    for case in sorted(cases, key=lambda x: x.spec.dtype != "bfloat16"):
        can_be_captured = case.on_device or device.type == "cpu"
        if case.stage == "decode" and can_be_captured and case.spec.family not in ("neo", "vision"):
            chosen.setdefault((type(case.spec), case.spec.kv_dtype), case)
    return list(chosen.values())


def jobs_for(
    options: argparse.Namespace, device: torch.device, report: Report
) -> list[Callable[[], list[Finding]]]:
    """Lists the jobs, and tells the report what to expect.

    The replays come first. The backends' conformance jobs then take turns, so that none waits for all of
    another's.
    """
    if options.backend:
        entries = [entry for name in options.backend for entry in plugins.registrations(name)]
    else:
        report.left_out |= plugins.broken()
        entries = [entry for entry in registry.every_entry() if entry.name != registry.REFERENCE]
    families = [one_of("--family", x, FAMILIES) for x in options.family or FAMILIES]
    replays, suites = [], []
    for entry in entries:
        cases = cases_for(entry, device.type, hardware.generation_of(device))
        cases = [case for case in cases if case.spec.family in families]
        if reason := unavailable(entry) if cases else "declares nothing to run here":
            if options.backend and cases:
                raise InputError(f"backend {entry.name} {reason}")
            report.left_out.setdefault(entry.name, reason)
            continue
        if "replay" in options.step:
            replays += [partial(replay, entry, device, case) for case in replayed(cases, device)]
            report.expected["replay", entry.name] += len(replayed(cases, device))
        if "conformance" in options.step:
            shares = (cases[i : i + _CASES_IN_A_JOB] for i in range(0, len(cases), _CASES_IN_A_JOB))
            suites.append([partial(conformance, entry, device, share) for share in shares])
            report.expected["conformance", entry.name] += len(cases)
    return [*replays, *filter(None, itertools.chain(*itertools.zip_longest(*suites)))]


def bench_in_child(name: str, device: str) -> Iterator[str | Row]:
    """Gives the workload's row of the report."""
    yield "ready"
    os.environ.pop("ATTNMUX_VALIDATE")  # As for a user, probes keep a broken library out of this process.
    try:
        yield benchmark(None, [name], device, "auto", "auto")["workloads"][0]
    except Exception as error:
        yield {"name": name, "failure": describe(error)}


def run(options: argparse.Namespace) -> bool:
    """Says whether all that was asked for ran, and was right. An aim that is missed is only reported."""
    device = device_with_values(options.device)
    report = Report(options.report, device)
    if "bench" in options.step:
        standard = workloads.standard("auto", "auto", device.type == "cuda")
        report.workloads = dict.fromkeys(x.name for x in workloads.starting_with(options.only, standard))
    jobs = jobs_for(options, device, report) if options.step != ["bench"] else []
    if not jobs and not report.workloads:
        raise InputError(f"no backend that was asked for has anything to check on {device}")
    report.save()

    pool = ThreadPoolExecutor(options.jobs or min(max(hardware.usable_cores() // 2, 1), 8))
    try:
        for number, done in enumerate(as_completed([pool.submit(job) for job in jobs]), 1):
            findings = done.result()
            report.findings += findings
            report.save()
            failures = sum(bool(x.failure) for x in findings)
            title = f"{findings[0].step} of {findings[0].backend}"
            print(f"[{number}/{len(jobs)}] {title}: {failures} of {len(findings)} failed", flush=True)
    finally:
        pool.shutdown(cancel_futures=True)
    for name in report.workloads:
        print(f"bench {name}", flush=True)
        row, crash = in_child(f"{__name__}:bench_in_child", (name, str(device)), _WORKLOAD_SECONDS)
        report.workloads[name] = row or {"name": name, "failure": crash}
        report.save()
    print(f"{report.verdict()} See {options.report}")
    return report.is_sound()
