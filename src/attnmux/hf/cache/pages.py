"""The storage of one cache layer: a pool of pages, and a table of the pages that hold each row.

A row is one sequence of transformers' padded batch, so all rows have the same length.
"""

import functools
from dataclasses import dataclass, replace
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
import torch

from attnmux.attention import DenseAttention, Indexer, MLAAttention, SparseAttention
from attnmux.batch import Integers
from attnmux.cache import LatentCache, PagedCache

PagedAttention = DenseAttention | MLAAttention | SparseAttention | Indexer
PoolT = TypeVar("PoolT", bound=PagedCache | LatentCache)
_memoised = functools.lru_cache(maxsize=32)


@dataclass(frozen=True, eq=False)
class PageTable:
    """The pages that hold positions [start, length) of each row. Rows may share a page, as beams do.

    A table never changes, and the methods that give its successors are memoised. All layers go through the
    same changes, so they hold the very same table, and a step's bookkeeping and planning happen once.

    Attributes:
        pages: [rows, ceil(length / page_size)], with -1 before `start`. A page that no row names is free.
        capacity: The number of pages in the pool.
    """

    pages: Integers
    page_size: int
    start: int
    length: int
    capacity: int

    @staticmethod
    @_memoised
    def empty(rows: int, page_size: int, start: int) -> "PageTable":
        return PageTable(np.full((rows, start // page_size), -1, np.int64), page_size, start, start, 0)

    def locations(self, begin: int, end: int) -> Integers:
        """Where in the pool each row's positions [begin, end) lie."""
        columns, offsets = np.divmod(np.arange(begin, end), self.page_size)
        return self.pages[:, columns] * self.page_size + offsets

    @_memoised
    def appended(
        self, count: int, device: torch.device
    ) -> tuple["PageTable", torch.Tensor, list[int], list[int]]:
        """Make room for `count` more tokens in each row. A pool that is too small grows by half.

        Returns the new table, the locations of the new tokens row after row, and the sources and targets
        of the pages that must be copied before the write because rows shared them.
        """
        rows, width = self.pages.shape
        length = self.length + count
        pages = np.full((rows, -(-length // self.page_size)), -1, np.int64)
        pages[:, :width] = self.pages
        wanted = np.zeros(pages.shape, bool)
        wanted[:, width:] = True

        # The first row that names a partly filled page keeps it, and the others take a copy.
        sharers = np.empty(0, np.int64)
        if width * self.page_size > self.length:
            keepers = np.unique(pages[:, width - 1], return_index=True)[1]
            sharers = np.setdiff1d(np.arange(rows), keepers) if len(keepers) < rows else sharers
            wanted[sharers, width - 1] = True

        capacity, needed = self.capacity, int(wanted.sum())
        if needed:
            used = np.unique(self.pages[self.pages >= 0])
            if len(used) + needed > capacity:
                capacity = (len(used) + needed) * 3 // 2 + rows
            pages[wanted] = np.setdiff1d(np.arange(capacity), used, assume_unique=True)[:needed]
        longer = PageTable(pages, self.page_size, self.start, length, capacity)
        locations = torch.from_numpy(longer.locations(self.length, length).ravel()).to(device)
        if not len(sharers):
            return longer, locations, [], []
        return longer, locations, self.pages[sharers, -1].tolist(), pages[sharers, width - 1].tolist()

    @_memoised
    def trimmed(self, start: int, length: int) -> "PageTable":
        """Keep only positions [start, length), which the table must hold."""
        if (start, length) == (self.start, self.length):
            return self
        pages = self.pages[:, : -(-length // self.page_size)].copy()
        pages[:, : start // self.page_size] = -1
        return replace(self, pages=pages, start=start, length=length)

    @_memoised
    def selected(self, rows: tuple[int, ...]) -> "PageTable":
        """Keep these rows, in this order. Repeated rows share their pages."""
        return replace(self, pages=self.pages[list(rows)])


class KVMeta(NamedTuple):
    """What stays the same in a layer's keys and values, which are [rows, heads, tokens, dim].

    `value_dim` is None where the keys are the values too, and are stored once.
    """

    heads: int
    key_dim: int
    value_dim: int | None
    dtype: torch.dtype
    device: torch.device

    @staticmethod
    def of(keys: torch.Tensor, values: torch.Tensor | None) -> "KVMeta":
        value_dim = None if values is None else values.shape[3]
        return KVMeta(keys.shape[1], keys.shape[3], value_dim, keys.dtype, keys.device)


def packed(x: torch.Tensor) -> torch.Tensor:
    """[rows, heads, tokens, dim] as [rows * tokens, heads, dim]. A decode step takes one view, not two."""
    return x.squeeze(2) if x.shape[2] == 1 else x.transpose(1, 2).flatten(0, 1)


def storage_key(attn: PagedAttention) -> tuple[object, ...]:
    """Attentions that have the same key can read each other's pages."""
    family = "dense" if attn.spec.family == "neo" else attn.spec.family
    return family, attn.spec.dtype, attn.spec.kv_dtype, attn.layout, attn.page_size


class Pages(NamedTuple, Generic[PoolT]):
    """A pool with its table, and the attention that the pool was made for.

    For MLA, transformers' "keys" are the latent and its "values" are the RoPE part. A `LatentCache` holds
    the two side by side.
    """

    attn: PagedAttention
    meta: KVMeta
    pool: PoolT
    table: PageTable

    @staticmethod
    def holding(
        attn: PagedAttention,
        keys: torch.Tensor,
        values: torch.Tensor | None = None,
        start: int = 0,
        template: PagedCache | LatentCache | None = None,
    ) -> "Pages[Any]":
        """New pages with these tokens from position `start` on, calibrated as the template is."""
        table = PageTable.empty(len(keys), attn.page_size, start)
        return Pages(attn, KVMeta.of(keys, values), template or attn.new_cache(1), table).appended(
            keys, values
        )

    def readable_by(self, attn: PagedAttention) -> bool:
        return attn is self.attn or storage_key(attn) == storage_key(self.attn)

    def can_append(self, keys: torch.Tensor, values: torch.Tensor) -> bool:
        heads, key_dim, value_dim, dtype, device = self.meta
        leading = (len(self.table.pages), heads, keys.shape[-2])
        return (
            keys.shape == (*leading, key_dim)
            and (values is keys if value_dim is None else values.shape == (*leading, value_dim))
            and keys.dtype is values.dtype is dtype
            and keys.device == values.device == device
            and not (keys.requires_grad or values.requires_grad)
        )

    def appended(self, keys: torch.Tensor, values: torch.Tensor | None) -> "Pages[PoolT]":
        pages, locations = self._lengthened(keys.shape[2])
        pages._store(keys, values, locations)
        return pages

    def written(self, keys: torch.Tensor, starts: Integers, length: int) -> "Pages[PoolT]":
        """Grow to `length`, and write each row's keys from its own start on. Rows must not share pages."""
        pages, _ = self._lengthened(length - self.table.length)
        columns, offsets = np.divmod(starts[:, None] + np.arange(keys.shape[2]), self.table.page_size)
        locations = np.take_along_axis(pages.table.pages, columns, 1) * self.table.page_size + offsets
        pages._store(keys, None, torch.from_numpy(locations.ravel()).to(keys.device))
        return pages

    def gathered(self, count: int | None = None) -> list[torch.Tensor]:
        """A dense copy of the keys and of the values, of the last `count` tokens or else of all."""
        table, (_, key_dim, value_dim, dtype, device) = self.table, self.meta
        begin = table.start if count is None else table.length - count
        found = self.pool._gather(torch.from_numpy(table.locations(begin, table.length)).to(device))
        if not isinstance(found, torch.Tensor):
            return [x.to(dtype).transpose(1, 2).contiguous() for x in found]
        rows = found.to(dtype)[:, None]
        if value_dim is None:
            return [rows, rows]
        return [x.contiguous() for x in rows.split([key_dim, value_dim], dim=-1)]

    def _lengthened(self, count: int) -> tuple["Pages[PoolT]", torch.Tensor]:
        table, locations, sources, targets = self.table.appended(count, self.meta.device)
        pool: Any = self.pool
        if not self.table.capacity:  # Until now the pool was only the template.
            pool = pool._like(max(table.capacity, 1))
        elif table.capacity > self.table.capacity:
            pool = pool._grown(table.capacity)
        if sources:
            pool._copy_pages(targets=targets, sources=sources)
        return Pages(self.attn, self.meta, pool, table), locations

    def _store(self, keys: torch.Tensor, values: torch.Tensor | None, locations: torch.Tensor) -> None:
        pool: PagedCache | LatentCache = self.pool
        if isinstance(pool, PagedCache):
            assert values is not None
            pool._store(pool, packed(keys), packed(values), locations)
        else:
            rows = keys if values is None or self.meta.value_dim is None else torch.cat([keys, values], -1)
            pool._store(pool, rows.flatten(0, 2), locations)
