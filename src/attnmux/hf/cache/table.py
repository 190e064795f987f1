"""The table of the pages that hold each row of a cache layer, and the choice of pages for new tokens.

A row is one sequence of transformers' padded batch, so all rows have the same length.
"""

import functools
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from attnmux.batch import Integers
from attnmux.hf.cache.prefixes import MIN_SHARED_TOKENS

_memoised = functools.lru_cache(maxsize=32)
_FEW_TOKENS = 128  # A row may always keep this much room, so that speculative decoding's drafts need no more.


def capacity_for(pages: int, rows: int) -> int:
    """The size of a new pool for so many pages, with room to grow by an eighth.

    More room would slow a long prompt down, because all of it is zeroed.
    """
    return pages + pages // 8 + rows


class Appended(NamedTuple):
    """How a table gets room for more tokens.

    Attributes:
        table: The longer table.
        locations: Where the new tokens go, row after row. It is on the host.
        capacity: The number of pages that the pool must have.
        sources: Pages that are shared, and so must be copied to `targets` before the write.
    """

    table: "PageTable"
    locations: torch.Tensor
    capacity: int
    sources: list[int]
    targets: list[int]


@dataclass(frozen=True, eq=False)
class PageTable:
    """The pages that hold positions [start, length) of each row. Rows may share a page, as beams do.

    A table never changes, and the methods that give its successors are memoised. All layers go through the
    same changes, so they hold the very same table, and a step's bookkeeping and planning happen once.

    Attributes:
        pages: [rows, ceil(length / page_size)], with -1 before `start`.
    """

    pages: Integers
    page_size: int
    start: int
    length: int

    @staticmethod
    @_memoised
    def empty(rows: int, page_size: int, start: int) -> "PageTable":
        return PageTable(np.full((rows, start // page_size), -1, np.int64), page_size, start, start)

    def largest_capacity_for(self, width: int) -> int:
        """The largest pool worth keeping for rows of `width` pages, which is twice the size of a new one.

        Shared pages count for each row, so a pool does not shrink and grow as beams join and part.
        """
        rows = len(self.pages)
        return max(2 * capacity_for(rows * width, rows), rows * (_FEW_TOKENS // self.page_size))

    @functools.cached_property
    def largest_capacity(self) -> int:
        return self.largest_capacity_for(self.pages.shape[1] - self.start // self.page_size)

    @functools.cached_property
    def shares_pages(self) -> bool:
        """Whether some rows begin with enough of the same pages to gain from reading those once."""
        if len(self.pages) < 2 or (position := self.start + MIN_SHARED_TOKENS) >= self.length:
            return False
        return len(set(self.pages[:, (position - 1) // self.page_size].tolist())) < len(self.pages)

    def locations(self, begin: int, end: int) -> Integers:
        """Where in the pool each row's positions [begin, end) lie."""
        columns, offsets = np.divmod(np.arange(begin, end), self.page_size)
        return self.pages[:, columns] * self.page_size + offsets

    @_memoised
    def locations_from(self, starts: tuple[int, ...], count: int) -> torch.Tensor:
        """Where `count` positions of each row lie, from that row's own start on."""
        columns, offsets = np.divmod(np.array(starts)[:, None] + np.arange(count), self.page_size)
        return torch.from_numpy(
            (np.take_along_axis(self.pages, columns, 1) * self.page_size + offsets).ravel()
        )

    @_memoised
    def within_last_pages(self, count: int) -> tuple["PageTable", torch.Tensor] | None:
        """The longer table and the new locations, if each row's last page is its own and has room."""
        size, length = self.page_size, self.length
        if not 0 < length + count <= self.pages.shape[1] * size:
            return None
        last = self.pages[:, -1].tolist()
        if len(set(last)) < len(last) or -1 in last:
            return None
        offsets = range(length % size, length % size + count)
        locations = torch.from_numpy(np.array([x * size + i for x in last for i in offsets], np.int64))
        return PageTable(self.pages, size, self.start, length + count), locations

    @_memoised
    def appended(self, count: int, capacity: int, taken: frozenset[int]) -> Appended:
        """Make room for `count` more tokens in each row. A pool that is too small grows by an eighth.

        The pool has `capacity` pages. Other tables name those in `taken`, so nothing may be written to them.
        """
        rows, width = self.pages.shape
        length = self.length + count
        pages = np.full((rows, -(-length // self.page_size)), -1, np.int64)
        pages[:, :width] = self.pages
        wanted = np.zeros(pages.shape, bool)
        wanted[:, width:] = True

        # The first row that names a partly filled page keeps it, and the others take a copy.
        sharers, kept = [], set()
        for row, page in enumerate(
            self.pages[:, -1].tolist() if width * self.page_size > self.length else ()
        ):
            if page in kept or page in taken:
                sharers.append(row)
            kept.add(page)
        if sharers:
            wanted[sharers, width - 1] = True

        if needed := int(np.count_nonzero(wanted)):
            used = [*taken.union(self.in_use())]
            if len(used) + needed > capacity:
                capacity = capacity_for(len(used) + needed, rows)
            is_free = np.ones(capacity, bool)
            is_free[used] = False
            pages[wanted] = np.flatnonzero(is_free)[:needed]
        longer = PageTable(pages, self.page_size, self.start, length)
        locations = torch.from_numpy(longer.locations(self.length, length).ravel())
        sources, targets = ([x[row, width - 1].item() for row in sharers] for x in (self.pages, pages))
        return Appended(longer, locations, capacity, sources, targets)

    def in_use(self) -> list[int]:
        """The pages that the rows name. A shared one comes more than once."""
        return self.pages[self.pages >= 0].tolist()  # type: ignore[no-any-return]

    @_memoised
    def trimmed(self, start: int, length: int) -> "PageTable":
        """Keep only positions [start, length), which the table must hold."""
        if (start, length) == (self.start, self.length):
            return self
        pages = self.pages[:, : -(-length // self.page_size)].copy()
        pages[:, : start // self.page_size] = -1
        return PageTable(pages, self.page_size, start, length)

    @_memoised
    def without_first(self, count: int) -> "PageTable":
        """The table whose positions count from the end of each row's first `count` pages."""
        size, tokens = self.page_size, count * self.page_size
        return PageTable(self.pages[:, count:], size, max(self.start - tokens, 0), self.length - tokens)

    @_memoised
    def compacted(self) -> tuple["PageTable", list[int]]:
        """The same table with its pages numbered from 0, and the number that each had before."""
        sources = np.unique(self.pages[self.pages >= 0])
        pages = np.where(self.pages < 0, -1, np.searchsorted(sources, self.pages))
        return PageTable(pages, self.page_size, self.start, self.length), sources.tolist()

    @_memoised
    def selected(self, rows: tuple[int, ...]) -> "PageTable":
        """Keep these rows, in this order. Repeated rows share their pages."""
        return PageTable(self.pages[list(rows)], self.page_size, self.start, self.length)


@_memoised
def pages_of(tables: frozenset[PageTable]) -> frozenset[int]:
    """All the pages that these tables name."""
    return frozenset(page for table in tables for page in table.in_use())
