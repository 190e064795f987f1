"""`attnmux doctor`, `check` and `cache clear`."""

import json
import pwd
import re
import subprocess
import sys
from pathlib import Path

import faulty
import pytest
import torch

import attnmux as am
from attnmux import hardware, options
from attnmux.backends import registry
from attnmux.cli import reports
from attnmux.diagnostics import check, health
from attnmux.selection import disk_cache
from attnmux.selection.probe_runner import Outcome


def keep_only(*names):
    """Remove the other backends, each of which would cost a command a child process."""
    for name in [name for name in registry._entries if name not in names]:
        del registry._entries[name]


def test_doctor_names_each_cause_and_its_mend(command, install_plugin, monkeypatch, set_threads, capsys):
    keep_only("cpu")
    install_plugin("odd", "raise OSError('undefined symbol: [bold]f[/bold] \\x1b[2J')")
    am.register("absent", "not_installed:Backend", families=["dense"], install="pip install absent")
    faulty.add("Right", devices=["xla"])
    faulty.add("Base2", families=["vision"])
    for name, value in {
        "ATTNMUX_BAKEND": "secret",
        "ATTNMUX_STRICT": "maybe",
        "ATTNMUX_BACKEND": "cpuu",
    }.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("ATTNMUX_CPU_ISA", "generic")
    monkeypatch.setattr(hardware, "cpu_limit", lambda: 0.5)
    set_threads(2)

    code, out, _ = command("doctor", "--json")
    report = json.loads(out)
    assert code == 1 and "secret" not in out and report["instruction_set"]["attnmux"] == "generic"
    states = {x["name"]: x["state"] for x in report["backends"]}
    assert states == {
        "cpu": "ok",
        "absent": "not installed",
        "right": "no device",
        "base2": "broken",
        "odd": "broken",
    }
    reports.show_doctor(report)
    text = capsys.readouterr().out
    for pattern in [
        r"ATTNMUX_BAKEND .* nearest valid name is 'ATTNMUX_BACKEND'\n  unset ATTNMUX_BAKEND",
        r"ATTNMUX_STRICT must be .*\n  unset ATTNMUX_STRICT",
        r"'cpuu' is unknown.*\n  unset ATTNMUX_BACKEND",
        r"'base2' .*base 2.*\n  attnmux check --backend base2",
        r"'odd' .*symbol: \[bold\]f\[/bold\] \\x1b\[2J\n  .* pip install --force-reinstall .* odd-plugin",
        r"absent is not installed\n  pip install absent",
        r"2 threads, but .* 0.5 cores\n  export OMP_NUM_THREADS=1",
    ]:
        assert re.search(pattern, text), text


def test_doctor_without_a_problem_but_with_a_useless_cache_folder(command):
    keep_only()
    disk_cache.folder().write_text("")
    code, out, _ = command("doctor")
    assert code == 0 and "No problem found" in out and "cache folder cannot be written" in out


@pytest.mark.parametrize(
    ("cause", "mend"),
    [
        ("AcceleratorError: CUDA-capable device(s) is/are busy or unavailable", "holds the GPU exclusively"),
        ("RuntimeError: Failed to find C compiler. Please specify via CC", "install gcc"),
        ("CalledProcessError: Command '['/usr/bin/gcc', '/tmp/x/cuda_utils.c']' returned non-zero", "-dev "),
    ],
)
def test_doctor_does_not_blame_a_backend_for_the_state_of_a_gpu_machine(command, monkeypatch, cause, mend):
    keep_only("sdpa")
    monkeypatch.setattr(health, "run_cases", lambda *_: [Outcome(f"failed in decode: it raised {cause}")])
    assert mend in json.loads(command("doctor", "--json")[1])["problems"][0]["mend"]


def test_doctor_tells_of_a_gpu_that_torch_does_not_find(command, monkeypatch):
    keep_only()
    monkeypatch.setattr(hardware, "gpu_driver", lambda: "NVRM version: 580")
    monkeypatch.setattr(health, "local_devices", lambda: [torch.device("cpu")])
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert re.search(r"version: 580.* finds no GPU\n  unset CUDA_VISIBLE_DEVICES", command("doctor")[1])


def test_doctor_knows_every_variable():
    source = "".join(file.read_text() for file in Path(am.__file__).parent.rglob("*.py"))
    read = re.findall(r'\w\("(ATTNMUX_\w+)"\)', source)  # Each is the only argument of some call.
    assert set(read) == set(options.VARIABLES)


@pytest.mark.parametrize(
    ("files", "limit"),
    [
        ({}, None),
        ({"proc/self/cgroup": "0::/", "sys/fs/cgroup/cpu.max": "max 100000"}, None),
        (
            {
                "proc/self/cgroup": "0::/a/b",
                "sys/fs/cgroup/a/cpu.max": "150000 100000\n",
                "sys/fs/cgroup/a/b/cpu.max": "400000 100000",
            },
            1.5,
        ),
        (
            {"proc/self/cgroup": "5:memory:/x\n4:cpu,cpuacct:/docker/x"}
            | {
                "sys/fs/cgroup/cpu/cpu.cfs_quota_us": "200000\n",
                "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000\n",
            },
            2,
        ),
    ],
)
def test_a_containers_cpu_limit(tmp_path, files, limit):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert hardware.cpu_limit(tmp_path) == limit


SMALL = {"features": [], "kv_dtypes": ["auto"], "dtypes": ["float32"], "max_head_dim": 8, "page_sizes": [4]}


def test_check_runs_every_family_that_is_declared(command):
    keep_only("reference")
    faulty.add("mine", "faulty:Right", families=["linear", "vision"], **SMALL)
    faulty.add("Right", devices=["cuda"])
    am.register("absent", "not_installed:Backend", families=["dense"], install="pip install absent")
    code, out, err = command("check")
    assert code == 0 and "mine: linear" in err
    assert re.search(r"mine +linear +3 +0.*mine +vision +3 +0.*6 of 6 cases passed", out, re.DOTALL)
    assert "Skipped right" in out and "Skipped absent: it is not installed; pip install absent" in out


def test_check_fails_for_a_wrong_backend(command):
    faulty.add("Base2", families=["vision"], **SMALL)
    code, out, _ = command("check", "--backend", "BASE2", "--json")
    results = json.loads(out)["results"]
    assert code == 1 and len(results) == 3 and all("base 2" in result["failure"] for result in results)


def test_check_gives_up_on_a_backend_that_keeps_hanging(command, monkeypatch):
    monkeypatch.setattr(check, "run_cases", lambda *job: (Outcome("hung", lasting=False) for _ in job[2]))
    code, out, _ = command("check", "--backend", "sdpa", "--json")
    failures = [result["failure"] for result in json.loads(out)["results"]]
    assert code == 1 and failures[:3] == ["hung"] * 3 and all("not run" in x for x in failures[3:])


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--backend", "sdap"], "'sdap' is unknown.*'sdpa'"),
        (["--device", "gpu"], "'gpu'"),
        (["--device", "meta"], "no values"),
    ],
)
def test_check_with_bad_options(command, arguments, cause):
    code, out, _ = command("check", *arguments, "--json")
    assert re.match(f"error: .*{cause}", code) and re.search(cause, json.loads(out)["error"])


def test_cache_clear_removes_only_its_own_files(command):
    assert command("cache", "clear")[0] == 0
    for kind in disk_cache.FORMATS:
        with (record := disk_cache.Record(kind, {})).lock(1):
            record.write({})
    theirs = disk_cache.folder() / "tuning/notes.json"
    theirs.write_text("{}")
    code, out, _ = command("cache", "clear", "--json")
    removed = {"verdicts": 1, "plugins": 1, "tuning": 1, "autotuning": 1}
    assert (code, json.loads(out)["removed"]) == (0, removed)
    assert [file for file in disk_cache.folder().rglob("*") if file.is_file()] == [theirs]


def test_the_default_folder_is_the_users_cache(monkeypatch, tmp_path):
    monkeypatch.delenv("ATTNMUX_CACHE_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert disk_cache.folder() == tmp_path / "attnmux"


def test_a_user_without_a_home(monkeypatch, command):
    for name in ("ATTNMUX_CACHE_DIR", "XDG_CACHE_HOME", "HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(pwd, "getpwuid", {}.__getitem__)
    assert am.select(am.DenseSpec(heads=1, head_dim=8)).decode.backend == "cpu"
    keep_only()
    assert "ATTNMUX_CACHE_DIR" in command("doctor")[1]


def test_help_imports_neither_torch_nor_transformers():
    blocked = "import sys; sys.modules['torch'] = sys.modules['transformers'] = None"
    program = f"{blocked}; from attnmux.cli import main; main()"
    done = subprocess.run([sys.executable, "-c", program, "--help"], capture_output=True, text=True)
    assert done.returncode == 0 and "doctor" in done.stdout, done.stderr
