"""Layers of a DynamicCache that keep their keys and values in pages.

A layer starts out as the stock one. It moves into pages once attnmux serves attention straight from its
keys, and moves back whenever other code reads or sets `keys` or `values`.
"""

import functools
import weakref
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch.utils._pytree import tree_map_only
from torch.utils.weak import WeakIdKeyDictionary
from transformers.cache_utils import (
    DynamicCache,
    DynamicLayer,
    DynamicSlidingWindowLayer,
    EncoderDecoderCache,
)

from attnmux.errors import AttnmuxError
from attnmux.hf.cache import page_table
from attnmux.hf.cache.entries import HOLDERS
from attnmux.hf.cache.page_table import PageTable
from attnmux.hf.cache.pages import Form, Pages, storage_of
from attnmux.hf.lazy import Deferred


@dataclass(eq=False)
class Snapshot:
    """What one `update` of a layer returned: its last `count` tokens."""

    layer: "weakref.ref[PagedLayer]"
    update: int
    count: int
    keys_are_values: bool
    pages: Pages | None
    gathered: list[torch.Tensor] | None = None

    @property
    def current(self) -> bool:
        layer = self.layer()
        return layer is None or layer._updates == self.update

    def check_current(self) -> None:
        if not self.current:
            raise AttnmuxError(
                "keys from a paged cache layer were first used after its next update; clone them before"
            )


class PagedStates(Deferred):
    """Stands in for all the keys (0) or values (1) that `update` would have returned."""

    snapshot: Snapshot
    which: int

    def peek(self) -> torch.Tensor:
        snapshot = self.snapshot
        assert snapshot.pages is not None
        return (snapshot.gathered or snapshot.pages.gathered(snapshot.count))[self.which]

    def _compute(self) -> torch.Tensor:
        snapshot = self.snapshot
        if snapshot.gathered is None:
            snapshot.check_current()
            assert snapshot.pages is not None
            snapshot.gathered = snapshot.pages.gathered(snapshot.count)
        return snapshot.gathered[self.which]


# The keys that layers outside pages have returned, each with its snapshot and a reference to the values.
_returned: Any = WeakIdKeyDictionary()


def snapshot_behind(keys: torch.Tensor, values: torch.Tensor | None) -> Snapshot | None:
    """If these are just what a layer's latest update returned. No values: the keys serve as both."""
    if isinstance(keys, PagedStates):
        snapshot = keys.snapshot
        paired = isinstance(values, PagedStates) and values.snapshot is snapshot and values.which == 1
        if keys.which != 0 or snapshot.gathered is not None:
            return None
        snapshot.check_current()
    else:
        snapshot, returned_values = _returned.get(keys, (None, None))
        if snapshot is None or not snapshot.current:
            return None
        paired = returned_values() is values
    return snapshot if (snapshot.keys_are_values if values is None else paired) else None


@functools.lru_cache(maxsize=16)
def _blank_of(attn: Any) -> Any:
    return attn.new_cache(1)


class PagedLayer(DynamicLayer):
    _stock: ClassVar[Any] = DynamicLayer
    _pages: Pages | None
    _dense: list[Any]  # Keys and values while they are not in pages.
    _updates: int
    _blank: tuple[tuple[Any, ...], Any] | None  # A kind of storage, and a calibrated cache of that kind.
    _entered: tuple[int, ...]  # The last updates after which the layer had to move into pages.

    @staticmethod
    def replacing(stock: DynamicLayer) -> "PagedLayer":
        kind = _paged_class(stock)
        assert kind is not None
        layer = object.__new__(kind)
        state = layer.__dict__
        state.update(vars(stock), _pages=None, _updates=0, _blank=None, _entered=())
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

    @property
    def is_read_at_each_step(self) -> bool:
        now = self._updates
        return self._pages is None and self._entered == (now - 3, now - 2, now - 1)

    def blank(self, attn: Any, form: Form, **calibration: Any) -> Any:
        """The first calibration stays, so that keys which leave their pages are not rounded afresh."""
        kind = storage_of(attn), form
        if self._blank is None or self._blank[0] != kind:
            self._blank = kind, attn.new_cache(1, **calibration) if calibration else _blank_of(attn)
        return self._blank[1]

    def enter_pages(self, attn: Any, form: Form) -> None:
        """`form` is that of the keys and values which the attention was made for."""
        if self._pages is not None and self._pages.suit(attn):  # Layers that share their keys each offer.
            return
        keys, values = self.leave_pages()
        values = None if form.value_dim is None else values
        count = self.get_seq_length() and keys.shape[2]
        if count and Form.of(keys, values) == form:
            self._pages = Pages.holding(
                attn, self.blank(attn, form), keys, values, self.get_seq_length() - count
            )
            self._dense, self._entered = [None, None], (*self._entered[-2:], self._updates)

    def leave_pages(self) -> list[Any]:
        if self._pages is not None:
            self._dense, self._pages = self._pages.gathered(), None
        return self._dense

    @torch.compiler.disable
    def update(
        self, key_states: torch.Tensor, value_states: torch.Tensor, *args: Any, **kwargs: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        self._updates += 1
        pages, same = self._pages, key_states is value_states
        if pages is None or not key_states.numel() or not pages.can_take(key_states, value_states):
            self.leave_pages()
            if not self.get_seq_length():
                self._blank, self._entered = None, ()
            keys, values = self._stock.update(self, key_states, value_states, *args, **kwargs)
            snapshot = Snapshot(weakref.ref(self), self._updates, keys.shape[-2], same, None)
            _returned[keys] = snapshot, weakref.ref(values)
            return keys, values
        count = pages.table.length - self._window_start(pages.table) + key_states.shape[2]
        pages = pages.appended(key_states, value_states)
        self._keep(pages, trim=not getattr(self, "record_past", False))
        snapshot = Snapshot(weakref.ref(self), self._updates, count, same, pages)
        return self._stand_in(snapshot, 0, key_states), self._stand_in(snapshot, 1, value_states)

    @staticmethod
    def _stand_in(snapshot: Snapshot, which: int, new: torch.Tensor) -> PagedStates:
        rows, heads, _, dim = new.shape
        states = PagedStates._shell((rows, heads, snapshot.count, dim), new.dtype, new.device)
        states.snapshot, states.which = snapshot, which
        return states

    def _window_start(self, table: PageTable) -> int:
        """The first position that the next token can see."""
        return table.start

    def _keep(self, pages: Pages, trim: bool) -> None:
        self._pages = pages

    def _can_crop_to(self, table: PageTable, length: int) -> bool:
        return table.start < length <= table.length

    def get_seq_length(self) -> int:
        return super().get_seq_length() if self._pages is None else self._pages.table.length

    def crop(self, tokens_to_remove: int) -> None:
        if self._pages is not None:
            table = self._pages.table
            if self._can_crop_to(table, length := table.length + int(tokens_to_remove)):
                self._keep(self._pages.with_table(page_table.trimmed(table, table.start, length)), trim=True)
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
            self._select(torch.arange(len(self._pages.table.pages)).repeat_interleave(repeats))

    def _select(self, rows: Any) -> bool:
        if self._pages is None or not torch.is_tensor(rows) or rows.dim() != 1 or rows.dtype is torch.bool:
            return False
        self._pages = self._pages.with_table(page_table.selected(self._pages.table, tuple(rows.tolist())))
        return True

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Copies and pickles are stock layers: what a user saves does not depend on attnmux."""
        keys, values = self._dense if self._pages is None else self._pages.gathered()
        state = {name: value for name, value in vars(self).items() if name not in PagedLayer.__annotations__}
        state = tree_map_only(Deferred, Deferred.concrete, state) | {"keys": keys, "values": values}
        if self._stock is DynamicSlidingWindowLayer:
            return self._stock, (self.sliding_window,), state
        # A sparse model's layer may want the config, which is not at hand.
        return (
            (DynamicLayer, (), state)
            if self._stock is DynamicLayer
            else (object.__new__, (self._stock,), state)
        )


class PagedSlidingLayer(PagedLayer, DynamicSlidingWindowLayer):
    _stock = DynamicSlidingWindowLayer

    def _window_start(self, table: PageTable) -> int:
        return max(table.start, table.length - self.sliding_window + 1)

    def _keep(self, pages: Pages, trim: bool) -> None:
        table = pages.table
        self.cumulative_length = table.length
        if trim:
            pages = pages.with_table(page_table.trimmed(table, self._window_start(table), table.length))
        self._pages = pages

    def _can_crop_to(self, table: PageTable, length: int) -> bool:
        has_past = self.record_past or table.length < self.sliding_window
        return has_past and super()._can_crop_to(table, length)


def _paged_class(layer: object) -> type[PagedLayer] | None:
    stock: Any = type(layer)
    return _class_replacing(stock)


@functools.cache
def _class_replacing(stock: Any) -> type[PagedLayer] | None:
    for paged in (PagedSlidingLayer, PagedLayer):
        if stock is paged._stock:
            return paged
    holders = [holder for method, holder in HOLDERS.items() if hasattr(stock, method)]
    if not holders or not issubclass(stock, DynamicLayer) or not stock.__module__.startswith("transformers."):
        return None
    # The stock class of a sparse model looks after its entries, and leaves the keys to the paged class.
    paged = PagedSlidingLayer if stock.is_sliding else PagedLayer
    # A class with a `_layer_type` would take the stock one's place for every model in the process.
    members = {"_stock": stock, "_layer_type": None, "update": PagedLayer.update, "__module__": __name__}
    return type(stock)(f"Paged{stock.__name__}", (*holders, stock, paged), members)  # type: ignore[no-any-return]


def _dynamic_caches(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Iterator[Any]:
    """They are found by type, because their keyword differs between versions."""
    for value in (*args, *kwargs.values()):
        cache = value.self_attention_cache if isinstance(value, EncoderDecoderCache) else value
        if type(cache) is DynamicCache and not cache.offloading:
            yield cache


def _replace(layers: list[Any], indices: Iterable[int]) -> None:
    for i in indices:
        if _paged_class(layers[i]) is not None:
            layers[i] = PagedLayer.replacing(layers[i])


@torch.compiler.disable
def replace_layers(module: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """A forward pre-hook of a model."""
    for cache in _dynamic_caches(args, kwargs):
        _replace(cache.layers, range(len(cache.layers)))


@torch.compiler.disable
def replace_own_layer(module: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """A forward pre-hook of an attention module, for a cache or a layer that this very step makes."""
    index = getattr(module, "layer_idx", None)
    for cache in _dynamic_caches(args, kwargs):
        if isinstance(index, int) and cache.layer_class_to_replicate and len(cache.layers) == index:
            cache.layers.append(cache.layer_class_to_replicate())
        indices = range(len(cache.layers))
        _replace(cache.layers, indices[index : index + 1] if isinstance(index, int) else indices)
