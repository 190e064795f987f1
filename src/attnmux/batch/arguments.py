"""Checking and copying the arguments of a Batch."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray

from attnmux.errors import InputError
from attnmux.options import MAX_LENGTH
from attnmux.ragged import Integers, Ragged, ranges
from attnmux.tensors import check_memory

IntegersLike: TypeAlias = Sequence[int] | torch.Tensor | NDArray[np.integer[Any]]
TableLike: TypeAlias = Sequence[IntegersLike] | torch.Tensor | NDArray[np.integer[Any]]
RowsLike: TypeAlias = Sequence[Any] | torch.Tensor | NDArray[np.integer[Any]]
Spans: TypeAlias = tuple[tuple[int, int], ...]


def _as_array(what: str, values: Any) -> NDArray[Any]:
    if type(values) is torch.Tensor:
        check_memory(what, values)
    try:
        return np.asarray(values.numpy(force=True) if isinstance(values, torch.Tensor) else values)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"{what} must hold integers: {error}") from error


def integers(what: str, values: Any, dims: int = 1) -> Integers:
    """A checked copy of a list, array or tensor of integers."""
    array = _as_array(what, values)
    if array.ndim != dims:
        raise InputError(f"{what} must have {dims} dimension(s); got shape {list(array.shape)}")
    if array.size and (array.dtype.kind not in "iu" or (array.dtype == np.uint64 and array.max() >> 63)):
        raise InputError(f"{what} must hold 64-bit integers; got {array.dtype}")
    return array.astype(np.int64, order="C")


def refuse_repeats(locations: Integers, page_size: int) -> None:
    ordered = np.sort(locations)
    repeated = ordered[1:][ordered[1:] == ordered[:-1]]
    if len(repeated):
        page, offset = divmod(int(repeated[0]), page_size)
        raise InputError(f"two tokens would be written to one location: page {page}, offset {offset}")


def bounded(what: str, values: IntegersLike, lowest: int = 0) -> Integers:
    array = integers(what, values)
    bad = (array < lowest) | (array > MAX_LENGTH)
    if bad.any():
        raise InputError(
            f"{what}[{bad.argmax()}] is {array[bad][0]}; it must be from {lowest} to {MAX_LENGTH}"
        )
    return array


def table_of(table: TableLike, table_rows: IntegersLike | None, kv_lens: Integers) -> Ragged:
    """Each sequence's row of the page table. A page holds at least one token, so kv_len entries suffice."""
    if not isinstance(table, Sequence):
        if not isinstance(table, torch.Tensor | np.ndarray):
            table = integers("page_table", table, dims=2)
        if table.ndim != 2:
            raise InputError(f"page_table must have 2 dimension(s); got shape {list(table.shape)}")
    rows = _chosen_rows(table_rows, len(table), len(kv_lens))
    if isinstance(table, Sequence):
        cut = [
            integers(f"page_table[{i}]", table[i][:most] if _can_slice(table[i]) else table[i])[:most]
            for i, most in zip(rows.tolist(), kv_lens.tolist())
        ]
        lens = np.array([len(row) for row in cut], np.int64)
        return Ragged.packed(np.concatenate([lens[:0], *cut]), lens)
    lens = np.minimum(kv_lens, table.shape[1])
    if isinstance(table, torch.Tensor):
        if not table.is_cpu and not table.is_meta:  # Only the entries in use leave the device.
            places = torch.from_numpy(np.stack([rows.repeat(lens), ranges(lens * 0, lens)])).to(table.device)
            return Ragged.packed(integers("page_table", table[places[0], places[1]]), lens)
        table = _as_array("page_table", table)
    views = [table[i, :count] for i, count in zip(rows.tolist(), lens.tolist())]
    return Ragged.packed(integers("page_table", np.concatenate(views) if views else []), lens)


def _chosen_rows(table_rows: IntegersLike | None, available: int, sequences: int) -> Integers:
    if table_rows is None:
        check_count("page_table", available, sequences)
        return np.arange(sequences)
    rows = integers("table_rows", table_rows)
    check_count("table_rows", len(rows), sequences)
    if (is_bad := (rows < 0) | (rows >= available)).any():
        raise InputError(
            f"table_rows[{is_bad.argmax()}] is {rows[is_bad][0]}; page_table has {available} rows"
        )
    return rows


def check_count(what: str, count: int, sequences: int) -> None:
    if count != sequences:
        raise InputError(f"query_lens has {sequences} sequences, but {what} has {count}")


def _can_slice(row: object) -> bool:
    return isinstance(row, list | tuple | range) or (
        isinstance(row, torch.Tensor | np.ndarray) and row.ndim == 1
    )


def _has_length(values: Any) -> bool:
    return isinstance(values, Sequence) or (isinstance(values, torch.Tensor | np.ndarray) and values.ndim > 0)


def rows_of(what: str, rows: RowsLike | None, count: int) -> list[tuple[int, Any]]:
    """Each sequence's index and its row. A row of None counts as empty."""
    if rows is None:
        return []
    if not _has_length(rows):
        raise InputError(f"{what} must have a row for each sequence; got {rows!r}")
    check_count(what, len(rows), count)
    return [(i, [] if row is None else row) for i, row in enumerate(rows)]


def spans_of(what: str, row: Any, query_len: int, kv_len: int) -> Spans:
    is_empty = _has_length(row) and not len(row)
    pairs = np.empty((0, 2), np.int64) if is_empty else integers(what, row, dims=2)
    if pairs.shape[1] != 2:
        raise InputError(f"{what} must list (start, end) pairs; got shape {list(pairs.shape)}")
    spans = sorted(map(tuple, pairs.tolist()))
    for start, end in spans:
        if not 0 <= start < end <= MAX_LENGTH:
            raise InputError(f"{what} has ({start}, {end}); a span needs 0 <= start < end <= {MAX_LENGTH}")
        if query_len and start < kv_len < end:
            raise InputError(
                f"kv_len {kv_len} cuts through ({start}, {end}) of {what}; a span's tokens see each "
                "other, so they must come in one step"
            )
    for earlier, later in pairwise(spans):
        if later[0] < earlier[1]:
            raise InputError(f"{earlier} and {later} of {what} overlap")
    return tuple(spans)


def snapshots_of(what: str, row: Any, query_len: int) -> tuple[int, ...]:
    """One sequence's snapshot slots, without the -1 that pads the rows of a tensor."""
    slots = bounded(what, row, lowest=-1).tolist()
    while slots and slots[-1] == -1:
        slots.pop()
    if slots and query_len and len(slots) != query_len:
        raise InputError(
            f"{what} must name one slot for each of {query_len} new tokens, or -1 for any but the last; its "
            f"last slot is entry {len(slots) - 1}"
        )
    return tuple(slots)


def parents_of(rows: RowsLike, query_lens: Integers, kv_lens: Integers) -> tuple[Integers, NDArray[np.bool_]]:
    """Each new token's parent, and which sequences have a row. The others get the parents of a chain."""
    starts = query_lens.cumsum() - query_lens
    parents, has_row = ranges(np.full_like(starts, -1), query_lens), np.zeros(len(starts), bool)
    rows_of("parents", rows, len(starts))
    for i, row in enumerate(rows):
        if row is None or not query_lens[i]:
            continue
        given, own = integers(f"parents[{i}]", row), parents[starts[i] : starts[i] + query_lens[i]]
        if len(given) != len(own):
            raise InputError(f"parents[{i}] has {len(given)} entries, for {len(own)} new tokens")
        if (is_bad := (given < -1) | (given > own)).any():
            token = is_bad.argmax()
            raise InputError(
                f"parents[{i}][{token}] is {given[token]}; a token's parent is an earlier new token, or -1"
            )
        if kv_lens[i] < len(own):
            raise InputError(
                f"parents[{i}] has {len(own)} new tokens, but kv_len {kv_lens[i]} must count them"
            )
        own[:], has_row[i] = given, True
    return parents, has_row


def key_ranges_of(pair: Any, query_lens: Integers, kv_lens: Integers) -> tuple[Integers, Integers]:
    if not _has_length(pair) or len(pair) != 2:
        raise InputError("key_ranges must be a pair (lo, hi), each with one entry for each query token")
    lo, hi, tokens = (
        integers("key_ranges' lo", pair[0]),
        integers("key_ranges' hi", pair[1]),
        query_lens.sum(),
    )
    if not len(lo) == len(hi) == tokens:
        raise InputError(f"key_ranges has {len(lo)} and {len(hi)} entries, for {tokens} query tokens")
    ends = kv_lens.repeat(query_lens)
    if (is_bad := (lo < 0) | (lo > hi) | (hi > ends)).any():
        t = is_bad.argmax()
        raise InputError(
            f"key_ranges gives token {t} the keys [{lo[t]}, {hi[t]}); it needs 0 <= lo <= hi <= {ends[t]}, "
            "its sequence's kv_len"
        )
    return lo, hi
