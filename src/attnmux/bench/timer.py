"""Times calls in interleaved rounds, so that a machine whose speed drifts treats them all alike."""

import math
import statistics
import time
from collections.abc import Callable, Generator, Hashable, Mapping
from typing import Any, NamedTuple, TypeVar

import torch

from attnmux.errors import describe
from attnmux.testing.comparing import Mismatch

KeyT = TypeVar("KeyT", bound=Hashable)
_SAMPLE_SECONDS = 0.01
_HOPELESS = 4


class Result(NamedTuple):
    """Either the seconds of one call, as the median over the rounds, or why the call was not timed."""

    seconds: float | None
    failure: str | None = None


def time_calls(
    calls: Mapping[KeyT, Callable[[], Any]],
    device: torch.device,
    rounds: int = 7,
    check: Callable[[Any], None] | None = None,
) -> dict[KeyT, Result]:
    """Time the calls. One that takes `_HOPELESS` times the best time gets two rounds only."""

    def keep(rounds_done: int, times: Mapping[KeyT, float]) -> list[KeyT]:
        return [key for key in times if rounds_done != 2 or times[key] <= _HOPELESS * min(times.values())]

    return finished(interleave(calls, device, rounds, _SAMPLE_SECONDS, keep, check))


def finished(running: Generator[KeyT, None, dict[KeyT, Result]]) -> dict[KeyT, Result]:
    """Run `interleave` to its end."""
    try:
        while True:
            next(running)
    except StopIteration as finish:
        results: dict[KeyT, Result] = finish.value
        return results


def interleave(
    calls: Mapping[KeyT, Callable[[], Any]],
    device: torch.device,
    rounds: int,
    sample_seconds: float,
    keep: Callable[[int, Mapping[KeyT, float]], list[KeyT]],
    check: Callable[[Any], None] | None = None,
    deadline: float = math.inf,
) -> Generator[KeyT, None, dict[KeyT, Result]]:
    """Time the calls and return their results. Each key is yielded before its call runs, to trace a crash.

    Args:
        calls: What to time. One that raises gets a failure as its result.
        device: The device to synchronise before the clock is read.
        rounds: The timed rounds. One round before them checks each call, and finds how often to repeat it.
        sample_seconds: A quick call is repeated for about this long in each round.
        keep: Gets the number of rounds done and each call's best time, and returns the calls that go on.
        check: Gets each call's first result, and raises Mismatch if it is wrong. That call is not timed.
        deadline: No call starts once `time.monotonic()` has passed this. One that has no round by then gets
            the time of its first run, or is left out if it has had none.
    """
    failures: dict[KeyT, str] = {}
    repeats: dict[KeyT, int] = {}
    first: dict[KeyT, float] = {}
    samples: dict[KeyT, list[float]] = {key: [] for key in calls}

    @torch.no_grad()
    def attempt(key: KeyT) -> None:
        try:
            if key in repeats:
                samples[key].append(_time(calls[key], repeats[key], device))
            else:
                if check is not None:
                    check(calls[key]())
                first[key] = _time(calls[key], 1, device)
                repeats[key] = math.ceil(sample_seconds / max(first[key], 1e-6))
        except Exception as error:
            failures[key] = str(error) if isinstance(error, Mismatch) else describe(error)

    running = list(calls)
    for number in range(rounds + 1):
        # Every other round goes backward, so that no call always meets the same state of the CPU's caches.
        for key in running[:: -1 if number % 2 else 1]:
            if time.monotonic() < deadline:
                yield key
                attempt(key)
        if time.monotonic() >= deadline:
            break
        running = [key for key in running if key not in failures]
        if number > 0 and running:
            running = keep(number, {key: min(samples[key]) for key in running})
    results = {key: Result(statistics.median(samples[key] or [first[key]])) for key in first}
    results |= {key: Result(None, failure) for key, failure in failures.items()}
    return {key: results[key] for key in calls if key in results}


def _time(call: Callable[[], Any], repeats: int, device: torch.device) -> float:
    def now() -> float:
        if device.type != "cpu":
            torch.accelerator.synchronize(device)
        return time.perf_counter()

    start = now()
    for _ in range(repeats):
        call()
    return (now() - start) / repeats
