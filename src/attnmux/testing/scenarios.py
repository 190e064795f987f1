"""The batches on which a backend is compared with the reference."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from attnmux.selection.probe_runner import MIXED, ConformanceCase
from attnmux.specs import ConvSpec, DenseSpec, IndexerSpec, LinearSpec, SparseSpec, Spec, VisionSpec

Lens = tuple[tuple[int, int], ...]
# The reference cannot afford more keys than this, times heads and channels.
_MOST_ELEMENTS = 1 << 25
_SHORT_REACH = {"window": 24, "chunk": 32, "topk": 128}


@dataclass(frozen=True)
class Scenario:
    name: str
    lens: Lens  # Each sequence's query_len and kv_len.
    cached: bool = True
    stale: float = 100.0  # What storage holds where no query may look.
    key_ranges: bool = False
    on_device: bool = False  # A kv_len of 0 is padding, and the last sequence stands for rows past the batch.
    at_softcap: bool = False  # Scores large enough for the cap to matter.
    indexed: bool = True
    ordinary: bool = (
        False  # For timing: a step as engines make them, with no padding rows, snapshots or repeats.
    )


def scenarios_for(trial: ConformanceCase) -> Iterator[tuple[Spec, Scenario]]:
    yield from ((trial.spec, scenario) for scenario in _scenarios(trial))
    # One key too few among thousands drowns in rounding, and a vast window is never reached.
    shorter: dict[str, Any] = {
        name: short for name, short in _SHORT_REACH.items() if _reaches(trial.spec).get(name, 0) > 2 * short
    }
    if shorter and trial.stage != MIXED:
        spec = replace(trial.spec, **shorter)  # type: ignore[type-var]
        changes = " and ".join(f"{name} {value}" for name, value in shorter.items())
        for scenario in _at_the_edge(spec, trial.stage):
            yield spec, replace(scenario, name=f"{scenario.name}, with {changes}")


def _reaches(spec: Spec) -> dict[str, int]:
    """The fields that limit how many keys a query gets, and so show only in sequences that have more."""
    names = ("topk",) if isinstance(spec, IndexerSpec) else ("window", "chunk")
    return {name: value for name in names if (value := getattr(spec, name, None))}


def _scenarios(trial: ConformanceCase) -> Iterator[Scenario]:
    spec, page = trial.spec, min(trial.page_size, 256)
    decode = ((1, 1), (1, 2), (1, 37), (1, page), (1, 2 * page + 1), (1, 300))
    prefill = ((2, 2), (19, 19), (3, page + 4), (70, 103))
    # Rows of both phases take turns, so a backend's sequences are not next to each other.
    mixed = ((1, 9), (5, 5), (0, 4), (1, page + 1), (7, 40), (1, 1))
    lens = {"decode": decode, "prefill": prefill, MIXED: mixed}[trial.stage]
    is_stateful, has_cache = isinstance(spec, LinearSpec | ConvSpec), not isinstance(spec, VisionSpec)
    if (ratio := getattr(spec, "ratio", None) or 1) > 1:
        lens += tuple((m, n + 3 * ratio - 2) for m, n in lens[1:3])
    if not has_cache:
        lens = (*lens, *((m, m) for m, _ in lens))

    # Unquantised tokens and quantised entries do not share a call.
    has_quantised_entries = isinstance(spec, SparseSpec) and spec.ratio and spec.kv_dtype != "auto"
    serves_uncached = not (is_stateful or has_quantised_entries)
    if serves_uncached:
        yield Scenario("without a cache", lens, cached=False)
    if has_cache:
        yield Scenario("with a cache", lens)
    if trial.stage == MIXED:
        return
    yield Scenario("beside sequences of the other phase", mixed, cached=has_cache)
    yield from _at_the_edge(spec, trial.stage)
    few = 1 if trial.stage == "decode" else 6
    if isinstance(spec, DenseSpec):
        yield Scenario("with queries that see no key", ((few, 0), (few, few // 2), (few, 9)), cached=False)
        if spec.softcap:
            yield Scenario("with scores near the softcap", lens, at_softcap=True)
    if isinstance(spec, SparseSpec):
        yield Scenario("without indices", lens, indexed=False)
    if trial.key_ranges and not is_stateful:
        yield Scenario("with key ranges", lens, cached=has_cache, key_ranges=True)
    if trial.crowd and trial.stage == "decode":
        crowd = tuple((1, 1 + i % 40) for i in range(trial.crowd))
        yield Scenario("with a crowd of sequences", crowd, cached=has_cache)
    if trial.on_device:
        padded = ((few, 0), (1, 40), (0, 3), (few, few), (1, 0), (few, 2 * few + 17), (0, 0), (2, 0))
        yield Scenario("with a batch on the device", padded, cached=has_cache, on_device=True)
        if trial.thorough and has_cache and serves_uncached:
            yield Scenario("with a batch on the device and no cache", padded, cached=False, on_device=True)
    if trial.thorough:
        long = ((1, 2100), (1, 5), (1, 1025)) if trial.stage == "decode" else ((300, 300), (130, 1100))
        yield Scenario("with long sequences", long, cached=has_cache)
        yield Scenario("with many sequences", tuple((few, few + 5 * i) for i in range(33)), cached=has_cache)
        if has_cache and spec.kv_dtype == "auto":
            yield Scenario("with NaN in unused storage", lens, stale=math.nan)


def _at_the_edge(spec: Spec, stage: str) -> Iterator[Scenario]:
    for name, reach in _reaches(spec).items():
        if reach * getattr(spec, "heads", 1) * spec._head_size() <= _MOST_ELEMENTS:
            tokens = reach * (spec.ratio if isinstance(spec, IndexerSpec) else 1)
            end = tokens + max(tokens // 8, 40)
            lens: Lens = ((1, end),) if stage == "decode" else ((9, end),)
            if tokens <= 256:
                lens += ((1, tokens), (1, tokens + 1)) if stage == "decode" else ((end, end),)
            if isinstance(spec, DenseSpec):  # Here every key can be read, so a mistake can be named.
                yield Scenario(f"beyond the {name}, without a cache", lens, cached=False)
            yield Scenario(f"beyond the {name}", lens)
