"""Entry points, and the example plugin as it is installed."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import attnmux as am
from attnmux.backends import registry
from attnmux.selection import disk_cache, plugins

EXAMPLE = Path(__file__).parents[2] / "examples/plugin"
SPEC = am.DenseSpec(heads=2, head_dim=8)
GOOD = """
import attnmux as am
def register():
    limits = am.Limits(page_sizes=range(32, 999, 32), features=["window"])
    am.register("good", "good_kernels:Backend", families=["dense", "vit"], priority={}, limits=limits)
"""


def restart():
    """As far as plugins go, this is a new process."""
    plugins.discover.cache_clear()
    registry._entries.pop("good", None)


def test_a_plugin_is_declared_without_being_imported_and_an_upgrade_shows(install_plugin, children):
    install_plugin("good", GOOD.format(1000))
    for _ in range(2):
        selection = am.select(SPEC, platform="h100")
        assert (selection.decode.backend, selection.page_size, len(children)) == ("good", 32, 1)
        assert registry.find("good", "vision").limits == am.Limits(
            page_sizes=range(32, 999, 32), features=["window"]
        )
        restart()
    assert "good_plugin" not in sys.modules
    install_plugin("good", GOOD.format(1))
    assert am.select(SPEC, platform="h100").decode.backend == "triton"


def test_a_programs_own_registration_wins(install_plugin):
    install_plugin("good", GOOD.format(1000))
    am.register("good", "good_kernels:Backend", families=["dense"], priority=1)
    assert am.select(SPEC).decode.backend == "cpu" and registry.find("good", "vision").priority == 1000


def test_no_broken_entry_point_stops_start_up(install_plugin, monkeypatch, caplog, children, tmp_path):
    broken = {
        "raises": ("raise OSError('libcuda.so.1: not found')", "OSError: libcuda"),
        "crashes": ("import os, signal; os.kill(os.getpid(), signal.SIGSEGV)", "SIGSEGV"),
        "killed": ("import os, signal; os.kill(os.getpid(), signal.SIGKILL)", "as when memory runs out"),
        "exits": ("import os; os._exit(3)", "exit code 3"),
        "hangs": ("import time; time.sleep(1000)", "time limit"),
        "idle": ("class register: pass", "must name a function that calls attnmux.register"),
        "usurps": (
            "import attnmux\ndef register(): attnmux.register('cpu', 'a:B', families=['dense'])",
            "taken",
        ),
    }
    for name, (source, _) in broken.items():
        install_plugin(name, source)
    install_plugin("good", GOOD.format(1))
    (tmp_path / "garbled-1.dist-info").mkdir()
    (tmp_path / "garbled-1.dist-info/entry_points.txt").write_text("[attnmux.backends]\nno equals sign\n")
    monkeypatch.setenv("ATTNMUX_PROBE_TIMEOUT", "2")

    choice = am.build(SPEC).selection.decode
    assert choice.backend == "cpu" and choice.rejected["good"] == ("lower priority than cpu",)
    for name, (_, cause) in broken.items():
        assert cause in choice.rejected[name][0] and cause in caplog.text
    assert "cannot read the entry points" in caplog.text
    with pytest.warns(am.FallbackWarning, match="'Crashes'.*unusable.*SIGSEGV.*Using cpu"):
        am.select(SPEC, backend="Crashes")

    children.clear()
    # The good plugin has a record too, but the hang and the kill have none.
    assert disk_cache.count("plugins") == len(broken) - 1
    install_plugin("hangs", "register = None")
    restart()
    assert "must name a function" in am.select(SPEC).decode.rejected["hangs"][0] and len(children) == 2


@pytest.mark.slow
@pytest.mark.extended
def test_the_example_plugin_installed(tmp_path, monkeypatch):
    def python(*arguments):
        done = subprocess.run(
            [sys.executable, "-m", *arguments], cwd=tmp_path, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    python("pip", "install", "--no-deps", "--target", "site", str(EXAMPLE))
    monkeypatch.syspath_prepend(tmp_path / "site")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"), prepend=os.pathsep)
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    assert " passed" in python(
        "pytest", "-p", "no:cacheprovider", str(EXAMPLE / "tests"), "-k", "window and decode"
    )

    windowed = am.DenseSpec(heads=4, kv_heads=2, head_dim=16, window=300, dtype="bfloat16")
    assert am.select(windowed).decode.backend == "cpu" and "attnmux_tiled" not in sys.modules
    assert str(am.build(windowed, backend="tiled").selection.prefill) == "tiled (by argument; probed)"
