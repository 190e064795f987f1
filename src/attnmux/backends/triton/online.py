"""A softmax that takes its keys a block at a time.

Each row keeps `top`, its highest score so far in units of ln 2, and `total`, the sum of its weights
relative to that.
"""

import math

import triton
import triton.language as tl

LOG2_E = tl.constexpr(math.log2(math.e))


@triton.jit
def weigh(
    scores: tl.tensor, unit: tl.tensor, top: tl.tensor, total: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """A block's weights, the factor for all earlier ones, and the new top and total.

    `unit` is positive, and takes the scores to units of ln 2. A hidden key has -inf.
    """
    new_top = tl.maximum(top, tl.max(scores, 1) * unit)
    origin = tl.where(new_top == -float("inf"), 0.0, new_top)
    weights, kept = tl.exp2(scores * unit - origin[:, None]), tl.exp2(top - origin)
    return weights, kept, new_top, total * kept + tl.sum(weights, 1)


@triton.jit
def finish(top: tl.tensor, total: tl.tensor, sink: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The factor that makes a row's weighted sum its output, and its LSE. `sink` may be None."""
    kept = 1.0
    if sink is not None:
        _, kept, top, total = weigh(sink[:, None], LOG2_E, top, total)
    total = tl.where(total == 0, 1.0, total)
    return kept / total, (top + tl.log2(total)) / LOG2_E


@triton.jit
def soft_capped(scores: tl.tensor, cap: tl.tensor) -> tl.tensor:
    """cap * tanh(scores / cap). Near zero the exponential cancels, and a series takes over."""
    x = scores * (1 / cap)
    square = x * x
    near = 1 + square * (-1 / 3 + square * (2 / 15 + square * (-17 / 315)))
    far = 1 - 2 / (tl.exp2(x * (2 * LOG2_E)) + 1)
    return tl.where(square < 1 / 16, scores * near, cap * far)
