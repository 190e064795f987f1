"""The child's side: checks and times the entrants of each workload.

Before any of an entrant's code runs, it says whose turn it is, so that a crash has a culprit.
"""

import functools
import itertools
import sys
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from attnmux.bench import WRONG
from attnmux.bench.baselines.base import Peer
from attnmux.bench.candidate import Entrant
from attnmux.bench.copies import copies_for
from attnmux.bench.cost import Cost, cost_of
from attnmux.bench.reference_output import expected_of, unquantised
from attnmux.bench.roofline import Limit, gpu_limits
from attnmux.bench.timer import Result, turns
from attnmux.bench.workloads import Workload
from attnmux.errors import describe
from attnmux.testing.comparing import Mismatch
from attnmux.testing.problems import Problem, problem_for

LOADING = "loading"  # In place of a way, while an entrant's library loads.
NOBODY = -1  # In place of an entrant's number, for the inputs, the yardstick and the limits.
_FEWEST_ROUNDS = 3
_FAR_BEHIND = 1.5  # Times the fastest peer's time.


class Conditions(NamedTuple):
    device: torch.device
    threads: int
    rounds: int
    sample_seconds: float
    cold_bytes: int


class Heat(NamedTuple):
    workload: Workload
    entrants: Mapping[int, Entrant]  # By number.
    default: str = ""  # The backend whose ratio is wanted.


class Turn(NamedTuple):
    entrant: int
    way: str = ""


def run(heats: Sequence[Heat], conditions: Conditions) -> Iterator[Any]:
    """For each heat, turns and then a dict of results."""
    torch.set_num_threads(conditions.threads)
    torch.set_grad_enabled(False)
    if conditions.device.index:
        torch.accelerator.set_device_index(conditions.device.index)
    yield None
    for heat in heats:
        for message in _heat(heat, conditions):
            _end_if_spent(conditions.device)
            yield message


def _heat(heat: Heat, conditions: Conditions) -> Iterator[Any]:
    try:
        outcome = yield from _race(heat, conditions)
    except Exception as error:
        outcome = {"failure": describe(error)}
    yield outcome


def _end_if_spent(device: torch.device) -> None:
    """After a kernel's fault a GPU fails every later call, so that must end the child within its turn."""
    try:
        if device.type != "cpu":
            torch.accelerator.synchronize(device)
    except RuntimeError as error:
        sys.exit(str(error).partition("\n")[0])


def _race(heat: Heat, conditions: Conditions) -> Generator[Turn, None, dict[str, Any]]:
    workload = heat.workload
    ours = problem_for(workload.spec, conditions.device, workload.scenario)
    theirs = unquantised(ours)
    expected = functools.cache(expected_of)
    cold_bytes = conditions.cold_bytes if workload.phase == "decode" and not workload.stays_cached else 0
    calls: dict[Turn, Callable[[], Any]] = {}
    checked = []  # Kept, or a call that leaves rows unwritten could find the right ones in reused memory.
    results: dict[Turn, Result] = {}
    for number, entrant in heat.entrants.items():
        yield Turn(NOBODY)
        problem = theirs if isinstance(entrant, Peer) else ours
        wanted, copies = expected(problem), copies_for(cost_of(problem), cold_bytes)
        try:
            yield Turn(number, LOADING)
            entrant.load()
            yield Turn(number)
            ways = entrant.ways(problem)
        except Exception as error:
            results[Turn(number)] = Result(None, describe(error))
            continue
        for way, make in ways.items():
            turn = Turn(number, way)
            try:
                first = make()
                checked.append(first.call())
                _check(problem, first.read(checked[-1]), wanted)
                calls[turn] = _in_turn([first.call, *(make().call for _ in range(copies - 1))])
            except Mismatch as mismatch:
                results[turn] = Result(None, f"{WRONG}: {mismatch}")
            except Exception as error:
                results[turn] = Result(None, describe(error))
    checked.clear()
    yield Turn(NOBODY)
    cost = cost_of(ours)
    limits = _limits(cost, ours, copies_for(cost, cold_bytes))
    pace = (conditions.rounds, conditions.sample_seconds, functools.partial(_contenders, heat, conditions))
    calls |= {turn: limit.call for turn, limit in limits.items()}
    results |= yield from turns(calls, None, conditions.device, *pace)
    times = {turn.way: limit.share * (results.pop(turn).seconds or 0) for turn, limit in limits.items()}
    return {
        "flops": cost.flops,
        "bytes": cost.nbytes,
        "limits": times if times and all(times.values()) else None,
        "results": [(*turn, *result) for turn, result in results.items()],
    }


def _contenders(heat: Heat, conditions: Conditions, number: int, times: Mapping[Turn, float]) -> list[Turn]:
    """Slow calls that bear on neither the ratio nor the share would take most of the race's time."""
    of_peers = [x for turn, x in times.items() if isinstance(heat.entrants.get(turn.entrant), Peer)]
    bound = max(_FAR_BEHIND * min(of_peers or times.values()), conditions.sample_seconds)
    return [
        turn
        for turn, seconds in times.items()
        if number != _FEWEST_ROUNDS
        or seconds <= bound
        or turn.entrant == NOBODY
        or heat.entrants[turn.entrant].name == heat.default
    ]


def _in_turn(calls: list[Callable[[], Any]]) -> Callable[[], Any]:
    following = itertools.cycle(calls).__next__
    return lambda: following()()


def _check(problem: Problem[Any], output: torch.Tensor, expected: torch.Tensor) -> None:
    if output.shape != expected.shape:
        raise Mismatch(f"its shape is {list(output.shape)}, not {list(expected.shape)}")
    problem.compare(output, expected)


def _limits(cost: Cost, problem: Problem[Any], copies: int) -> dict[Turn, Limit]:
    if problem.device.type == "cuda":
        found = gpu_limits(cost, problem.dtype, problem.device)
        return {Turn(NOBODY, name): limit for name, limit in found.items()}
    if problem.device.type != "cpu":
        return {}
    try:
        from attnmux.backends.cpu.roofline import multiply_add_step, read_step
    except ImportError:
        return {}
    reads = [read_step(cost.nbytes, cost.writes_back) for _ in range(copies)]
    return {
        Turn(NOBODY, "arithmetic"): Limit(multiply_add_step(problem.dtype, cost.flops)),
        Turn(NOBODY, "memory"): Limit(_in_turn(reads)),
    }
