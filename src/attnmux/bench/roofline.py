"""Calls whose times are the least that a workload's arithmetic, and its reading of memory, could take."""

from collections.abc import Callable
from typing import NamedTuple

import torch

from attnmux.bench.cold_cache import rotating
from attnmux.bench.cost import Cost

# On a GPU, these are large enough that neither the launch nor a cache shows in the time.
_MATRIX_SIZE = 8192
_COPIED_BYTES = 1 << 30


class RooflineCall(NamedTuple):
    """The workload has `share` times the call's work, so its least time is that multiple of the call's."""

    call: Callable[[], object]
    share: float = 1


def roofline_calls(
    cost: Cost, dtype: torch.dtype, device: torch.device, copies: int
) -> dict[str, RooflineCall]:
    """The calls for "arithmetic" and "memory". Empty on a device that has none, or without our kernels."""
    if device.type != "cpu":
        return gpu_calls(cost, dtype, device) if device.type == "cuda" else {}
    try:
        from attnmux.backends.cpu.roofline import multiply_add_step, read_step
    except ImportError:
        return {}
    read = rotating([read_step(cost.nbytes, cost.writes_back) for _ in range(copies)])
    return {"arithmetic": RooflineCall(multiply_add_step(dtype, cost.flops)), "memory": RooflineCall(read)}


def gpu_calls(cost: Cost, dtype: torch.dtype, device: torch.device) -> dict[str, RooflineCall]:
    """A GPU's rates are taken from one large matrix product and one large copy."""
    size = _MATRIX_SIZE // (2 if dtype is torch.float32 else 1)
    # The numbers are random, because a GPU multiplies zeros at a higher clock.
    left, right, product = torch.randn(3, size, size, dtype=dtype, device=device)
    source, target = torch.rand(2, _COPIED_BYTES // 4, device=device)
    moved = cost.nbytes * (2 if cost.writes_back else 1)
    arithmetic = RooflineCall(lambda: torch.matmul(left, right.T, out=product), cost.flops / (2 * size**3))
    memory = RooflineCall(lambda: target.copy_(source), moved / (2 * _COPIED_BYTES))
    for first in (arithmetic, memory):
        first.call()  # A first call may load a library, which must not be timed.
    return {"arithmetic": arithmetic, "memory": memory}
