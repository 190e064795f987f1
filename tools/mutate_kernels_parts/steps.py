"""The batches on which mutants are tried: the probe's own, and then witnesses that are no part of it."""

import math
import random
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import attnmux as am
from attnmux.backends import registry
from attnmux.selection.probe_runner import MIXED, ConformanceCase
from attnmux.specs import Spec
from attnmux.testing.scenarios import Scenario, scenarios_for


class Subject(NamedTuple):
    """A spec to probe. Long batches take the interpreter a while, so only one spec of a kernel gets them."""

    spec: Spec
    page_size: int = 64
    long: bool = False


_HALF = {"dtype": "float16"}  # The interpreter's matrix product is wrong in bfloat16.
_DENSE = am.DenseSpec(heads=2, kv_heads=1, head_dim=64, **_HALF)
_SPARSE = am.SparseSpec(heads=2, head_dim=80, value_dim=64, scale=0.1, topk=300, **_HALF)
_LINEAR = am.LinearSpec(key_heads=1, value_heads=2, key_dim=64, value_dim=64, **_HALF)
# Together these must reach every mutant that any spec does. The tool lists those that they do not.
SUBJECTS = [
    Subject(_DENSE, long=True),
    Subject(replace(_DENSE, head_dim=80, kv_dtype="fp8", softcap=20.0, sinks=True, alibi=True), 16),
    Subject(replace(_DENSE, head_dim=40, value_dim=160, kv_dtype="int8", window=200, alibi=True), 256),
    Subject(replace(_DENSE, head_dim=70, value_dim=70, kv_dtype="int4", causal=False), 5),
    Subject(am.MLASpec(heads=2, latent_dim=64, rope_dim=16, nope_dim=16, value_dim=16, scale=0.2, **_HALF)),
    Subject(_SPARSE, long=True),
    Subject(replace(_SPARSE, head_dim=576, value_dim=512, topk=2100, kv_dtype="fp8")),
    Subject(replace(_SPARSE, head_dim=512, value_dim=512, window=100, ratio=4, sinks=True, kv_dtype="fp8")),
    Subject(am.IndexerSpec(heads=3, head_dim=32, topk=8, **_HALF), long=True),
    Subject(am.IndexerSpec(heads=130, head_dim=80, topk=8, ratio=4, kv_dtype="fp8", **_HALF)),
    Subject(_LINEAR, long=True),
    Subject(replace(_LINEAR, l2norm=False)),
    Subject(am.ConvSpec(channels=16, width=4, **_HALF), long=True),
]


class Step(NamedTuple):
    """One layer of one scenario. `spec` is the case's, or that with a shorter window or top k."""

    case: ConformanceCase
    spec: Spec
    scenario: Scenario
    is_witness: bool = False

    def __str__(self) -> str:
        return f"{self.spec}: {self.case.stage}, {self.scenario.name}, layer {self.scenario.layers[0]}"


def case_of(subject: Subject, stage: str) -> ConformanceCase:
    entry = registry.find("triton", subject.spec.family)
    assert entry is not None
    return ConformanceCase.for_backend(entry, subject.spec, "HND", subject.page_size, stage)


def steps_of(subjects: list[Subject]) -> list[Step]:
    """The probe's short steps come first, so that few mutants are left for its long ones."""
    steps = [step for subject in subjects for step in (*_of_probe(subject), *_witnesses(subject))]
    return sorted(steps, key=lambda step: (step.is_witness, step.scenario.long))


def _of_probe(subject: Subject) -> Iterator[Step]:
    """A part of the probe, which therefore catches at least what these do."""
    for stage in ("decode", "prefill"):
        case = replace(case_of(subject, stage), long=subject.long)
        for spec, scenario in scenarios_for(case):
            # The sparse family has a program for each token, so its prompts would take minutes.
            is_too_slow = spec.family == "sparse" and max(scenario.lens)[0] >= 2000
            if not (is_too_slow or scenario.for_fusing):
                yield from (
                    Step(case, spec, replace(scenario, layers=(x,))) for x in scenario.layers if x < 2
                )


def _witnesses(subject: Subject) -> Iterator[Step]:
    """Batches that owe nothing to the probe's, with other lengths, other values, and NaN in unused storage.

    If a mutant changes one bit of their results and the probe passes it, the probe is too weak.
    """
    spec, case, draw = subject.spec, case_of(subject, MIXED), random.Random(str(subject.spec)).randint
    most = 12 if spec.family == "sparse" else 200
    stale = math.nan if spec.kv_dtype == "auto" else 100.0

    def lens(count: int, queries: int, past: int) -> tuple[tuple[int, int], ...]:
        return tuple((new := draw(1, queries), new + draw(0, past)) for _ in range(count))

    padding = ((0, 0),) * 1100
    scenarios = [
        Scenario("random lengths", lens(1, most, 3000) + lens(2, 1, 3000) + lens(3, 5, 9), layers=(4,)),
        Scenario("random key ranges", lens(2, 9, 700), key_ranges=spec.family != "linear", layers=(5,)),
        Scenario("a large graph", lens(2, most, 50) + padding + lens(3, 9, 700), on_device=True, layers=(6,)),
    ]
    for scenario in scenarios[: 3 if subject.long else 2]:
        # A batch on the device is checked for writes by comparing caches, which NaN would defeat.
        yield Step(case, spec, scenario if scenario.on_device else replace(scenario, stale=stale), True)
