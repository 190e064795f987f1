"""What a sparse model caches beside its keys: the indexer's keys, and compressed entries.

The stock cache layer goes on holding them, but as a stand-in that owns the pages. Whatever stock code does
to that (beam search, `crop`, a copy) gives a plain tensor, which moves into new pages at the next step.
"""

from typing import Any

import numpy as np
import torch

from attnmux.batch import Integers
from attnmux.hf.cache.pages import Pages
from attnmux.hf.lazy import Deferred, concrete


class Entries(Deferred):
    """Stands in for [rows, entries, dim]."""

    _held: torch.Tensor | Pages

    @classmethod
    def of(cls, tensor: torch.Tensor) -> torch.Tensor:
        if tensor.requires_grad or type(tensor) is not torch.Tensor or tensor.dim() != 3:
            return tensor
        entries = cls._shell(tensor.shape, tensor.dtype, tensor.device)
        entries._held = tensor
        return entries

    def pages_for(self, attn: Any) -> Pages:
        if not isinstance(self._held, Pages) or not self._held.suit(attn):
            self._held = paged(self._compute(), attn)
        return self._held

    def _compute(self) -> torch.Tensor:
        return self._held.gathered()[0][:, 0] if isinstance(self._held, Pages) else self._held

    def peek(self) -> torch.Tensor:
        return self._compute() if self.untouched else self.concrete()

    def can_take(self, new: torch.Tensor) -> bool:
        if not isinstance(self._held, Pages) or not self.untouched or new.dim() != 3:
            return False
        head = new[:, None]
        return self._held.can_take(head, head)

    def written(self, new: torch.Tensor, starts: Integers, length: int) -> "Entries":
        assert isinstance(self._held, Pages)
        entries = self._shell((len(new), length, new.shape[2]), new.dtype, new.device)
        entries._held = self._held.written(new[:, None], starts, length)
        return entries

    def appended(self, new: torch.Tensor) -> "Entries":
        rows, length, _ = self.shape
        return self.written(new, np.full(rows, length), length + new.shape[1])


def paged(entries: torch.Tensor, attn: Any) -> Pages:
    return Pages.holding(attn, attn.new_cache(1), entries[:, None], None)


def _takes(held: object, new: torch.Tensor) -> bool:
    return isinstance(held, Entries) and held.can_take(new)


class CompressedStates:
    """For transformers 5.27's layer, where each row holds its real tokens' entries from the start."""

    compressed_states: dict[str, Any]

    @torch.compiler.disable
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
        held = self.compressed_states.pop(name, None)
        in_pages = attention_mask.dim() == 2 and _takes(held, states)
        if held is not None and not in_pages:
            self.compressed_states[name] = concrete(held)
        stock: Any = super()
        result: torch.Tensor = stock.update_compressed_states(
            states, attention_mask, query_length, group_size, name, *args, **kwargs
        )
        if in_pages:  # The mask counts each row's real tokens, starting from a zero.
            earlier = attention_mask[:, -query_length - 1].numpy(force=True)
            length = max(held.shape[1], -(-(attention_mask.shape[1] - 1) // group_size))
            result = held.written(states, earlier // group_size, length)
        self.compressed_states[name] = result = Entries.of(result)
        return result


class IndexerKeys:
    """For transformers 5.19's layer of DeepSeek V3.2."""

    indexer_keys: Any

    @torch.compiler.disable
    def update_indexer(self, new: torch.Tensor) -> Any:
        stock: Any = super()
        if _takes(self.indexer_keys, new):
            self.indexer_keys = self.indexer_keys.appended(new)
        else:
            self.indexer_keys = concrete(self.indexer_keys)
            self.indexer_keys = Entries.of(stock.update_indexer(new))
        return self.indexer_keys


class CompressorStates:
    """For transformers 5.19's layers of DeepSeek V4."""

    compressed_kv: dict[str, Any]

    @torch.compiler.disable
    def update_compressor_states(self, name: str, new: torch.Tensor) -> Any:
        held = self.compressed_kv[name]
        in_pages = _takes(held, new)
        self.compressed_kv[name] = None if in_pages else concrete(held)
        stock: Any = super()
        result = stock.update_compressor_states(name, new)
        self.compressed_kv[name] = held.appended(new) if in_pages else Entries.of(result)
        return self.compressed_kv[name]


HOLDERS = {
    "update_compressed_states": CompressedStates,
    "update_indexer": IndexerKeys,
    "update_compressor_states": CompressorStates,
}
