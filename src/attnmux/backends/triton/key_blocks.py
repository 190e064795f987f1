"""Which blocks of keys a task visits, and where they lie.

`table` points to the sequence's row of the page table. Without a cache it is the number of its first key.
"""

import triton
import triton.language as tl


@triton.jit
def share_of_keys(
    lo: tl.tensor, hi: tl.tensor, split: tl.tensor, splits: tl.tensor, KEYS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """A split's part of the keys that any row sees, or [0, 0). Splits meet at the edges of blocks."""
    end = tl.max(hi)
    first = tl.min(tl.where(lo < hi, lo, end))
    start = first // KEYS * KEYS
    each = ((end - start - 1) // (splits * KEYS) + 1) * KEYS
    start += split * each
    first, end = tl.maximum(first, start), tl.minimum(end, start + each)
    return tl.where(first < end, first, 0), tl.where(first < end, end, 0)


@triton.jit
def pages_of(
    table: tl.tensor, FORM: tl.constexpr, block: tl.tensor, end: tl.tensor, KEYS: tl.constexpr
) -> tl.tensor:
    """Of the block's keys before `end`: one for each, or a scalar where a block lies in one page."""
    if FORM.page_size == 0:
        pages = tl.zeros((), tl.int32)
    else:
        keys = block if FORM.page_size % KEYS == 0 else block + tl.arange(0, KEYS)
        pages = tl.load(table + keys.to(tl.uint32) // FORM.page_size, keys < end, other=0)
    return pages


@triton.jit
def places_of(table: tl.tensor, FORM: tl.constexpr, block: tl.tensor, KEYS: tl.constexpr) -> tl.tensor:
    """The first three forms let the compiler fold each key's own step into its address as a constant."""
    steps = tl.arange(0, KEYS)
    if FORM.page_size == 0:
        places = table + block + steps.to(tl.int64)
    elif KEYS % FORM.page_size == 0:
        places = steps % FORM.page_size
    elif FORM.page_size % KEYS == 0:
        places = block % FORM.page_size + steps.to(tl.int64)
    else:
        places = (block + steps).to(tl.uint32) % FORM.page_size
    return places
