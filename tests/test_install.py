"""The package as users get it: built, and installed outside the checkout. Each test compiles the kernels."""

import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from attnmux import _native

ROOT = Path(__file__).parents[1]
pytestmark = [pytest.mark.slow, pytest.mark.extended]
# Optimising the kernels takes minutes, and the other tests run an optimised build.
QUICKLY = "-Ccmake.define.CMAKE_CXX_FLAGS_RELEASE=-O0"

CHECK = """
import importlib.resources, warnings, torch, attnmux as am
with warnings.catch_warnings(record=True) as caught:
    attn = am.build(am.DenseSpec(heads=2, head_dim=16))
out = attn(*torch.ones(3, 4, 2, 16), am.Batch([4], [4], [[0]]), attn.new_cache(1))
print(importlib.resources.files(am), attn.selection.decode.backend, end=" ")
print(out.mean().item(), *(warning.message for warning in caught))
"""


@pytest.fixture(autouse=True)
def kernels_are_required(monkeypatch):
    monkeypatch.setenv("REQUIRE_ATTNMUX_KERNELS", "1")


def run(*command, cwd):
    done = subprocess.run([str(part) for part in command], cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return done.stdout


@pytest.fixture
def source(tmp_path):
    """A repository of the working tree, so that changes count before they are committed."""
    source = tmp_path / "source"
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".git", ".venv", "build", ".*_cache"))
    run("git", "init", cwd=source)
    run("git", "add", "--all", cwd=source)
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"]
    run("git", *identity, "commit", "--message", "Test", cwd=source)
    return source


def install(folder, *what):
    """Into a new environment that borrows this one's dependencies. Returns its bin and the package."""
    run(sys.executable, "-m", "venv", "--without-pip", "env", cwd=folder)
    run(sys.executable, "-m", "pip", "--python", "env/bin/python", "install", "--no-deps", *what, cwd=folder)
    (packages,) = folder.glob("env/lib/*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    return folder / "env/bin", packages / "attnmux"


def test_a_wheel_built_from_the_source_distribution(source, tmp_path, smollm):
    run(
        sys.executable,
        "-m",
        "build",
        "-Ccmake.define.ATTNMUX_WERROR=ON",
        QUICKLY,
        "--outdir",
        "dist",
        source,
        cwd=tmp_path,
    )
    scripts, package = install(tmp_path, *tmp_path.glob("dist/*.whl"))
    assert (package / "py.typed").is_file()
    assert run(scripts / "python", "-c", CHECK, cwd=tmp_path) == f"{package} cpu 1.0\n"
    question = ["--prompt", "What is the capital of France?", "--max-new-tokens", 12]
    assert "Paris" in run(scripts / "attnmux", "generate", smollm, *question, cwd=tmp_path)

    (extension,) = package.glob("_native.*.so")
    extension.write_bytes(b"not a library")
    assert f"{package} sdpa 1.0 backend 'cpu' failed to load" in run(
        scripts / "python", "-c", CHECK, cwd=tmp_path
    )
    extension.unlink()
    assert "sdpa 1.0 backend 'cpu' failed to load: ModuleNotFound" in run(
        scripts / "python", "-c", CHECK, cwd=tmp_path
    )


def test_without_a_compiler_sdpa_serves_unless_the_kernels_are_required(source, tmp_path, monkeypatch):
    monkeypatch.setenv("CXX", shutil.which("false"))
    with pytest.raises(AssertionError, match="CMake"):
        install(tmp_path, source)
    monkeypatch.delenv("REQUIRE_ATTNMUX_KERNELS")
    scripts, package = install(tmp_path, source)
    assert f"{package} sdpa 1.0 backend 'cpu' failed to load" in run(
        scripts / "python", "-c", CHECK, cwd=tmp_path
    )


def test_a_git_url_and_the_avx512_kernels_where_this_cpu_lacks_them(source, tmp_path):
    """One build serves both. Only the intrinsics are emulated; the kernels' source is the same."""
    here = _native.instruction_sets()
    emulate = "avx2" in here and "avx512bf16" not in here
    option = f"--config-settings=cmake.define.ATTNMUX_EMULATE_AVX512={emulate}"
    scripts, package = install(tmp_path, option, QUICKLY, f"git+{source.as_uri()}")
    assert run(scripts / "python", "-c", CHECK, cwd=tmp_path) == f"{package} cpu 1.0\n"
    if emulate:
        chosen = ["tests/attention", "tests/backends/cpu", "tests/cache", "-k", "cpu-avx512"]
        assert " passed" in run(scripts / "python", "-m", "pytest", *chosen, cwd=source)
