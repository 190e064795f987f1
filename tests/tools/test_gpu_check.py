"""tools/gpu_check.py, with the CPU as its device."""

import os
import sys
import threading
from dataclasses import replace
from unittest import mock

import faulty
import gpu_check
import pytest
import torch
from gpu_check_parts import jobs, models, report, steps
from gpu_check_parts.graph_replay import check_replay
from gpu_check_parts.report import Report, against_the_aim

import attnmux as am
from attnmux.backends.triton.linear import backend as linear
from attnmux.selection.probe_runner import ConformanceCase
from attnmux.testing.comparing import Mismatch

CPU = torch.device("cpu")
TRITON = "attnmux.backends.triton:load"
LINEAR = am.LinearSpec(key_heads=1, value_heads=1, key_dim=16, value_dim=16)
DENSE = am.DenseSpec(heads=2, kv_heads=1, head_dim=16)


def decode_of(spec):
    return ConformanceCase(spec, "HND", 64, "decode", key_ranges=False, on_device=True)


@pytest.mark.parametrize("spec", [DENSE, LINEAR, am.ConvSpec(channels=8, width=4)], ids=str)
def test_the_triton_backend_follows_a_batch_that_changes(spec):
    check_replay(CPU, TRITON, decode_of(spec))


def test_a_backend_that_keeps_the_captured_slots_is_found(monkeypatch):
    class Stale(linear.TritonLinear):
        def prepare(self, plan):
            return super().prepare(replace(plan, sources=plan.sources.clone()))

    with pytest.raises(Mismatch):
        check_replay(CPU, Stale, decode_of(LINEAR))


def row(name, query_len, memory=None, **seconds):
    entries = {key: {"seconds": x, "failure": None if x else "wrong output"} for key, x in seconds.items()}
    peers = {"torch": entries.pop("torch")} if "torch" in entries else {}
    limits = memory and {"memory": memory, "arithmetic": 1e-4}
    found = {"name": name, "query_lens": [query_len], "backends": entries, "peers": peers, "failure": None}
    return found | {"limit_seconds": limits, "bytes": 3e9, "flops": 8e10}


@pytest.mark.parametrize(
    ("timed", "measured", "verdict"),
    [
        (row("prefill", 9, triton=2.0, fa3=1.0, torch=3.0), "0.50 times fa3", "missed"),
        (row("prefill", 9, triton=2.0, fa3=None, torch=1.9), "0.95 times torch (baseline)", "met"),
        (row("prefill", 9, triton=2.0), "", "nothing else was timed"),
        (row("decode", 1, 1.7, triton=2.0, fa3=1.0), "85%", "met"),
        (row("decode", 1, 1.5, triton=2.0), "75%", "missed"),
        (row("decode", 1, triton=2.0), "", "no bandwidth was measured"),
        (row("decode", 1, 1.5, triton=None, fa3=1.0), "", "triton was not timed"),
        ({"name": "decode", "failure": "its process crashed"}, "", "triton was not timed"),
    ],
)
def test_each_aim_is_judged_by_its_measure(timed, measured, verdict):
    assert against_the_aim(timed)[1:] == (measured, verdict)


def test_the_report_has_the_aims_beside_the_times(tmp_path):
    found = Report(tmp_path / "report.md", CPU)
    found.workloads = ["decode", "later"]
    found.rows = {"decode": row("decode", 1, 1e-3, triton=2e-3, fa3=None, torch=4e-3)}
    found.save()
    text = found.file.read_text()
    assert "| decode | 80% of memory bandwidth | 50% | missed |" in text and not found.is_sound()
    assert "| decode |  | 2 | failed | 4 | 3000 | 800 |" in text and "Failures: 1. Not run: 1." in text


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Runs the tool with some arguments, and gives the exit status and the report's file."""
    monkeypatch.setattr(sys, "path", list(sys.path))
    file = tmp_path / "report.md"
    with mock.patch.dict(os.environ):
        yield lambda *arguments: (gpu_check.main(["--device=cpu", f"--report={file}", *arguments]), file)


def test_a_crash_costs_nothing_else(run, monkeypatch):
    faulty.add("CrashesInDecode")
    case = replace(decode_of(DENSE), on_device=False)
    # Vision has no cache, so it is not replayed.
    cases = {"cpu": [case], "crashesindecode": [replace(case, spec=am.VisionSpec(heads=1, head_dim=8))]}
    monkeypatch.setattr(steps, "cases_for", lambda entry, *_: cases.get(entry.name, []))
    status, file = run("--step=conformance", "--step=replay", "--jobs=1")
    conformance, replay, failures, left_out = file.read_text().split("\n## ")[1:]
    assert status == 1 and "| crashesindecode | 0 | 1 | 0 |\n| cpu | 1 | 0 | 0 |" in conformance
    assert "| cpu | 1 | 0 | 0 |" in replay and "crashed with SIG" in failures
    assert "| fa3 | declares nothing to run here |" in left_out


@pytest.fixture
def started(monkeypatch):
    """The stages of the conformance cases that start. No process runs them, and every one passes."""
    started, case = [], decode_of(DENSE)
    cases = [replace(case, stage="mixed"), replace(case, stage="prefill"), replace(case, thorough=True)]
    monkeypatch.setattr(steps, "cases_for", lambda entry, *_: cases if entry.name == "cpu" else [])
    monkeypatch.setattr(jobs, "conformance", lambda _, __, cases: (started.append(x.stage) for x in cases))
    return started


def test_a_run_stops_in_time_and_the_next_goes_on(run, started, monkeypatch, capsys):
    released, conformance = threading.Event(), jobs.conformance

    def hanging(entry, device, cases):
        yield from conformance(entry, device, cases[:1])
        released.wait(60 if cases[1:] else 0)

    with mock.patch.object(jobs, "conformance", hanging):
        status, file = run("--step=conformance", "--minutes=0.05")
    released.set()
    assert started == ["decode", "mixed"], "the thorough case comes first"
    assert status == 1 and "| cpu | 2 | 0 | 1 |" in file.read_text() and "again" in capsys.readouterr().out
    assert run("--step=conformance")[0] == 0 and started[2:] == ["prefill"]
    assert "| cpu | 3 | 0 | 0 |" in file.read_text()


@pytest.mark.parametrize("change", ["--restart", "other code", "damage"])
def test_results_are_not_kept_across(run, started, monkeypatch, change):
    _, file = run("--step=conformance")
    if change == "other code":
        monkeypatch.setattr(report, "_digest_of_code", lambda: "other")
    elif change == "damage":
        file.with_name("report.md.json").write_text("[1")
    assert run("--step=conformance", *[change] * change.startswith("-"))[0] == 0 and len(started) == 6


def test_the_model_step_finds_a_slightly_wrong_scale(monkeypatch):
    models.check_enable(CPU)
    enable = models.hf.enable

    def enable_wrongly(model, **options):
        model.model.layers[1].self_attn.scaling *= 1.1
        enable(model, **options)

    monkeypatch.setattr(models.hf, "enable", enable_wrongly)
    with pytest.raises(Mismatch, match="the logits are off"):
        models.check_enable(CPU)


@pytest.mark.extended
def test_the_model_and_ranks_steps_run_in_children(run):
    status, file = run("--step=model", "--step=ranks")
    assert status == 0 and "Cases passed: 3." in file.read_text(), file.read_text()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--device=meta"], "holds no values"),
        (["--backend=tritn"], "the nearest valid name is 'triton'"),
        (["--backend=fa3", "--step=replay"], "no backend that was asked for has anything to check on cpu"),
        (["--family=dens"], "--family must be one of"),
        (["--only=x"], "no workload's name starts with 'x'"),
        ([f"--report={__file__}/report.md"], "File exists"),
    ],
)
def test_bad_options_end_before_any_job(run, children, arguments, cause):
    status, file = run(*arguments)
    assert cause in status and not children and not file.exists()


def test_a_missing_dependency_is_named_with_its_remedy(run, monkeypatch):
    monkeypatch.setattr(gpu_check, "pure_dependencies", lambda: ["rich", "not_installed"])
    with pytest.raises(SystemExit, match="lacks not_installed; `make gpu-check-stage`"):
        run()
