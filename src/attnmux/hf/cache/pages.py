"""The rows of a transformers cache layer, held in one of attnmux's paged caches."""

from typing import Any, NamedTuple

import numpy as np
import torch

from attnmux.batch import Integers
from attnmux.cache import PagedCache
from attnmux.hf.cache import page_table
from attnmux.hf.cache.page_table import PageTable


class Form(NamedTuple):
    """Of the keys and values, which are [rows, heads, tokens, dim]."""

    heads: int
    key_dim: int
    value_dim: int | None  # None where the keys are the values too, and are stored once.
    dtype: torch.dtype
    device: torch.device

    @staticmethod
    def of(keys: torch.Tensor, values: torch.Tensor | None) -> "Form":
        value_dim = None if values is None else values.shape[3]
        return Form(keys.shape[1], keys.shape[3], value_dim, keys.dtype, keys.device)


def packed(x: torch.Tensor) -> torch.Tensor:
    """[rows, heads, tokens, dim] as [rows * tokens, heads, dim]. A decode step takes one view, not two."""
    return x.squeeze(2) if x.shape[2] == 1 else x.transpose(1, 2).flatten(0, 1)


def storage_of(attn: Any) -> tuple[Any, ...]:
    """Attentions that agree in this can read each other's pages."""
    kind = "dense" if attn.spec.family == "neo" else attn.spec.family
    return kind, attn.spec.dtype, attn.spec.kv_dtype, attn.layout, attn.page_size


class Pages(NamedTuple):
    """A latent cache holds the keys and the values side by side: they are MLA's latent and its RoPE part."""

    attn: Any  # That made the pool.
    form: Form
    pool: Any
    table: PageTable

    @staticmethod
    def holding(
        attn: Any, blank: Any, keys: torch.Tensor, values: torch.Tensor | None, start: int = 0
    ) -> "Pages":
        """In a copy of the blank cache, from position `start` on."""
        table = page_table.empty(len(keys), attn.page_size, start)
        return Pages(attn, Form.of(keys, values), blank, table).appended(keys, values)

    def suit(self, attn: Any) -> bool:
        return attn is self.attn or storage_of(attn) == storage_of(self.attn)

    def can_take(self, keys: torch.Tensor, values: torch.Tensor) -> bool:
        heads, key_dim, value_dim, dtype, device = self.form
        leading = (len(self.table.pages), heads, keys.shape[-2])
        return (
            keys.shape == (*leading, key_dim)
            and (values is keys if value_dim is None else values.shape == (*leading, value_dim))
            and keys.dtype is values.dtype is dtype
            and keys.device == values.device == device
            and not (keys.requires_grad or values.requires_grad)
        )

    def with_table(self, table: PageTable) -> "Pages":
        return Pages(self.attn, self.form, self.pool, table)

    def appended(self, keys: torch.Tensor, values: torch.Tensor | None) -> "Pages":
        pages, locations = self._lengthened(keys.shape[2])
        pages._store(keys, values, locations)
        return pages

    def written(self, keys: torch.Tensor, starts: Integers, length: int) -> "Pages":
        """With each row's keys from its own start on. The rows must not share pages."""
        pages, _ = self._lengthened(length - self.table.length)
        locations = pages.table.locations_at(starts[:, None] + np.arange(keys.shape[2]))
        pages._store(keys, None, torch.from_numpy(locations.ravel()).to(keys.device))
        return pages

    def gathered(self, count: int | None = None) -> list[torch.Tensor]:
        """The keys and values of the last tokens, or of all, as stock tensors."""
        table, (_, key_dim, value_dim, dtype, device) = self.table, self.form
        begin = table.start if count is None else table.length - count
        found = self.pool._gather(torch.from_numpy(table.locations(begin, table.length)).to(device))
        if isinstance(self.pool, PagedCache):
            return [x.to(dtype).transpose(1, 2).contiguous() for x in found]
        found = found.to(dtype)
        if value_dim is None:
            return [found[:, None]] * 2
        return [x.contiguous() for x in found[:, None].split([key_dim, value_dim], dim=-1)]

    def _lengthened(self, count: int) -> tuple["Pages", torch.Tensor]:
        table, locations, copy_from, copy_to = page_table.appended(self.table, count, self.form.device)
        pool = self.pool
        if not self.table.capacity:
            pool = pool._like(max(table.capacity, 1))
        elif table.capacity > self.table.capacity:
            pool = pool._grown(table.capacity)
        if copy_from:
            pool._copy_pages(targets=copy_to, sources=copy_from)
        return Pages(self.attn, self.form, pool, table), locations

    def _store(self, keys: torch.Tensor, values: torch.Tensor | None, locations: torch.Tensor) -> None:
        pool = self.pool
        if isinstance(pool, PagedCache):
            assert values is not None
            pool._store(pool, packed(keys), packed(values), locations)
        else:
            rows = keys if values is None or self.form.value_dim is None else torch.cat([keys, values], -1)
            pool._store(pool, rows.flatten(0, 2), locations)
