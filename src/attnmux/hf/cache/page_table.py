"""Which pages hold each row of a transformers cache.

A table never changes, and its successors are memoised. All layers go through the same changes, so they
end up holding the very same table, and the bookkeeping and planning of a step happen once.
"""

import functools
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch

from attnmux.batch import Integers

_memoised = functools.lru_cache(maxsize=32)


@dataclass(frozen=True, eq=False)
class PageTable:
    """Positions [start, length) of every row. Rows may share pages; a page that none names is free."""

    pages: Integers  # [rows, ceil(length / page_size)], with -1 before `start`.
    page_size: int
    start: int
    length: int
    capacity: int  # Pages in the pool.

    def locations(self, begin: int, end: int) -> Integers:
        columns, offsets = np.divmod(np.arange(begin, end), self.page_size)
        return self.pages[:, columns] * self.page_size + offsets

    def locations_at(self, positions: Integers) -> Integers:
        """Of each row's own positions."""
        columns, offsets = np.divmod(positions, self.page_size)
        return np.take_along_axis(self.pages, columns, 1) * self.page_size + offsets


class Appended(NamedTuple):
    table: PageTable
    locations: torch.Tensor  # Of the new tokens, row after row.
    copy_from: list[int]  # Pages to copy before the write, because rows shared them.
    copy_to: list[int]


@_memoised
def empty(rows: int, page_size: int, start: int) -> PageTable:
    return PageTable(np.full((rows, start // page_size), -1, np.int64), page_size, start, start, 0)


@_memoised
def appended(table: PageTable, count: int, device: torch.device) -> Appended:
    rows, width = table.pages.shape
    length = table.length + count
    pages = np.full((rows, -(-length // table.page_size)), -1, np.int64)
    pages[:, :width] = table.pages
    wanted = np.zeros(pages.shape, bool)
    wanted[:, width:] = True

    # The first row to name a page that is partly filled keeps it, and the others take a copy.
    sharers = np.empty(0, np.int64)
    if width * table.page_size > table.length:
        keepers = np.unique(pages[:, width - 1], return_index=True)[1]
        sharers = np.setdiff1d(np.arange(rows), keepers) if len(keepers) < rows else sharers
        wanted[sharers, width - 1] = True

    capacity, needed = table.capacity, int(wanted.sum())
    if needed:
        used = np.unique(table.pages[table.pages >= 0])
        if len(used) + needed > capacity:
            capacity = (len(used) + needed) * 3 // 2 + rows
        pages[wanted] = np.setdiff1d(np.arange(capacity), used, assume_unique=True)[:needed]
    longer = replace(table, pages=pages, length=length, capacity=capacity)
    locations = torch.from_numpy(longer.locations(table.length, length).ravel()).to(device)
    if not len(sharers):
        return Appended(longer, locations, [], [])
    return Appended(longer, locations, table.pages[sharers, -1].tolist(), pages[sharers, width - 1].tolist())


@_memoised
def trimmed(table: PageTable, start: int, length: int) -> PageTable:
    """Only positions [start, length), which the table must hold."""
    if (start, length) == (table.start, table.length):
        return table
    pages = table.pages[:, : -(-length // table.page_size)].copy()
    pages[:, : start // table.page_size] = -1
    return replace(table, pages=pages, start=start, length=length)


@_memoised
def selected(table: PageTable, rows: tuple[int, ...]) -> PageTable:
    return replace(table, pages=table.pages[list(rows)])
