"""A first `build` on an unmeasured class of CPU. This CPU is made to look like one."""

import json
import time

import pytest
import torch
from masked import Masked
from torch._subclasses.fake_tensor import FakeTensorMode

import attnmux as am
from attnmux import _native, hardware
from attnmux.bench import autotune, timer
from attnmux.functions import sdpa as drop_in
from attnmux.selection import disk_cache, tuning
from attnmux.selection.autotuning import Row

SPEC = am.DenseSpec(heads=4, kv_heads=2, head_dim=32, dtype="bfloat16")
SETS = _native.instruction_sets()[:-1] or ["generic"]
BEST, LOWEST = SETS[0], SETS[-1]


@pytest.fixture(autouse=True)
def unmeasured(isolated, monkeypatch):
    facts = hardware._cpu_facts() | {"vendor_id": "GenuineIntel", "cpu family": "6", "model": "143"}
    monkeypatch.setattr(hardware, "_cpu_facts", lambda: facts)
    monkeypatch.delenv("ATTNMUX_AUTOTUNE")


@pytest.fixture
def timed(monkeypatch):
    """Makes up the timings: 1 for what is not named in the dict that it gives. `timed["runs"]` counts."""
    seconds = {"runs": 0}

    def measure(spec, device):
        seconds["runs"] += 1
        keys = [key for key, _ in autotune._candidates(spec, device)]
        return [
            Row(x, *key, seconds.get((x, key[1] or key[0]), 1.0))
            for x in ("prefill", "decode")
            for key in keys
        ]

    monkeypatch.setattr(autotune, "measure", measure)
    return seconds


@pytest.mark.parametrize(
    ("vendor", "family", "model", "flags", "is_measured"),
    [
        ("AuthenticAMD", "25", "1", "avx2", True),
        ("AuthenticAMD", "26", "2", "avx512_bf16", True),
        ("AuthenticAMD", "23", "49", "avx2", False),
        ("GenuineIntel", "6", "85", "avx512f", True),
        ("GenuineIntel", "6", "85", "avx512f avx512_bf16", False),
        ("GenuineIntel", "6", "143", "amx_bf16", False),
        (None, None, None, None, False),
    ],
)
def test_which_cpus_count_as_measured(monkeypatch, vendor, family, model, flags, is_measured, timed):
    facts = {"vendor_id": vendor, "cpu family": family, "model": model, "flags": flags} if vendor else {}
    monkeypatch.setattr(hardware, "_cpu_facts", lambda: facts)
    assert am.select(SPEC).decode.source == ("priority" if is_measured else "tuning")
    assert timed["runs"] == (not is_measured)


@pytest.mark.parametrize(
    "spec",
    [
        SPEC,
        am.DenseSpec(heads=1, head_dim=32, kv_dtype="int4"),
        am.ConvSpec(channels=4, width=4, dtype="bfloat16"),
    ],
    ids=str,
)
def test_the_real_timing_leaves_the_callers_state_alone(spec, monkeypatch):
    monkeypatch.setattr(autotune, "_ROUNDS", 1)
    monkeypatch.setattr(autotune, "_SECONDS", 600)
    candidates, random_state = (
        len(dict(autotune._candidates(spec, torch.device("cpu")))),
        torch.get_rng_state(),
    )
    with torch.autocast("cpu"), torch.device("meta"), FakeTensorMode(allow_non_fake_inputs=True):
        selection = am.select(spec)
    assert torch.get_rng_state().equal(random_state)
    for phase in ("prefill", "decode") if candidates > 1 else ():
        times = selection.to_dict()["autotuned"][phase]
        assert times.count(" ms") == candidates and f"{phase}: {times}" in str(selection)


def test_no_call_starts_after_the_deadline(monkeypatch):
    clock = [0.0]
    for name in ("monotonic", "perf_counter"):
        monkeypatch.setattr(time, name, lambda: clock[0])
    calls = {x: lambda x=x: clock.__setitem__(0, clock[0] + x) for x in (0.25, 1.0, 0.5)}
    running = timer.interleave(calls, torch.device("cpu"), 7, 0.01, lambda _, times: list(times), deadline=1)
    assert timer.finished(running) == {0.25: (0.25, None), 1.0: (1.0, None)} and clock == [1.25]


@pytest.mark.skipif(BEST == LOWEST, reason="needs two instruction sets beside the generic one")
def test_each_phase_gets_its_fastest_instruction_set(timed, monkeypatch):
    timed["prefill", LOWEST], timed["decode", LOWEST] = 0.5, 0.97  # The second is within the noise.
    attn = am.build(SPEC, page_size=16)
    assert str(attn.selection.prefill) == f"cpu [{LOWEST}] (by tuning)"
    assert str(attn.selection.decode) == f"cpu [{BEST}] (by tuning)"
    assert attn.selection.prefill.rejected["sdpa"] == ("measured 1e+03 ms against cpu's 500 ms",)
    case = Masked(attn, [(1, 70), (40, 90)])
    case.check()
    mixed = case.run()
    for name, rows in ((BEST, slice(1)), (LOWEST, slice(1, None))):
        monkeypatch.setenv("ATTNMUX_CPU_ISA", name)
        case.attn = am.build(SPEC, backend="cpu", page_size=16)
        assert case.attn.selection.prefill._detail == name and case.run()[rows].equal(mixed[rows])


def test_a_faster_sdpa_serves_only_specs_like_the_one_that_was_timed(timed):
    timed["prefill", "sdpa"] = 0.5
    selection = am.select(SPEC)
    assert (selection.prefill.backend, selection.decode.backend, selection.layout) == ("sdpa", "cpu", "HND")
    assert am.select(am.VisionSpec(heads=2, head_dim=8, dtype="bfloat16")).prefill.backend == "sdpa"
    capped = am.select(am.DenseSpec(heads=2, head_dim=8, softcap=5.0, dtype="bfloat16")).prefill
    assert (capped.backend, capped.source, timed["runs"]) == ("cpu", "priority", 1)


def test_the_drop_in_leaves_the_call_to_a_faster_torch(timed, monkeypatch):
    timed["prefill", "sdpa"], x = 0.5, torch.randn(1, 2, 5, 8)
    monkeypatch.setattr(drop_in, "_warned", set())
    monkeypatch.setattr(drop_in, "_serving", drop_in._serving.__wrapped__)
    with pytest.warns(am.FallbackWarning, match="no other backend is chosen"):
        out = am.scaled_dot_product_attention(x, x, x)
    assert out.equal(torch.nn.functional.scaled_dot_product_attention(x, x, x))


def test_explicit_choices_plugins_and_tune_win(timed, monkeypatch):
    timed["prefill", "sdpa"] = 0.5
    assert am.select(SPEC, backend="sdpa").to_dict().get("autotuned") is None and not timed["runs"]
    assert am.select(SPEC, backend="cpu").prefill.backend == "cpu"
    cpu = torch.device("cpu")
    rows = [tuning.Timing("prefill", name, "HND", 64, x) for name, x in (("cpu", 1.0), ("sdpa", 2.0))]
    tuning.save(SPEC, cpu, rows, {})
    assert am.select(SPEC).prefill.backend == "cpu"
    limits, other = am.Limits(phases=["prefill"]), am.DenseSpec(heads=1, head_dim=8, dtype="bfloat16")
    am.register("mine", "attnmux.backends.sdpa:load", families=["dense"], priority=1000, limits=limits)
    assert am.select(other, validate=False).prefill.backend == "mine"


def test_the_switch(timed, monkeypatch):
    monkeypatch.setenv("ATTNMUX_AUTOTUNE", "0")
    assert am.select(SPEC).prefill.source == "priority"
    monkeypatch.setenv("ATTNMUX_AUTOTUNE", "sometimes")
    with pytest.raises(am.InputError, match="ATTNMUX_AUTOTUNE"):
        am.select(SPEC)
    monkeypatch.delenv("ATTNMUX_AUTOTUNE")
    assert am.select(SPEC, platform="cpu").prefill.source == "priority" and not timed["runs"]


@pytest.mark.parametrize("damage", ["{", {"timings": [["prefill", "cpu", BEST, -1.0]]}, {"timings": 3}])
def test_the_result_is_remembered_until_it_is_damaged_or_cleared(timed, damage):
    am.select(SPEC), am.select(SPEC)
    (file,) = (x for x in disk_cache.files("autotuning") if x.suffix == ".json")
    assert timed["runs"] == 1
    file.write_text(damage if isinstance(damage, str) else json.dumps(json.loads(file.read_text()) | damage))
    assert am.select(SPEC).decode.source == "tuning" and timed["runs"] == 2
    assert disk_cache.clear()["autotuning"] == 1


def test_a_timing_that_fails_leaves_the_priorities_and_is_not_repeated(monkeypatch):
    attempts = []

    def fail(*_):
        attempts.append(1)
        raise MemoryError

    monkeypatch.setattr(autotune, "_measure", fail)
    assert {am.select(SPEC).decode.source for _ in range(2)} == {"priority"}
    assert len(attempts) == 1 and not disk_cache.count("autotuning")
