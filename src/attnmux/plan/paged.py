"""Which keys a batch reads and writes, and where they lie."""

import enum
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray

from attnmux.batch import Batch, Integers
from attnmux.errors import InputError
from attnmux.options import MAX_LENGTH
from attnmux.plan.queries import Queries, Ranges

NEEDS_TABLE = "a call with a cache needs a Batch with a page_table"


def longest(lens: torch.Tensor) -> int:
    return int(lens.numpy().max(initial=0))


@dataclass(frozen=True)
class Plan:
    """The sequences that one backend serves in a step, as checked CPU tensors. Each has a query.

    With `on_device` the tensors are on the backend's device, and change in place. Lengths, rows and ranges
    stay in bounds, but pages are unchecked, and a sequence may have no query or, as padding, no key.
    """

    query_starts: torch.Tensor
    """int64 [sequences]: each one's first row in `q` and `out`. Rows between them are another backend's."""
    query_lens: torch.Tensor
    kv_lens: torch.Tensor
    key_starts: torch.Tensor
    """int64 [sequences]: without a cache, each one's first row in `k` and `v`."""
    key_lo: torch.Tensor
    """int32 [tokens]: the query in row t sees keys [key_lo[t], key_hi[t]) of its own sequence."""
    key_hi: torch.Tensor
    page_table: torch.Tensor | None
    """int32 [sequences, pages], with -1 for the pages that no query sees. None without a cache."""
    page_size: int
    _maxima: tuple[int, int] | None = None  # Of the two lengths, where they cannot be looked at.

    @property
    def on_device(self) -> bool:
        return self._maxima is not None

    @cached_property
    def max_query_len(self) -> int:
        return longest(self.query_lens) if self._maxima is None else self._maxima[0]

    @cached_property
    def max_kv_len(self) -> int:
        return longest(self.kv_lens) if self._maxima is None else self._maxima[1]

    def locations(self, sequence: int | torch.Tensor, keys: torch.Tensor) -> torch.Tensor:
        """Where a sequence's keys are, for a call's `gather`."""
        if self.page_table is None:
            return self.key_starts[sequence] + keys
        return (
            self.page_table[sequence, keys // self.page_size].long() * self.page_size + keys % self.page_size
        )


@dataclass(frozen=True)
class SparsePlan:
    """A query's softmax covers its keys in both plans, which hold the same sequences."""

    ranged: Plan | None
    """Raw tokens: all of the query's range."""
    listed: Plan | None
    """Those of its range that the call's indices name, or all of it without indices."""

    @property
    def _either(self) -> Plan:
        plan = self.ranged or self.listed
        assert plan is not None
        return plan

    @property
    def on_device(self) -> bool:
        return self._either.on_device

    @property
    def max_query_len(self) -> int:
        return self._either.max_query_len


class Mode(enum.IntEnum):
    NO_CACHE = enum.auto()
    READ = enum.auto()
    WRITE = enum.auto()


def refuse_repeats(locations: Integers, page_size: int) -> None:
    ordered = np.sort(locations)
    repeated = ordered[1:][ordered[1:] == ordered[:-1]]
    if len(repeated):
        page, offset = divmod(int(repeated[0]), page_size)
        raise InputError(f"two tokens would be written to one location: page {page}, offset {offset}")


class Step:
    """A batch's reads and writes in one cache. Making one checks all that needs no tensor.

    The keys are those of `source`, with one for every `ratio` of its tokens.
    """

    def __init__(
        self, queries: Queries, seen: Ranges, source: Batch, page_size: int, mode: Mode, ratio: int = 1
    ) -> None:
        self._queries, self._page_size = queries, page_size
        self._lo, self._hi = seen
        counts = source._kv_lens // ratio
        self._kv_lens = counts[queries.numbers]
        self._key_starts = counts.cumsum()[queries.numbers] - self._kv_lens

        self._table: Integers | None = None
        self.last_page = -1
        self.locations: Integers | None = None
        if mode is Mode.NO_CACHE:
            return
        first = np.minimum.reduceat(np.where(self._hi, self._lo, MAX_LENGTH), queries.starts)
        end = np.maximum.reduceat(self._hi, queries.starts)
        if mode is Mode.WRITE:
            queries.refuse_short_sequences()
            first, end = np.minimum(first, (queries.kv_lens - queries.lens) // ratio), self._kv_lens
        self._table = self._pages_of(source._page_table, first, end)
        self.last_page = int(self._table.max(initial=-1))
        if mode is Mode.WRITE:
            completing = slice(None) if ratio == 1 else (queries.positions + 1) % ratio == 0
            pages, offsets = np.divmod(queries.positions[completing] // ratio, page_size)
            self.locations = self._table[queries.owners[completing], pages] * page_size + offsets
            refuse_repeats(self.locations, page_size)

    def _pages_of(self, table: Integers | None, first: Integers, end: Integers) -> Integers:
        """The checked pages of each sequence's keys [first, end), with -1 for all others."""
        if table is None:
            raise InputError(NEEDS_TABLE)
        numbers, size = self._queries.numbers, self._page_size
        end = -(-end // size)
        width = int(end.max(initial=0))
        if width > table.shape[1]:
            i = end.argmax()
            raise InputError(
                f"sequence {numbers[i]} needs {width} pages of {size} for its "
                f"{self._kv_lens[i]} tokens, but its row of the page table has at most {table.shape[1]}"
            )
        columns = np.arange(width)
        seen = (columns >= first[:, None] // size) & (columns < end[:, None])
        table = table[numbers, :width]
        bad = seen & ((table < 0) | (table >= 1 << 31))
        if bad.any():
            i, column = np.argwhere(bad)[0]
            entry = "missing" if table[i, column] == -1 else table[i, column]
            raise InputError(
                f"sequence {numbers[i]} needs page_table[{numbers[i]}][{column}] (pages hold "
                f"{size} tokens), which is {entry}"
            )
        pages = np.full((len(table), max(width, 1)), -1, np.int64)
        np.copyto(pages[:, :width], table, where=seen)
        return pages

    def plan(self, chosen: NDArray[np.bool_]) -> Plan:
        def narrow(array: Integers) -> torch.Tensor:
            return torch.from_numpy(array.astype(np.int32))

        return Plan(
            query_starts=torch.from_numpy(self._queries.first_rows[chosen]),
            query_lens=torch.from_numpy(self._queries.lens[chosen]),
            kv_lens=torch.from_numpy(self._kv_lens[chosen]),
            key_starts=torch.from_numpy(self._key_starts[chosen]),
            key_lo=narrow(self._queries.by_row(self._lo)),
            key_hi=narrow(self._queries.by_row(self._hi)),
            page_table=None if self._table is None else narrow(self._table[chosen]),
            page_size=self._page_size,
        )
