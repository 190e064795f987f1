"""Whether torch is transforming or recording the current call.

torch sees neither a kernel's work nor a plan's. A derivative would lack the attention's share, and a recorded
graph would replay uninitialised memory. So a direct call is then refused, and a model falls back.
"""

from typing import NoReturn

import torch
from torch._C import _is_tracing, _len_torch_dispatch_stack
from torch._C._functorch import get_dynamic_layer_stack_depth
from torch.autograd import forward_ad
from torch.compiler import is_compiling, is_dynamo_compiling, is_exporting
from torch.utils import _python_dispatch

from attnmux.errors import InputError

_KEYS = torch._C._TorchDispatchModeKey
_MODES = {_KEYS.PROXY: "make_fx", _KEYS.FAKE: "FakeTensorMode", _KEYS.FUNCTIONAL: "functionalization"}


def active_transform() -> str | None:
    """The name of what is transforming or recording this call, such as "torch.jit.trace", or None.

    torch.compile alone gives None, and can trace this function. So do modes that only observe.
    """
    if forward_ad._current_level >= 0:
        return "forward-mode differentiation"
    return active_recorder()


def active_recorder() -> str | None:
    """As `active_transform`, but without forward-mode differentiation, which concerns only dual tensors."""
    if get_dynamic_layer_stack_depth():
        return "a torch.func transform"
    if is_dynamo_compiling():
        return "torch.export" if is_exporting() else None
    if _is_tracing():
        return "torch.jit.trace"
    # A mode that runs before the dispatcher is not on its stack, and shows only in the flag.
    if not (_len_torch_dispatch_stack() or _python_dispatch._is_in_torch_dispatch_mode):
        return None
    if (mode := _recording_mode()) is not None and is_exporting():
        return "torch.export"
    return None if is_compiling() else mode  # torch.compile uses these modes itself, on our operator.


def is_eager() -> bool:
    """Whether the call is simply being run: neither recorded, nor traced by torch.compile."""
    if is_dynamo_compiling() or get_dynamic_layer_stack_depth() or _is_tracing():
        return False
    has_mode = _len_torch_dispatch_stack() or _python_dispatch._is_in_torch_dispatch_mode
    return not has_mode or _recording_mode() is None


def _recording_mode() -> str | None:
    if torch._C._dispatch_tls_is_dispatch_key_included(torch._C.DispatchKey.PreDispatch):
        return "make_fx"
    return next((name for key, name in _MODES.items() if torch._C._get_dispatch_mode(key)), None)


def refuse_recording() -> None:
    if (recorder := active_recorder()) is not None:
        _refuse(recorder)


def _refuse(recorder: str) -> NoReturn:
    raise InputError(
        f"attnmux cannot run under {recorder}, which would not see its work; "
        "call it eagerly or under torch.compile"
    )


# This is torch.compiler.assume_constant_result, without its import of the compiler. A strict export then runs
# the function instead of tracing it, so that the error reaches the caller as it is.
vars(_refuse)["_dynamo_marked_constant"] = True
