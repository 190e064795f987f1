"""Layers of a `DynamicCache` that keep their keys and values in pages.

A hook changes the class of each of transformers' layers to a `PagedLayer`. The object stays the same, because
the model or its user may hold it. At first it works as the original does, on dense tensors. It moves into
pages once attnmux attends straight to the keys that it has returned, unless they are so few that copying them
costs less than pages do. From then on, `update` writes only the new tokens, and returns lazy tensors. The
layer moves back to dense tensors whenever other code reads or sets `keys` or `values`. A deep copy of it is a
fork, which shares its pages.
"""

import copy
import functools
import threading
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, cast

import torch
from torch.compiler import is_dynamo_compiling
from torch.utils._pytree import tree_map_only

from attnmux.compile_op import handle_for
from attnmux.errors import AttnmuxError
from attnmux.hf.cache.calibration import Calibration
from attnmux.hf.cache.classes import with_mixins
from attnmux.hf.cache.entries import ENTRY_MIXINS, mixins_for
from attnmux.hf.cache.pages import KVMeta, PagedAttention, Pages, storage_key
from attnmux.hf.cache.review import Reader, reviewed
from attnmux.hf.cache.rows import SelectsRows
from attnmux.hf.cache.table import PageTable
from attnmux.hf.compat import internal
from attnmux.hf.compiled.pages import gathered_in_graph
from attnmux.hf.lazy import KVSource, LazyKV, LazyTensor, materialise, peek
from attnmux.hf.masks import KeyRanges
from attnmux.hf.transformed import unrecorded
from attnmux.hf.weak import cache_by_class
from attnmux.transforms import active_transform

_dense_updates: dict[int, tuple["CacheUpdate", weakref.ref[torch.Tensor], weakref.ref[torch.Tensor]]] = {}
"""By the id of the dense keys that a layer has returned: their update, those keys and the values."""
_TOKENS_BEFORE_RETRY = 64
_forking = threading.Lock()  # Several threads may fork one layer, and the first of them moves it into pages.


@dataclass(eq=False)
class CacheUpdate(KVSource):
    """What one call of a layer's `update` returned, which is the layer's last `count` tokens.

    Attributes:
        number: How many updates the layer had had, with this one.
        pages: The pages that hold these tokens, or None if the layer returned dense tensors.
        paused: Quantised pages that the layer has left for a review, with these tokens in them. It goes back
            to them if their scales stay, and so keeps its table and what it shares with forks.
    """

    layer: "weakref.ref[PagedLayer]"
    number: int
    count: int
    keys_are_values: bool
    pages: Pages[Any] | None
    paused: Pages[Any] | None = None

    @property
    def is_latest(self) -> bool:
        layer = self.layer()
        return layer is None or layer._updates == self.number

    def lazy(self, pages: Pages[Any]) -> tuple[LazyKV, LazyKV]:
        heads, key_dim, value_dim, dtypes, device = pages.meta
        rows, count = len(pages.table.pages), self.count
        return self.lazy_pair(
            (rows, heads, count, key_dim), key_dim if value_dim is None else value_dim, dtypes, device
        )

    def check_latest(self) -> None:
        """A later update may have reused the pages, so older keys can no longer be read from them."""
        if not self.is_latest:
            raise AttnmuxError(
                "keys from a paged cache layer were first used after its next update; clone them before"
            )

    def compute(self) -> Sequence[torch.Tensor]:
        self.check_latest()
        return self.peek()

    def peek(self) -> Sequence[torch.Tensor]:
        assert self.pages is not None
        return self.computed or self.pages.gathered(self.count)

    def pages_for(
        self,
        attn: PagedAttention,
        keys: torch.Tensor,
        values: torch.Tensor | None,
        ranges: KeyRanges | None = None,
        dense_bytes: int = 0,
        reader: Reader | None = None,
    ) -> Pages[Any] | None:
        """The pages from which `attn` reads these keys and values, or None if it is to read the tensors.

        A layer that is not yet in pages that `attn` can read moves into such pages here, for the next step.
        An unquantised layer stays dense up to `dense_bytes`. Quantised pages serve this step too, so that it
        attends to what is stored. They are calibrated for the `reader`, on the keys that the `ranges` do not
        show to be padding.
        """
        if self.pages is not None and self.pages.readable_by(attn):
            return self.pages
        if (layer := self.layer()) is None:
            return None
        meta = KVMeta.of(keys, values)
        if attn.spec.kv_dtype == "auto":
            if layer.is_read_at_each_step:  # Moving in and out would cost two more copies in each step.
                layer.dense_room = _TOKENS_BEFORE_RETRY
            elif not (dense_bytes and layer.stay_dense(attn, dense_bytes)):
                layer.enter_pages(attn, meta)
            return None
        assert reader is not None
        keys, values = peek(keys), None if values is None else peek(values)
        kind, length, paused = (storage_key(attn), meta), layer.get_seq_length(), self.paused
        earlier, parts = layer.calibrations.get(kind), [keys] if values is None else [keys, values]
        calibration = reviewed(earlier, attn, parts, length, reader, ranges)
        layer.calibrations, self.paused = {kind: calibration}, None
        if paused and paused.calibration and paused.calibration.template is calibration.template:
            self.pages = paused._replace(calibration=calibration)
            layer.resume(self.pages)
            return self.pages
        holds_just_these = layer.keys is keys
        layer.enter_pages(attn, meta, calibration)
        # A sliding layer has already dropped the keys that only this step needs, so they get separate pages.
        start = max(length - self.count, 0)
        self.pages = (
            layer._pages if holds_just_these else Pages.holding(attn, keys, values, start, calibration)
        )
        return self.pages


def update_behind(keys: torch.Tensor, values: torch.Tensor | None) -> CacheUpdate | None:
    """The latest update of a paged layer, if these are just what it returned.

    `values` is None for a model whose keys serve as values too.
    """
    if type(keys) is LazyKV:
        update = keys.source
        if type(update) is not CacheUpdate or keys.which != 0 or update.computed is not None:
            return None
        update.check_latest()
        paired = type(values) is LazyKV and values.source is update and values.which == 1
    else:
        if (found := _dense_updates.get(id(keys))) is None or found[1]() is not keys:
            return None
        update, _, returned_values = found
        if not update.is_latest:
            return None
        paired = returned_values() is values
    return update if (update.keys_are_values if values is None else paired) else None


def _can_move(x: object) -> bool:
    return type(x) is torch.Tensor and x.dim() == 4 and x.numel() > 0 and not x.requires_grad


class PagedLayer(SelectsRows):
    """The methods that `paged_class` puts in front of transformers' `DynamicLayer`.

    Attributes:
        _original: The class that the layer had before.
        _dense: The keys and the values while they are not in pages.
        _entered: The numbers of the last three updates after which the layer moved into pages.
        _readers: Attentions that may come to read it. A fork of dense tensors takes pages that fit one.
        _handle: By this a compiled graph finds the layer, while it is in pages.
        calibrations: That of its last quantised pages, by their kind of storage. It outlasts them, so that
            keys which have left their pages are not rounded afresh.
        dense_room: How many more tokens it appends as the original does, with no record of the updates.
    """

    _original: ClassVar[Any]
    _pages: Pages[Any] | None
    _dense: list[Any]
    _updates: int
    _entered: tuple[int, ...]
    _readers: tuple[object, ...]
    _handle: torch.Tensor
    calibrations: dict[object, Calibration]
    dense_room: int

    @classmethod
    def convert(cls, layer: Any, readers: tuple[object, ...] = ()) -> "PagedLayer":
        """Make one of transformers' layers an instance of this class, and return it."""
        state = vars(layer)
        state.update(_pages=None, _updates=0, _entered=(), _readers=readers, calibrations={})
        state.update(_dense=[state.pop("keys"), state.pop("values")], dense_room=0)
        layer.__class__ = cls
        return cast("PagedLayer", layer)

    def update(
        self, key_states: torch.Tensor, value_states: torch.Tensor, *args: Any, **kwargs: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Store the new tokens, and return all the keys and values that they can see."""
        if is_dynamo_compiling():  # A graph works on dense tensors, as the original does.
            return self._original.update(self, key_states, value_states, *args, **kwargs)  # type: ignore[no-any-return]
        if 0 < (count := key_states.shape[-2]) <= self.dense_room:
            self._updates += 1
            self.dense_room -= count
            return self._original.update(self, key_states, value_states, *args, **kwargs)  # type: ignore[no-any-return]
        return self._recorded_update(key_states, value_states, *args, **kwargs)

    def _recorded_update(
        self, key_states: torch.Tensor, value_states: torch.Tensor, *args: Any, **kwargs: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """An update that `update_behind` finds from its result."""
        self._updates += 1
        pages, same, paused = self._pages, key_states is value_states, None
        if active_transform():  # torch would not see a write to pages, nor a lazy tensor's values.
            return self._original.update(self, key_states, value_states, *args, **kwargs)  # type: ignore[no-any-return]
        if pages is not None and pages.can_append(key_states, value_states) and key_states.numel():
            start, length = self._window_start(pages.table), pages.table.length
            pages = pages.appended(key_states, value_states, self.sliding_window if self.is_sliding else None)
            if pages.calibration is None or pages.calibration.admits(key_states, value_states, length):
                self._set_pages(pages)
                count = pages.table.length - start
                return CacheUpdate(weakref.ref(self), self._updates, count, same, pages).lazy(pages)
            paused, self._entered = pages, ()  # It is not other code that makes the layer leave.
        self._leave_pages()
        if not self.get_seq_length():
            self.calibrations, self._entered = {}, ()
        keys, values = self._original.update(self, key_states, value_states, *args, **kwargs)
        update = CacheUpdate(weakref.ref(self), self._updates, keys.shape[-2], same, None, paused)
        forget = functools.partial(_dense_updates.pop, id(keys))
        _dense_updates[id(keys)] = update, weakref.ref(keys, forget), weakref.ref(values)
        return keys, values

    def stay_dense(self, attn: PagedAttention, limit: int) -> bool:
        """Stay out of pages until the tensors take `limit` bytes. Returns False if they already do."""
        keys, values = self._dense
        if (
            keys is None
            or values is None
            or not keys.numel()
            or (size := keys.nbytes + values.nbytes) >= limit
        ):
            return False
        self.dense_room, self._readers = (limit - size) * keys.shape[2] // size, (attn,)
        return True

    def enter_pages(self, attn: PagedAttention, meta: KVMeta, calibration: Calibration | None = None) -> None:
        """Move into pages that `attn` can read, if the layer holds keys and values as `meta` describes."""
        if self._pages is not None and self._pages.readable_by(attn):
            return  # Another attention layer that shares these keys has come first.
        keys, values = self._leave_pages()
        values = None if meta.value_dim is None else values
        length = self.get_seq_length()
        if length and keys.shape[2] and KVMeta.of(keys, values) == meta:
            self._pages = Pages.holding(attn, keys, values, length - keys.shape[2], calibration)
            self._dense, self._entered = [None, None], (*self._entered[-2:], self._updates)
            self._readers, self.dense_room, self._handle = (attn,), 0, handle_for(self)

    def resume(self, pages: Pages[Any]) -> None:
        """Go back to the pages that the last update has paused."""
        self._dense = [None, None]
        self._set_pages(pages)

    def _leave_pages(self) -> list[Any]:
        if (pages := self._pages) is not None:
            dense = (
                gathered_in_graph(self._handle, pages)
                if is_dynamo_compiling()
                else unrecorded(pages.gathered)
            )
            self._dense, self._pages = dense, None
        return self._dense

    @property
    def is_read_at_each_step(self) -> bool:
        now = self._updates
        return self._pages is None and self._entered == (now - 3, now - 2, now - 1)

    @property
    def keys(self) -> Any:
        return (self._dense if self._pages is None else self._leave_pages())[0]

    @keys.setter
    def keys(self, tensor: torch.Tensor | None) -> None:
        (self._dense if self._pages is None else self._leave_pages())[0] = tensor

    @property
    def values(self) -> Any:
        return (self._dense if self._pages is None else self._leave_pages())[1]

    @values.setter
    def values(self, tensor: torch.Tensor | None) -> None:
        (self._dense if self._pages is None else self._leave_pages())[1] = tensor

    def _window_start(self, table: PageTable) -> int:
        """The first position that the next token can see."""
        return table.start

    def _set_pages(self, pages: Pages[Any], cropped: bool = False) -> None:
        self._pages = pages.fitted()

    def _can_crop_to(self, table: PageTable, length: int) -> bool:
        return table.start < length <= table.length

    def get_seq_length(self) -> int:
        return super().get_seq_length() if self._pages is None else self._pages.table.length

    def crop(self, tokens_to_remove: int) -> None:
        """Unusual counts go to transformers, because its versions differ in what a positive one means."""
        if (pages := self._pages) is not None:
            table = pages.table
            if self._can_crop_to(table, length := table.length + int(tokens_to_remove)):
                self._set_pages(pages.with_table(table.trimmed(table.start, length)), cropped=True)
                return
        super().crop(tokens_to_remove)

    def _row_count(self) -> int:
        return 0 if self._pages is None else len(self._pages.table.pages)

    def _select(self, rows: tuple[int, ...]) -> None:
        assert self._pages is not None
        self._pages = self._pages.with_table(self._pages.table.selected(rows)).fitted()

    def __deepcopy__(self, memo: dict[int, Any]) -> "PagedLayer":
        """A fork. It gets its own copy of everything but the pages."""
        with _forking:
            if self._pages is not None:  # Earlier forks may have grown the pool, and died.
                self._pages = self._pages.fitted()
            elif all(_can_move(x) for x in self._dense):
                meta = KVMeta.of(*self._dense)
                if (attn := next(filter(meta.fits, self._readers), None)) is not None:
                    self.enter_pages(cast("PagedAttention", attn), meta)
        fork = memo[id(self)] = object.__new__(type(self))
        fork.__dict__.update(vars(self) | copy.deepcopy(self._original_state(), memo))
        fork._dense = [None, None] if self._pages else copy.deepcopy(self._dense, memo)
        fork._pages, fork._handle = self._pages and self._pages.forked(), handle_for(fork)
        return fork

    def restore(self, fork: "PagedLayer") -> None:
        """Go back to what the layer held when the fork was taken. The fork must not be used again."""
        self.__dict__ = vars(fork) | {"_updates": self._updates + 1, "_handle": handle_for(self)}

    def _original_state(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in PagedLayer.__annotations__}

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Pickles are of the original class, so what a user saves does not depend on attnmux."""
        keys, values = self._dense if self._pages is None else self._pages.gathered()
        state = tree_map_only(LazyTensor, materialise, self._original_state()) | {
            "keys": keys,
            "values": values,
        }
        if isinstance(self, tuple(ENTRY_MIXINS.values())):  # Its constructor may need the model's config.
            return object.__new__, (self._original,), state
        return self._original, (self.sliding_window,) if self.is_sliding else (), state


class PagedSlidingLayer(PagedLayer):
    """The same for `DynamicSlidingWindowLayer`. Pages behind the window are freed for reuse.

    While `record_past` is set, as in speculative decoding, they are kept until the next `crop`.
    """

    def _window_start(self, table: PageTable) -> int:
        return max(table.start, table.length - self.sliding_window + 1)

    def _set_pages(self, pages: Pages[Any], cropped: bool = False) -> None:
        table = pages.table
        self.cumulative_length = table.length
        if cropped or not self.record_past:
            pages = pages.with_table(table.trimmed(self._window_start(table), table.length))
        self._pages = pages.fitted()

    def _can_crop_to(self, table: PageTable, length: int) -> bool:
        has_past = self.record_past or table.length < self.sliding_window
        return has_past and super()._can_crop_to(table, length)


@cache_by_class
def paged_class(original: Any) -> type[PagedLayer] | None:
    """The new class for one of transformers' cache layers, or None if that layer stays as it is.

    A sparse model's layer gets a mixin from `entries` in front of it, and the paged class behind it. So its
    own code still looks after its entries, and leaves the keys to us through `super()`.
    """
    if not original.__module__.startswith("transformers.") or not issubclass(
        original, internal("DynamicLayer")
    ):
        return None
    base = internal("DynamicSlidingWindowLayer" if original.is_sliding else "DynamicLayer")
    mixins: list[type] = [PagedSlidingLayer if original.is_sliding else PagedLayer]
    if original is not base and not (mixins := mixins_for(original)):
        return None
    name, behind = f"Paged{original.__name__}", [] if original is base else [paged_class(base)]
    return with_mixins(original, name, mixins, behind, _original=original, update=PagedLayer.update)  # type: ignore[no-any-return]
