"""The least time that a GPU could take, from the rates of its own large products and copies."""

from collections.abc import Callable
from typing import NamedTuple

import torch

from attnmux.bench.cost import Cost

# Large enough that neither the launch nor a cache shows in the time.
_MATRIX_SIZE = 8192
_COPIED_BYTES = 1 << 30


class Limit(NamedTuple):
    call: Callable[[], object]
    share: float = 1  # Of the call's work that the workload has.


def gpu_limits(cost: Cost, dtype: torch.dtype, device: torch.device) -> dict[str, Limit]:
    size = _MATRIX_SIZE // (2 if dtype is torch.float32 else 1)
    # Random numbers, because a GPU multiplies zeros at a higher clock.
    left, right, product = torch.randn(3, size, size, dtype=dtype, device=device)
    source, target = torch.rand(2, _COPIED_BYTES // 4, device=device)
    moved = cost.nbytes * (2 if cost.writes_back else 1)
    limits = {
        "arithmetic": Limit(lambda: torch.matmul(left, right.T, out=product), cost.flops / (2 * size**3)),
        "memory": Limit(lambda: target.copy_(source), moved / (2 * _COPIED_BYTES)),
    }
    for limit in limits.values():
        limit.call()  # The first loads a library.
    return limits
