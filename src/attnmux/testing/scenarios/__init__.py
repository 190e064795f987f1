"""The batches on which a backend is compared with the reference.

`base` describes one. The short ones that every backend gets are here, `features` has those for biases, trees
and what else a backend may declare, and `long` those of thousands of tokens.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from attnmux.selection.probe_runner import MIXED, ConformanceCase
from attnmux.specs import ConvSpec, DenseSpec, IndexerSpec, LinearSpec, SparseSpec, Spec, VisionSpec
from attnmux.testing.scenarios import features
from attnmux.testing.scenarios.base import Lens, Scenario, serves_uncached, tokens_per_key
from attnmux.testing.scenarios.long import long_decode, long_prefill

__all__ = ["Lens", "Scenario", "scenarios_for"]

_MAX_ELEMENTS = 1 << 25  # The reference is too slow where keys times heads times head size exceeds this.
_SHORT_KEY_LIMITS = {"window": 24, "chunk": 32, "topk": 128}


def scenarios_for(case: ConformanceCase, processors: int = 0) -> Iterator[tuple[Spec, Scenario]]:
    """The scenarios of a case, each with the spec to run it on. `processors` is a GPU's number of SMs.

    That is the case's own spec, but a long window, chunk or top k is also tried at a short length. Among
    thousands of keys, one too few would drown in rounding, and a vast window would never be reached.
    """
    yield from ((case.spec, scenario) for scenario in _scenarios(case))
    limits = _key_limits(case.spec)
    shorter: dict[str, Any] = {x: n for x, n in _SHORT_KEY_LIMITS.items() if limits.get(x, 0) > 2 * n}
    if shorter and case.stage != MIXED:
        spec = replace(case.spec, **shorter)  # type: ignore[type-var]
        changes = " and ".join(f"{name} {value}" for name, value in shorter.items())
        layers = (0, 1) if case.thorough else (0,)  # Each layer may need kernels of its own.
        for scenario in _beyond_key_limits(spec, case.stage):
            yield spec, replace(scenario, name=f"{scenario.name}, with {changes}", layers=layers)
        if features.has_trees(case) and case.stage == "prefill":
            yield spec, Scenario(f"with trees and {changes}", ((90, 110),), trees=True, layers=layers)
    if (case.long or case.thorough) and case.stage != MIXED:
        long = long_decode if case.stage == "decode" else long_prefill
        yield from ((case.spec, scenario) for scenario in (*long(case, processors), *features.long(case)))


def _scenarios(case: ConformanceCase) -> Iterator[Scenario]:
    spec, page = case.spec, min(case.page_size, 256)
    decode = ((1, 1), (1, 2), (1, 37), (1, page), (1, 2 * page + 1), (1, 300))
    prefill = ((2, 2), (19, 19), (3, page + 4), (70, 103))
    # Sequences of the two phases alternate, so that one backend's rows are not next to each other.
    mixed = ((1, 9), (5, 5), (0, 4), (1, page + 1), (7, 40), (1, 1))
    lens = {"decode": decode, "prefill": prefill, MIXED: mixed}[case.stage]
    is_stateful, has_cache = isinstance(spec, LinearSpec | ConvSpec), not isinstance(spec, VisionSpec)
    if (ratio := getattr(spec, "ratio", None) or 1) > 1:
        lens += tuple((queries, keys + 3 * ratio - 2) for queries, keys in lens[1:3])
    if not has_cache:
        lens = (*lens, *((queries, queries) for queries, _ in lens))

    if case.stage != MIXED and getattr(spec, "softcap", None):  # Coming first, it lets the fault be named.
        yield Scenario("with scores near the softcap", lens, at_softcap=True)
    if serves_uncached(spec):
        yield Scenario("without a cache", lens, cached=False)
    if has_cache:
        yield Scenario("with a cache", lens)
    if case.stage == MIXED:
        # In the prefill stage the reference writes, so only here can prompts reach a fused call.
        yield Scenario("with prompts alone", prefill, for_fusing=True)
        yield from features.in_both_phases(case)
        return
    yield from features.with_bias(case)  # Coming before the batches of two phases, it can name more faults.
    yield Scenario("beside sequences of the other phase", mixed, cached=has_cache)
    yield from _beyond_key_limits(spec, case.stage)
    few = 1 if case.stage == "decode" else 6
    if isinstance(spec, DenseSpec):
        yield Scenario("with queries that see no key", ((few, 0), (few, few // 2), (few, 9)), cached=False)
    if isinstance(spec, SparseSpec):
        yield Scenario("without indices", lens, indexed=False)
    if case.key_ranges and not is_stateful:  # Each layer needs kernels of its own, so a probe runs one.
        ranged = Scenario("with key ranges", lens, cached=has_cache, key_ranges=True, layers=(1,))
        if case.strict and spec.kv_dtype == "auto":
            ranged = replace(ranged, stale=math.nan)
        yield from (ranged, replace(ranged, layers=(0,), for_fusing=not case.thorough))
    if case.large_batch and case.stage == "decode":
        large = tuple((1, 1 + i % 40) for i in range(case.large_batch))
        yield Scenario(f"with {len(large)} sequences", large, cached=has_cache)
    if case.on_device:
        padded = ((few, 0), (1, 40), (0, 3), (few, few), (1, 0), (few, 2 * few + 17), (0, 0), (2, 0))
        yield Scenario("with a batch on the device", padded, cached=has_cache, on_device=True)
        if case.thorough and has_cache and serves_uncached(spec):
            yield Scenario("with a batch on the device and no cache", padded, cached=False, on_device=True)
    yield from (*features.with_drafts(case), *features.with_trees(case), *features.with_shared_keys(case))
    yield from features.with_states(case)
    if case.long or case.thorough:  # A backend may reuse what it worked out for a layer of the same form.
        yield Scenario("in two layers of one form", lens[1:3], cached=has_cache, layers=(0, 2))
    if case.thorough:
        longer = ((1, 2100), (1, 5), (1, 1025)) if case.stage == "decode" else ((300, 300), (130, 1100))
        yield Scenario("with every row of longer sequences", longer, cached=has_cache)
        yield Scenario("with many sequences", tuple((few, few + 5 * i) for i in range(33)), cached=has_cache)
        if has_cache and spec.kv_dtype == "auto":
            yield Scenario("with NaN in unused storage", lens, stale=math.nan)


def _key_limits(spec: Spec) -> dict[str, int]:
    """The spec's fields that limit how many keys a query gets. They show only in sequences that have more."""
    names = ("topk",) if isinstance(spec, IndexerSpec) else ("window", "chunk")
    return {name: value for name in names if (value := getattr(spec, name, None))}


def _beyond_key_limits(spec: Spec, stage: str) -> Iterator[Scenario]:
    """For each key limit that the reference can afford, sequences that are a little longer than it."""
    for name, limit in _key_limits(spec).items():
        if limit * getattr(spec, "heads", 1) * spec._head_size() <= _MAX_ELEMENTS:
            tokens = limit * tokens_per_key(spec)
            end = tokens + max(tokens // 8, 40)
            lens: Lens = ((1, end),) if stage == "decode" else ((9, end),)
            if tokens <= 256:
                lens += ((1, tokens), (1, tokens + 1)) if stage == "decode" else ((end, end),)
            if isinstance(spec, DenseSpec):  # Without a cache no key is stale, so the fault can be named.
                yield Scenario(f"beyond the {name}, without a cache", lens, cached=False)
            yield Scenario(f"beyond the {name}", lens)
