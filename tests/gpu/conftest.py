"""The tests of this folder run Triton's kernels in its interpreter, on CPU tensors."""

import importlib
import os
import pkgutil
import sys
import warnings
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import attnmux as am
import attnmux.backends.triton as package
from attnmux import hardware

# Triton reads the variable when a kernel is defined, those of its own library included. This file is
# loaded before any test imports Triton, and leaves the variable unset for the other folders.
with mock.patch.dict(os.environ, TRITON_INTERPRET="1"):
    importlib.import_module("triton")
    for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
        importlib.import_module(module.name)


@pytest.fixture(autouse=True)
def quicker_interpreter(monkeypatch):
    """Leaves out two of its steps that change no result, and take half of its time."""
    from triton.runtime import interpreter

    # It computes checks for overflow, and then drops them.
    builder = interpreter.interpreter_builder
    monkeypatch.setattr(builder, "options", replace(builder.options, sanitize_overflow=False))
    # It patches triton.language for a launch, and again at each call inside the launch.
    stock, patched = interpreter.InterpretedFunction.__call__, set()

    def call(self, *arguments, **named):
        if self.fn.__module__ in patched:
            return self.rewrite()(*arguments, **named)
        patched.add(self.fn.__module__)
        return stock(self, *arguments, **named)

    monkeypatch.setattr(interpreter.InterpretedFunction, "__call__", call)
    launch = interpreter.GridExecutor.__call__
    monkeypatch.setattr(
        interpreter.GridExecutor, "__call__", lambda *x, **y: patched.clear() or launch(*x, **y)
    )


@pytest.fixture(autouse=True)
def interpreted(isolated, monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    # The interpreter computes with numpy, which warns of what a GPU does in silence.
    with np.errstate(all="ignore"), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "All-NaN", RuntimeWarning)
        yield


@pytest.fixture
def build(interpreted, monkeypatch):
    """Builds a spec from its fields on the triton backend, without a probe."""
    monkeypatch.setenv("ATTNMUX_VALIDATE", "0")

    def build(layout=None, page_size=16, spec=am.DenseSpec, **fields):
        return am.build(spec(**fields), backend="triton", layout=layout, page_size=page_size, strict=True)

    return build


@pytest.fixture
def vendor(isolated, monkeypatch):
    """Installs the stand-ins of the GPU libraries. Call it to say which GPU the CPU stands for."""
    folder, before = Path(__file__).with_name("stand_ins"), set(sys.modules)
    monkeypatch.syspath_prepend(folder)
    yield lambda gpu: monkeypatch.setattr(hardware, "generation_of", lambda _: gpu)
    # transformers would take them for the real ones.
    theirs = {path.stem for path in folder.iterdir()}
    for name in set(sys.modules) - before:
        if name.partition(".")[0] in theirs or name.startswith("attnmux.backends.vendors"):
            del sys.modules[name]
