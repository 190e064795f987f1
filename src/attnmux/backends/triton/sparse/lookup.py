"""Finding and loading a sequence's keys, where each one may lie in a different page."""

import triton
import triton.language as tl

from attnmux.backends.triton.reading import load_rows, pages_in
from attnmux.backends.triton.schedule import first_key


@triton.jit
def find_tokens(plan: tl.tuple, sequence: tl.tensor, queries: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Gives each query's token in the call, and whether the sequence has that query."""
    exists = queries < tl.load(plan.query_lens + sequence).to(tl.int32)
    return tl.load(plan.query_starts + sequence).to(tl.int32) + queries, exists


@triton.jit
def find_rows(
    plan: tl.tuple,
    table_stride: tl.tensor,
    sequence: tl.tensor,
    tensor: tl.tuple,
    FORMAT: tl.constexpr,
    keys: tl.tensor,
    valid: tl.tensor,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Gives each key's page, its number in that page, and whether it is `valid` and inside the cache."""
    table = first_key(plan, table_stride, sequence)
    if FORMAT.page_size == 0:
        page, in_page = 0, table + keys
    else:
        keys = keys.to(tl.uint32)  # Dividing is cheaper without a sign.
        page = tl.load(table + (keys // FORMAT.page_size).to(tl.int32), valid, other=-1)
        in_page, valid = (keys % FORMAT.page_size).to(tl.int32), (page >= 0) & (page < pages_in(tensor))
    return page, in_page, valid


@triton.jit
def load_parts(
    tensor: tl.tuple, FORMAT: tl.constexpr, found: tl.tuple, dtype: tl.constexpr, CONST: tl.constexpr
) -> tl.tuple:
    """Loads the rows that `find_rows` found, as a tensor for each of `CONST.key_parts`."""
    PARTS: tl.constexpr = CONST.key_parts
    parts: tl.tuple = ()
    for i in tl.static_range(len(PARTS)):
        parts += (load_rows(tensor, FORMAT, found, 0, PARTS[i][0], PARTS[i][1], dtype, CONST.layout_barrier),)
    return parts
