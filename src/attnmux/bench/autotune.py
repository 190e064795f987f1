"""Times the built-in backends and their variants on one spec, for `selection/autotuning.py`."""

import contextlib
import functools
import math
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from attnmux.attention import Attention
from attnmux.backends import registry
from attnmux.backends.limits import PHASES, unmet
from attnmux.batch import Batch
from attnmux.bench.timer import finished, interleave
from attnmux.selection.autotuning import Row
from attnmux.selection.loading import load
from attnmux.specs import Spec
from attnmux.testing.attentions import attention_on
from attnmux.testing.problems import problem_for
from attnmux.testing.scenarios import Scenario

_SECONDS = 2.0  # No call starts later than this.
_LONGEST_CALL = 0.1  # The workloads shrink until the slowest candidate takes about this many seconds.
_ROUNDS = 7
_SAMPLE_SECONDS = 0.008
_HOPELESS = 3  # A candidate that takes this many times the best time gets no further round.
_PAGE_SIZE = 64
_KEYS = 1024
# A workload has up to _MOST_UNITS units. Then decode has to wait for memory, as it does in a model.
_QUERIES_IN_A_UNIT, _SEQUENCES_IN_A_UNIT, _MOST_UNITS = 32, 4, 8
_Key = tuple[str, str]  # A backend's name and its variant.


def measure(spec: Spec, device: torch.device) -> list[Row]:
    """The time of each candidate in each phase. It is empty unless there is a choice, and all went well."""
    candidates = dict(_candidates(spec, device))
    if len(candidates) < 2:
        return []
    # A new thread is free of the caller's autocast, modes and transforms.
    with ThreadPoolExecutor(1) as thread, contextlib.suppress(MemoryError, RuntimeError):
        return thread.submit(_measure, spec, device, candidates).result()
    return []


def _candidates(spec: Spec, device: torch.device) -> Iterator[tuple[_Key, Attention[Any]]]:
    """The backends that need no probe, in their order of priority. Selection reports one that cannot load."""
    for entry in registry.entries(spec.family):
        if not entry.trusted or entry.name == registry.REFERENCE or spec.family not in entry.families:
            continue
        if any(unmet(entry.limits, spec, device.type, phase) for phase in PHASES):
            continue
        with contextlib.suppress(ImportError):
            for variant in load(entry.target, spec, device)._variants() or [""]:
                backend = load(entry.target, spec, device)
                backend._use_variants(variant, variant)
                both = dict.fromkeys(PHASES, backend)
                yield (entry.name, variant), attention_on(both, spec, device, "HND", _PAGE_SIZE)


@torch.no_grad()
def _measure(spec: Spec, device: torch.device, candidates: Mapping[_Key, Attention[Any]]) -> list[Row]:
    start, rows = time.monotonic(), []
    for number, phase in enumerate(PHASES, 1):
        deadline = start + _SECONDS * number / len(PHASES)
        smallest = _median_times(_calls(spec, device, phase, candidates, 1), device, 1, deadline)
        units = min(int(_LONGEST_CALL / max(smallest.values(), default=math.inf)), _MOST_UNITS)
        larger = _calls(spec, device, phase, candidates, units) if units > 1 else {}
        times = _median_times(larger, device, _ROUNDS, deadline)
        times = times if times.keys() >= smallest.keys() else smallest
        rows += [Row(phase, *key, seconds) for key, seconds in times.items()]
    return rows


def _calls(
    spec: Spec, device: torch.device, phase: str, candidates: Mapping[_Key, Attention[Any]], units: int
) -> dict[_Key, Callable[[], Any]]:
    first: Any = next(iter(candidates.values()))
    queries = units * _QUERIES_IN_A_UNIT if phase == "prefill" else 1
    problem = problem_for(spec, device, Scenario(phase, ((queries, _KEYS),), ordinary=True))
    one, batch = problem.cache(first), problem.batch(_PAGE_SIZE)
    if phase == "prefill":
        return {key: functools.partial(problem.call, attn, batch, one) for key, attn in candidates.items()}
    # Copying a few random pages is far quicker than drawing them all.
    count, pages = units * _SEQUENCES_IN_A_UNIT, _KEYS // _PAGE_SIZE if spec._has_pages else 1
    cache = first.new_cache(count * pages)
    for many, few in zip(problem.stored(cache), problem.stored(one)):
        many.view(count, pages, *many.shape[1:]).copy_(few[-pages:])
    batch = Batch(
        [1] * count, [_KEYS] * count, torch.arange(count * pages).view(count, -1), slots=range(count)
    )
    problem = problem_for(spec, device, Scenario(phase, ((1, 1),) * count, ordinary=True))
    return {key: functools.partial(problem.call, attn, batch, cache) for key, attn in candidates.items()}


def _median_times(
    calls: Mapping[_Key, Callable[[], Any]], device: torch.device, rounds: int, deadline: float
) -> dict[_Key, float]:
    """A candidate that has no time by the deadline is left out. Those of high priority come first."""

    def keep(_: int, times: Mapping[_Key, float]) -> list[_Key]:
        return [key for key in times if times[key] <= _HOPELESS * min(times.values())]

    running = interleave(calls, device, rounds, _SAMPLE_SECONDS, keep, deadline=deadline)
    return {key: result.seconds for key, result in finished(running).items() if result.seconds}
