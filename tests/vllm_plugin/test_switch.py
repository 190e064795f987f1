"""The vLLM plugin's switch, which needs no vLLM. Most tests in this folder need it."""

import importlib
import subprocess
import sys
import tomllib
from pathlib import Path
from types import SimpleNamespace

import pytest

import attnmux as am


@pytest.fixture
def register():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    module, _, name = project["entry-points"]["vllm.general_plugins"]["attnmux"].partition(":")
    return getattr(importlib.import_module(module), name)


def test_it_is_inert_unless_switched_on():
    script = (
        "import sys, attnmux.vllm; attnmux.vllm.register();"
        "assert not {'vllm', 'torch', 'numpy', 'attnmux._native'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-W", "error", "-c", script], check=True)


def test_a_misspelt_switch_is_an_error(register, monkeypatch):
    monkeypatch.setenv("ATTNMUX_VLLM", "ture")
    with pytest.raises(am.InputError, match="ATTNMUX_VLLM must be one of"):
        register()


@pytest.mark.parametrize(
    ("version", "device", "reason"),
    [
        ("0.37.0", "cpu", r"supports vLLM 0\.31 to 0\.36 and this is 0\.37\.0"),
        ("0.30.0", "cpu", r"this is 0\.30\.0"),
        ("0.320.1", "cpu", r"this is 0\.320\.1"),
        ("dev", "cpu", "this is dev"),
        ("0.31.1+cu130", "cuda", "only vLLM's CPU platform and this is cuda"),
        ("0.36.0", "cuda", "only vLLM's CPU platform and this is cuda"),
    ],
)
def test_another_version_or_platform_is_left_alone(version, device, reason, register, monkeypatch):
    platform = SimpleNamespace(device_name=device, is_cpu=lambda: device == "cpu")
    monkeypatch.setitem(sys.modules, "vllm", SimpleNamespace(__version__=version))
    monkeypatch.setitem(sys.modules, "vllm.platforms", SimpleNamespace(current_platform=platform))
    monkeypatch.setenv("ATTNMUX_VLLM", "1")
    with pytest.warns(am.FallbackWarning, match=f"{reason}.*its own attention"):
        register()
    monkeypatch.setenv("ATTNMUX_STRICT", "1")
    with pytest.raises(am.SelectionError, match=reason):
        register()
