"""Timing calls against each other, fairly on a machine whose speed drifts."""

import math
import statistics
import time
from collections.abc import Callable, Generator, Hashable, Iterable, Mapping
from typing import Any, NamedTuple, TypeVar

import torch

from attnmux.errors import describe
from attnmux.testing.comparing import Mismatch

KeyT = TypeVar("KeyT", bound=Hashable)
_SAMPLE_SECONDS = 0.01  # A quick call is repeated for about this long.
_HOPELESS = 4  # Times the best. After two rounds, such a call is not timed again.


class Result(NamedTuple):
    seconds: float | None  # Of one call: the median over the rounds.
    failure: str | None = None


def race(
    calls: Mapping[KeyT, Callable[[], Any]],
    check: Callable[[Any], None],
    device: torch.device,
    rounds: int = 7,
) -> dict[KeyT, Result]:
    """`check` gets each call's first result and raises Mismatch for a wrong one, which is then not timed."""
    running = turns(calls, check, device, rounds, _SAMPLE_SECONDS, _contenders)
    try:
        while True:
            next(running)
    except StopIteration as finish:
        results: dict[KeyT, Result] = finish.value
        return results


def _contenders(number: int, times: Mapping[KeyT, float]) -> list[KeyT]:
    return [key for key in times if number != 2 or times[key] <= _HOPELESS * min(times.values())]


def turns(
    calls: Mapping[KeyT, Callable[[], Any]],
    check: Callable[[Any], None] | None,
    device: torch.device,
    rounds: int,
    sample_seconds: float,
    contenders: Callable[[int, Mapping[KeyT, float]], Iterable[KeyT]],
) -> Generator[KeyT, None, dict[KeyT, Result]]:
    """A race that names each call before its turn, so that a crash can be traced to it.

    After each timed round, `contenders` gets its number and each call's best time, and says which go on.
    """
    failures: dict[KeyT, str] = {}
    repeats: dict[KeyT, int] = {}
    samples: dict[KeyT, list[float]] = {key: [] for key in calls}

    @torch.no_grad()
    def attempt(key: KeyT) -> None:
        try:
            if key in repeats:
                samples[key].append(_time(calls[key], repeats[key], device))
            else:
                if check is not None:
                    check(calls[key]())
                repeats[key] = math.ceil(sample_seconds / max(_time(calls[key], 1, device), 1e-6))
        except Exception as error:
            failures[key] = str(error) if isinstance(error, Mismatch) else describe(error)

    running = list(calls)
    for number in range(rounds + 1):
        # Each goes first and last in turn, so that none always meets the same state of the caches.
        for key in running[:: -1 if number % 2 else 1]:
            yield key
            attempt(key)
        running = [key for key in running if key not in failures]
        if number > 0 and running:
            running = list(contenders(number, {key: min(samples[key]) for key in running}))
    return {
        key: Result(None, failures[key]) if key in failures else Result(statistics.median(samples[key]))
        for key in calls
    }


def _time(call: Callable[[], Any], repeats: int, device: torch.device) -> float:
    def now() -> float:
        if device.type != "cpu":
            torch.accelerator.synchronize(device)
        return time.perf_counter()

    start = now()
    for _ in range(repeats):
        call()
    return (now() - start) / repeats
