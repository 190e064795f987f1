"""How a graph reaches an attention module, and reports a fallback for it.

The compiler reuses a graph for every model and layer of the same structure. So a graph holds nothing of a
model's state: the module's handle is one of its inputs, and fallbacks are reported when it runs.
"""

import weakref
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from attnmux.compile_op import Opaque, behind, define_operator
from attnmux.errors import AttnmuxError
from attnmux.hf.compat import code_of
from attnmux.hf.patching import Function
from attnmux.hf.state import LayerState, layer_of

HANDLE_ATTRIBUTE = "_attnmux_handle"


class ModuleHandle(Opaque):
    """It is kept in the module, and so refers to that only weakly. A module's copy gets its own."""

    def __init__(self, module: torch.nn.Module) -> None:
        self.module, self.eager = weakref.ref(module), code_of(type(module)).eager
        self._take_handle()

    def __reduce__(self) -> tuple[Any, ...]:
        return ModuleHandle, (self.module(),)


def give_handle(module: torch.nn.Module) -> None:
    vars(module)[HANDLE_ATTRIBUTE] = ModuleHandle(module)


def handle_of(module: torch.nn.Module) -> torch.Tensor:
    handle: ModuleHandle = getattr(module, HANDLE_ATTRIBUTE)
    return handle._handle


def eager_of(module: torch.nn.Module) -> Function | None:
    """The module's eager attention. The compiler can trace a function only if it finds it in an input."""
    holder = getattr(module, HANDLE_ATTRIBUTE) if is_dynamo_compiling() else code_of(type(module))
    return holder.eager


def behind_handle(handle: torch.Tensor) -> tuple[torch.nn.Module, LayerState]:
    module = behind(handle).module()
    if module is None or (layer := layer_of(module)) is None:
        raise AttnmuxError("a compiled graph has called a layer that is no longer enabled")
    return module, layer


def reporting(module: torch.nn.Module, reason: str, instead: str, x: torch.Tensor) -> torch.Tensor:
    """In a graph, `x` after the module's fallback has been reported.

    The compiler drops an operator whose result is not used, so this one gives a 1 that multiplies `x`.
    """
    return x * torch.ops.attnmux.hf_report(handle_of(module), reason, instead)  # type: ignore[no-any-return]


def _report(handle: torch.Tensor, reason: str, instead: str) -> torch.Tensor:
    behind_handle(handle)[1].report_unsupported(reason, instead)
    return handle.new_ones(())


define_operator(
    "hf_report(Tensor handle, str reason, str instead) -> Tensor",
    _report,
    lambda handle, *_: handle.new_empty(()),
)
