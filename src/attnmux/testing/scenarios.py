"""The batches on which a backend is compared with the reference."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from attnmux.selection.probe_runner import MIXED, ConformanceCase
from attnmux.specs import ConvSpec, DenseSpec, IndexerSpec, LinearSpec, SparseSpec, Spec, VisionSpec

Lens = tuple[tuple[int, int], ...]
"""Each sequence's (query_len, kv_len)."""
_MAX_ELEMENTS = 1 << 25  # The reference is too slow where keys times heads times head size exceeds this.
_SHORT_KEY_LIMITS = {"window": 24, "chunk": 32, "topk": 128}
_LONG_PROMPT, _LONG_CONTEXT = 2100, 8200
_MANY = 530  # The loops of the planning kernels take 512 sequences or tasks at a time.
_TILE_ROWS = 128  # A prefill kernel's program takes about this many heads of tokens.


@dataclass(frozen=True)
class Scenario:
    """The description of one batch, from which a `Problem` makes the tensors.

    Attributes:
        name: A phrase for the message of a failure, such as "without a cache".
        cached: Whether the call has a cache.
        stale: What the cache holds wherever no query may look.
        key_ranges: Whether each query gets a random range of keys in place of the spec's mask.
        on_device: Whether the batch is a `Batch.on_device`. A kv_len of 0 then marks a padding sequence, and
            the last sequence stands for the rows of `q` that lie past the batch's end.
        at_softcap: Whether the scores are large enough for the softcap to matter.
        indexed: Whether a sparse call gets indices.
        ordinary: Whether this is a step as engines make them, for timing: it has no padding slots, no
            snapshots and no repeated indices.
        for_fusing: Whether only a backend that overrides `Backend.prepare_fused` needs this scenario.
        long: Whether the sequences are long. Only a sample of rows is then compared with the reference, the
            inputs give far keys a weight that shows, and layer 0 is run twice.
        layers: The layers to run, which `Problem` describes.
        planned_sequences: If not 0, no output is checked. The backend's planning kernel is, on another batch
            of this many sequences.
    """

    name: str
    lens: Lens
    cached: bool = True
    stale: float = 100.0
    key_ranges: bool = False
    on_device: bool = False
    at_softcap: bool = False
    indexed: bool = True
    ordinary: bool = False
    for_fusing: bool = False
    long: bool = False
    layers: tuple[int, ...] = (0, 1)
    planned_sequences: int = 0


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
    if (case.long or case.thorough) and case.stage != MIXED:
        long = _long_decode if case.stage == "decode" else _long_prefill
        yield from ((case.spec, scenario) for scenario in long(case, processors))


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
    if serves_uncached := _serves_uncached(spec):
        yield Scenario("without a cache", lens, cached=False)
    if has_cache:
        yield Scenario("with a cache", lens)
    if case.stage == MIXED:
        # In the prefill stage the reference writes, so only here can prompts reach a fused call.
        yield Scenario("with prompts alone", prefill, for_fusing=True)
        return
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
        if case.thorough and has_cache and serves_uncached:
            yield Scenario("with a batch on the device and no cache", padded, cached=False, on_device=True)
    if case.long or case.thorough:  # A backend may reuse what it worked out for a layer of the same form.
        yield Scenario("in two layers of one form", lens[1:3], cached=has_cache, layers=(0, 2))
    if case.thorough:
        longer = ((1, 2100), (1, 5), (1, 1025)) if case.stage == "decode" else ((300, 300), (130, 1100))
        yield Scenario("with every row of longer sequences", longer, cached=has_cache)
        yield Scenario("with many sequences", tuple((few, few + 5 * i) for i in range(33)), cached=has_cache)
        if has_cache and spec.kv_dtype == "auto":
            yield Scenario("with NaN in unused storage", lens, stale=math.nan)


def _serves_uncached(spec: Spec) -> bool:
    # A call cannot mix uncached tokens, which are unquantised, with quantised compressed entries.
    has_quantised_entries = isinstance(spec, SparseSpec) and spec.ratio and spec.kv_dtype != "auto"
    return not (isinstance(spec, LinearSpec | ConvSpec) or has_quantised_entries)


def _long_decode(case: ConformanceCase, processors: int) -> Iterator[Scenario]:
    spec = case.spec
    long = partial(Scenario, cached=not isinstance(spec, VisionSpec), long=True)
    # An indexer that chooses in rounds needs many times its top k for a third round.
    keys = max(_LONG_CONTEXT, 20 * min(spec.topk, 4096)) if isinstance(spec, IndexerSpec) else _LONG_CONTEXT
    tokens = keys * _tokens_per_key(spec)
    yield long(f"over {keys:,} keys", ((1, tokens), (1, 1025)))
    if isinstance(spec, SparseSpec):
        yield long("over many keys without indices", ((1, tokens),), indexed=False, layers=(0,))
    if case.on_device and isinstance(spec, DenseSpec):  # For a graph, keys may be split in another way.
        padded = ((1, 1100), (1, 0), (1, 37), (1, 0))
        yield long("with a long batch on the device", padded, on_device=True, long=False, layers=(0,))
    if processors:
        lens = tuple((1, 1 + 411 * i % 2000) for i in range(_sequences_to_fill(spec, processors)))
        yield long(f"with {len(lens)} long sequences", lens, layers=(0,))


def _long_prefill(case: ConformanceCase, processors: int) -> Iterator[Scenario]:
    """A prompt takes much memory and time, so each kind of call gets one layer of it."""
    spec = case.spec
    long = partial(Scenario, cached=not isinstance(spec, VisionSpec), long=True)
    # A few heads need several prompts to give a softmax kernel more programs than there are SMs.
    count = 1 + processors * _TILE_ROWS // (_LONG_PROMPT * getattr(spec, "heads", _TILE_ROWS))
    prompts = tuple((_LONG_PROMPT + i, _LONG_PROMPT + i) for i in range(count))
    yield long(f"with a prompt of {_LONG_PROMPT:,} tokens", prompts, layers=(0,))
    if _serves_uncached(spec):
        yield long(f"with {_LONG_PROMPT:,} tokens and no cache", prompts, cached=False, layers=(1,))
    if tokens := case.long_prompt:
        yield long(f"with {tokens:,} tokens after a past", ((tokens, tokens + 9),), layers=(0,))
    # Kernels split the keys of so few queries. On a B200 this is just enough for FlashInfer to choose cuDNN.
    yield long("with a chunk of a long prompt", ((127, 2 * _LONG_PROMPT * _tokens_per_key(spec)),))
    if processors and isinstance(spec, LinearSpec):  # Its programs follow the sequences, and not the tokens.
        lens = tuple((300 + i, 300 + 2 * i) for i in range(_sequences_to_fill(spec, processors)))
        yield long(f"with {len(lens)} prompts", lens, layers=(0,))
    if case.on_device and case.strict:
        yield from _large_on_device(spec)


def _large_on_device(spec: Spec) -> Iterator[Scenario]:
    on_device = partial(Scenario, cached=not isinstance(spec, VisionSpec), on_device=True)
    small = ((6, 40), (2, 0))
    yield on_device("in planning long sequences", small, planned_sequences=24)
    yield on_device("in planning many sequences", small, planned_sequences=_MANY, layers=(0,))
    # The work lies at one end of the batch, so that a loop which misses that end misjudges all of it.
    prompt, padding = (_MANY, _MANY + 40), ((0, 0),) * _MANY
    for end, lens in {
        "first": (prompt, *padding, *small),
        "last": (small[0], *padding, prompt, small[1]),
    }.items():
        yield on_device(f"with a prompt {end} in a large batch on the device", lens, long=True, layers=(0,))


def _tokens_per_key(spec: Spec) -> int:
    return spec.ratio if isinstance(spec, IndexerSpec) else 1


def _sequences_to_fill(spec: Spec, processors: int) -> int:
    """Enough sequences for more programs than SMs, if each head of a sequence's cache has a program."""
    heads: int = getattr(spec, "kv_heads", None) or getattr(spec, "value_heads", 1)
    return processors // heads + 2


def _key_limits(spec: Spec) -> dict[str, int]:
    """The spec's fields that limit how many keys a query gets. They show only in sequences that have more."""
    names = ("topk",) if isinstance(spec, IndexerSpec) else ("window", "chunk")
    return {name: value for name in names if (value := getattr(spec, name, None))}


def _beyond_key_limits(spec: Spec, stage: str) -> Iterator[Scenario]:
    """For each key limit that the reference can afford, sequences that are a little longer than it."""
    for name, limit in _key_limits(spec).items():
        if limit * getattr(spec, "heads", 1) * spec._head_size() <= _MAX_ELEMENTS:
            tokens = limit * _tokens_per_key(spec)
            end = tokens + max(tokens // 8, 40)
            lens: Lens = ((1, end),) if stage == "decode" else ((9, end),)
            if tokens <= 256:
                lens += ((1, tokens), (1, tokens + 1)) if stage == "decode" else ((end, end),)
            if isinstance(spec, DenseSpec):  # Without a cache no key is stale, so the fault can be named.
                yield Scenario(f"beyond the {name}, without a cache", lens, cached=False)
            yield Scenario(f"beyond the {name}", lens)
