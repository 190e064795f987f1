"""`attnmux bench`, on tiny workloads."""

import dataclasses
import importlib
import json
import os
import re
import sys
from pathlib import Path
from xml.etree import ElementTree

import faulty
import mock_baselines
import pytest
import torch
from PIL import Image

import attnmux as am
from attnmux.bench import baselines, benchmark, chart, cold_cache, roofline, runner, worker, workloads
from attnmux.bench.backends import case_for
from attnmux.bench.baselines.onnx_runtime import OnnxRuntime
from attnmux.bench.baselines.pytorch import Torch, varlen_call
from attnmux.bench.candidate import BenchmarkCase
from attnmux.bench.cost import Cost, cost_of
from attnmux.bench.reference_output import reference_output
from attnmux.bench.report import BACKENDS, BASELINES
from attnmux.bench.worker import HARNESS, CallId
from attnmux.bench.workloads import Workload
from attnmux.cli import reports
from attnmux.testing.problems import problem_for

CPU = torch.device("cpu")
QUICK = worker.Settings(CPU, torch.get_num_threads(), rounds=1, sample_seconds=1e-6, cold_bytes=1 << 14)
HEADS = {"heads": 4, "kv_heads": 2, "head_dim": 32}
DENSE = am.DenseSpec(**HEADS)
MLA = am.MLASpec(heads=2, latent_dim=32, rope_dim=8, nope_dim=16, value_dim=16, scale=0.2)
LINEAR = am.LinearSpec(key_heads=2, value_heads=4, key_dim=16, value_dim=8)
SPARSE = am.SparseSpec(heads=2, head_dim=32, value_dim=32, scale=0.2, topk=4, window=8, ratio=4)
DECODE, PREFILL = ((1, 40), (1, 40)), ((20, 20),)


@pytest.fixture
def tiny(monkeypatch):
    """Two small workloads in place of the standard ones, and torch as the only baseline."""
    small = [Workload("decode-tiny", DENSE, DECODE), Workload("prefill-tiny", DENSE, PREFILL)]
    monkeypatch.setattr(workloads, "standard", lambda *_: small)
    monkeypatch.setattr(baselines, "KNOWN", (Torch(),))
    monkeypatch.setattr(cold_cache, "cold_bytes", lambda _: 1 << 16)
    monkeypatch.setattr(benchmark, "_SAMPLE_SECONDS", 1e-6)


@pytest.fixture
def without_child(tiny, monkeypatch):
    """Where nothing crashes, the worker can run in this process."""

    class Here:
        def __init__(self, function, arguments, *_):
            self.messages = worker.run(*arguments)

        def __enter__(self):
            next(self.messages)

        def __exit__(self, *_):
            self.messages.close()

        def receive(self):
            return json.loads(json.dumps(next(self.messages)))

    monkeypatch.setattr(runner, "Child", Here)


@pytest.fixture
def report(without_child):
    return json.loads(json.dumps(benchmark.benchmark(None, [], "cpu", "auto", "auto")))


def texts_of(svg):
    return [x.text for x in ElementTree.parse(svg).iter("{http://www.w3.org/2000/svg}text")]


def test_faulty_baselines_are_reported_and_the_others_are_timed(
    command, tiny, tmp_path, monkeypatch, capsys, children
):
    package = tmp_path / "broken_kernels"
    package.mkdir()
    (package / "__init__.py").write_text("raise SystemExit('imported')")
    (package / "kernels.so").write_text("no library")
    monkeypatch.syspath_prepend(tmp_path)
    kinds = ["WrongInOneRow", "CrashesInItsCall", "CrashesOnOneShape", "RightInOneVariant", "BrokenLibrary"]
    monkeypatch.setattr(baselines, "KNOWN", (Torch(), *(getattr(mock_baselines, kind)() for kind in kinds)))
    monkeypatch.delenv("GLIBC_TUNABLES", raising=False)

    code, out, err = command("bench", "--json")
    report = json.loads(out)
    assert code == 0 and report["ok"] and "[3/3] prefill-tiny" in err and "GLIBC_TUNABLES" not in os.environ
    timed = [{name for name, x in row["peers"].items() if x["seconds"]} for row in report["workloads"]]
    assert timed == [{"torch", "twofold"}, {"torch", "twofold", "picky"}]
    assert sum("worker" in child.args[-1] for child in children) == 3  # SIGILL is not tried twice.
    reports.show_bench(report)
    text = capsys.readouterr().out
    for pattern in [
        r"decode-tiny +[\d.]+ +[\d.]+ +failed +failed +failed +[\d.]+ +[\d.]+ +failed",
        r"Baseline wrong is not timed: wrong output: row 19 .* \(prefill-tiny\)",
        r"Baseline twofold \(flat\) is not timed: wrong output: its shape is \[1\], not \[2, 4, 32\]",
        r"Baseline illegal did not run: crashed with SIGILL, as when the CPU lacks .* \(all workloads\)",
        r"Baseline picky did not run: crashed with SIGABRT \(decode-tiny\)",
        r"Baseline broken_kernels did not run: OSError: .*kernels.so.* \(all workloads\)",
    ]:
        assert re.search(pattern, text), text


def test_the_figures_follow_from_the_times(report):
    assert report["format"] == 1 and report["threads"] == torch.get_num_threads()
    assert report["versions"]["torch"] == torch.__version__ and report["hardware"]["name"]
    for row in report["workloads"]:
        assert set(row["backends"]) == {"cpu", "sdpa"} and row["default_backend"] == "cpu"
        ours, least = row["backends"]["cpu"]["seconds"], row["limit_seconds"]
        assert row["ratio"] == row["peers"]["torch"]["seconds"] / ours
        assert row["share_of_limit"] == max(least["arithmetic"], least["memory"]) / ours


def test_another_default_backend_and_no_roofline(command, without_child, monkeypatch):
    monkeypatch.setenv("ATTNMUX_BACKEND", "sdpa")
    monkeypatch.setitem(sys.modules, "attnmux.backends.cpu.roofline", None)
    code, out, _ = command("bench", "--only", "Pre")
    assert code == 0 and "The default backend, sdpa, is" in out and "decode-tiny" not in out
    assert re.search(r"prefill-tiny( +[\d.,]+){3} +[\d.]+x +- *\n", out), out


def test_a_wrong_backend_is_a_finding_and_a_rejected_one_stays_out(command, without_child, monkeypatch):
    monkeypatch.setenv("ATTNMUX_VALIDATE", "0")
    monkeypatch.setattr(workloads, "standard", lambda *_: [Workload("chunk", DENSE, ((5, 30),))])
    faulty.add("TopLeft")
    faulty.add("Right", devices=["xla"])
    am.register("absent", "not_installed:Backend", families=["dense"], install="pip install absent")
    am.register("unloadable", "not_installed:Backend", families=["dense"])
    code, out, _ = command("bench", "--json")
    (row,) = json.loads(out)["workloads"]
    assert code == 1 and row["default_backend"] == "topleft" and row["ratio"] is row["share_of_limit"] is None
    assert row["backends"]["topleft"]["seconds"] is None and row["backends"]["cpu"]["seconds"]
    assert set(row["backends"]) == {"topleft", "cpu", "sdpa"} and set(row["rejected"]) == {"unloadable"}


def test_a_backend_that_fails_its_probe_takes_no_part():
    faulty.add("TopLeft", phases=["prefill"])
    case = case_for(Workload("any", DENSE, PREFILL), CPU)
    assert [x.name for x in case.candidates] == ["cpu", "sdpa"] and "top-left" in case.rejected["topleft"]


@pytest.mark.parametrize(
    ("spec", "lens", "has_baseline"),
    [
        (am.DenseSpec(**HEADS, dtype="bfloat16"), ((1, 9), (1, 70)), True),
        (am.DenseSpec(**HEADS, window=16), DECODE, True),
        (am.DenseSpec(**HEADS, window=16), ((200, 210),) * 2, True),
        (am.DenseSpec(**HEADS, chunk=16, value_dim=16), ((40, 40), (7, 30)), True),
        (am.DenseSpec(**HEADS, kv_dtype="int4", dtype="bfloat16"), DECODE, True),
        (am.DenseSpec(**HEADS, softcap=5, sinks=True), PREFILL, False),
        (am.NeoSpec(**HEADS), PREFILL, True),
        (am.VisionSpec(**HEADS), ((9, 9), (30, 30)), True),
        (MLA, DECODE, True),
        (MLA, PREFILL, True),
        (LINEAR, DECODE, True),
        (LINEAR, ((70, 70), (70, 90)), True),
        *(
            (dataclasses.replace(LINEAR, **rule), lens, True)
            for rule in ({"rule": "additive"}, {"gate": "channel"}, {"rule": "additive", "gate": "channel"})
            for lens in (DECODE, ((70, 70), (70, 90)))
        ),
        (am.ConvSpec(channels=8, width=4), DECODE, False),
        (SPARSE, DECODE, False),
        (am.IndexerSpec(heads=2, head_dim=32, topk=4), ((5, 40),), False),
    ],
    ids=str,
)
def test_backends_and_torch_agree_with_the_reference_output(spec, lens, has_baseline):
    *_, outcome = worker.run([case_for(Workload("any", spec, lens), CPU, [Torch()])], QUICK)
    failures = {name: failure for _, name, _, _, failure in outcome["results"]}
    assert "cpu" in failures and ("torch" in failures) == has_baseline
    assert not any(failures.values()), failures


@pytest.mark.extended
@pytest.mark.parametrize(
    ("spec", "lens", "variants"),
    [
        (am.DenseSpec(**HEADS), ((1, 9), (1, 9), (1, 70)), 2),
        (am.DenseSpec(**HEADS, window=16), ((40, 40), (7, 7)), 1),
        (am.DenseSpec(**HEADS, scale=0.3), ((7, 30),), 1),
        (am.VisionSpec(**HEADS), ((9, 9), (30, 30)), 1),
        (am.DenseSpec(**HEADS, softcap=5), DECODE, 0),
    ],
    ids=str,
)
def test_onnx_runtime_agrees_with_the_reference_output(spec, lens, variants, monkeypatch):
    if not OnnxRuntime().runs_on(CPU):
        pytest.skip("needs onnxruntime and onnx: run make test-all")
    monkeypatch.setenv("ORT_DISABLE_TELEMETRY", "0")
    *_, outcome = worker.run([case_for(Workload("any", spec, lens), CPU, [OnnxRuntime()])], QUICK)
    assert [x[-1] for x in outcome["results"] if x[1] == "onnxruntime"] == [None] * variants
    assert os.environ["ORT_DISABLE_TELEMETRY"] == "1"


def test_decode_goes_through_copies_of_its_cache():
    called = []

    class Noting(Torch):
        def variants(self, problem):
            (prepare,) = super().variants(problem).values()

            def noting():
                prepared = prepare()
                return prepared._replace(call=lambda: called.append(prepared) or prepared.call())

            return {"": noting}

    settings = QUICK._replace(rounds=6, cold_bytes=3 * 80 * 512)
    list(worker.run([BenchmarkCase(Workload("any", DENSE, DECODE), [Noting()])], settings))
    assert len(set(called)) == 3 and called[-3:] == called[-6:-3]


def test_only_slow_calls_that_bear_on_no_figure_stop_early():
    times = {CallId(HARNESS, "memory"): 9, CallId(BACKENDS, "cpu"): 9, CallId(BACKENDS, "sdpa"): 9}
    times |= {CallId(BASELINES, "torch"): 1, CallId(BASELINES, "slow"): 2}

    def going_on(sample_seconds, rounds_done):
        return [key.name for key in worker._worth_more_rounds("cpu", sample_seconds, rounds_done, times)]

    assert going_on(1e-6, 2) == ["memory", "cpu", "sdpa", "torch", "slow"]
    assert going_on(1e-6, 3) == ["memory", "cpu", "torch"]
    assert going_on(5, 3) == ["memory", "cpu", "torch", "slow"]


def test_how_much_is_cold(tmp_path):
    assert cold_cache.cold_bytes(CPU, tmp_path) == 256 << 20
    for core, sharers in enumerate(["0-1", "0-1", "2-3", "2-3"]):
        cache = tmp_path / f"cpu{core}/cache/index3"
        cache.mkdir(parents=True)
        (cache / "size").write_text("98304K\n")
        (cache / "shared_cpu_list").write_text(sharers)
    assert cold_cache.cold_bytes(CPU, tmp_path) == 384 << 20
    counts = [cold_cache.copies_for(Cost(0, *sizes), 1000) for sizes in [(300, 300), (5000, 5000), (1, 400)]]
    assert counts == [4, 1, 10]


@pytest.mark.parametrize(
    ("spec", "lens", "flops", "nbytes"),
    [
        (DENSE, PREFILL, 4 * 128 * 210, 20 * 512),
        (am.DenseSpec(**HEADS, window=16), DECODE, 4 * 128 * 32, 32 * 512),
        (am.DenseSpec(**HEADS, kv_dtype="fp8"), DECODE, 4 * 128 * 80, 80 * 128),
        (am.VisionSpec(**HEADS), ((3, 3), (5, 5)), 4 * 128 * 34, 8 * 512),
        (MLA, DECODE, 4 * (80 * 72 + 2 * 32 * 32), 80 * 160),
        (MLA, PREFILL, 4 * (210 * 40 + 20 * 32 * 32), 20 * 160),
        (LINEAR, DECODE, 6 * 2 * 512, 2 * 512 * 4),
        (SPARSE, DECODE, 4 * 24 * 64, 24 * 128),
    ],
)
def test_unavoidable_work(spec, lens, flops, nbytes):
    assert cost_of(problem_for(spec, CPU, Workload("any", spec, lens).scenario))[:2] == (flops, nbytes)


def test_a_gpus_roofline_is_shares_of_a_large_product_and_copy(monkeypatch):
    monkeypatch.setattr(roofline, "_MATRIX_SIZE", 10)
    monkeypatch.setattr(roofline, "_COPIED_BYTES", 400)
    read, rewritten = (roofline.gpu_calls(Cost(500, 100, 100, x), torch.bfloat16, CPU) for x in (False, True))
    assert read["arithmetic"].call().shape == (10, 10) and read["arithmetic"].share == 1 / 4
    assert read["memory"].call().nbytes == 400
    assert (read["memory"].share, rewritten["memory"].share) == (1 / 8, 1 / 4)


def test_a_gpu_that_a_kernel_has_broken_ends_the_child_before_the_next_call(monkeypatch):
    def synchronize(device):
        if messages[-1:] == [CallId(BACKENDS, "b")]:
            raise RuntimeError("CUDA error: an illegal memory access was encountered\nmore")

    monkeypatch.setattr(torch.accelerator, "synchronize", synchronize)
    monkeypatch.setattr(worker, "_measure", lambda *_: (CallId(BACKENDS, name) for name in "abc"))
    messages = []
    with pytest.raises(SystemExit, match=r"illegal memory access was encountered$"):
        messages.extend(worker.run([None], QUICK._replace(device=torch.device("cuda"))))
    assert messages == [None, CallId(BACKENDS, "a"), CallId(BACKENDS, "b")]


@pytest.mark.parametrize(
    ("spec", "lens"),
    [(am.DenseSpec(**HEADS, window=4), ((7, 30), (1, 9))), (am.VisionSpec(**HEADS), ((9, 9), (5, 5)))],
    ids=str,
)
def test_torchs_kernel_for_packed_sequences_gets_the_problem(monkeypatch, spec, lens):
    def kernel(q, k, v, queries, keys, most_queries, most_keys, is_causal, scale, window, *_):
        assert (most_queries, most_keys) == tuple(map(max, zip(*lens))) and window[1] == spec.causal - 1
        called = am.DenseSpec(**HEADS, scale=scale, causal=spec.causal, window=window[0] + 1 or None)
        return am.build(called)(q, k, v, am.Batch(queries.diff(), keys.diff())), None, None

    importlib.import_module("torch.nn.attention.varlen")
    monkeypatch.setattr(torch.ops.torch_attn, "_varlen_attn", kernel)
    problem = problem_for(spec, CPU, Workload("any", spec, lens).scenario)
    problem.compare(varlen_call(problem).call(), reference_output(problem))


@pytest.mark.parametrize(("for_gpu", "heading"), [(False, "### Workloads"), (True, "### On a GPU")])
def test_the_docs_list_the_standard_workloads(for_gpu, heading):
    standard = workloads.standard("auto", "int8", for_gpu)
    section = (Path(__file__).parents[2] / "docs/command.md").read_text().split(heading)[1]
    listed = re.findall(r"`(.*?)`", section.split("\n\n")[1])
    assert listed == [x.name for x in standard] and {x.spec.dtype for x in standard} == {"bfloat16"}
    assert {x.spec.family for x in standard if x.spec.kv_dtype == "int8"} == {"dense"}


def test_a_models_own_shapes(command, without_child, tmp_path):
    config = {"model_type": "qwen2", "hidden_size": 16, "num_attention_heads": 2, "num_key_value_heads": 1}
    config |= {"num_hidden_layers": 2, "layer_types": ["full_attention", "sliding_attention"]}
    folder = tmp_path / "[b]model"
    folder.mkdir()
    (folder / "config.json").write_text(
        json.dumps(config | {"use_sliding_window": True, "sliding_window": 8})
    )
    code, out, _ = command("bench", folder, "--only", "decode-1x", "--plot", tmp_path / "chart.svg")
    assert code == 0 and "decode-1x4096: dense 2/1 heads of 8, float32\n" in out
    assert "decode-1x8: dense 2/1 heads of 8, float32, window 8\n" in out
    assert any(text.endswith("[b]model") for text in texts_of(tmp_path / "chart.svg"))
    assert (
        "prefill-1024, decode-1x8, decode-16x8, prefill-1024 (2)"
        in command("bench", folder, "--only", "x")[0]
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            ["--only", "decode", "--only", "[b]"],
            r"no workload's name starts with '\[b\]'; there are decode-1x",
        ),
        (["--dtype", "int8"], "dtype must be one of"),
        (["--kv-dtype", "int2"], "kv_dtype must be one of"),
        (["--device", "meta"], "holds no values"),
        (["--plot", "chart.pdf"], "must end in .svg or .png"),
        (["--plot", "absent/chart.svg"], "cannot write 'absent/chart.svg': No such file"),
        (["--plot", "folder.svg"], "cannot write 'folder.svg': Is a directory"),
    ],
)
def test_bad_options_end_before_anything_is_timed(command, children, tmp_path, monkeypatch, options, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "folder.svg").mkdir()
    code, out, err = command("bench", *options)
    assert re.fullmatch(f"error: .*{message}.*", code) and not out and not err
    assert not children and [x.name for x in tmp_path.rglob("*")] == ["folder.svg"]


def test_a_chart_needs_its_extra(command, children, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    code, _, _ = command("bench", "--plot", tmp_path / "chart.png")
    assert "pip install 'attnmux[plot]'" in code and not children and not list(tmp_path.iterdir())


def test_a_chart_of_a_saved_report(report, tmp_path):
    decode, prefill = report["workloads"]
    prefill |= {"peers": {}, "fastest_peer": None, "ratio": None}
    report["model"] = "$\\oops$ <b>\x1b"
    chart.plot(report, tmp_path / "chart.svg")
    wanted = {"$\\oops$ <b>\\x1b", "attnmux cpu", "attnmux sdpa", "torch", "decode-tiny", "no baseline"}
    assert {*wanted, f"{decode['ratio']:.2f}\N{MULTIPLICATION SIGN}"} <= {*texts_of(tmp_path / "chart.svg")}
    chart.plot(report, str(tmp_path / "chart.PNG"))
    with Image.open(tmp_path / "chart.PNG") as image:
        assert image.format == "PNG" and image.getpixel((0, 0)) == (255, 255, 255, 255)
    with pytest.raises(am.InputError, match="format is 2"):
        chart.plot(report | {"format": 2}, tmp_path / "other.svg")
    assert sorted(x.name for x in tmp_path.iterdir()) == ["chart.PNG", "chart.svg"]


def test_a_chart_of_a_report_of_the_first_release(tmp_path, capsys):
    report = json.loads(Path(__file__).with_name("report-format-1.json").read_text())
    chart.plot(report, tmp_path / "chart.svg")
    assert {"attnmux cpu", "attnmux sdpa", "torch", "decode-small"} <= {*texts_of(tmp_path / "chart.svg")}
    reports.show_bench(report)
    assert re.search(r"decode-small( +[\d.]+){3} +[\d.]+x +\d+% memory", capsys.readouterr().out)


def test_a_report_has_the_keys_of_the_first_release(report):
    def keys(report):
        row = report["workloads"][0]
        parts = report, row, row["backends"]["cpu"], row["peers"]["torch"], row["limit_seconds"]
        return [list(part) for part in parts]

    assert keys(report) == keys(json.loads(Path(__file__).with_name("report-format-1.json").read_text()))


def test_a_full_disk_costs_neither_the_times_nor_the_old_chart(command, without_child, tmp_path, monkeypatch):
    def half_written(file, data):
        file.write_text("half")
        raise OSError(28, "No space left on device")

    (tmp_path / "chart.svg").write_text("old")
    monkeypatch.setattr(Path, "write_bytes", half_written)
    code, out, _ = command("bench", "--json", "--plot", tmp_path / "chart.svg")
    report = json.loads(out)
    assert code == 1 and "No space left" in report["error"] and report["workloads"][0]["ratio"]
    assert [x.read_text() for x in tmp_path.iterdir()] == ["old"]
