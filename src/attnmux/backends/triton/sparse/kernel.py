"""The kernel of sparse attention. A program serves several heads of one token, which share each key loaded.

A query has one softmax over two sets of keys, as in SparsePlan: a range of raw tokens, which is its window,
and a list of keys that its indices name.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from attnmux.backends.triton.online_softmax import LOG2_E, finalize, softmax_step
from attnmux.backends.triton.reading import load_queries
from attnmux.backends.triton.results import store_results
from attnmux.backends.triton.schedule import this_task
from attnmux.backends.triton.sparse.lookup import find_rows, load_parts
from attnmux.backends.triton.tensors import Parts


class SparseConstants(NamedTuple):
    """The compile-time constants of a launch."""

    heads: int
    group: int
    """The number of heads of one program. They fill the first rows of its tile."""
    block_m: int
    block_n: int
    ahead: int
    """The number of blocks of keys that are prefetched."""
    key_parts: Parts
    value_parts: Parts
    """A value is the beginning of its key, so these are the first of `key_parts`."""
    value_dim: int
    scan_width: int
    """The number of indices that are searched at a time for the end of the list."""
    layout_barrier: bool
    has_range: bool = False
    """Whether `ranged_plan` is given. Triton 3.6 cannot compare a tuple that holds None with None."""
    has_list: bool = False


@triton.jit(do_not_specialize=["ranged_stride", "listed_stride", "list_length"])
def attend_listed_kernel(
    q: tl.tuple,
    ranged: tl.tuple,
    RANGED_FORMAT: tl.constexpr,
    ranged_plan: tl.tuple,
    ranged_stride: tl.tensor,
    listed: tl.tuple,
    LISTED_FORMAT: tl.constexpr,
    listed_plan: tl.tuple,
    listed_stride: tl.tensor,
    indices: tl.tensor,
    list_length: tl.tensor,
    results: tl.tuple,
    tasks: tl.tensor,
    scale: float,
    sinks: tl.tensor,
    CONST: tl.constexpr,
) -> None:
    """The grid is tasks by groups of heads. Without `indices`, the list is every key of the query's range."""
    BLOCK_M: tl.constexpr = CONST.block_m
    BLOCK_N: tl.constexpr = CONST.block_n
    sequence, query, split, splits = this_task(tasks)
    if sequence < 0:
        return
    starts = ranged_plan.query_starts if CONST.has_range else listed_plan.query_starts
    token = tl.load(starts + sequence) + query
    head, exists = tl.program_id(1) * CONST.group + tl.arange(0, BLOCK_M), tl.arange(0, BLOCK_M) < CONST.group

    in_range, in_list = 0, 0
    if CONST.has_range:
        ranged_lo = tl.load(ranged_plan.key_lo + token)
        in_range = tl.load(ranged_plan.key_hi + token) - ranged_lo
    if CONST.has_list:
        lo, hi = tl.load(listed_plan.key_lo + token), tl.load(listed_plan.key_hi + token)
        in_list = hi - lo
        if indices is not None:
            indices += token * list_length
            in_list = _end_of_list(indices, list_length, lo, hi, CONST.scan_width)
    # The splits share out the range's blocks and then the list's.
    list_start = (in_range + BLOCK_N - 1) // BLOCK_N * BLOCK_N
    blocks = (list_start + in_list + BLOCK_N - 1) // BLOCK_N
    each = (blocks + splits - 1) // splits * BLOCK_N
    first, end = split * each, (split + 1) * each

    queries = load_queries(q, token, head, exists, RANGED_FORMAT.dim, CONST)
    acc: tl.tuple = ()
    for i in tl.static_range(len(CONST.value_parts)):
        acc += (tl.full(queries[i].shape, 0, tl.float32),)
    row_max, row_sum = tl.full((BLOCK_M,), -float("inf"), tl.float32), tl.full((BLOCK_M,), 0, tl.float32)

    # The compiler divides a loop's stages among the loads that lead to a row: its index, its page and itself.
    RANGE_STAGES: tl.constexpr = 1 + CONST.ahead * (1 + (RANGED_FORMAT.page_size > 0))
    LIST_STAGES: tl.constexpr = 1 + CONST.ahead * (1 + (LISTED_FORMAT.page_size > 0) + (indices is not None))
    if CONST.has_range:
        for start in tl.range(first, tl.minimum(end, in_range), BLOCK_N, num_stages=RANGE_STAGES):
            steps = start + tl.arange(0, BLOCK_N)
            keys, valid = ranged_lo + steps, steps < in_range
            found = find_rows(ranged_plan, ranged_stride, sequence, ranged, RANGED_FORMAT, keys, valid)
            rows = load_parts(ranged, RANGED_FORMAT, found, queries[0].dtype, CONST)
            acc, row_max, row_sum = _add_block(queries, rows, found[2], scale, acc, row_max, row_sum, CONST)
    if CONST.has_list:
        first, end = tl.maximum(first - list_start, 0), tl.minimum(end - list_start, in_list)
        for start in tl.range(first, end, BLOCK_N, num_stages=LIST_STAGES):
            steps = start + tl.arange(0, BLOCK_N)
            keys = lo + steps if indices is None else tl.load(indices + steps, steps < in_list, other=-1)
            valid = (keys >= lo) & (keys < hi)
            found = find_rows(listed_plan, listed_stride, sequence, listed, LISTED_FORMAT, keys, valid)
            rows = load_parts(listed, LISTED_FORMAT, found, queries[0].dtype, CONST)
            acc, row_max, row_sum = _add_block(queries, rows, found[2], scale, acc, row_max, row_sum, CONST)

    sink = None if sinks is None else tl.where(split == 0, tl.load(sinks + head, exists), -float("inf"))
    factor, totals = finalize(row_max / LOG2_E, row_sum, sink)
    store_results(results, acc, factor, totals, token, head, exists, splits > 1, CONST.group, CONST)


@triton.jit
def _end_of_list(
    indices: tl.tensor, length: tl.tensor, lo: tl.tensor, hi: tl.tensor, WIDTH: tl.constexpr
) -> tl.tensor:
    """Finds where the valid indices end, since a short sequence's padding would cost as much as keys do."""
    ends = tl.full((WIDTH,), 0, tl.int32)
    for start in range(0, length, WIDTH):
        columns = start + tl.arange(0, WIDTH)
        keys = tl.load(indices + columns, columns < length, other=-1)
        ends = tl.where((keys >= lo) & (keys < hi), columns + 1, ends)
    return tl.max(ends)


@triton.jit
def _add_block(
    queries: tl.tuple,
    rows: tl.tuple,
    valid: tl.tensor,
    scale: float,
    acc: tl.tuple,
    row_max: tl.tensor,
    row_sum: tl.tensor,
    CONST: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Adds a block of rows, which are both keys and values, to the online softmax."""
    scores = None
    for i in tl.static_range(len(CONST.key_parts)):
        scores = tl.dot(queries[i], rows[i].T, scores, input_precision="ieee")
    scores = tl.where(valid[None, :], scores, -float("inf"))
    weights, rescale, row_max, row_sum = softmax_step(scores, scale * LOG2_E, row_max, row_sum)
    weights = weights.to(queries[0].dtype)
    new_acc: tl.tuple = ()
    for i in tl.static_range(len(CONST.value_parts)):
        new_acc += (tl.dot(weights, rows[i], acc[i] * rescale[:, None], input_precision="ieee"),)
    return new_acc, row_max, row_sum
