"""The jobs of gpu_check.py. Each runs in a child process, so this one launches no kernel."""

import itertools
import os
from concurrent.futures import ThreadPoolExecutor, as_completed
from functools import partial

from gpu_check_report import Finding, Report

from attnmux import hardware
from attnmux.backends import registry
from attnmux.bench import workloads
from attnmux.bench.benchmark import benchmark
from attnmux.errors import InputError, describe
from attnmux.hardware import device_with_values
from attnmux.isolation.process import Child, Ended
from attnmux.options import one_of, probe_timeout
from attnmux.selection import plugins
from attnmux.selection.loading import unavailable
from attnmux.selection.probe_runner import run_cases
from attnmux.specs import FAMILIES
from attnmux.testing.suite import cases_for, title_of

_CASES_IN_A_JOB = 12
_WORKLOAD_SECONDS = 1800


def in_child(function, arguments, seconds):
    """The one result of a generator, and None; or None, and why there is none."""
    try:
        with Child(function, arguments, "attnmux", seconds) as child:
            return child.receive(), None
    except Ended as end:
        return None, f"its process {end}"


def conformance(entry, device, trials):
    findings = []
    for trial, outcome in zip(trials, outcomes := run_cases(entry.target, str(device), trials)):
        findings.append(
            Finding("conformance", entry.name, trial.spec.family, title_of(trial), outcome.failure)
        )
        if outcome.failure and not outcome.lasting:  # Each of the others might take as long to fail.
            break
    outcomes.close()
    return findings


def replay(entry, device, trial):
    failure, crash = in_child("graph_replay:examine", (entry.target, str(device), trial), probe_timeout())
    return [Finding("replay", entry.name, trial.spec.family, title_of(trial), failure or crash)]


def replayed(trials, device):
    """The first decode of each kind of spec and cache, in bfloat16 where there is one."""
    chosen = {}
    for trial in sorted(trials, key=lambda x: x.spec.dtype != "bfloat16"):
        can_be_captured = trial.on_device or device.type == "cpu"
        if trial.stage == "decode" and can_be_captured and trial.spec.family not in ("neo", "vision"):
            chosen.setdefault((type(trial.spec), trial.spec.kv_dtype), trial)
    return list(chosen.values())


def jobs_for(options, device, report):
    """Replay's come first, and no backend's wait for all of another's."""
    if options.backend:
        entries = [entry for name in options.backend for entry in plugins.registrations(name)]
    else:
        report.left_out |= plugins.broken()
        entries = [entry for entry in registry.every_entry() if entry.name != registry.REFERENCE]
    families = [one_of("--family", x, FAMILIES) for x in options.family or FAMILIES]
    replays, suites = [], []
    for entry in entries:
        trials = cases_for(entry, device.type, hardware.generation_of(device))
        trials = [trial for trial in trials if trial.spec.family in families]
        if reason := unavailable(entry) if trials else "declares nothing to run here":
            if options.backend and trials:
                raise InputError(f"backend {entry.name} {reason}")
            report.left_out.setdefault(entry.name, reason)
            continue
        if "replay" in options.step:
            replays += [partial(replay, entry, device, trial) for trial in replayed(trials, device)]
            report.expected["replay", entry.name] += len(replayed(trials, device))
        if "conformance" in options.step:
            shares = (trials[i : i + _CASES_IN_A_JOB] for i in range(0, len(trials), _CASES_IN_A_JOB))
            suites.append([partial(conformance, entry, device, share) for share in shares])
            report.expected["conformance", entry.name] += len(trials)
    return [*replays, *filter(None, itertools.chain(*itertools.zip_longest(*suites)))]


def bench_one(name, device):
    """In a child."""
    yield "ready"
    os.environ.pop("ATTNMUX_VALIDATE")  # As for a user, probes keep a broken library out of this process.
    try:
        yield benchmark(None, [name], device, "auto", "auto")["workloads"][0]
    except Exception as error:
        yield {"name": name, "failure": describe(error)}


def run(options):
    """Whether all that was asked for ran, and was right. An aim that is missed is only reported."""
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
        row, crash = in_child("gpu_check_steps:bench_one", (name, str(device)), _WORKLOAD_SECONDS)
        report.workloads[name] = row or {"name": name, "failure": crash}
        report.save()
    print(f"{report.verdict()} See {options.report}")
    return report.is_sound()
