"""The indexer's second step: each query's top k keys, found in rounds and without sorting.

In a round, a query's candidates are cut into segments. A program holds one segment in its registers, and
passes the best `topk` on to the next round, in the order of their keys. Once a query's candidates fit one
segment, the best of them are its result.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from attnmux.backends.triton.sparse.lookup import find_tokens

_LOWEST = tl.constexpr(-(1 << 31))  # This is below the rank of any score.


class Candidates(NamedTuple):
    """One round's candidates, as int32 [tiles, tokens, width]. In the first round the keys are implied."""

    ranks: torch.Tensor
    keys: torch.Tensor
    width: int


class TopKConstants(NamedTuple):
    """The compile-time constants of a launch."""

    topk: int
    segment: int
    """The number of candidates in a segment. It is below 2^15, and at least twice `topk`."""
    tokens: int
    """The number of query tokens in a tile."""
    rows: int
    """The number of query tokens of one program."""


@triton.jit(do_not_specialize=["earlier_rounds"])
def choose_kernel(
    given: tl.tuple,
    winners: tl.tuple,
    out: tl.tensor,
    plan: tl.tuple,
    tasks: tl.tensor,
    earlier_rounds: tl.tensor,
    CONST: tl.constexpr,
) -> None:
    """Runs one round, from `given` into `winners`, or into `out` for the queries whose last round it is.

    The grid has one axis, which runs over the segments, and within each segment over the query tokens.
    """
    TOPK: tl.constexpr = CONST.topk
    SEGMENT: tl.constexpr = CONST.segment
    programs = tl.num_programs(0) // ((given.width + SEGMENT - 1) // SEGMENT)
    segment, first_row = tl.program_id(0) // programs, tl.program_id(0) % programs * CONST.rows
    task, rows = tasks + 4 * (first_row // CONST.tokens), first_row + tl.arange(0, CONST.rows)[:, None]
    sequence, tile = tl.load(task), tl.load(task + 1)
    if sequence < 0:
        return
    token, active = find_tokens(plan, sequence, tile * CONST.tokens + rows % CONST.tokens)
    lo = tl.load(plan.key_lo + token, active, other=0)
    count = tl.load(plan.key_hi + token, active, other=0) - lo
    for _round in range(earlier_rounds):
        active &= count > SEGMENT
        count = count // SEGMENT * TOPK + tl.minimum(count % SEGMENT, TOPK)
    active &= tl.maximum(count, 1) > segment * SEGMENT  # A query without keys must still write its padding.
    if tl.max(active.to(tl.int32)) == 0:
        return

    is_final, size = count <= SEGMENT, tl.where(active, tl.minimum(count - segment * SEGMENT, SEGMENT), 0)
    columns, source = tl.arange(0, SEGMENT)[None, :], rows.to(tl.int64) * given.width + segment * SEGMENT
    valid = columns < size
    ranks = tl.load(given.ranks + source + columns, valid & (count > TOPK), other=_LOWEST)
    chosen, positions = _best(ranks, valid, size, TOPK)

    target = rows.to(tl.int64) * winners.width + segment * TOPK
    tl.store(winners.ranks + target + positions, ranks, chosen & ~is_final)
    keys = lo + segment * SEGMENT + columns
    if earlier_rounds > 0:
        keys = tl.load(given.keys + source + columns, valid, other=0)
    result = out + token.to(tl.int64) * TOPK
    # Triton 3.6 fails for AMD's GPUs if one store chooses between the two tensors.
    tl.store(result + positions, keys, chosen & is_final)
    tl.store(winners.keys + target + positions, keys, chosen & ~is_final)
    if tl.min(count) < TOPK:
        tl.store(result + columns, -1, active & (columns >= count) & (columns < TOPK))


@triton.jit
def _best(
    ranks: tl.tensor, valid: tl.tensor, size: tl.tensor, TOPK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Says which ranks of each row are its TOPK highest, and their positions among those.

    Of equal ranks the earlier ones win. It searches, a bit at a time, for the highest threshold that TOPK
    ranks reach, and stops early once no more than TOPK do.
    """
    threshold, reaching, bit = tl.full(size.shape, _LOWEST, tl.int32), size, tl.full((), 31, tl.int32)
    while (bit >= 0) & (tl.max(reaching) > TOPK):
        higher = threshold ^ (1 << bit)
        reach = tl.sum((ranks >= higher).to(tl.int32), 1, keep_dims=True)
        threshold = tl.where(reach >= TOPK, higher, threshold)
        reaching = tl.where(reach >= TOPK, reach, reaching)
        bit -= 1
    above, tied = ranks > threshold, valid & (ranks == threshold)
    room = TOPK - tl.sum(above.to(tl.int32), 1, keep_dims=True)
    # One cumsum keeps two running counts, each in 16 bits.
    counts = tl.cumsum(above.to(tl.int32) + (tied.to(tl.int32) << 16), 1)
    ties = counts >> 16
    return above | (tied & (ties <= room)), (counts & 0xFFFF) + tl.minimum(ties, room) - 1
