"""The probe's batches of thousands of tokens: what they reach, and what shows in them."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import attnmux as am
from attnmux.backends import registry
from attnmux.batch import with_key_ranges
from attnmux.selection.probe_runner import ConformanceCase
from attnmux.testing.attentions import attention_on, reference_for
from attnmux.testing.chunked_reference import ChunkedReference
from attnmux.testing.comparing import Mismatch
from attnmux.testing.problems import problem_for
from attnmux.testing.runner import CaseRunner
from attnmux.testing.scenarios import Scenario, scenarios_for

CPU, HALF = torch.device("cpu"), {"dtype": "bfloat16"}
DENSE = am.DenseSpec(heads=2, kv_heads=1, head_dim=16, **HALF)
MLA = am.MLASpec(heads=2, latent_dim=32, rope_dim=8, nope_dim=8, value_dim=16, scale=0.3, **HALF)
SPARSE = am.SparseSpec(heads=2, head_dim=16, value_dim=16, scale=0.3, topk=8, **HALF)
INDEXER = am.IndexerSpec(heads=2, head_dim=16, topk=64, ratio=4, **HALF)
LINEAR = am.LinearSpec(key_heads=1, value_heads=2, key_dim=16, value_dim=8, **HALF)
VISION, CONV = am.VisionSpec(heads=2, head_dim=16, **HALF), am.ConvSpec(channels=8, width=4, **HALF)
EVERY_KIND = [DENSE, VISION, MLA, SPARSE, INDEXER, LINEAR, CONV]


def probe_of(name, spec, stage):
    return ConformanceCase.for_backend(registry.find(name, spec.family), spec, "NHD", 16, stage)


def long_scenarios(case, processors=0):
    return [scenario for _, scenario in scenarios_for(case, processors) if scenario.long]


def run_long(target, case):
    runner = CaseRunner(target, CPU, case)
    for scenario in long_scenarios(case):
        runner.run_scenario(case.spec, scenario)


@pytest.mark.parametrize("spec", EVERY_KIND, ids=str)
def test_every_kind_of_spec_gets_a_long_prompt_and_a_long_decode_which_cpu_passes(spec):
    prefill, decode = (probe_of("cpu", spec, stage) for stage in ("prefill", "decode"))
    assert max(queries for x in long_scenarios(prefill) for queries, _ in x.lens) >= 2000
    assert max(keys for x in long_scenarios(decode) for _, keys in x.lens) >= 8000 * (
        1 + 3 * (spec is INDEXER)
    )
    for case in (prefill, decode):
        run_long(registry.find("cpu", spec.family).target, case)


@pytest.mark.parametrize(("spec", "stage"), [(DENSE, "decode"), (MLA, "prefill"), (LINEAR, "prefill")])
def test_a_fault_that_needs_length_is_found_and_its_row_is_named(spec, stage):
    with pytest.raises(Mismatch, match=f"row {'[01]' if stage == 'decode' else 2099} of the output.*,[12]00"):
        run_long("faulty:WrongWhenLong", probe_of("cpu", spec, stage))


def test_two_runs_must_have_the_same_bits_for_triton_and_only_agree_for_others():
    run_long("faulty:Races", probe_of("fa3", DENSE, "decode"))
    with pytest.raises(Mismatch, match="two runs of one call differ: row 0 of the output has other bits"):
        run_long("faulty:Races", probe_of("triton", DENSE, "decode"))


def test_a_second_run_is_compared_in_the_rows_outside_the_sample_too():
    problem, reference = problem_of(DENSE, (40, 40))
    batch = problem.batch(16)
    first = problem.check(reference, reference, batch)
    assert problem.checked_rows == [0, 31, 39]
    first[7] *= 1.1
    with pytest.raises(Mismatch, match="two runs of one call differ: row 7"):
        problem.check_second_run(first, reference, reference, batch, exactly=False)


def test_a_backend_that_reuses_an_earlier_layers_tensors_is_found():
    with pytest.raises(Mismatch, match="in two layers of one form"):
        CaseRunner("faulty:KeepsQueriesOfEachForm", CPU, probe_of("cpu", DENSE, "decode")).run()


def problem_of(spec, *lens, **scenario):
    problem = problem_for(spec, CPU, Scenario("", lens, **{"long": True} | scenario))
    return problem, reference_for(spec, CPU, "NHD", 16)


@pytest.mark.parametrize("spec", [DENSE, replace(DENSE, alibi=True, softcap=30.0), MLA], ids=str)
def test_a_lost_block_of_32_keys_among_8200_does_not_drown(spec):
    problem, reference = problem_of(spec, (1, 8200), cached=False)

    def over(lo, hi):
        batch = with_key_ranges(problem.batch(16), np.array([lo]), np.array([hi]))
        out, lse = problem.call(reference, batch, None, return_lse=True)
        return out.float(), lse

    expected, _ = over(0, 8200)
    for start in range(0, 8192, 480):
        without, _ = am.merge(*over(0, start), *over(start + 32, 8200))
        with pytest.raises(Mismatch):
            problem.compare(without, expected)


def test_an_indexer_must_not_pass_over_its_best_key():
    problem, reference = problem_of(replace(INDEXER, ratio=1), (1, 8200), cached=False)
    one_more = reference_for(replace(problem.spec, topk=65), CPU, "NHD", 16)
    best = reference_for(replace(problem.spec, topk=1), CPU, "NHD", 16)
    expected, chosen, first = (problem.call(x, problem.batch(16), None) for x in (reference, one_more, best))
    with pytest.raises(Mismatch, match="not among the best 64"):
        problem.compare(chosen[chosen != first][None], expected)


@pytest.mark.parametrize("gate", ["head", "channel"])
@pytest.mark.parametrize("rule", ["delta", "additive"])
@pytest.mark.parametrize("is_usual", [True, False])
def test_the_chunked_reference_is_the_reference(is_usual, rule, gate):
    spec = replace(LINEAR, dtype="float32", l2norm=is_usual, rule=rule, gate=gate)
    fields = {"long": False, "extreme_gates": not is_usual, "checkpoints": not is_usual}
    problem, reference = problem_of(spec, (230, 240), (3, 9), (2, 2), (7, 7), (100, 100), **fields)
    problem.tolerance = 1e-6
    chunked = attention_on({"prefill": ChunkedReference(spec, CPU)}, spec, CPU, "NHD", 16)
    problem.check(chunked, reference, problem.batch(16))


@pytest.mark.parametrize("spec", [DENSE, replace(DENSE, heads=32, kv_heads=8), MLA, LINEAR], ids=str)
def test_a_gpu_gets_more_programs_than_it_has_sms(spec):
    """A program takes a head of a sequence's cache, or in softmax's prefill 128 heads of tokens."""
    heads = getattr(spec, "kv_heads", None) or getattr(spec, "value_heads", 1)
    decode, prefill = (long_scenarios(probe_of("triton", spec, x), 132) for x in ("decode", "prefill"))
    assert max(len(x.lens) for x in decode) * heads > 132
    if spec is LINEAR:
        assert max(len(x.lens) for x in prefill) * heads > 132
    else:
        assert sum(queries for queries, _ in prefill[0].lens) * spec.heads / 128 > 132


def test_the_vendors_switches_by_length_are_reached():
    """FlashInfer counts pairs of a query's head and a key, and FlashQLA the chunks of one sequence."""

    def pairs(spec, longest):
        scenarios = long_scenarios(probe_of("flashinfer", spec, "prefill"))
        cached = [x.lens for x in scenarios if x.cached and max(x.lens)[0] <= longest]
        return max(spec.heads * sum(m * n - m * (m - 1) // 2 for m, n in lens) for lens in cached)

    assert (
        pairs(replace(DENSE, heads=16), 16384) >= 1 << 24 and pairs(replace(DENSE, heads=8), 128) >= 1 << 22
    )
    assert max(x.lens[0][0] for x in long_scenarios(probe_of("flashqla", LINEAR, "prefill"))) > 512 * 64


def test_only_triton_must_not_read_the_keys_between_key_ranges():
    def run(name):
        CaseRunner(
            "faulty:MultipliesByStale",
            CPU,
            replace(probe_of(name, DENSE, "decode"), on_device=False, long=False),
        ).run()

    run("cpu")
    with pytest.raises(Mismatch, match="NaN.*with key ranges"):
        run("triton")
