"""The methods of multiplying by 16-bit weights on a CPU, and a quick measurement of each.

Which is fastest depends on the CPU and on the number of rows, which is the number of tokens. One row is
bound by reading the weights, where 16 bits win. Many rows are bound by arithmetic, where float32 wins unless
the CPU has instructions for the 16-bit type.
"""

import contextlib
import enum
import functools
import math
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

# This many weights fit a CPU's cache in float32. Widening a large matrix at once would fault in fresh pages.
_BLOCK = 1 << 20
# With few rows, a BLAS is up to twice as fast with the weights on the left, and transposing back is cheap.
_FEW_ROWS = 256
_TIMED_ROWS = (1, 8, 128)
_TIMED_WIDTH = 1024


class Method(enum.Enum):
    DEFAULT = enum.auto()
    WITHOUT_ONEDNN = enum.auto()  # torch's own loops, which start sooner and may stream weights faster.
    WIDENED = enum.auto()  # In float32, with the weights converted a block at a time.


def widened_linear(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    """`F.linear` in float32. As in torch's own 16-bit product, only the result is rounded."""
    rows, step = x.reshape(-1, x.shape[-1]).float(), max(_BLOCK // weight.shape[1], 1)
    out = x.new_empty(rows.shape[0], weight.shape[0])
    for start in range(0, weight.shape[0], step):
        block = slice(start, start + step)
        wide = weight[block].float()
        product = (wide @ rows.T).T if rows.shape[0] <= _FEW_ROWS else rows @ wide.T
        out[:, block] = product if bias is None else product.add_(bias[block])
    return out.view(*x.shape[:-1], weight.shape[0])


class Widening(TorchFunctionMode):
    """While it is entered, the products of linear layers and experts are widened if they have enough rows.

    It replaces no method and hooks no layer, so MLA can still read `kv_b_proj.weight` in place of a call.
    """

    def __init__(self, dtype: torch.dtype, min_rows: int) -> None:
        super().__init__()
        self._dtype, self._min_rows = dtype, min_rows

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if kwargs:
            if func is torch._grouped_mm and self._can_group(args, kwargs):
                return self._grouped(args[0], args[1], kwargs["offs"])
            return func(*args, **kwargs)
        if func is F.linear and self._is_worth_it(*args):
            return widened_linear(*args)
        if func is torch.addmm and len(args) == 3 and args[2].dim() == 2:  # GPT-2's layers call this.
            bias, x, weight = args
            if self._is_worth_it(x, weight.T, bias):
                return widened_linear(x, weight.T, bias)
        return func(*args)

    def _is_worth_it(self, x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> bool:
        """A subclass, such as a quantised weight, has a product of its own."""
        return (
            type(weight) in (torch.Tensor, torch.nn.Parameter)
            and x.dtype is weight.dtype is self._dtype
            and weight.dim() == 2
            and x.numel() >= self._min_rows * weight.shape[1] > 0
            and (bias is None or bias.shape == weight.shape[:1])
        )

    def _can_group(self, args: Any, kwargs: dict[str, Any]) -> bool:
        given = [name for name, value in kwargs.items() if value is not None]
        return given == ["offs"] and [x.dim() for x in args] == [2, 3]

    def _grouped(self, x: torch.Tensor, weights: torch.Tensor, ends: torch.Tensor) -> torch.Tensor:
        """The rows of `x` are sorted by expert, and `ends` says where each expert's rows end."""
        out, bounds = x.new_zeros(len(x), weights.shape[2]), [0, *ends.tolist()]
        for weight, start, end in zip(weights.mT, bounds, bounds[1:]):
            if start < end:
                linear = widened_linear if self._is_worth_it(x[start:end], weight) else F.linear
                out[start:end] = linear(x[start:end], weight)
        return out


@contextlib.contextmanager
def using(method: Method, dtype: torch.dtype, min_rows: int = 1) -> Iterator[None]:
    """Multiply by this method within the block. Products of fewer than `min_rows` rows are not widened."""
    onednn: Any = torch.backends.mkldnn
    before = onednn.enabled
    onednn.enabled = before and method is not Method.WITHOUT_ONEDNN
    try:
        with Widening(dtype, min_rows) if method is Method.WIDENED else contextlib.nullcontext():
            yield
    finally:
        onednn.enabled = before


@functools.cache
def timings(dtype: torch.dtype) -> dict[Method, list[float]]:
    """The seconds that each method takes for each of `_TIMED_ROWS`. It takes a few tenths of a second.

    It counts the processor time of one thread, which other programs on the machine hardly disturb.
    """
    methods = [Method.DEFAULT] if dtype is torch.float32 else list(Method)
    seconds = {method: [math.inf] * len(_TIMED_ROWS) for method in methods}
    weights = torch.full((24, _TIMED_WIDTH, _TIMED_WIDTH), 0.5, dtype=dtype)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        for index, rows in enumerate(_TIMED_ROWS):
            # As in a model, a few rows must wait for weights that are not in the CPU's caches.
            x, layers = weights[0, :rows].clone(), weights[: max(len(weights) // rows, 1)]
            for method in methods * 2:
                with using(method, dtype):
                    start = time.thread_time()
                    for weight in layers:
                        F.linear(x, weight)
                    each = (time.thread_time() - start) / len(layers)
                seconds[method][index] = min(seconds[method][index], each)
    finally:
        torch.set_num_threads(threads)
    return seconds


def fastest_methods(dtype: torch.dtype) -> list[Method]:
    """The method for one row, for two rows, and so on. The last one also serves any greater number."""
    rows = np.arange(1, _TIMED_ROWS[-1] + 1)
    costs = {method: np.interp(rows, _TIMED_ROWS, seconds) for method, seconds in timings(dtype).items()}
    costs[Method.DEFAULT] *= 0.9  # It takes a clear gain to depart from torch's own choice.
    return [min(costs, key=lambda method: costs[method][index]) for index in range(len(rows))]


def best_seconds(dtype: torch.dtype) -> tuple[float, float]:
    """The least time in which any method multiplies one row, as decode does, and many, as prefill does."""
    measured = timings(dtype).values()
    return min(seconds[0] for seconds in measured), min(seconds[-1] for seconds in measured)
