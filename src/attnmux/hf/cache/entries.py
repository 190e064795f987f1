"""Pages for what a sparse model caches beside its keys: the indexer's keys, and compressed entries.

Both are called entries here. transformers' cache layer goes on holding them, but as a lazy tensor that owns
the pages. Whatever transformers does to that tensor, as in beam search, `crop` or a copy, gives a plain
tensor, which moves into new pages at the next step.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_map_only

from attnmux.attention import Indexer, SparseAttention
from attnmux.batch import Integers
from attnmux.cache import LatentCache
from attnmux.hf.cache.calibration import Calibration
from attnmux.hf.cache.pages import Pages
from attnmux.hf.compat import Mixin, require_members, uses_attribute
from attnmux.hf.fetching import once_a_step
from attnmux.hf.lazy import LazyTensor, materialise
from attnmux.transforms import active_transform


class LazyEntries(LazyTensor):
    """[rows, entries, dim]. They are held as a plain tensor until an attention asks for pages."""

    held: torch.Tensor | Pages[LatentCache]

    @classmethod
    def of(cls, tensor: torch.Tensor) -> torch.Tensor:
        """Wrap the tensor, unless it is one that pages could not hold."""
        if tensor.requires_grad or type(tensor) is not torch.Tensor or tensor.dim() != 3:
            return tensor
        return cls.create(tensor.shape, tensor.dtype, tensor.device, held=tensor)

    def pages_for(self, attn: Indexer | SparseAttention) -> Pages[LatentCache]:
        if not isinstance(self.held, Pages) or not self.held.readable_by(attn):
            entries = self._compute()[:, None]
            self.held = Pages.holding(attn, entries, calibration=Calibration.of_entries(attn, entries))
        return self.held

    def _compute(self) -> torch.Tensor:
        return self.held.gathered()[0][:, 0] if isinstance(self.held, Pages) else self.held

    def _peek(self) -> torch.Tensor:
        return self._compute() if self.untouched else materialise(self)

    def written(self, new: torch.Tensor, starts: Integers, length: int) -> "LazyEntries":
        """Grow to `length` entries, and write each row's new ones from its own start on."""
        assert isinstance(self.held, Pages)
        pages = self.held.written(new[:, None], starts, length)
        return self.create((len(new), length, new.shape[2]), new.dtype, new.device, held=pages)

    def appended(self, new: torch.Tensor) -> "LazyEntries":
        rows, length, _ = self.shape
        return self.written(new, np.full(rows, length), length + new.shape[1])


def _fit_in_pages(old: object, new: torch.Tensor) -> bool:
    """Whether the old entries are in pages that can take the new ones."""
    if not isinstance(old, LazyEntries) or not isinstance(old.held, Pages) or new.dim() != 3:
        return False
    one_head = new[:, None]
    return old.untouched and old.held.can_append(one_head, one_head)


def _outside_graphs(method: Callable[..., Any]) -> Callable[..., Any]:
    """Decorate a mixin's method, so that a graph or a transform gets the one of transformers' own layer."""
    name = method.__name__

    @functools.wraps(method)
    def wrapper(layer: Any, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_dynamo_compiling():
            if not active_transform():
                return method(layer, *args, **kwargs)
            vars(layer).update(tree_map_only(LazyEntries, materialise, layer._original_state()))
        return getattr(layer._original, name)(layer, *args, **kwargs)

    return wrapper


class CompressedStates(Mixin):
    """For transformers 5.27's layer, in which each row holds its real tokens' entries from the start on."""

    compressed_states: dict[str, Any]

    @_outside_graphs
    def update_compressed_states(
        self,
        states: torch.Tensor,
        attention_mask: torch.Tensor,
        query_length: int,
        group_size: int = 1,
        name: str = "indexer",
        *args: Any,
        **kwargs: Any,
    ) -> torch.Tensor:
        """The original method always runs for its bookkeeping, but does not see entries that are in pages."""
        old = self.compressed_states.pop(name, None)
        in_pages = attention_mask.dim() == 2 and _fit_in_pages(old, states)
        if old is not None and not in_pages:
            self.compressed_states[name] = materialise(old)
        result: torch.Tensor = super().update_compressed_states(
            states, attention_mask, query_length, group_size, name, *args, **kwargs
        )
        if in_pages:  # This mask is a running count of each row's real tokens, and begins with a zero.
            counts = attention_mask[:, -query_length - 1]
            earlier = once_a_step(counts, "values", lambda: counts.numpy(force=True).copy())
            length = max(old.shape[1], -(-(attention_mask.shape[1] - 1) // group_size))
            result = old.written(states, earlier // group_size, length)
        self.compressed_states[name] = result = LazyEntries.of(result)
        return result


class IndexerKeys(Mixin):
    """For transformers 5.19's layer of DeepSeek V3.2."""

    indexer_keys: Any

    @_outside_graphs
    def update_indexer(self, new: torch.Tensor) -> Any:
        if _fit_in_pages(self.indexer_keys, new):
            self.indexer_keys = self.indexer_keys.appended(new)
        else:
            self.indexer_keys = materialise(self.indexer_keys)
            self.indexer_keys = LazyEntries.of(super().update_indexer(new))
        return self.indexer_keys


class CompressorStates(Mixin):
    """For transformers 5.19's layers of DeepSeek V4."""

    compressed_kv: dict[str, Any]

    @_outside_graphs
    def update_compressor_states(self, name: str, new: torch.Tensor) -> Any:
        old = self.compressed_kv[name]
        in_pages = _fit_in_pages(old, new)
        self.compressed_kv[name] = None if in_pages else materialise(old)
        result = super().update_compressor_states(name, new)
        self.compressed_kv[name] = old.appended(new) if in_pages else LazyEntries.of(result)
        return self.compressed_kv[name]


ENTRY_MIXINS = {
    "update_compressed_states": CompressedStates,
    "update_indexer": IndexerKeys,
    "update_compressor_states": CompressorStates,
}
"""The mixin for a cache layer that has this method. Its annotations name the attributes that it relies on."""


def mixins_for(kind: type) -> list[type]:
    """The mixins for a class of cache layers. Raises `Unsupported` if it has only part of what one needs."""
    found: list[type] = []
    for method, mixin in ENTRY_MIXINS.items():
        if hasattr(kind, method) or any(uses_attribute(kind, name) for name in mixin.__annotations__):
            require_members(kind, [f"{method}()", *mixin.__annotations__])
            found.append(mixin)
    return found
