"""What is worked out and checked once per batch, for all the layers that share it."""

import enum
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

from attnmux.batch import Batch, Integers
from attnmux.errors import InputError
from attnmux.masks import clipped, visible_range
from attnmux.options import MAX_LENGTH
from attnmux.specs import DenseSpec


@dataclass(frozen=True)
class Plan:
    """The sequences that one backend serves in a step, as checked CPU tensors. Each has a query."""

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

    def locations(self, sequence: int | torch.Tensor, keys: torch.Tensor) -> torch.Tensor:
        """Where a sequence's keys are, for `DenseCall.gather`."""
        if self.page_table is None:
            return self.key_starts[sequence] + keys
        return (
            self.page_table[sequence, keys // self.page_size].long() * self.page_size + keys % self.page_size
        )


class Mode(enum.Enum):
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
    """A batch as one spec and page size see it. Making one checks all that needs no tensor."""

    def __init__(self, batch: Batch, spec: DenseSpec, page_size: int, mode: Mode) -> None:
        self._page_size = page_size
        self._numbers = np.flatnonzero(batch._query_lens)  # Of the sequences that do anything.
        self.query_lens, self._kv_lens = batch._query_lens[self._numbers], batch._kv_lens[self._numbers]
        self._query_starts = self.query_lens.cumsum() - self.query_lens
        self._key_starts = batch._kv_lens.cumsum()[self._numbers] - self._kv_lens

        owners = np.repeat(np.arange(len(self._numbers)), self.query_lens)
        kv_lens = self._kv_lens[owners]
        positions = np.arange(batch._tokens) + (self._kv_lens - self.query_lens - self._query_starts)[owners]
        if batch._key_ranges is None:
            self._lo, self._hi = visible_range(positions, kv_lens, spec.causal, spec.window, spec.chunk)
        else:
            self._lo, self._hi = clipped(*batch._key_ranges, 0, kv_lens)

        self._table: Integers | None = None
        self.last_page = -1
        self.locations: Integers | None = None
        if mode is Mode.WRITE:
            self._refuse_short_sequences()
        if mode is not Mode.NO_CACHE:
            self._table = self._pages_seen(batch._page_table)
            self.last_page = int(self._table.max(initial=-1))
            if mode is Mode.WRITE:
                # A new token sees itself, so its page was among those checked.
                pages, offsets = np.divmod(positions, page_size)
                self.locations = self._table[owners, pages] * page_size + offsets

    def _refuse_short_sequences(self) -> None:
        short = self._kv_lens < self.query_lens
        if short.any():
            i = short.argmax()
            raise InputError(
                f"sequence {self._numbers[i]} has kv_len {self._kv_lens[i]} but {self.query_lens[i]} new "
                "tokens; kv_lens counts the new tokens too"
            )

    def _pages_seen(self, table: Integers | None) -> Integers:
        if table is None:
            raise InputError("a call with a cache needs a Batch with a page_table")
        first = np.minimum.reduceat(np.where(self._hi, self._lo, MAX_LENGTH), self._query_starts)
        end = -(-np.maximum.reduceat(self._hi, self._query_starts) // self._page_size)
        width = int(end.max(initial=0))
        if width > table.shape[1]:
            i = end.argmax()
            raise InputError(
                f"sequence {self._numbers[i]} needs {width} pages of {self._page_size} for its "
                f"{self._kv_lens[i]} tokens, but its row of the page table has at most {table.shape[1]}"
            )
        columns = np.arange(width)
        seen = (columns >= first[:, None] // self._page_size) & (columns < end[:, None])
        table = table[self._numbers, :width]
        bad = seen & ((table < 0) | (table >= 1 << 31))
        if bad.any():
            i, column = np.argwhere(bad)[0]
            entry = "missing" if table[i, column] == -1 else table[i, column]
            raise InputError(
                f"sequence {self._numbers[i]} needs page_table[{self._numbers[i]}][{column}] (pages hold "
                f"{self._page_size} tokens), which is {entry}"
            )
        pages = np.full((len(table), max(width, 1)), -1, np.int64)
        np.copyto(pages[:, :width], table, where=seen)
        return pages

    def plan(self, chosen: NDArray[np.bool_]) -> Plan:
        def narrow(array: Integers) -> torch.Tensor:
            return torch.from_numpy(array.astype(np.int32))

        return Plan(
            query_starts=torch.from_numpy(self._query_starts[chosen]),
            query_lens=torch.from_numpy(self.query_lens[chosen]),
            kv_lens=torch.from_numpy(self._kv_lens[chosen]),
            key_starts=torch.from_numpy(self._key_starts[chosen]),
            key_lo=narrow(self._lo),
            key_hi=narrow(self._hi),
            page_table=None if self._table is None else narrow(self._table[chosen]),
            page_size=self._page_size,
        )
