"""Runs the triton backend's kernels in Triton's interpreter, on CPU tensors.

Triton reads TRITON_INTERPRET when a kernel is defined, so this module must be imported before any of them.
"""

import contextlib
import importlib
import os
import pkgutil
import warnings
from collections.abc import Iterator
from dataclasses import replace
from types import SimpleNamespace
from typing import Any
from unittest import mock

import numpy as np

import attnmux.backends.triton as package

# The variable is unset again afterwards, or every test would select the triton backend.
with mock.patch.dict(os.environ, TRITON_INTERPRET="1"):
    import triton.language as tl
    from triton.runtime import interpreter

    # Triton's own library is made of kernels too, and torch._dynamo may have imported it already.
    importlib.reload(tl.standard)
    importlib.reload(tl)
    _MODULES = [
        importlib.import_module(x.name)
        for x in pkgutil.walk_packages(package.__path__, f"{package.__name__}.")
    ]

KERNELS = [
    x
    for module in _MODULES
    for x in vars(module).values()
    if isinstance(x, interpreter.InterpretedFunction) and x.fn.__module__ == module.__name__
]
"""Every function of the backend that runs on the device."""


@contextlib.contextmanager
def interpreting() -> Iterator[None]:
    """Lets the backend serve CPU tensors, without two steps that take half of the interpreter's time."""
    builder, function, executor = (
        interpreter.interpreter_builder,
        interpreter.InterpretedFunction,
        interpreter.GridExecutor,
    )
    stock_call, stock_launch, patched = function.__call__, executor.__call__, set[str]()

    # It patches triton.language for a launch, and again at each call inside the launch.
    def call(self: Any, *arguments: Any, **named: Any) -> Any:
        if self.fn.__module__ in patched:
            return self.rewrite()(*arguments, **named)
        patched.add(self.fn.__module__)
        return stock_call(self, *arguments, **named)

    def launch(*arguments: Any, **named: Any) -> None:
        patched.clear()
        stock_launch(*arguments, **named)

    def copy(code: str, constraints: str, values: list[Any], *_: Any) -> SimpleNamespace:
        """The interpreter has no assembly. A GPU's settings use it only for a copy."""
        assert code == "mov.b32 $0, $1;", code
        return SimpleNamespace(get_result=values.__getitem__)

    with (
        mock.patch.dict(os.environ, TRITON_INTERPRET="1"),
        # It computes checks for overflow, and then drops them.
        mock.patch.object(builder, "options", replace(builder.options, sanitize_overflow=False)),
        mock.patch.object(builder, "create_inline_asm", copy),
        mock.patch.object(function, "__call__", call),
        mock.patch.object(executor, "__call__", launch),
        # It computes with numpy, which warns of what a GPU does in silence.
        np.errstate(all="ignore"),
        warnings.catch_warnings(),
    ):
        warnings.filterwarnings("ignore", "All-NaN", RuntimeWarning)
        yield
