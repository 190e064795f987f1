"""Softmax over a window and a list of rows, for one query token. Its heads share each row that is loaded."""

from typing import NamedTuple

import triton
import triton.language as tl

from attnmux.backends.triton.flash import Parts
from attnmux.backends.triton.lookup import find_rows, load_parts
from attnmux.backends.triton.online import LOG2_E, finish, weigh
from attnmux.backends.triton.reading import row_pointers
from attnmux.backends.triton.results import store_results
from attnmux.backends.triton.schedule import this_task


class ListShape(NamedTuple):
    """The constants of a launch."""

    heads: int
    group: int
    """The heads of one program. They are the first of its `rows`."""
    rows: int
    keys: int
    ahead: int
    """The blocks of rows that are fetched before their turn."""
    key_parts: Parts
    value_parts: Parts
    """The first of the key parts."""
    value_dim: int
    scanned: int
    """The indices that are searched at a time for the end of the list."""
    pinned: bool
    has_range: bool = False
    """Whether there is such a plan. Triton 3.6 cannot compare a tuple that holds None with None."""
    has_list: bool = False


@triton.jit(do_not_specialize=["ranged_width", "listed_width", "list_length"])
def attend_listed_kernel(
    q: tl.tensor,
    ranged: tl.tensor,
    RANGED_FORM: tl.constexpr,
    ranged_plan: tl.tensor,
    ranged_width: tl.tensor,
    listed: tl.tensor,
    LISTED_FORM: tl.constexpr,
    listed_plan: tl.tensor,
    listed_width: tl.tensor,
    indices: tl.tensor,
    list_length: tl.tensor,
    results: tl.tensor,
    tasks: tl.tensor,
    scale: float,
    sinks: tl.tensor,
    SHAPE: tl.constexpr,
) -> None:
    """The grid is tasks by groups of heads. Without `indices`, the list is all of its range."""
    ROWS: tl.constexpr = SHAPE.rows
    KEYS: tl.constexpr = SHAPE.keys
    sequence, query, split, splits = this_task(tasks)
    if sequence < 0:
        return
    starts = ranged_plan.query_starts if SHAPE.has_range else listed_plan.query_starts
    token = tl.load(starts + sequence) + query
    head, exists = tl.program_id(1) * SHAPE.group + tl.arange(0, ROWS), tl.arange(0, ROWS) < SHAPE.group

    in_range, in_list = 0, 0
    if SHAPE.has_range:
        ranged_lo = tl.load(ranged_plan.key_lo + token)
        in_range = tl.load(ranged_plan.key_hi + token) - ranged_lo
    if SHAPE.has_list:
        lo, hi = tl.load(listed_plan.key_lo + token), tl.load(listed_plan.key_hi + token)
        in_list = hi - lo
        if indices is not None:
            indices += token * list_length
            in_list = _end_of_list(indices, list_length, lo, hi, SHAPE.scanned)
    # The splits share out the range's blocks and then the list's.
    list_start = (in_range + KEYS - 1) // KEYS * KEYS
    blocks = (list_start + in_list + KEYS - 1) // KEYS
    each = (blocks + splits - 1) // splits * KEYS
    first, end = split * each, (split + 1) * each

    query_rows = row_pointers(q, 0, token, head)[:, None]
    queries: tl.tuple = ()
    sums: tl.tuple = ()
    for i in tl.static_range(len(SHAPE.key_parts)):
        channels = SHAPE.key_parts[i][0] + tl.arange(0, SHAPE.key_parts[i][1])[None, :]
        wanted = exists[:, None] & (channels < RANGED_FORM.dim)
        queries += (tl.load(query_rows + channels.to(tl.int64) * q.channel_stride, wanted, other=0),)
        if i < len(SHAPE.value_parts):
            sums += (tl.full(wanted.shape, 0, tl.float32),)
    top, total = tl.full((ROWS,), -float("inf"), tl.float32), tl.full((ROWS,), 0, tl.float32)

    # The compiler shares a loop's stages out among the loads that lead to a row: index, page and row.
    RANGE_STAGES: tl.constexpr = 1 + SHAPE.ahead * (1 + (RANGED_FORM.page_size > 0))
    LIST_STAGES: tl.constexpr = 1 + SHAPE.ahead * (1 + (LISTED_FORM.page_size > 0) + (indices is not None))
    if SHAPE.has_range:
        for start in tl.range(first, tl.minimum(end, in_range), KEYS, num_stages=RANGE_STAGES):
            steps = start + tl.arange(0, KEYS)
            found = find_rows(
                ranged_plan, ranged_width, sequence, ranged, RANGED_FORM, ranged_lo + steps, steps < in_range
            )
            sums, top, total = _take(queries, ranged, RANGED_FORM, found, scale, sums, top, total, SHAPE)
    if SHAPE.has_list:
        first, end = tl.maximum(first - list_start, 0), tl.minimum(end - list_start, in_list)
        for start in tl.range(first, end, KEYS, num_stages=LIST_STAGES):
            steps = start + tl.arange(0, KEYS)
            keys = lo + steps if indices is None else tl.load(indices + steps, steps < in_list, other=-1)
            valid = (keys >= lo) & (keys < hi)
            found = find_rows(listed_plan, listed_width, sequence, listed, LISTED_FORM, keys, valid)
            sums, top, total = _take(queries, listed, LISTED_FORM, found, scale, sums, top, total, SHAPE)

    sink = None if sinks is None else tl.where(split == 0, tl.load(sinks + head, exists), -float("inf"))
    factor, lse = finish(top, total, sink)
    store_results(results, sums, factor, lse, token, head, exists, splits > 1, SHAPE.group, SHAPE)


@triton.jit
def _end_of_list(
    indices: tl.tensor, length: tl.tensor, lo: tl.tensor, hi: tl.tensor, SCANNED: tl.constexpr
) -> tl.tensor:
    """A short sequence's list is mostly padding, which would cost as much as rows do."""
    ends = tl.full((SCANNED,), 0, tl.int32)
    for start in range(0, length, SCANNED):
        columns = start + tl.arange(0, SCANNED)
        keys = tl.load(indices + columns, columns < length, other=-1)
        ends = tl.where((keys >= lo) & (keys < hi), columns + 1, ends)
    return tl.max(ends)


@triton.jit
def _take(
    queries: tl.tensor,
    stored: tl.tensor,
    FORM: tl.constexpr,
    found: tl.tensor,
    scale: float,
    sums: tl.tensor,
    top: tl.tensor,
    total: tl.tensor,
    SHAPE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Adds a block of rows to the softmax."""
    scores, rows = None, load_parts(stored, FORM, found, queries[0].dtype, SHAPE)
    for i in tl.static_range(len(SHAPE.key_parts)):
        scores = tl.dot(queries[i], rows[i].T, scores, input_precision="ieee")
    scores = tl.where(found[2][None, :], scores, -float("inf"))
    weights, kept, top, total = weigh(scores, scale * LOG2_E, top, total)
    weights = weights.to(queries[0].dtype)
    new_sums: tl.tuple = ()
    for i in tl.static_range(len(SHAPE.value_parts)):
        new_sums += (tl.dot(weights, rows[i], sums[i] * kept[:, None], input_precision="ieee"),)
    return new_sums, top, total
