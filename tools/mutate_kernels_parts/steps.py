"""The batches on which mutants are tried: the probe's own, and then witnesses that are no part of it."""

import math
import random
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import attnmux as am
from attnmux.backends import registry
from attnmux.selection.probe_runner import MIXED, ConformanceCase
from attnmux.specs import Spec
from attnmux.testing.scenarios import Scenario, scenarios_for


class Subject(NamedTuple):
    """A spec to probe. The interpreter is slow, so it gets only the scenarios that add something.

    Attributes:
        scenarios: Phrases, of which a scenario needs one in "its stage, its name". The others are left out.
    """

    spec: Spec
    scenarios: tuple[str, ...]
    page_size: int = 64


_HALF = {"dtype": "float16"}  # The interpreter's matrix product is wrong in bfloat16.
_DENSE = am.DenseSpec(heads=2, kv_heads=1, head_dim=64, **_HALF)
_SPARSE = am.SparseSpec(heads=2, head_dim=16, value_dim=16, scale=0.1, topk=40, **_HALF)
_INDEXER = am.IndexerSpec(heads=3, head_dim=32, topk=8, **_HALF)
_LINEAR = am.LinearSpec(key_heads=1, value_heads=2, key_dim=64, value_dim=64, **_HALF)
_CACHED, _UNCACHED, _ON_DEVICE = (
    "decode, with a cache",
    "decode, without a cache",
    "with a batch on the device",
)
_PREFILL, _PLANNING, _LARGE = "prefill, with a cache", "planning long", "in a large batch"
_GATES, _DRAFTS = "with gates from", "planning parents"
_SHORT, _DECODE, _PROMPT = (_CACHED, _UNCACHED, _PREFILL, _ON_DEVICE), "8,200 keys", "a prompt of"
# Together these should reach every mutant that any spec does. The tool lists those that they do not.
SUBJECTS = [
    Subject(
        am.ConvSpec(channels=16, width=4, **_HALF),
        (*_SHORT, "other phase", "planning", _LARGE, "trees", "checkpoints"),
    ),
    Subject(am.ConvSpec(channels=16, width=4, activation=None, **_HALF), (_CACHED,)),
    Subject(
        _DENSE, (*_SHORT, "key ranges", "see no key", _PLANNING, _DECODE, "chunk of", _PROMPT, "long batch")
    ),
    Subject(
        replace(_DENSE, head_dim=80, kv_dtype="fp8", softcap=20.0, sinks=True, alibi=True),
        (_CACHED, "decode, with scores"),
        16,
    ),
    Subject(
        replace(_DENSE, head_dim=40, value_dim=160, kv_dtype="int8", window=200, alibi=True),
        (_CACHED, "decode, beyond", _PLANNING),
        256,
    ),
    Subject(
        replace(_DENSE, head_dim=70, value_dim=70, kv_dtype="int4", causal=False, chunk=32),
        (_CACHED, _PLANNING),
        5,
    ),
    Subject(replace(_DENSE, alibi=True), ("trees", _DRAFTS)),
    Subject(replace(_DENSE, window=3), (_DRAFTS, "trees on the device")),
    Subject(replace(_DENSE, bias=True), ("a bias", "a mask", "a long mask", f"decode, {_ON_DEVICE}")),
    Subject(am.VisionSpec(heads=1, head_dim=16, **_HALF), (_ON_DEVICE, "planning")),
    Subject(
        am.MLASpec(heads=1, latent_dim=80, rope_dim=144, nope_dim=16, value_dim=16, scale=0.1, **_HALF),
        (_CACHED,),
    ),
    Subject(_SPARSE, (_CACHED, _UNCACHED, f"decode, {_ON_DEVICE}", "decode, without indices")),
    Subject(replace(_SPARSE, topk=130), (_LARGE,)),
    Subject(replace(_SPARSE, topk=2100), (_CACHED, _DECODE)),
    Subject(replace(_SPARSE, head_dim=576, value_dim=512, kv_dtype="fp8"), (_CACHED,)),
    Subject(
        replace(_SPARSE, head_dim=512, value_dim=512, window=100, ratio=4, sinks=True, kv_dtype="fp8"),
        (_CACHED,),
    ),
    Subject(replace(_SPARSE, window=100, ratio=4), (_CACHED, "decode, without indices", _PLANNING)),
    Subject(replace(_SPARSE, ratio=4), (_PLANNING,)),
    Subject(_INDEXER, (_CACHED, _PREFILL, _ON_DEVICE)),
    Subject(replace(_INDEXER, kv_dtype="fp8"), (_CACHED,)),
    Subject(replace(_INDEXER, heads=16, topk=128), (_DECODE,)),
    Subject(replace(_INDEXER, heads=130, head_dim=81, ratio=4, kv_dtype="fp8"), (_CACHED, _PLANNING)),
    Subject(_LINEAR, (*_SHORT, "other phase", "checkpoints", "trees")),
    Subject(replace(_LINEAR, l2norm=False), (_CACHED, _PREFILL)),
    Subject(replace(_LINEAR, gate="channel"), (_CACHED, _PREFILL, _GATES)),
    Subject(replace(_LINEAR, rule="additive", l2norm=False), (_CACHED, _PREFILL, _GATES, "large steps")),
    Subject(replace(_LINEAR, gate="channel", dtype="float32"), (_PREFILL,)),
    Subject(replace(_LINEAR, rule="additive", gate="channel"), (_PREFILL,)),
]


class Step(NamedTuple):
    """One layer of one scenario. `spec` is the case's, or that with a shorter window or top k."""

    case: ConformanceCase
    spec: Spec
    scenario: Scenario
    is_long: bool = False
    is_witness: bool = False

    def __str__(self) -> str:
        return f"{self.spec}: {self.case.stage}, {self.scenario.name}, layer {self.scenario.layers[0]}"


def case_of(subject: Subject, stage: str) -> ConformanceCase:
    entry = registry.find("triton", subject.spec.family)
    assert entry is not None
    return ConformanceCase.for_backend(entry, subject.spec, "HND", subject.page_size, stage)


def steps_of(subjects: list[Subject]) -> list[Step]:
    """The probe's short steps come first, so that few mutants are left for the others. Those go by size."""
    steps = [step for subject in subjects for step in (*_of_probe(subject), *_witnesses(subject))]
    return sorted(steps, key=lambda step: _size(step.scenario) if step.is_long or step.is_witness else 0)


def _size(scenario: Scenario) -> int:
    """The interpreter's time follows the number of programs, of which a sequence or a query has about one."""
    return scenario.planned_sequences + sum(1 + queries for queries, _ in scenario.lens)


def _of_probe(subject: Subject) -> Iterator[Step]:
    """A part of the probe, which therefore catches at least what these do."""
    for stage in ("decode", "prefill"):
        case = case_of(subject, stage)
        short = set(scenarios_for(replace(case, long=False)))
        for spec, scenario in scenarios_for(case):
            is_long = (spec, scenario) not in short
            if any(x in f"{stage}, {scenario.name}" for x in subject.scenarios) and not scenario.for_fusing:
                for layer in scenario.layers:
                    yield Step(case, spec, replace(scenario, layers=(layer,)), is_long)


def _witnesses(subject: Subject) -> Iterator[Step]:
    """Batches that owe nothing to the probe's, with other lengths, other values, and NaN in unused storage.

    If a mutant changes one bit of their results and the probe passes it, the probe is too weak.
    """
    spec, case, draw = subject.spec, case_of(subject, MIXED), random.Random(str(subject.spec)).randint
    most, past = (3, 400) if spec.family == "sparse" else (150, 900)
    stale = math.nan if spec.kv_dtype == "auto" else 100.0

    def lens(count: int, queries: int, past: int) -> tuple[tuple[int, int], ...]:
        return tuple((new := draw(1, queries), new + draw(0, past)) for _ in range(count))

    scenario = Scenario("random lengths", (), cached=spec.family != "vision", stale=stale)
    kinds: list[dict[str, Any]] = [
        {"lens": lens(1, most, past) + lens(1, 1, past) + lens(2, 3, 9), "layers": (4,)},
        {"lens": lens(1, 5, 300), "key_ranges": spec.family != "linear", "layers": (5,)},
        {"lens": (*lens(1, 5, 300), *lens(2, 2, 9), (2, 0)), "on_device": True, "layers": (7,)},
    ]
    if any("trees" in phrase for phrase in subject.scenarios):
        drafts = {"trees": True, "checkpoints": spec.family == "linear"}
        kinds += [
            {"lens": lens(2, most, past) + lens(2, 9, 9), "layers": (4,), **drafts},
            {
                "lens": (*lens(2, 40, 300), *lens(2, 9, 9), (2, 0)),
                "on_device": True,
                "layers": (7,),
                **drafts,
            },
        ]
    for changes in kinds:
        yield Step(case, spec, replace(scenario, **changes), is_witness=True)
