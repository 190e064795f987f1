"""A cache in a packed call. It stores zeros for padding, in a way that a replay can take back."""

import copy
import functools
import weakref
from typing import Any

import torch
from transformers import (
    Cache,
    DynamicCache,
    EncoderDecoderCache,
    StaticCache,
    StaticLayer,
    StaticSlidingWindowLayer,
)

from attnmux.hf.cache.classes import with_mixins
from attnmux.hf.cache.cross import CrossLayer
from attnmux.hf.cache.layers import PagedLayer
from attnmux.hf.compat import STATE_MEMBERS, Mixin, holds_keys_and_states, internal
from attnmux.hf.packing.layout import Packed, Stored
from attnmux.hf.packing.rules import Operation, Rule
from attnmux.hf.packing.tape import Tape, TapedTensor, apply
from attnmux.hf.state import Unsupported
from attnmux.hf.weak import cache_by_class

_READS_THE_CACHE = "reads the cache in the call that fills it"
_READS_NO_KEYS = {
    "get_seq_length",
    "get_mask_sizes",
    "get_max_length",
    "get_max_cache_shape",
    "max_cache_len",
}


class WatchedCaches:
    """The caches of one packed call. Until `release`, their `update` takes taped tensors.

    A cache with an `update` of its own is left alone: whatever it does with a taped tensor unpacks the call.
    """

    def __init__(self, tape: Tape, is_quantised: bool) -> None:
        self._tape, self._is_quantised = tape, is_quantised
        self._caches: list[Cache] = []
        self._guarded: list[object] = []

    def watch(self, value: object) -> None:
        if isinstance(value, EncoderDecoderCache):
            self.watch(value.self_attention_cache)
            self.watch(value.cross_attention_cache)
        elif isinstance(value, DynamicCache | StaticCache) and type(value).update is Cache.update:
            cache: Any = value
            if not cache.offloading and "update" not in vars(cache):
                cache.update = functools.partial(self._update, cache)
                self._caches.append(cache)

    def release(self) -> None:
        """End the call. What the caches now hold can no longer be taken back."""
        self._tape.undo.clear()
        while self._caches:
            del self._caches.pop().update
        while self._guarded:
            _unguard(self._guarded.pop())

    def _update(
        self,
        cache: Cache,
        key_states: torch.Tensor,
        value_states: torch.Tensor,
        layer_idx: int,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        def update(keys: torch.Tensor, values: torch.Tensor) -> Any:
            return type(cache).update(cache, keys, values, layer_idx, *args, **kwargs)

        rule = Rule(functools.partial(self._store, cache, layer_idx))
        returned = apply(update, (key_states, value_states), {}, rule)
        for x in returned:
            if type(x) is TapedTensor:  # Without packing, a write to it would change the cache.
                x.aliases.append(weakref.ref(cache))
        return returned

    def _store(self, cache: Cache, index: int, op: Operation) -> tuple[Packed | Stored, ...]:
        new = op.layout()
        if len(op.packed) != 2 or (new.row, new.column) != (-4, -2):
            raise Unsupported
        while cache.layer_class_to_replicate is not None and len(cache.layers) <= index:
            cache.layers.append(cache.layer_class_to_replicate())
        layer, columns = cache.layers[index], new.shape[2]
        if isinstance(layer, _GuardedLayer):
            raise Unsupported("updates a layer of the cache twice")
        kind = layer._original if issubclass(type(layer), PagedLayer | CrossLayer) else type(layer)
        if has_states := holds_keys_and_states(kind):
            kind = internal("DynamicLayer")  # Its states come from the padded batch, and need no undoing.
        is_dynamic = kind is internal("DynamicSlidingWindowLayer" if layer.is_sliding else "DynamicLayer")
        if not is_dynamic and kind not in (StaticLayer, StaticSlidingWindowLayer):
            raise Unsupported(f"updates a {kind.__name__}, which cannot be packed")

        past = int(layer.get_seq_length())
        start = past - int(layer.get_mask_sizes(columns)[1])
        can_crop, can_reset = is_dynamic and not layer.is_sliding, not is_dynamic and not past
        earlier = layer if can_crop or can_reset else copy.deepcopy(layer)
        keys, values = op.packed
        padded = keys.padded()
        stored = op.function(padded, padded if values is keys else values.padded())

        def undo() -> None:
            _unguard(layer)
            if can_crop:
                (kind if has_states else type(layer)).crop(layer, -columns)
            elif can_reset:
                layer.reset()
            elif isinstance(layer, PagedLayer):
                layer.restore(earlier)
            else:
                layer.__dict__ = vars(earlier)

        self._tape.undo.append(undo)
        self._guarded.append(layer)
        layer._tape, layer.__class__ = self._tape, _guarded_class(type(layer))
        if is_dynamic and not past and not self._is_quantised:  # The cache has returned what it was given.
            return tuple(x.holding(x.data.clone()) for x in op.packed)
        return tuple(Stored(x, new.tokens, start) for x in stored)


class _GuardedLayer(Mixin):
    """It is put in front of the class of a layer that holds zeros for padding. Any use unpacks the call.

    The layer itself is guarded, and not its place in the cache, because other code may hold it. The tape's
    own rules are exempt, and so are the recurrent states that a layer may hold beside its keys.
    """

    def __getattribute__(self, name: str) -> Any:
        tape: Tape = object.__getattribute__(self, "_tape")
        if tape.is_in_rule or name == "__class__" or name.startswith("is_") or name in STATE_MEMBERS:
            return object.__getattribute__(self, name)
        if name in _READS_NO_KEYS:
            found = object.__getattribute__(self, name)
            return functools.partial(tape.as_rule, found) if callable(found) else found
        tape.unpack(_READS_THE_CACHE, lasting=True)
        return object.__getattribute__(self, name)

    def __setattr__(self, name: str, value: object) -> None:
        tape: Tape = object.__getattribute__(self, "_tape")
        if not tape.is_in_rule and name not in STATE_MEMBERS:
            tape.unpack(_READS_THE_CACHE, lasting=True)
        object.__setattr__(self, name, value)


@cache_by_class
def _guarded_class(kind: Any) -> Any:
    return with_mixins(kind, kind.__name__, [_GuardedLayer])


def _unguard(layer: object) -> None:
    if isinstance(layer, _GuardedLayer):
        object.__setattr__(layer, "__class__", type(layer).__bases__[-1])
        del layer._tape
