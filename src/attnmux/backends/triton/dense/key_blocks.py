"""Which blocks of keys a task visits, and where they lie in the cache.

`table` is what `schedule.first_key` gives.
"""

import triton
import triton.language as tl


@triton.jit
def share_of_keys(
    lo: tl.tensor, hi: tl.tensor, split: tl.tensor, splits: tl.tensor, BLOCK_N: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Gives a split's range of the keys that any row sees, or [0, 0). Splits meet at the edges of blocks."""
    end = tl.max(hi)
    first = tl.min(tl.where(lo < hi, lo, end))
    start = first // BLOCK_N * BLOCK_N
    each = ((end - start - 1) // (splits * BLOCK_N) + 1) * BLOCK_N
    start += split * each
    first, end = tl.maximum(first, start), tl.minimum(end, start + each)
    return tl.where(first < end, first, 0), tl.where(first < end, end, 0)


@triton.jit
def pages_of(
    table: tl.tensor, FORMAT: tl.constexpr, block: tl.tensor, span: tl.tuple, BLOCK_N: tl.constexpr
) -> tl.tensor:
    """Loads the page of each of the block's keys in `span`, or one scalar if a page holds whole blocks.

    The table may have no entry for any other key.
    """
    first, end = span
    if FORMAT.page_size == 0:
        pages = tl.zeros((), tl.int32)
    elif FORMAT.page_size % BLOCK_N == 0:
        pages = tl.load(table + block.to(tl.uint32) // FORMAT.page_size, block < end, other=0)
    else:
        keys = block + tl.arange(0, BLOCK_N)
        pages = tl.load(table + keys.to(tl.uint32) // FORMAT.page_size, (keys >= first) & (keys < end), 0)
    return pages


@triton.jit
def numbers_in_page(
    table: tl.tensor, FORMAT: tl.constexpr, block: tl.tensor, BLOCK_N: tl.constexpr
) -> tl.tensor:
    """Gives each key's number in its page.

    The first three branches let the compiler fold a key's distance from the block's start into its address.
    """
    steps = tl.arange(0, BLOCK_N)
    if FORMAT.page_size == 0:
        in_page = table + block + steps.to(tl.int64)
    elif BLOCK_N % FORMAT.page_size == 0:
        in_page = steps % FORMAT.page_size
    elif FORMAT.page_size % BLOCK_N == 0:
        in_page = block % FORMAT.page_size + steps.to(tl.int64)
    else:
        in_page = (block + steps).to(tl.uint32) % FORMAT.page_size
    return in_page
