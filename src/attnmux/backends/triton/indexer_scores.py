"""The indexer's scores: a few query tokens with all their heads, by a block of keys at a time."""

from typing import NamedTuple

import triton
import triton.language as tl

from attnmux.backends.triton.flash import Parts
from attnmux.backends.triton.lookup import find_rows, find_tokens, load_parts
from attnmux.backends.triton.reading import row_pointers
from attnmux.backends.triton.schedule import this_task


class ScoreShape(NamedTuple):
    """The constants of a launch."""

    heads: int
    topk: int
    key_parts: Parts
    tokens: int
    """Of a tile."""
    heads_at_once: int
    keys: int
    pinned: bool


@triton.jit(do_not_specialize=["table_width"])
def score_kernel(
    q: tl.tensor,
    weights: tl.tensor,
    k: tl.tensor,
    FORM: tl.constexpr,
    plan: tl.tensor,
    table_width: tl.tensor,
    tasks: tl.tensor,
    ranks: tl.tensor,
    width: tl.tensor,
    SHAPE: tl.constexpr,
) -> None:
    """Fills `ranks`, [tiles, tokens, width], from each query's first key on. The grid is tiles by splits.

    Keys are the rows of the product, so that the sum over heads stays within a few threads.
    """
    TOKENS: tl.constexpr = SHAPE.tokens
    KEYS: tl.constexpr = SHAPE.keys
    sequence, tile, _, _ = this_task(tasks)
    if sequence < 0:
        return
    token, exists = find_tokens(plan, sequence, tile * TOKENS + tl.arange(0, TOKENS))
    lo, hi = tl.load(plan.key_lo + token, exists, other=0), tl.load(plan.key_hi + token, exists, other=0)
    hi = tl.where(hi - lo > SHAPE.topk, hi, 0)  # The others keep all their keys, whatever the scores.
    end = tl.max(hi)
    first = tl.min(tl.where(hi > 0, lo, end))
    each = tl.maximum(tl.cdiv(end - first, tl.num_programs(1) * KEYS), 2) * KEYS
    first += tl.program_id(1) * each
    end = tl.minimum(end, first + each)
    if first >= end:
        return
    targets = ranks + (tl.program_id(0).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)) * width - lo

    if SHAPE.heads <= SHAPE.heads_at_once:
        queries, factors = _load_heads(q, weights, plan, sequence, tile, 0, FORM, SHAPE)
    for start in range(first, end, KEYS):
        keys = start + tl.arange(0, KEYS)
        found = find_rows(plan, table_width, sequence, k, FORM, keys, keys < end)
        rows = load_parts(k, FORM, found, q.data.dtype.element_ty, SHAPE)
        if SHAPE.heads <= SHAPE.heads_at_once:
            scores = _scores(rows, queries, factors, 0, SHAPE)
        else:
            scores = tl.full((KEYS, TOKENS), 0, tl.float32)
            for head in range(0, SHAPE.heads, SHAPE.heads_at_once):
                some, their_factors = _load_heads(q, weights, plan, sequence, tile, head, FORM, SHAPE)
                scores += _scores(rows, some, their_factors, head, SHAPE)
        wanted = (keys[:, None] >= lo[None, :]) & (keys[:, None] < hi[None, :])
        tl.store(targets[None, :] + keys[:, None], _rank(scores), wanted)


@triton.jit
def _load_heads(
    q: tl.tensor,
    weights: tl.tensor,
    plan: tl.tensor,
    sequence: tl.tensor,
    tile: tl.tensor,
    first_head: tl.tensor,
    FORM: tl.constexpr,
    SHAPE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The queries in parts and the weights, with a row for each token of the tile and each of some heads."""
    ROWS: tl.constexpr = SHAPE.tokens * SHAPE.heads_at_once
    token, exists = find_tokens(
        plan, sequence, tile * SHAPE.tokens + tl.arange(0, ROWS) // SHAPE.heads_at_once
    )
    head = first_head + tl.arange(0, ROWS) % SHAPE.heads_at_once
    exists &= head < SHAPE.heads
    rows = row_pointers(q, 0, token, head)[:, None]
    queries: tl.tuple = ()
    for i in tl.static_range(len(SHAPE.key_parts)):
        channels = SHAPE.key_parts[i][0] + tl.arange(0, SHAPE.key_parts[i][1])[None, :]
        wanted = exists[:, None] & (channels < FORM.dim)
        queries += (tl.load(rows + channels.to(tl.int64) * q.channel_stride, wanted, other=0),)
    return queries, tl.load(weights + token.to(tl.int64) * SHAPE.heads + head, exists, other=0)


@triton.jit
def _scores(
    rows: tl.tensor, queries: tl.tensor, factors: tl.tensor, first_head: tl.tensor, SHAPE: tl.constexpr
) -> tl.tensor:
    """[keys, tokens]"""
    KEYS: tl.constexpr = SHAPE.keys
    TOKENS: tl.constexpr = SHAPE.tokens
    HEADS: tl.constexpr = SHAPE.heads_at_once
    products = tl.dot(rows[0], queries[0].T, input_precision="ieee")
    for i in tl.static_range(1, len(SHAPE.key_parts)):
        products = tl.dot(rows[i], queries[i].T, products, input_precision="ieee")
    terms = tl.maximum(products, 0.0, propagate_nan=tl.PropagateNan.ALL) * factors[None, :]
    if SHAPE.heads % HEADS:  # A spare head's zeros would turn an infinite key into NaN.
        terms = tl.where(first_head + tl.arange(0, TOKENS * HEADS)[None, :] % HEADS < SHAPE.heads, terms, 0.0)
    return tl.sum(terms.reshape(KEYS, TOKENS, HEADS), 2)


@triton.jit
def _rank(scores: tl.tensor) -> tl.tensor:
    """An int32 in the scores' order, in which both zeros are equal and NaN is the highest."""
    bits = scores.to(tl.int32, bitcast=True)
    size = bits & 0x7FFFFFFF
    return tl.where(size > 0x7F800000, 0x7FFFFFFF, tl.where(bits < 0, -size, size))
