"""The probe and its remembered verdicts, with real child processes. Each costs an import of torch."""

import errno
import json
import os
import subprocess
import sys
import textwrap
import threading
import types
from dataclasses import replace
from pathlib import Path

import faulty
import pytest
import torch

import attnmux as am
from attnmux import _native, hardware
from attnmux.backends import registry
from attnmux.isolation.fingerprint import stamp
from attnmux.selection import disk_cache, probe, progress
from attnmux.selection.probe_runner import ConformanceCase, Outcome
from attnmux.selection.tuning import Setup

SPEC = am.DenseSpec(heads=4, kv_heads=2, head_dim=16, dtype="bfloat16")
# The cpu backend prefers this cache, so its taking over a phase does not call for another probe.
CACHE_LAYOUT = {"layout": "HND", "page_size": 64}


def backends(selection):
    return selection.prefill.backend, selection.decode.backend


def warned(match, spec=SPEC, **options):
    with pytest.warns(am.FallbackWarning, match=match) as caught:
        selection = am.build(spec, **CACHE_LAYOUT, **options).selection
    assert len(caught) == 1
    return selection


@pytest.fixture
def module(tmp_path, monkeypatch):
    """Writes a module that can be imported."""
    monkeypatch.syspath_prepend(tmp_path)

    def write(name, source):
        (tmp_path / f"{name}.py").write_text(textwrap.dedent(source))

    yield write
    for file in tmp_path.glob("*.py"):
        sys.modules.pop(file.stem, None)


def test_an_ignored_window_is_found_however_long_it_is_and_the_next_backend_is_tried(children):
    faulty.add("IgnoresWindow")
    faulty.add("Right", priority=900)
    spec = am.DenseSpec(heads=4, kv_heads=2, head_dim=16, dtype="bfloat16", window=4096)
    selection = warned("'ignoreswindow' failed in decode.*Using right for prefill and right for decode", spec)
    assert backends(selection) == ("right", "right") and "right (by priority; probed)" in str(selection)
    assert "ignores the spec's window" in selection.decode.rejected["ignoreswindow"][0]
    assert len(children) == 2 and all(child.poll() is not None for child in children)
    assert warned("ignoreswindow.*a remembered one", spec) == selection and len(children) == 2


def test_top_left_causality_costs_only_prefill():
    faulty.add("TopLeft")
    selection = warned("failed in prefill: it aligns causality top-left.*Using cpu for prefill instead")
    assert backends(selection) == ("cpu", "topleft")


def test_a_named_backend_is_probed_too(children):
    faulty.add("Base2", priority=0)
    assert backends(am.select(SPEC)) == ("cpu", "cpu") and not children
    assert backends(warned(r"'Base2' \(by argument\).*LSE is in base 2", backend="Base2")) == ("cpu", "cpu")
    with pytest.raises(am.SelectionError, match="base 2"):
        am.select(SPEC, backend="base2", strict=True, **CACHE_LAYOUT)
    unchecked = am.select(SPEC, backend="base2", validate=False)
    assert "base2 (by argument; not probed: validation is off)" in str(unchecked) and len(children) == 1


def test_a_backend_that_fails_with_both_phases_at_once_keeps_decode():
    faulty.add("OnePhaseAtATime")
    selection = warned("a batch of both phases: it raised NotImplementedError: a mixed plan")
    assert backends(selection) == ("cpu", "onephaseatatime")


def test_a_fault_in_the_fused_call_costs_decode_and_with_it_all_fusing():
    faulty.add("FusesWithoutWriting")
    selection = warned("failed in decode: .*the cache after the write.*in its fused call")
    assert backends(selection) == ("fuseswithoutwriting", "cpu")


def test_a_crash_is_named_and_remembered_and_the_other_phase_gets_a_new_child(children):
    faulty.add("CrashesInDecode")
    for _ in range(2):
        selection = warned("decode: it crashed with SIGBUS after printing 'kernel: illegal address'")
        assert backends(selection) == ("crashesindecode", "cpu") and len(children) == 2


def test_a_hang_and_a_lack_of_memory_are_not_remembered(monkeypatch, children):
    faulty.add("FailsOnRequest", phases=["decode"])
    for failure, cause in {"hang": "time limit of 1 s", "allocate": "can't allocate memory"}.items():
        monkeypatch.setenv("FAILURE", failure)
        monkeypatch.setenv("ATTNMUX_PROBE_TIMEOUT", "1" if failure == "hang" else "")
        assert warned(cause).decode.backend == "cpu"
    assert len(children) == 2 and all(child.poll() is not None for child in children)
    assert disk_cache.count("verdicts") == 0


def test_a_device_that_the_child_cannot_use_gives_no_verdict(monkeypatch, children):
    faulty.add("FailsOnRequest")
    monkeypatch.setenv("FAILURE", "CUDA error: CUBLAS_STATUS_NOT_INITIALIZED when calling `cublasCreate`")
    selection = warned("could not be probed: a child process cannot use the device.*ATTNMUX_VALIDATE=0")
    assert backends(selection) == ("cpu", "cpu") and len(children) == 1 and disk_cache.count("verdicts") == 0


def test_a_slow_probe_says_what_it_is_doing(monkeypatch, caplog):
    monkeypatch.setattr(progress, "_QUIET_SECONDS", 0)
    monkeypatch.setattr(progress, "_SECONDS_BETWEEN_LINES", 0.01)
    monkeypatch.setenv("FAILURE", "hang")
    monkeypatch.setenv("ATTNMUX_PROBE_TIMEOUT", "1")
    faulty.add("FailsOnRequest", phases=["decode"])
    warned("time limit")
    assert all(f"probing backend 'failsonrequest' for {SPEC} on cpu" in line for line in caplog.messages)
    assert "starting a child process" in caplog.text and "decode, without a cache" in caplog.messages[-1]


def test_a_failure_at_import_lasts_until_the_code_changes(module, children):
    module("mine", "import vendor\nfrom faulty import Right")
    faulty.add("mine", "mine:Right")
    for _ in range(2):
        warned("failed to load: ModuleNotFoundError: No module named 'vendor'")
    assert len(children) == 1
    module("vendor", "import os, signal; os.kill(os.getpid(), signal.SIGSEGV)")
    for _ in range(2):
        warned("failed to load: crashed with SIGSEGV")
    assert len(children) == 2 and "mine" not in sys.modules
    module("vendor", "print('a banner on standard output')")
    assert backends(am.select(SPEC, **CACHE_LAYOUT)) == ("mine", "mine") and len(children) == 3


def test_a_module_that_is_not_there_needs_no_child(children):
    faulty.add("mine", "not_installed.kernels:Backend")
    warned("No module named 'not_installed'")
    am.register(
        "mine", "not_installed.kernels:Backend", families=["dense"], priority=1000, install="pip install it"
    )
    # An optional library gives no warning.
    assert "not_installed" in am.select(SPEC).decode.rejected["mine"][0]
    warned("No module named 'not_installed'", backend="mine")
    assert not children


def test_validate_forces_a_probe_of_a_built_in_backend(children):
    assert am.select(SPEC).to_dict()["decode"]["probe"] == "" and not children
    assert am.select(SPEC, validate=True).to_dict()["decode"]["probe"] == "probed" and len(children) == 1
    (file,) = disk_cache.folder().glob("verdicts/*.json")
    watched = json.loads(file.read_text())["sources"]["files"]
    assert {am.__file__, _native.__file__, torch.__file__, torch._C.__file__} <= set(watched)


SCRIPT = """
import multiprocessing, sys
import attnmux as am
import faulty

print("started", flush=True)

class InScript(faulty.Right):
    def attend(self, plan, call):
        super().attend(plan, call)
        call.out *= 1 + (self.spec.heads == 1)

def work(heads):
    print(am.select(am.DenseSpec(heads=heads, head_dim=8), backend="decode=mine").decode, flush=True)

faulty.add("mine", "__main__:InScript", priority=0)
worker = multiprocessing.get_context("fork").Process(target=work, args=[2], daemon=True)
worker.start()
worker.join()
work(1)
"""


def python(*arguments):
    environment = os.environ | {"PYTHONPATH": str(Path(faulty.__file__).parent)}
    done = subprocess.run([sys.executable, *arguments], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines(), done.stderr


def test_a_class_in_an_unguarded_script_is_probed_also_from_a_daemon_worker(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    (started, right, wrong), stderr = python(tmp_path / "script.py")
    assert (started, right) == ("started", "mine (by argument; probed)")
    assert wrong.startswith("cpu") and "relative error of 1," in stderr
    assert disk_cache.count("verdicts") == 0


def test_a_backend_that_no_child_can_reach_serves_and_says_so(monkeypatch, children):
    cell = types.ModuleType("notebook")
    monkeypatch.setitem(sys.modules, "notebook", cell)
    cell.Mine = type("Mine", (faulty.Right,), {"__module__": "notebook", "lock": threading.Lock()})
    faulty.add("mine", "notebook:Mine")
    with pytest.warns(UserWarning, match="'mine' serves without a probe"):
        assert "not probed: a child process cannot import notebook" in str(am.select(SPEC).decode)
    with pytest.raises(am.SelectionError, match="could not be probed.*cannot pickle"):
        am.select(SPEC, backend="mine", strict=True, validate=True)
    assert not children


def test_a_class_that_the_program_put_into_a_module_is_probed_and_not_remembered(monkeypatch):
    monkeypatch.setattr(faulty, "Late", type("Late", (faulty.Base2,), {}), raising=False)
    faulty.add("Late", phases=["decode"])
    warned("base 2")
    assert disk_cache.count("verdicts") == 0


def test_a_frozen_program_is_not_started_again(monkeypatch, children):
    faulty.add("Right")
    monkeypatch.setattr(sys, "frozen", True, raising=False)
    with pytest.warns(UserWarning, match="without a probe: this program has no Python interpreter"):
        assert am.select(SPEC).decode.backend == "right" and not children


def test_without_an_interpreter_nothing_is_trusted_or_remembered(monkeypatch):
    faulty.add("Right")
    monkeypatch.setattr(sys, "executable", "/no/such/python")
    assert backends(warned("could not be probed: no child process could start")) == ("cpu", "cpu")
    assert disk_cache.count("verdicts") == 0


EIGHT = """
import multiprocessing, torch
import attnmux as am

def work():
    barrier.wait()
    assert am.build(am.DenseSpec(heads=2, head_dim=8)).selection.decode.backend == "counted"

am.register("counted", "counted:Right", families=["dense"], priority=1000)
am.build
context = multiprocessing.get_context("fork")
barrier = context.Barrier(8)
workers = [context.Process(target=work) for _ in range(8)]
for worker in workers:
    worker.start()
for worker in workers:
    worker.join()
print(*(worker.exitcode for worker in workers))
"""


def test_eight_processes_probe_once(tmp_path, module):
    note = f"open({str(tmp_path / 'probes')!r}, 'a').write('x' * ('attnmux.testing' in sys.modules))"
    module("counted", f"import sys\nfrom faulty import Right\n{note}")
    module("script", EIGHT)
    assert python(tmp_path / "script.py")[0] == ["0 0 0 0 0 0 0 0"]
    assert (tmp_path / "probes").read_text() == "x"


@pytest.fixture
def probes(monkeypatch, module):
    """Lists the device of each probe, and lets it pass without a child. It is for tests of when one runs."""
    module("mine", "from faulty import Right")
    faulty.add("mine", "mine:Right")
    made = []

    def run_cases(target, device, cases, fingerprint, begin_step):
        made.append(device)
        fingerprint.files[__file__] = stamp(__file__)
        yield from [Outcome(None)] * len(cases)

    monkeypatch.setattr(probe, "run_cases", run_cases)
    return made


def test_what_a_verdict_is_keyed_by(probes, monkeypatch):
    def is_new(spec=SPEC, **options):
        before = len(probes)
        assert backends(am.select(spec, **options)) == ("mine", "mine")
        return len(probes) > before

    assert is_new() and not is_new() and is_new(validate=True)
    assert is_new(layout="HND") and is_new(page_size=8) and is_new(am.DenseSpec(heads=4, head_dim=16))
    here = hardware.hardware_of(torch.device("cpu"))
    for change in ({"name": "another"}, {"features": "fewer"}, {"driver": "newer"}):
        with monkeypatch.context() as patch:
            patch.setattr(hardware, "hardware_of", lambda _, change=change: here._replace(**change))
            assert is_new() and not is_new()
    with monkeypatch.context() as patch:
        patch.setattr(torch, "__version__", "9.0")
        assert is_new()
    assert not is_new()


def test_identical_gpus_share_a_verdict_and_others_do_not(probes, monkeypatch):
    kinds = [("old", 7), ("new", 9), ("new", 9)]
    cards = [types.SimpleNamespace(name=name, major=major, uuid=i) for i, (name, major) in enumerate(kinds)]
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: cards[device.index])
    monkeypatch.setattr(hardware, "hardware_of", hardware.hardware_of.__wrapped__)
    for index in (0, 1, 2, 0, 1):
        prober = probe.Prober(SPEC, torch.device("cuda", index), None)
        assert prober.probe(Setup({"decode": registry.find("mine", "dense")}, "NHD", 16))
    assert probes == ["cuda:0", "cuda:1"]
    keys = [json.loads(file.read_text())["key"] for file in disk_cache.folder().glob("verdicts/*.json")]
    assert sorted(key["device"][:3] for key in keys) == [
        ["cuda", "new", "major 9"],
        ["cuda", "old", "major 7"],
    ]


def test_a_pass_without_the_long_batches_does_not_count(probes, monkeypatch):
    with monkeypatch.context() as patch:
        stock = ConformanceCase.for_backend
        patch.setattr(ConformanceCase, "for_backend", lambda *x: replace(stock(*x), long=False))
        am.select(SPEC)
    assert am.select(SPEC).decode.backend == "mine" and len(probes) == 2 == disk_cache.count("verdicts")


def test_a_damaged_verdict_costs_a_probe(probes):
    am.select(SPEC)
    (file,) = disk_cache.folder().glob("verdicts/*.json")
    good = json.loads(file.read_text())
    changes = [
        {"format": 2},
        {"verdicts": []},
        {"verdicts": {"decode": 0}},
        {"sources": {"files": 1}},
        {"sources": {}},
    ]
    damages = [b"", b"\xff\x00", b"[]", b"[" * 100_000, file.read_bytes()[:200]]
    for count, damage in enumerate([*damages, *(json.dumps(good | x).encode() for x in changes)], 2):
        file.write_bytes(damage)
        for _ in range(2):
            assert am.select(SPEC).decode.backend == "mine" and len(probes) == count


@pytest.mark.parametrize("trouble", ["a file in the way", errno.ENOSPC, errno.EROFS])
def test_a_cache_that_cannot_be_written_costs_one_probe_in_each_process(probes, monkeypatch, trouble):
    """Permissions would not stop root, so the system's refusal is mocked."""

    def write_half(path, text):
        path.write_bytes(text[: len(text) // 2].encode())
        raise OSError(trouble, os.strerror(trouble))

    def refuse(*_, **__):
        raise OSError(trouble, os.strerror(trouble))

    if trouble == errno.ENOSPC:
        monkeypatch.setattr(Path, "write_text", write_half)
    elif trouble == errno.EROFS:
        monkeypatch.setattr(Path, "mkdir", refuse)
    else:
        disk_cache.folder().write_text("")
    for _ in range(2):
        assert am.select(SPEC).decode.backend == "mine" and len(probes) == 1
    assert [file for file in disk_cache.files("verdicts") if file.suffix != ".lock"] == []


@pytest.mark.parametrize("value", ["soon", "0", "nan"])
def test_a_bad_time_limit(value, monkeypatch):
    faulty.add("Right")
    monkeypatch.setenv("ATTNMUX_PROBE_TIMEOUT", value)
    with pytest.raises(am.InputError, match="ATTNMUX_PROBE_TIMEOUT"):
        am.select(SPEC)
