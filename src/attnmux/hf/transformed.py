"""Stepping out of a transform or a trace, to turn what attnmux holds into plain tensors.

While torch transforms or records a call, the model runs on transformers' own code. But its cache may still
hold pages and lazy tensors from earlier calls. A graph must get their values as constants, and not the work
that reads them, because the pages are reused later.
"""

import contextlib
from collections.abc import Callable
from typing import TypeVar

import torch
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack
from torch.utils._python_dispatch import _disable_current_modes

from attnmux.transforms import active_recorder

T = TypeVar("T")
_set_tracing_state = torch._C._set_tracing_state  # type: ignore[attr-defined]


def unrecorded(function: Callable[[], T]) -> T:
    """Call the function so that no transform or trace sees it. It must read no tensor of theirs."""
    if torch.compiler.is_dynamo_compiling() or not active_recorder():
        return function()
    with contextlib.ExitStack() as stack:
        stack.callback(_set_tracing_state, torch._C._get_tracing_state())
        _set_tracing_state(None)
        stack.enter_context(temporarily_clear_interpreter_stack())
        stack.enter_context(_disable_current_modes())
        return function()
