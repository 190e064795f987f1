"""What the command does for the speed of a model's linear layers on a CPU: its dtype, and how it multiplies.

None of this depends on attnmux's attention, so it stays when that is disabled for a comparison.
"""

import contextlib
import threading
from typing import Any

import torch
from transformers import Conv1D, PreTrainedModel

from attnmux import slow_dtypes
from attnmux.generation.products import Method, best_seconds, fastest_methods, using

_SMALL_MODEL = 1 << 24  # With fewer parameters, the time goes to Python whatever the dtype.
_WORTH_ROUNDING = 1.15
_one_call_at_a_time = threading.RLock()  # oneDNN's switch is shared by all threads.


def faster_dtype(own: torch.dtype, parameters: int) -> torch.dtype | None:
    """bfloat16, if the model is clearly faster in that than in its own dtype. Otherwise None.

    There is no other candidate: float32 would double a 16-bit model's memory, and float16 can overflow.
    """
    if own not in (torch.float32, torch.float16) or parameters < _SMALL_MODEL:
        return None
    gains = [before / after for before, after in zip(best_seconds(own), best_seconds(torch.bfloat16))]
    return torch.bfloat16 if max(gains) > max(_WORTH_ROUNDING, 1 / min(gains)) else None


def speed_up(model: PreTrainedModel) -> None:
    """Make each call of a 16-bit model on a CPU multiply by the fastest method for its number of tokens."""
    if model.device.type != "cpu" or model.dtype not in (torch.bfloat16, torch.float16):
        return
    slow_dtypes.settle(model.dtype)
    hooks = _MethodHooks(model.dtype)
    for module in model.modules():
        if isinstance(module, Conv1D):
            # torch's 16-bit loops are many times faster along the rows in which `Linear` stores its weight.
            module.weight.data = module.weight.data.T.contiguous().T
        elif isinstance(module, PreTrainedModel):  # `generate` may call a vision tower by itself.
            module.register_forward_pre_hook(hooks.enter, with_kwargs=True, prepend=True)
            module.register_forward_hook(hooks.leave, always_call=True)


class _MethodHooks:
    """The outermost of the nested models that are being called chooses the method."""

    def __init__(self, dtype: torch.dtype) -> None:
        self._dtype, self._methods = dtype, fastest_methods(dtype)
        self._min_rows = 1 + sum(method is not Method.WIDENED for method in self._methods)
        self._calls: list[contextlib.ExitStack] = []

    def enter(self, module: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        call = contextlib.ExitStack()
        call.enter_context(_one_call_at_a_time)
        self._calls.append(call)
        if len(self._calls) == 1:
            tokens = kwargs.get("input_ids", args[0] if args else None)
            rows = tokens.numel() if isinstance(tokens, torch.Tensor) else len(self._methods)
            method = self._methods[min(rows, len(self._methods)) - 1]
            call.enter_context(using(method, self._dtype, self._min_rows))

    def leave(self, *_: object) -> None:
        self._calls.pop().close()
