"""FlashAttention's online softmax, which takes its keys a block at a time.

Each row keeps `row_max`, its highest score so far, and `row_sum`, the sum of its weights relative to that
score. The caller keeps `acc`, the weighted sum of the values.
"""

import math

import triton
import triton.language as tl

LOG2_E = tl.constexpr(math.log2(math.e))


@triton.jit
def softmax_step(
    scores: tl.tensor, to_log2: tl.tensor, row_max: tl.tensor, row_sum: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Gives a block's weights, the factor that rescales all earlier ones, and the new row_max and row_sum.

    `to_log2` is the positive factor that takes the scores to base 2, so that a weight costs one fused
    multiplication and one exp2. `row_max` is in base 2 too. A masked key has a score of -inf.
    """
    new_max = tl.maximum(row_max, tl.max(scores, 1) * to_log2)
    origin = tl.where(new_max == -float("inf"), 0.0, new_max)
    weights, rescale = tl.exp2(scores * to_log2 - origin[:, None]), tl.exp2(row_max - origin)
    return weights, rescale, new_max, row_sum * rescale + tl.sum(weights, 1)


@triton.jit
def natural_step(
    scores: tl.tensor, counts: tl.tensor, row_max: tl.tensor, row_sum: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Like `softmax_step`, but without base 2, in which the lowest finite scores would overflow.

    Each score stands for `counts` keys.
    """
    new_max = tl.maximum(row_max, tl.max(scores, 1))
    origin = tl.where(new_max == -float("inf"), 0.0, new_max)
    weights = tl.exp2((scores - origin[:, None]) * LOG2_E) * counts
    rescale = tl.exp2((row_max - origin) * LOG2_E)
    return weights, rescale, new_max, row_sum * rescale + tl.sum(weights, 1)


@triton.jit
def finalize(row_max: tl.tensor, row_sum: tl.tensor, sink: tl.tensor) -> tuple[tl.tensor, tl.tuple]:
    """Gives the factor that turns a row's `acc` into its output, and its last row_max and row_sum.

    `row_max` is as in `natural_step`, and `sink` may be None.
    """
    rescale = 1.0
    if sink is not None:
        _, rescale, row_max, row_sum = natural_step(sink[:, None], 1.0, row_max, row_sum)
    row_sum = tl.where(row_sum == 0, 1.0, row_sum)
    return rescale / row_sum, (row_max, row_sum)


@triton.jit
def lse_of(totals: tl.tuple) -> tl.tensor:
    row_max, row_sum = totals
    return row_max + tl.log(row_sum)
