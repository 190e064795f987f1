"""Which jobs gpu_check.py has left to run, in which order, and running them until its time is up."""

import argparse
import importlib.util
import itertools
import queue
import time
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from multiprocessing.pool import ThreadPool

import torch

from attnmux import hardware
from attnmux.backends import registry
from attnmux.backends.limits import Entry
from attnmux.bench import workloads
from attnmux.errors import InputError
from attnmux.hardware import device_with_values
from attnmux.options import one_of
from attnmux.selection import plugins
from attnmux.selection.loading import unavailable
from attnmux.selection.probe_runner import ConformanceCase
from attnmux.specs import FAMILIES
from attnmux.testing.suite import cases_for, title_of
from gpu_check_parts import jobs
from gpu_check_parts.report import Check, Report, Row

Job = Callable[[], Iterable[tuple[Check, str | None] | Row]]
"""Yields each check with its failure, or a workload's row."""
_CASES_IN_A_JOB = 12
_DEFAULT = "default"  # This stands for the backend in a check that leaves the choice to selection.


def replayed(cases: list[ConformanceCase], device: torch.device) -> list[ConformanceCase]:
    """Chooses the first decode case of each kind of spec and cache, in bfloat16 where there is one."""
    chosen = {}
    for case in sorted(cases, key=lambda x: x.spec.dtype != "bfloat16"):
        can_be_captured = case.on_device or device.type == "cpu"
        if case.stage == "decode" and can_be_captured and case.spec.family not in ("neo", "vision"):
            chosen.setdefault((type(case.spec), case.spec.kv_dtype), case)
    return list(chosen.values())


def _suites(
    options: argparse.Namespace, device: torch.device, report: Report
) -> Iterator[tuple[Entry, list[ConformanceCase]]]:
    """Gives each backend that can run here with its cases, and tells the report why the others cannot."""
    if options.backend:
        entries = [entry for name in options.backend for entry in plugins.registrations(name)]
    else:
        report.left_out |= plugins.broken()
        entries = [entry for entry in registry.every_entry() if entry.name != registry.REFERENCE]
    families = [one_of("--family", x, FAMILIES) for x in options.family or FAMILIES]
    for entry in entries:
        cases = cases_for(entry, device.type, hardware.generation_of(device))
        cases = [case for case in cases if case.spec.family in families]
        if reason := unavailable(entry) if cases else "declares nothing to run here":
            if options.backend and cases:
                raise InputError(f"backend {entry.name} {reason}")
            report.left_out.setdefault(entry.name, reason)
        else:
            yield entry, cases


def _job(checks: list[Check], start: Callable[..., jobs.Failures], *arguments: object) -> Job:
    return lambda: ((check, failure) for failure, check in zip(start(*arguments), checks))


def _single(
    report: Report, check: Check, start: Callable[..., jobs.Failures], *arguments: object
) -> list[Job]:
    """Gives the job of one check, unless an earlier run has its result."""
    return [_job([check], start, *arguments)] if report.expect(check) else []


def _conformance(
    report: Report, entry: Entry, device: torch.device, cases: list[ConformanceCase]
) -> list[Job]:
    """Cuts the cases that have no result into jobs. A thorough case is slow, and gets a job of its own."""
    left = {Check("conformance", entry.name, title_of(case)): case for case in cases}
    checks = [check for check in left if report.expect(check)]
    size = 1 if any(case.thorough for case in cases) else _CASES_IN_A_JOB
    shares = (checks[i : i + size] for i in range(0, len(checks), size))
    return [_job(share, jobs.conformance, entry, device, [left[x] for x in share]) for share in shares]


def _whole_programs(steps: list[str], device: torch.device, report: Report) -> Iterator[Job]:
    if "model" in steps and not importlib.util.find_spec("transformers"):
        report.left_out["model"] = "transformers is not installed"
    elif "model" in steps:
        for title, function in {"hf.enable": "check_enable", "attnmux generate": "check_command"}.items():
            check = Check("model", _DEFAULT, f"a random Llama through {title}")
            yield from _single(report, check, jobs.check, f"models:{function}", device)
    if "ranks" in steps:  # NCCL refuses two ranks on one GPU.
        gpus = [torch.device(device.type, i) for i in range(min(torch.cuda.device_count(), 2))]
        devices = [device] * 2 if device.type == "cpu" else gpus
        check = Check("ranks", _DEFAULT, f"context parallel with {len(devices)} of 2 ranks")
        yield from _single(report, check, jobs.context_parallel, devices)


def _in_turns(lists: list[list[Job]]) -> list[Job]:
    """Interleaves the backends' jobs, so that none waits for all of another's."""
    return list(filter(None, itertools.chain(*itertools.zip_longest(*lists))))


def stages_for(
    options: argparse.Namespace, device: torch.device, report: Report
) -> list[tuple[list[Job], int]]:
    """Lists the jobs that are left, the most telling first, in stages with the number that run at once."""
    thorough, replays, others, timed = [], [], [], []
    for entry, cases in (
        _suites(options, device, report) if {"conformance", "replay"} & {*options.step} else ()
    ):
        if "conformance" in options.step:
            thorough.append(_conformance(report, entry, device, [x for x in cases if x.thorough]))
            others.append(_conformance(report, entry, device, [x for x in cases if not x.thorough]))
        for case in replayed(cases, device) if "replay" in options.step else ():
            check, arguments = Check("replay", entry.name, title_of(case)), (device, entry.target, case)
            replays += _single(report, check, jobs.check, "graph_replay:check_replay", *arguments)
    first = [*_in_turns(thorough), *replays, *_whole_programs(options.step, device, report)]
    if "bench" in options.step:
        standard = workloads.standard("auto", "auto", device.type == "cuda")
        report.workloads = [x.name for x in workloads.starting_with(options.only, standard)]
        timed = [partial(map, jobs.bench, [x], [device]) for x in report.workloads if x not in report.rows]
    at_once = options.jobs or max(hardware.usable_cores() // 2, 1)
    return [(first, at_once), (timed, 1), (_in_turns(others), at_once)]


def _results(stage: list[Job], at_once: int, deadline: float) -> Iterator[tuple[Check, str | None] | Row]:
    """Yields results as they come, until the jobs end or the time is up.

    Nothing waits for a job that is running then. Its child ends once it finds that this process has gone.
    """
    results: queue.SimpleQueue[tuple[Check, str | None] | Row | None] = queue.SimpleQueue()

    def work(job: Job) -> None:
        for result in job() if time.monotonic() < deadline else ():
            results.put(result)
            if time.monotonic() > deadline:
                break

    with ThreadPool(at_once) as pool:
        running = pool.map_async(work, stage, 1, *[lambda _: results.put(None)] * 2)
        try:
            while stage and (result := results.get(timeout=max(deadline - time.monotonic(), 0))):
                yield result
        except queue.Empty:
            return
        running.get()


def run(options: argparse.Namespace) -> bool:
    """Says whether all that was asked for has run, and was right. An aim that is missed is only reported."""
    deadline, device = time.monotonic() + 60 * options.minutes, device_with_values(options.device)
    report = Report(options.report, device)
    if not options.restart:
        report.resume()
    stages = stages_for(options, device, report)
    if not report.expected and not report.workloads:
        raise InputError(f"no backend that was asked for has anything to check on {device}")
    report.save()
    for stage, at_once in stages:
        for result in _results(stage, at_once, deadline):
            if isinstance(result, dict):
                report.rows[result["name"]] = result
                title, failure = f"bench {result['name']}", result["failure"]
            else:
                check, failure = result
                report.failure_of[check], title = failure, " ".join(check)
            report.save()
            print(f"[{report.not_run()} left] {title}: {'FAILED' if failure else 'ok'}", flush=True)
    print(f"{report.verdict()} See {options.report}")
    if report.not_run():
        print("Run the same command again to go on.")
    return report.is_sound()
