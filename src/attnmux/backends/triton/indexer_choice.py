"""Each query's best keys, by a tournament.

In a round, a program holds one heat of a query's candidates in registers and passes the best `topk` on, in
their order. A query whose candidates make a single heat has its result.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from attnmux.backends.triton.lookup import find_tokens

_LOWEST = tl.constexpr(-(1 << 31))  # Below the rank of any score.


class Candidates(NamedTuple):
    """One argument of a kernel: int32 [tiles, tokens, width]. In the first round the keys are implied."""

    ranks: torch.Tensor
    keys: torch.Tensor
    width: int


class ChoiceShape(NamedTuple):
    """The constants of a launch."""

    topk: int
    heat: int
    """Candidates; fewer than 2^15, and at least twice `topk`."""
    tokens: int
    """Of a tile."""
    rows: int
    """The tokens of one program."""


@triton.jit(do_not_specialize=["earlier_rounds"])
def choose_kernel(
    given: tl.tensor,
    winners: tl.tensor,
    out: tl.tensor,
    plan: tl.tensor,
    tasks: tl.tensor,
    earlier_rounds: tl.tensor,
    SHAPE: tl.constexpr,
) -> None:
    """The grid's one axis runs over the heats of `given`, and within each over the programs' rows."""
    TOPK: tl.constexpr = SHAPE.topk
    HEAT: tl.constexpr = SHAPE.heat
    programs = tl.num_programs(0) // ((given.width + HEAT - 1) // HEAT)
    heat, first_row = tl.program_id(0) // programs, tl.program_id(0) % programs * SHAPE.rows
    task, rows = tasks + 4 * (first_row // SHAPE.tokens), first_row + tl.arange(0, SHAPE.rows)[:, None]
    sequence, tile = tl.load(task), tl.load(task + 1)
    if sequence < 0:
        return
    token, playing = find_tokens(plan, sequence, tile * SHAPE.tokens + rows % SHAPE.tokens)
    lo = tl.load(plan.key_lo + token, playing, other=0)
    count = tl.load(plan.key_hi + token, playing, other=0) - lo
    for _round in range(earlier_rounds):
        playing &= count > HEAT
        count = count // HEAT * TOPK + tl.minimum(count % HEAT, TOPK)
    playing &= tl.maximum(count, 1) > heat * HEAT  # A query without keys has its padding to write.
    if tl.max(playing.to(tl.int32)) == 0:
        return

    is_final, entrants = count <= HEAT, tl.where(playing, tl.minimum(count - heat * HEAT, HEAT), 0)
    columns, source = tl.arange(0, HEAT)[None, :], rows.to(tl.int64) * given.width + heat * HEAT
    valid = columns < entrants
    ranks = tl.load(given.ranks + source + columns, valid & (count > TOPK), other=_LOWEST)
    chosen, places = _best(ranks, valid, entrants, TOPK)

    target = rows.to(tl.int64) * winners.width + heat * TOPK
    tl.store(winners.ranks + target + places, ranks, chosen & ~is_final)
    keys = lo + heat * HEAT + columns
    if earlier_rounds > 0:
        keys = tl.load(given.keys + source + columns, valid, other=0)
    result = out + token.to(tl.int64) * TOPK
    tl.store(tl.where(is_final, result, winners.keys + target) + places, keys, chosen)
    if tl.min(count) < TOPK:
        tl.store(result + columns, -1, playing & (columns >= count) & (columns < TOPK))


@triton.jit
def _best(
    ranks: tl.tensor, valid: tl.tensor, entrants: tl.tensor, TOPK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Which of each row's ranks are its TOPK highest, the earlier of equal ones, and their places."""
    # The highest bar that TOPK of them reach, found a bit at a time. It is high enough once no more do.
    bar, reaching, bit = tl.full(entrants.shape, _LOWEST, tl.int32), entrants, tl.full((), 31, tl.int32)
    while (bit >= 0) & (tl.max(reaching) > TOPK):
        higher = bar ^ (1 << bit)
        reach = tl.sum((ranks >= higher).to(tl.int32), 1, keep_dims=True)
        bar, reaching = tl.where(reach >= TOPK, higher, bar), tl.where(reach >= TOPK, reach, reaching)
        bit -= 1
    above, level = ranks > bar, valid & (ranks == bar)
    room = TOPK - tl.sum(above.to(tl.int32), 1, keep_dims=True)
    counts = tl.cumsum(above.to(tl.int32) + (level.to(tl.int32) << 16), 1)  # Two running counts in one.
    ties = counts >> 16
    return above | (level & (ties <= room)), (counts & 0xFFFF) + tl.minimum(ties, room) - 1
