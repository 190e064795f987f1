"""Layers of a DynamicCache that keep their keys and values in pages.

A layer starts out as the stock one. It moves into pages once attnmux has served attention straight from
its keys, and moves back whenever other code reads or sets `keys` or `values`.
"""

import threading
import weakref
from dataclasses import dataclass
from typing import Any

import torch
from transformers.cache_utils import (
    DynamicCache,
    DynamicLayer,
    DynamicSlidingWindowLayer,
    EncoderDecoderCache,
)

from attnmux.attention import DenseAttention
from attnmux.cache import PagedCache
from attnmux.errors import AttnmuxError
from attnmux.hf import page_table
from attnmux.hf.deferred import Deferred
from attnmux.hf.page_table import PageTable

_latest = threading.local()  # Weak references to the last update of a layer that is not in pages.


def _gather(pool: PagedCache, table: PageTable, count: int) -> list[torch.Tensor]:
    """The last tokens' keys and values as stock tensors: [rows, kv_heads, count, dim]."""
    locations = torch.from_numpy(table.locations(table.length - count, table.length))
    return [x.transpose(1, 2).contiguous() for x in pool._gather(locations.to(pool.k.device))]


@dataclass(eq=False)
class Snapshot:
    """A layer's pages right after an update."""

    layer: "PagedLayer"
    pool: PagedCache
    table: PageTable
    count: int
    update: int
    gathered: list[torch.Tensor] | None = None

    def check_current(self) -> None:
        if self.update != self.layer._updates:
            raise AttnmuxError(
                "keys from a paged cache layer were first used after its next update; clone them before"
            )


class PagedStates(Deferred):
    """Stands in for all the keys (0) or values (1) that `update` would have returned."""

    snapshot: Snapshot
    which: int

    def _compute(self) -> torch.Tensor:
        snapshot = self.snapshot
        if snapshot.gathered is None:
            snapshot.check_current()
            snapshot.gathered = _gather(snapshot.pool, snapshot.table, snapshot.count)
        return snapshot.gathered[self.which]


class PagedLayer(DynamicLayer):
    _pages: tuple[PagedCache, PageTable] | None
    _dense: list[Any]  # Keys and values while they are not in pages.
    _updates: int

    @staticmethod
    def replacing(stock: DynamicLayer) -> "PagedLayer":
        layer = object.__new__(PagedSlidingLayer if stock.is_sliding else PagedLayer)
        state = layer.__dict__
        state.update(vars(stock), _pages=None, _updates=0)
        state["_dense"] = [state.pop("keys"), state.pop("values")]
        return layer

    @property
    def keys(self) -> Any:
        return self.leave_pages()[0]

    @keys.setter
    def keys(self, tensor: Any) -> None:
        self.leave_pages()[0] = tensor

    @property
    def values(self) -> Any:
        return self.leave_pages()[1]

    @values.setter
    def values(self, tensor: Any) -> None:
        self.leave_pages()[1] = tensor

    def enter_pages(self, attn: DenseAttention) -> None:
        if self._pages is not None:  # Layers that share their keys each offer.
            return
        keys, values = self._dense
        rows, _, count, _ = keys.shape
        if count:
            table = page_table.empty(rows, attn.page_size, self.get_seq_length() - count)
            self._pages = self._append(attn.new_cache(1), table, keys, values)
            self._dense = [None, None]

    def leave_pages(self) -> list[Any]:
        if self._pages is not None:
            pool, table = self._pages
            self._dense, self._pages = _gather(pool, table, table.length - table.start), None
        return self._dense

    @torch.compiler.disable
    def update(
        self, key_states: torch.Tensor, value_states: torch.Tensor, *args: Any, **kwargs: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        if self._pages is None or not self._fits(*self._pages, key_states, value_states):
            self.leave_pages()
            keys, values = super().update(key_states, value_states, *args, **kwargs)
            _latest.update = [weakref.ref(x) for x in (self, keys, values)]
            return keys, values
        pool, table = self._pages
        count = table.length - self._window_start(table) + key_states.shape[2]
        self._updates += 1
        pool, table = self._append(pool, table, key_states, value_states)
        self._keep(pool, table, trim=not getattr(self, "record_past", False))
        snapshot = Snapshot(self, pool, table, count, self._updates)
        return self._stand_in(snapshot, 0, key_states), self._stand_in(snapshot, 1, value_states)

    @staticmethod
    def _stand_in(snapshot: Snapshot, which: int, new: torch.Tensor) -> PagedStates:
        rows, heads, _, dim = new.shape
        states = PagedStates._shell((rows, heads, snapshot.count, dim), new.dtype, new.device)
        states.snapshot, states.which = snapshot, which
        return states

    @staticmethod
    def _fits(pool: PagedCache, table: PageTable, keys: torch.Tensor, values: torch.Tensor) -> bool:
        _, heads, head_dim, value_dim = pool._sizes()
        leading = (len(table.pages), heads, keys.shape[-2])
        return (
            keys.shape == (*leading, head_dim)
            and values.shape == (*leading, value_dim)
            and keys.numel() > 0
            and keys.dtype is values.dtype is pool.k.dtype
            and keys.device == values.device == pool.k.device
            and not (keys.requires_grad or values.requires_grad)
        )

    @staticmethod
    def _append(
        pool: PagedCache, table: PageTable, keys: torch.Tensor, values: torch.Tensor
    ) -> tuple[PagedCache, PageTable]:
        table, locations, copy_from, copy_to = page_table.appended(table, keys.shape[2], keys.device)
        if table.capacity > pool.k.shape[0]:
            pool = pool._grown(table.capacity)
        if copy_from:
            for pages in (pool.k, pool.v):
                pages[copy_to] = pages[copy_from]
        pool._store(pool, keys.transpose(1, 2).flatten(0, 1), values.transpose(1, 2).flatten(0, 1), locations)
        return pool, table

    def _window_start(self, table: PageTable) -> int:
        """The first position that the next token can see."""
        return table.start

    def _keep(self, pool: PagedCache, table: PageTable, trim: bool) -> None:
        self._pages = pool, table

    def _can_crop_to(self, table: PageTable, length: int) -> bool:
        return table.start < length <= table.length

    def get_seq_length(self) -> int:
        return super().get_seq_length() if self._pages is None else self._pages[1].length

    def crop(self, tokens_to_remove: int) -> None:
        if self._pages is not None:
            pool, table = self._pages
            if self._can_crop_to(table, length := table.length + int(tokens_to_remove)):
                self._keep(pool, page_table.trimmed(table, table.start, length), trim=True)
                return
        # The stock layer knows what a positive count means in this version, and what is an error.
        super().crop(tokens_to_remove)

    def reorder_cache(self, beam_idx: Any) -> None:
        if not self._select(beam_idx):
            super().reorder_cache(beam_idx)

    def batch_select_indices(self, indices: Any) -> None:
        if not self._select(indices):
            super().batch_select_indices(indices)

    def batch_repeat_interleave(self, repeats: int) -> None:
        if self._pages is None:
            super().batch_repeat_interleave(repeats)
        else:
            self._select(torch.arange(len(self._pages[1].pages)).repeat_interleave(repeats))

    def _select(self, rows: Any) -> bool:
        if self._pages is None or not torch.is_tensor(rows) or rows.dim() != 1 or rows.dtype is torch.bool:
            return False
        pool, table = self._pages
        self._pages = pool, page_table.selected(table, tuple(rows.tolist()))
        return True

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Copies and pickles are stock layers: what a user saves does not depend on attnmux."""
        keys, values = self._dense
        if self._pages is not None:
            pool, table = self._pages
            keys, values = _gather(pool, table, table.length - table.start)
        state = {name: value for name, value in vars(self).items() if name not in PagedLayer.__annotations__}
        state |= {"keys": keys, "values": values}
        if self.is_sliding:
            return DynamicSlidingWindowLayer, (self.sliding_window,), state
        return DynamicLayer, (), state


class PagedSlidingLayer(PagedLayer, DynamicSlidingWindowLayer):
    def _window_start(self, table: PageTable) -> int:
        return max(table.start, table.length - self.sliding_window + 1)

    def _keep(self, pool: PagedCache, table: PageTable, trim: bool) -> None:
        self.cumulative_length = table.length
        if trim:
            table = page_table.trimmed(table, self._window_start(table), table.length)
        self._pages = pool, table

    def _can_crop_to(self, table: PageTable, length: int) -> bool:
        has_past = self.record_past or table.length < self.sliding_window
        return has_past and super()._can_crop_to(table, length)


def layer_that_returned(keys: torch.Tensor, values: torch.Tensor) -> PagedLayer | None:
    """The layer outside pages whose latest `update` gave these very tensors."""
    layer, *returned = [reference() for reference in getattr(_latest, "update", ())] or [None]
    return layer if layer is not None and returned[0] is keys and returned[1] is values else None


@torch.compiler.disable
def replace_layers(module: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """A forward pre-hook. The cache is found by type, because its keyword differs between versions."""
    for value in (*args, *kwargs.values()):
        cache = value.self_attention_cache if isinstance(value, EncoderDecoderCache) else value
        if type(cache) is DynamicCache and not cache.offloading:
            for i, layer in enumerate(cache.layers):
                if type(layer) in (DynamicLayer, DynamicSlidingWindowLayer):
                    cache.layers[i] = PagedLayer.replacing(layer)
