"""Fixtures that run Triton's kernels in its interpreter, on CPU tensors.

Triton reads TRITON_INTERPRET when a kernel is defined. So a conftest.py must import this module before any
test module imports the kernels of the triton backend.
"""

import importlib
import os
import pkgutil
import warnings
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest

import attnmux.backends.triton as package

# The variable is unset again afterwards, or the tests of other folders would select the triton backend.
with mock.patch.dict(os.environ, TRITON_INTERPRET="1"):
    import triton.language as tl
    from triton.runtime import interpreter

    # Triton's own library is made of kernels too, and torch._dynamo may have imported it already.
    importlib.reload(tl.standard)
    importlib.reload(tl)
    for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
        importlib.import_module(module.name)


def _speed_up_interpreter(monkeypatch):
    """Leaves out two of the interpreter's steps that change no result, and take half of its time."""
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
    """Lets the triton backend serve CPU tensors, in every test under the conftest.py that imports this."""
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    _speed_up_interpreter(monkeypatch)
    # The interpreter computes with numpy, which warns of what a GPU does in silence.
    with np.errstate(all="ignore"), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "All-NaN", RuntimeWarning)
        yield
