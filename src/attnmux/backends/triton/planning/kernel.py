"""The kernel that plans a whole batch, apart from the sequences that branch, which trees.py then numbers.

Each program takes one sequence, with its rows of the call and its row of each page table. The rows before the
first sequence and after the last one go with those two.
"""

import triton
import triton.language as tl

from attnmux.options import MAX_LENGTH

_NEVER = tl.constexpr(MAX_LENGTH)  # This is the `leave` of a token that is in no tree.


@triton.jit(
    do_not_specialize=[
        *("starts_stride", "lens_stride", "slots_stride", "entry_lens_stride"),
        *("parents_stride", "snapshots_stride"),
        *("tokens", "key_rows", "max_query_len", "max_kv_len", "most_counted", "most_entries"),
        *("own_stride", "own_step", "own_width", "entries_stride", "entries_step", "entries_width"),
    ]
)
def plan_kernel(
    given_starts: tl.tensor,
    starts_stride: tl.tensor,
    given_lens: tl.tensor,
    lens_stride: tl.tensor,
    slots: tl.tensor,
    slots_stride: tl.tensor,
    entry_lens: tl.tensor,
    entry_lens_stride: tl.tensor,
    parents: tl.tensor,
    parents_stride: tl.tensor,
    snapshots: tl.tensor,
    snapshots_stride: tl.tensor,
    tokens: tl.tensor,
    key_rows: tl.tensor,
    max_query_len: tl.tensor,
    max_kv_len: tl.tensor,
    most_counted: tl.tensor,
    most_entries: tl.tensor,
    query_starts: tl.tensor,
    query_lens: tl.tensor,
    is_padding: tl.tensor,
    locations: tl.tensor,
    sources: tl.tensor,
    targets: tl.tensor,
    kept_parents: tl.tensor,
    tree: tl.tensor,
    own: tl.tuple,
    OWN: tl.constexpr,
    own_stride: tl.tensor,
    own_step: tl.tensor,
    own_width: tl.tensor,
    entries: tl.tuple,
    ENTRIES: tl.constexpr,
    entries_stride: tl.tensor,
    entries_step: tl.tensor,
    entries_width: tl.tensor,
    CONST: tl.constexpr,
) -> None:
    """`own` is for the batch's own keys, which the linear family lacks, and `entries` for compressed ones.

    An engine's page table has `stride` between its rows and `step` between its columns.
    """
    BLOCK: tl.constexpr = CONST.block
    sequence = tl.program_id(0).to(tl.int64)
    is_last = sequence == tl.num_programs(0) - 1
    start, first_key = _before(
        sequence, given_starts, starts_stride, given_lens, lens_stride, tokens, most_counted, CONST
    )
    given_start = tl.load(given_starts + sequence * starts_stride).to(tl.int64)
    given_end = tl.load(given_starts + (sequence + 1) * starts_stride).to(tl.int64)
    end = tl.maximum(start, tl.minimum(given_end, tokens))
    given_len = tl.load(given_lens + sequence * lens_stride).to(tl.int64)
    kv_len, query_len = tl.maximum(given_len, 0), tl.minimum(end - start, max_query_len)

    is_valid = (
        (start == given_start) & (end == given_end) & (query_len == end - start) & (kv_len <= max_kv_len)
    )
    if CONST.writes:
        is_valid &= kv_len >= query_len
    if slots is not None:
        slot = tl.load(slots + sequence * slots_stride).to(tl.int64)
        is_valid &= slot >= 0
    if parents is not None:
        are_valid, branches = _check_parents(parents, parents_stride, start, end, BLOCK)
        is_valid &= are_valid & (kv_len >= query_len)
    if snapshots is not None:
        are_valid, has_snapshots, keeps_all = _check_snapshots(
            snapshots, snapshots_stride, start, end, slot, BLOCK
        )
        is_valid &= are_valid
    if parents is not None and slots is not None:  # A token of a tree reads its parent's state from a slot.
        is_valid &= ~branches if snapshots is None else ~branches | keeps_all
    if CONST.entry_ratio > 0:
        # Triton's division rounds toward zero, and torch's rounds down.
        needed = tl.where(
            given_len < 0, (given_len + 1) // CONST.entry_ratio - 1, kv_len // CONST.entry_ratio
        )
        if entry_lens is None:
            is_valid &= needed == 0
        else:
            is_valid &= (needed <= tl.load(entry_lens + sequence * entry_lens_stride)) & (
                needed <= most_entries
            )
    end_key = first_key
    if CONST.counts_keys:
        end_key += _key_rows_of(kv_len, end - start, most_counted, CONST)
        is_valid &= end_key <= key_rows
    kv_len = tl.where(is_valid, kv_len, 0)

    tl.store(query_starts + sequence, start)
    tl.store(query_lens + sequence, query_len)
    if slots is not None:
        tl.store(sources + sequence, tl.where(kv_len > query_len, slot, -1))
    if OWN is not None:
        key_start = tl.where(is_valid, first_key, 0)
        _store_sequence(own, OWN, own_stride, own_step, own_width, sequence, kv_len, key_start, BLOCK)
    if ENTRIES is not None:
        _store_sequence(
            entries, ENTRIES, entries_stride, entries_step, entries_width, sequence, kv_len, 0, BLOCK
        )

    stop, real_end = tl.where(is_last, tokens, end), tl.where(kv_len > 0, end, start)
    for first in range(tl.where(sequence == 0, 0, start), stop, BLOCK):
        rows = first + tl.arange(0, BLOCK).to(tl.int64)
        mine, is_real = rows < stop, (rows >= start) & (rows < real_end)
        positions = rows + (kv_len - end)
        tl.store(is_padding + rows, ~is_real, mine)
        if slots is not None:
            target = tl.where(is_real & (rows == end - 1), slot, -1)
            if snapshots is not None:
                snapshot = tl.load(snapshots + rows * snapshots_stride, is_real, other=-1)
                target = tl.where(has_snapshots, snapshot.to(tl.int64), target)
            tl.store(targets + rows, target, mine)
        if kept_parents is not None:
            tl.store(kept_parents + rows, tl.load(parents + rows * parents_stride, is_real, other=-1), mine)
        if tree is not None:
            tl.store(tree + rows, tl.where(is_real, rows - start, 0), mine)
            tl.store(tree + tokens + rows, 0, mine)
            tl.store(tree + tokens + tokens + rows, _NEVER, mine)
        if OWN is not None:
            _store_ranges(own, OWN, rows, mine, positions, tl.where(is_real, kv_len, 0))
        if ENTRIES is not None:
            _store_ranges(entries, ENTRIES, rows, mine, positions, tl.where(is_real, kv_len, 0))
        if locations is not None and not CONST.counts_keys:
            table = own.given_table + sequence * own_stride
            tl.store(locations + rows, _locate(table, own_step, positions, is_real, OWN), mine)

    if locations is not None and CONST.counts_keys:
        last_key = tl.where(is_last, key_rows, tl.minimum(end_key, key_rows))
        for first_entry in range(first_key, last_key, BLOCK):
            new = first_entry + tl.arange(0, BLOCK).to(tl.int64)
            keys = new - first_key + (kv_len - query_len) // CONST.ratio
            pages = own.given_table + sequence * own_stride
            found = _locate(pages, own_step, keys, new < tl.where(kv_len > 0, end_key, 0), OWN)
            tl.store(locations + new, found, new < last_key)


@triton.jit
def _larger(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.maximum(a, b)


@triton.jit
def _before(
    sequence: tl.tensor,
    starts: tl.tensor,
    starts_stride: tl.tensor,
    kv_lens: tl.tensor,
    lens_stride: tl.tensor,
    tokens: tl.tensor,
    most_counted: tl.tensor,
    CONST: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Gives the rows of `q` and of `k` that the earlier sequences take."""
    start = tl.minimum(tl.maximum(tl.load(starts).to(tl.int64), 0), tokens)
    first_key = tl.full((), 0, tl.int64)
    for first in range(0, sequence, CONST.block):
        earlier = first + tl.arange(0, CONST.block).to(tl.int64)
        exists = earlier < sequence
        ends = tl.minimum(
            tl.load(starts + (earlier + 1) * starts_stride, exists, other=0).to(tl.int64), tokens
        )
        if CONST.counts_keys:
            begins = tl.minimum(
                tl.load(starts + earlier * starts_stride, exists, other=0).to(tl.int64), tokens
            )
            begins = tl.maximum(tl.associative_scan(begins, 0, _larger), start)
            lens = tl.maximum(tl.load(kv_lens + earlier * lens_stride, exists, other=0).to(tl.int64), 0)
            first_key += tl.sum(_key_rows_of(lens, tl.maximum(ends, begins) - begins, most_counted, CONST))
        start = tl.maximum(start, tl.max(ends))
    return start, first_key


@triton.jit
def any_of(flags: tl.tensor) -> tl.tensor:
    return tl.max(flags.to(tl.int32)) > 0


@triton.jit
def _check_parents(
    parents: tl.tensor, stride: tl.tensor, start: tl.tensor, end: tl.tensor, BLOCK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Gives whether each parent of these rows comes before its child, and whether they are not a chain."""
    is_bad = tl.full((BLOCK,), 0, tl.int1)
    branches = is_bad
    for first in range(start, end, BLOCK):
        rows = first + tl.arange(0, BLOCK).to(tl.int64)
        parent = tl.load(parents + rows * stride, rows < end, other=-1)
        is_bad |= (parent < -1) | (parent >= rows - start)
        branches |= (rows < end) & (parent != rows - start - 1)
    return ~any_of(is_bad), any_of(branches)


@triton.jit
def _check_snapshots(
    snapshots: tl.tensor,
    stride: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    slot: tl.tensor,
    BLOCK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Gives whether these rows' snapshots are valid, if there are any, and if each has a slot of its own."""
    is_bad = tl.full((BLOCK,), 0, tl.int1)
    is_given, is_lost = is_bad, is_bad
    for first in range(start, end, BLOCK):
        rows = first + tl.arange(0, BLOCK).to(tl.int64)
        snapshot = tl.load(snapshots + rows * stride, rows < end, other=-1)
        is_bad |= (snapshot < -1) | ((rows == end - 1) & (snapshot < 0))
        is_given |= snapshot != -1
        is_lost |= (rows < end) & ((snapshot < 0) | (snapshot == slot))
    has_any = any_of(is_given)
    return ~(has_any & any_of(is_bad)), has_any, ~any_of(is_lost)


@triton.jit
def _key_rows_of(
    kv_len: tl.tensor, rows: tl.tensor, most_counted: tl.tensor, CONST: tl.constexpr
) -> tl.tensor:
    count = tl.minimum(kv_len, most_counted) // CONST.ratio
    if CONST.writes:
        count = tl.maximum(count - tl.maximum(kv_len - rows, 0) // CONST.ratio, 0)
    return count


@triton.jit
def _load_pages(pointers: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    pages = tl.load(pointers, wanted, other=0)
    if pages.dtype == tl.int64:  # Narrowing must not turn a bad page into a good one.
        pages = tl.minimum(tl.maximum(pages, -1), 0x7FFFFFFF)
    return pages.to(tl.int32)


@triton.jit
def _locate(
    table: tl.tensor, step: tl.tensor, keys: tl.tensor, is_stored: tl.tensor, RULE: tl.constexpr
) -> tl.tensor:
    pages = _load_pages(table + keys // RULE.page_size * step, is_stored)
    return tl.where(is_stored, pages.to(tl.int64) * RULE.page_size + keys % RULE.page_size, -1)


@triton.jit
def _store_sequence(
    keys: tl.tuple,
    RULE: tl.constexpr,
    stride: tl.tensor,
    step: tl.tensor,
    width: tl.tensor,
    sequence: tl.tensor,
    kv_len: tl.tensor,
    key_start: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    tl.store(keys.kv_lens + sequence, kv_len // RULE.ratio)
    if RULE.page_size == 0:
        tl.store(keys.key_starts + sequence, key_start)
    else:
        tl.store(keys.key_starts + sequence, 0)
        for first in range(0, width, BLOCK):
            columns = first + tl.arange(0, BLOCK).to(tl.int64)
            pages = _load_pages(keys.given_table + sequence * stride + columns * step, columns < width)
            tl.store(keys.page_table + sequence * width + columns, pages, columns < width)


@triton.jit
def _store_ranges(
    keys: tl.tuple, RULE: tl.constexpr, rows: tl.tensor, mine: tl.tensor, positions: tl.tensor, hi: tl.tensor
) -> None:
    lo, hi = visible_range(positions, hi, RULE)
    tl.store(keys.key_lo + rows, lo, mine)
    tl.store(keys.key_hi + rows, hi, mine)


@triton.jit
def visible_range(positions: tl.tensor, hi: tl.tensor, RULE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Applies the rule of plan/masks.py. `hi` comes as each row's number of keys."""
    lo = tl.full(positions.shape, 0, tl.int64)
    if RULE.causal:
        hi = tl.minimum(hi, positions + 1)
    if RULE.window > 0:
        lo, hi = tl.maximum(lo, positions + 1 - RULE.window), tl.minimum(hi, positions + RULE.window)
    if RULE.chunk > 0:
        start = positions // RULE.chunk * RULE.chunk
        lo, hi = tl.maximum(lo, start), tl.where(positions < 0, 0, tl.minimum(hi, start + RULE.chunk))
    hi = lo if RULE.is_hidden else hi // RULE.ratio
    return tl.where(lo < hi, lo, 0), tl.where(lo < hi, hi, 0)
