"""What a benchmark's child process runs: it checks the candidates of each case, and then times them."""

import functools
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from attnmux.bench.candidate import BenchmarkCase
from attnmux.bench.cold_cache import copies_for, rotating
from attnmux.bench.cost import cost_of
from attnmux.bench.reference_output import check_output, reference_output, unquantised
from attnmux.bench.report import BACKENDS, BASELINES, WRONG_OUTPUT
from attnmux.bench.roofline import roofline_calls
from attnmux.bench.timer import Result, interleave
from attnmux.errors import describe
from attnmux.testing.comparing import Mismatch
from attnmux.testing.problems import problem_for

HARNESS = "harness"
LOADING = "loading"
_FEWEST_ROUNDS = 3
_FAR_BEHIND = 1.5  # As a multiple of the fastest baseline's time.


class Settings(NamedTuple):
    """A call is repeated for `sample_seconds` in each round. `cold_cache` explains `cold_bytes`."""

    device: torch.device
    threads: int
    rounds: int
    sample_seconds: float
    cold_bytes: int


class CallId(NamedTuple):
    """Names a variant of a candidate.

    The variant is LOADING while the candidate's library loads. The section is HARNESS for the benchmark's own
    code, which makes the inputs and the reference output and measures the roofline.
    """

    section: str
    name: str = ""
    variant: str = ""


def run(cases: Sequence[BenchmarkCase], settings: Settings) -> Iterator[CallId | dict[str, Any] | None]:
    """Yield the messages for the parent process, of which the first only says that the worker is ready.

    A CallId comes before its code runs, so that the parent knows whom to blame for a crash. A dict is the
    outcome of a case. It has either "failure", or "flops", "bytes", "roofline" and "results". Each result is
    a CallId and a timer's Result, as one flat tuple.
    """
    torch.set_num_threads(settings.threads)
    torch.set_grad_enabled(False)
    if settings.device.index:
        torch.accelerator.set_device_index(settings.device.index)
    yield None
    for case in cases:
        try:
            for message in _measure(case, settings):
                _exit_if_faulted(settings.device)
                yield message
        except Exception as error:
            _exit_if_faulted(settings.device)
            yield {"failure": describe(error)}


def _exit_if_faulted(device: torch.device) -> None:
    """After a kernel's fault a GPU fails every later call, so the child ends before it names the next one."""
    try:
        if device.type != "cpu":
            torch.accelerator.synchronize(device)
    except RuntimeError as error:
        sys.exit(str(error).partition("\n")[0])


def _measure(case: BenchmarkCase, settings: Settings) -> Iterator[CallId | dict[str, Any]]:
    workload, device = case.workload, settings.device
    ours = problem_for(workload.spec, device, workload.scenario)
    problems = {BACKENDS: ours, BASELINES: unquantised(ours)}
    expected_for = functools.cache(reference_output)
    cold_bytes = settings.cold_bytes if workload.reads_memory else 0
    calls: dict[CallId, Callable[[], Any]] = {}
    results: dict[CallId, Result] = {}
    outputs = []  # If they were freed, a call that leaves rows unwritten could find right ones in its memory.
    for candidate in case.candidates:
        yield CallId(HARNESS)
        problem = problems[candidate.section]
        named = functools.partial(CallId, candidate.section, candidate.name)
        expected, copies = expected_for(problem), copies_for(cost_of(problem), cold_bytes)
        try:
            yield named(LOADING)
            candidate.load()
            yield named()
            variants = candidate.variants(problem)
        except Exception as error:
            results[named()] = Result(None, describe(error))
            continue
        for variant, prepare in variants.items():
            try:
                first = prepare()
                outputs.append(first.call())
                check_output(problem, first.to_output(outputs[-1]), expected)
                calls[named(variant)] = rotating([first.call, *(prepare().call for _ in range(copies - 1))])
            except Mismatch as mismatch:
                results[named(variant)] = Result(None, f"{WRONG_OUTPUT}: {mismatch}")
            except Exception as error:
                results[named(variant)] = Result(None, describe(error))
    outputs.clear()
    yield CallId(HARNESS)
    cost = cost_of(ours)
    roofline = roofline_calls(cost, ours.dtype, device, copies_for(cost, cold_bytes))
    calls |= {CallId(HARNESS, name): x.call for name, x in roofline.items()}
    keep = functools.partial(_worth_more_rounds, case.default, settings.sample_seconds)
    results |= yield from interleave(calls, device, settings.rounds, settings.sample_seconds, keep)
    least = {x: roofline[x].share * (results.pop(CallId(HARNESS, x)).seconds or 0) for x in roofline}
    yield {
        "flops": cost.flops,
        "bytes": cost.nbytes,
        "roofline": least if least and all(least.values()) else None,
        "results": [(*key, *result) for key, result in results.items()],
    }


def _worth_more_rounds(
    default: str, sample_seconds: float, rounds_done: int, times: Mapping[CallId, float]
) -> list[CallId]:
    """Drop slow calls that bear on neither of the report's ratios, since they would take most of the time."""
    if rounds_done != _FEWEST_ROUNDS:
        return list(times)
    of_baselines = [seconds for key, seconds in times.items() if key.section == BASELINES]
    bound = max(_FAR_BEHIND * min(of_baselines or times.values()), sample_seconds)
    return [key for key in times if times[key] <= bound or key.section == HARNESS or key.name == default]
