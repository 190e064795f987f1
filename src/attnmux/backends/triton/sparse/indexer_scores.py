"""The indexer's first step: the score of each key for each query, sum(weight * relu(q . k)) over heads.

A score is stored as its rank, which is an int32 that sorts as the score does.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from attnmux.backends.triton.reading import load_queries
from attnmux.backends.triton.schedule import this_task
from attnmux.backends.triton.sparse.lookup import find_rows, find_tokens, load_parts
from attnmux.backends.triton.tensors import Parts


class ScoreConstants(NamedTuple):
    """The compile-time constants of a launch."""

    heads: int
    topk: int
    key_parts: Parts
    tokens: int
    """The number of query tokens in a tile."""
    heads_at_once: int
    """The number of each token's heads in one matrix product."""
    block_n: int
    layout_barrier: bool


@triton.jit(do_not_specialize=["table_stride"])
def score_kernel(
    q: tl.tuple,
    weights: tl.tensor,
    k: tl.tuple,
    FORMAT: tl.constexpr,
    plan: tl.tuple,
    table_stride: tl.tensor,
    tasks: tl.tensor,
    ranks: tl.tensor,
    width: tl.tensor,
    CONST: tl.constexpr,
) -> None:
    """Fills `ranks`, [tiles, tokens, width], in which column 0 is each query's first key.

    The grid is tiles by splits of the keys. Keys are the rows of the product, so that the sum over heads
    stays within a few threads.
    """
    TOKENS: tl.constexpr = CONST.tokens
    BLOCK_N: tl.constexpr = CONST.block_n
    sequence, tile, _, _ = this_task(tasks)
    if sequence < 0:
        return
    token, exists = find_tokens(plan, sequence, tile * TOKENS + tl.arange(0, TOKENS))
    lo, hi = tl.load(plan.key_lo + token, exists, other=0), tl.load(plan.key_hi + token, exists, other=0)
    hi = tl.where(hi - lo > CONST.topk, hi, 0)  # A query with at most topk keys needs no scores.
    end = tl.max(hi)
    first = tl.min(tl.where(hi > 0, lo, end))
    each = tl.maximum(tl.cdiv(end - first, tl.num_programs(1) * BLOCK_N), 2) * BLOCK_N
    first += tl.program_id(1) * each
    end = tl.minimum(end, first + each)
    if first >= end:
        return
    targets = ranks + (tl.program_id(0).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)) * width - lo

    if CONST.heads <= CONST.heads_at_once:
        queries, factors = _load_heads(q, weights, plan, sequence, tile, 0, FORMAT, CONST)
    for start in range(first, end, BLOCK_N):
        keys = start + tl.arange(0, BLOCK_N)
        found = find_rows(plan, table_stride, sequence, k, FORMAT, keys, keys < end)
        rows = load_parts(k, FORMAT, found, q.data.dtype.element_ty, CONST)
        if CONST.heads <= CONST.heads_at_once:
            scores = _scores(rows, queries, factors, 0, CONST)
        else:
            scores = tl.full((BLOCK_N, TOKENS), 0, tl.float32)
            for head in range(0, CONST.heads, CONST.heads_at_once):
                some, their_factors = _load_heads(q, weights, plan, sequence, tile, head, FORMAT, CONST)
                scores += _scores(rows, some, their_factors, head, CONST)
        wanted = (keys[:, None] >= lo[None, :]) & (keys[:, None] < hi[None, :])
        tl.store(targets[None, :] + keys[:, None], _rank(scores), wanted)


@triton.jit
def _load_heads(
    q: tl.tuple,
    weights: tl.tensor,
    plan: tl.tuple,
    sequence: tl.tensor,
    tile: tl.tensor,
    first_head: tl.tensor,
    FORMAT: tl.constexpr,
    CONST: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Loads the queries and weights of a tile's tokens, for `heads_at_once` heads from `first_head` on."""
    ROWS: tl.constexpr = CONST.tokens * CONST.heads_at_once
    in_sequence = tile * CONST.tokens + tl.arange(0, ROWS) // CONST.heads_at_once
    token, exists = find_tokens(plan, sequence, in_sequence)
    head = first_head + tl.arange(0, ROWS) % CONST.heads_at_once
    exists &= head < CONST.heads
    queries = load_queries(q, token, head, exists, FORMAT.dim, CONST)
    return queries, tl.load(weights + token.to(tl.int64) * CONST.heads + head, exists, other=0)


@triton.jit
def _scores(
    rows: tl.tuple, queries: tl.tuple, factors: tl.tensor, first_head: tl.tensor, CONST: tl.constexpr
) -> tl.tensor:
    """Gives these heads' share of the scores, as [keys, tokens]."""
    BLOCK_N: tl.constexpr = CONST.block_n
    TOKENS: tl.constexpr = CONST.tokens
    HEADS: tl.constexpr = CONST.heads_at_once
    products = tl.dot(rows[0], queries[0].T, input_precision="ieee")
    for i in tl.static_range(1, len(CONST.key_parts)):
        products = tl.dot(rows[i], queries[i].T, products, input_precision="ieee")
    terms = tl.maximum(products, 0.0, propagate_nan=tl.PropagateNan.ALL) * factors[None, :]
    if CONST.heads % HEADS:  # A spare head's zeros would turn an infinite key into NaN.
        terms = tl.where(first_head + tl.arange(0, TOKENS * HEADS)[None, :] % HEADS < CONST.heads, terms, 0.0)
    return tl.sum(terms.reshape(BLOCK_N, TOKENS, HEADS), 2)


@triton.jit
def _rank(scores: tl.tensor) -> tl.tensor:
    """Gives an int32 that sorts as the scores do. Both zeros are equal, and NaN is the highest."""
    bits = scores.to(tl.int32, bitcast=True)
    size = bits & 0x7FFFFFFF
    return tl.where(size > 0x7F800000, 0x7FFFFFFF, tl.where(bits < 0, -size, size))
