"""Which blocks of keys a task visits, and where they lie in the cache.

`table` points to the sequence's row of the page table. Without a cache it is the number of the sequence's
first key in k.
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
    table: tl.tensor, FORMAT: tl.constexpr, block: tl.tensor, end: tl.tensor, BLOCK_N: tl.constexpr
) -> tl.tensor:
    """Loads the page of each of the block's keys before `end`, or one scalar if a page holds whole blocks."""
    if FORMAT.page_size == 0:
        pages = tl.zeros((), tl.int32)
    else:
        keys = block if FORMAT.page_size % BLOCK_N == 0 else block + tl.arange(0, BLOCK_N)
        pages = tl.load(table + keys.to(tl.uint32) // FORMAT.page_size, keys < end, other=0)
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
