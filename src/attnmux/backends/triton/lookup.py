"""Finding and loading a sequence's rows, when each key may be on a page of its own."""

import triton
import triton.language as tl

from attnmux.backends.triton.reading import load_rows, pinned


@triton.jit
def find_tokens(plan: tl.tensor, sequence: tl.tensor, queries: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Each query's row in the call, and whether the sequence has that query."""
    exists = queries < tl.load(plan.query_lens + sequence).to(tl.int32)
    return tl.load(plan.query_starts + sequence).to(tl.int32) + queries, exists


@triton.jit
def find_rows(
    plan: tl.tensor,
    table_width: tl.tensor,
    sequence: tl.tensor,
    stored: tl.tensor,
    FORM: tl.constexpr,
    keys: tl.tensor,
    valid: tl.tensor,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The page and the place of each key, and whether it is `valid` and inside the cache."""
    if FORM.page_size == 0:
        page, place = 0, tl.load(plan.key_starts + sequence) + keys
    else:
        keys = keys.to(tl.uint32)  # Dividing is cheaper without a sign.
        table = plan.page_table + sequence.to(tl.int64) * table_width
        page = tl.load(table + (keys // FORM.page_size).to(tl.int32), valid, other=-1)
        place, valid = (keys % FORM.page_size).to(tl.int32), (page >= 0) & (page < stored.pages)
    return page, place, valid


@triton.jit
def load_parts(
    stored: tl.tensor,
    FORM: tl.constexpr,
    found: tl.tensor,
    dtype: tl.constexpr,
    SHAPE: tl.constexpr,
) -> tl.tensor:
    """The rows that `find_rows` found, as a tile for each part of their channels."""
    page, place, valid = found
    tiles: tl.tuple = ()
    for i in tl.static_range(len(SHAPE.key_parts)):
        x = load_rows(
            stored, FORM, page, place, 0, valid, SHAPE.key_parts[i][0], SHAPE.key_parts[i][1], dtype
        )
        if SHAPE.pinned:
            x = pinned(x)
        tiles += (x,)
    return tiles
