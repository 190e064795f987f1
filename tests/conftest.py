import gc
import itertools
import logging
import os
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

import hypothesis
import pytest
import torch
from PIL import Image, ImageDraw

import attnmux as am
from attnmux import _native, cli
from attnmux.backends import registry
from attnmux.selection import plugins

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")

CPU_BUILDS = [f"cpu-{name}" for name in _native.instruction_sets()]

# Set at once, so that neither collection nor a fixture of wider scope reaches the user's own cache folder.
_caches = tempfile.TemporaryDirectory(prefix="attnmux-tests-")
_cache_folders = (Path(_caches.name, str(number)) for number in itertools.count())
os.environ["ATTNMUX_CACHE_DIR"] = str(next(_cache_folders))
os.environ["ATTNMUX_AUTOTUNE"] = "0"  # No test may depend on this CPU's timings.


def pytest_collection_modifyitems(items):
    # This file takes minutes. If it came last, the other worker would be idle for those.
    items.sort(key=lambda item: item.path.name != "test_compile_check.py")


def pytest_collection_finish():
    # Else each full collection walks through all of torch and transformers.
    gc.freeze()


def pytest_unconfigure():
    gc.unfreeze()
    _caches.cleanup()


@pytest.fixture(autouse=True)
def isolated(monkeypatch):
    """A test gets clean variables, an empty cache folder, a fixed seed, no gradients and its own registry."""
    for name in [name for name in os.environ if name.startswith("ATTNMUX_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("ATTNMUX_CACHE_DIR", str(next(_cache_folders)))
    monkeypatch.setenv("ATTNMUX_AUTOTUNE", "0")
    monkeypatch.setattr(registry, "_entries", dict(registry._entries))
    plugins.discover.cache_clear()
    torch.manual_seed(0)
    with torch.no_grad():
        yield


@pytest.fixture
def command(monkeypatch, capsys):
    """Runs `attnmux` in this process. Gives its exit code, standard output and standard error."""
    monkeypatch.setattr(logging, "_logRecordFactory", logging.getLogRecordFactory())  # It is replaced.

    def command(*arguments):
        monkeypatch.setattr(sys, "argv", ["attnmux", *map(str, arguments)])
        capsys.readouterr()
        with warnings.catch_warnings(action="default"), pytest.raises(SystemExit) as ended:
            cli.main()
        return ended.value.code, *capsys.readouterr()

    return command


@pytest.fixture
def children(monkeypatch):
    """The processes that this one starts from now on."""
    started, stock = [], subprocess.Popen

    def noting(*arguments, **options):
        started.append(stock(*arguments, **options))
        return started[-1]

    monkeypatch.setattr(subprocess, "Popen", noting)
    return started


@pytest.fixture
def install_plugin(tmp_path, monkeypatch):
    """Lays out a package as pip would, with an entry point that names `register` in this source."""
    monkeypatch.syspath_prepend(tmp_path)

    def install(name, source):
        (tmp_path / f"{name}_plugin.py").write_text(source)
        folder = tmp_path / f"{name}_plugin-1.0.dist-info"
        folder.mkdir(exist_ok=True)
        (folder / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}-plugin\nVersion: 1.0\n")
        (folder / "entry_points.txt").write_text(f"[attnmux.backends]\n{name} = {name}_plugin:register\n")

    return install


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


def _builder(name, monkeypatch):
    backend, _, instruction_set = name.partition("-")
    monkeypatch.setenv("ATTNMUX_CPU_ISA", instruction_set)

    def build(layout=None, page_size=16, spec=am.DenseSpec, **fields):
        return am.build(spec(**fields), backend=backend, layout=layout, page_size=page_size, strict=True)

    return build


@pytest.fixture(params=["reference", "sdpa", *CPU_BUILDS])
def build(request, isolated, monkeypatch):
    """Builds a spec from its fields, on each backend and each instruction set in turn."""
    return _builder(request.param, monkeypatch)


@pytest.fixture(params=["reference", *CPU_BUILDS])
def build_native(request, isolated, monkeypatch):
    """For the families that sdpa does not serve."""
    return _builder(request.param, monkeypatch)


@pytest.fixture(params=CPU_BUILDS)
def build_cpu(request, isolated, monkeypatch):
    return _builder(request.param, monkeypatch)


def _downloaded(name):
    from huggingface_hub import snapshot_download

    try:
        return snapshot_download(
            name, allow_patterns=["*.json", "*.txt", "model.safetensors"], ignore_patterns="*/*"
        )
    except OSError as error:
        pytest.skip(f"cannot download {name}: {error}")


@pytest.fixture(scope="session")
def smollm():
    """The real model's name, once it is downloaded."""
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    _downloaded(name)
    return name


@pytest.fixture(scope="session")
def smolvlm():
    return _downloaded("HuggingFaceTB/SmolVLM-256M-Instruct")


@pytest.fixture(scope="session")
def vit():
    return _downloaded("google/vit-base-patch16-224")


@pytest.fixture
def red_disc():
    image = Image.new("RGB", (256, 256), "white")
    ImageDraw.Draw(image).ellipse((48, 48, 208, 208), "red")
    return image
