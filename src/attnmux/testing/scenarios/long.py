"""The batches of thousands of tokens, or of hundreds of sequences."""

from collections.abc import Iterator
from functools import partial

from attnmux.selection.probe_runner import ConformanceCase
from attnmux.specs import DenseSpec, IndexerSpec, LinearSpec, SparseSpec, Spec, VisionSpec
from attnmux.testing.scenarios.base import Scenario, serves_uncached, tokens_per_key

_LONG_PROMPT, _LONG_CONTEXT = 2100, 8200
_MANY = 530  # The loops of the planning kernels take 512 sequences or tasks at a time.
_TILE_ROWS = 128  # A prefill kernel's program takes about this many heads of tokens.


def long_decode(case: ConformanceCase, processors: int) -> Iterator[Scenario]:
    spec = case.spec
    long = partial(Scenario, cached=not isinstance(spec, VisionSpec), long=True)
    # An indexer that chooses in rounds needs many times its top k for a third round.
    keys = max(_LONG_CONTEXT, 20 * min(spec.topk, 4096)) if isinstance(spec, IndexerSpec) else _LONG_CONTEXT
    tokens = keys * tokens_per_key(spec)
    yield long(f"over {keys:,} keys", ((1, tokens), (1, 1025)))
    if isinstance(spec, SparseSpec):
        yield long("over many keys without indices", ((1, tokens),), indexed=False, layers=(0,))
    if case.on_device and isinstance(spec, DenseSpec):  # For a graph, keys may be split in another way.
        padded = ((1, 1100), (1, 0), (1, 37), (1, 0))
        yield long("with a long batch on the device", padded, on_device=True, long=False, layers=(0,))
    if processors:
        lens = tuple((1, 1 + 411 * i % 2000) for i in range(_sequences_to_fill(spec, processors)))
        yield long(f"with {len(lens)} long sequences", lens, layers=(0,))


def long_prefill(case: ConformanceCase, processors: int) -> Iterator[Scenario]:
    """A prompt takes much memory and time, so each kind of call gets one layer of it."""
    spec = case.spec
    long = partial(Scenario, cached=not isinstance(spec, VisionSpec), long=True)
    # A few heads need several prompts to give a softmax kernel more programs than there are SMs.
    count = 1 + processors * _TILE_ROWS // (_LONG_PROMPT * getattr(spec, "heads", _TILE_ROWS))
    prompts = tuple((_LONG_PROMPT + i, _LONG_PROMPT + i) for i in range(count))
    yield long(f"with a prompt of {_LONG_PROMPT:,} tokens", prompts, layers=(0,))
    if serves_uncached(spec):
        yield long(f"with {_LONG_PROMPT:,} tokens and no cache", prompts, cached=False, layers=(1,))
    if tokens := case.long_prompt:
        yield long(f"with {tokens:,} tokens after a past", ((tokens, tokens + 9),), layers=(0,))
    # Kernels split the keys of so few queries. On a B200 this is just enough for FlashInfer to choose cuDNN.
    yield long("with a chunk of a long prompt", ((127, 2 * _LONG_PROMPT * tokens_per_key(spec)),))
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


def _sequences_to_fill(spec: Spec, processors: int) -> int:
    """Enough sequences for more programs than SMs, if each head of a sequence's cache has a program."""
    heads: int = getattr(spec, "kv_heads", None) or getattr(spec, "value_heads", 1)
    return processors // heads + 2
