"""Layers of a cross-attention cache, in which the beams of one input share its keys and values.

Beam search reorders the cache's rows at every step, which copies all of the encoder's keys for each beam.
But from the first step on, an input's beams all descend from one row. The indices of the reordering say so,
and so no values are ever compared. A `CrossLayer` then holds that row once, behind lazy tensors of the full
shape, and later reorderings among the beams change nothing.
"""

import copy
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, cast

import torch

from attnmux.hf.cache.classes import with_mixins
from attnmux.hf.cache.rows import SelectsRows
from attnmux.hf.compat import internal
from attnmux.hf.lazy import KVSource, LazyKV, materialise
from attnmux.hf.weak import cache_by_class
from attnmux.transforms import active_transform


@dataclass(eq=False)
class RepeatedRows(KVSource):
    """Keys and values in which each row of `k` and `v` comes `repeats` times in a row."""

    k: torch.Tensor
    v: torch.Tensor
    repeats: int
    _copies: Sequence[torch.Tensor] | None = None

    def compute(self) -> Sequence[torch.Tensor]:
        # Whoever asks may change them in place, also after leaving inference mode.
        with torch.inference_mode(False), torch.no_grad():
            self._copies = self._copies or [x.repeat_interleave(self.repeats, 0) for x in (self.k, self.v)]
        return self._copies

    def peek(self) -> Sequence[torch.Tensor]:
        return self.compute()

    def pair(self) -> tuple[torch.Tensor, torch.Tensor]:
        """The keys and the values, which are lazy if there is anything to repeat."""
        if self.repeats == 1:
            return self.k, self.v
        rows, heads, tokens, dim = self.k.shape
        shape = rows * self.repeats, heads, tokens, dim
        return self.lazy_pair(shape, self.v.shape[3], (self.k.dtype, self.v.dtype), self.k.device)


class CrossLayer(SelectsRows):
    """The methods that `cross_class` puts in front of transformers' `DynamicLayer`.

    Other code may read, change or replace `keys` and `values`. They then count as unrelated rows again.
    """

    _original: ClassVar[Any]
    keys: Any
    values: Any

    @classmethod
    def convert(cls, layer: Any, readers: object = ()) -> "CrossLayer":
        """Make one of transformers' layers an instance of this class, and return it."""
        layer.__class__ = cls
        return cast("CrossLayer", layer)

    def _row_count(self) -> int:
        k, v = self.keys, self.values
        is_plain = not active_transform() and all(
            type(x) in (torch.Tensor, LazyKV) and x.dim() == 4 and not x.requires_grad for x in (k, v)
        )
        return (
            len(k) if is_plain and (k.shape[:3], k.dtype, k.device) == (v.shape[:3], v.dtype, v.device) else 0
        )

    def _select(self, rows: tuple[int, ...]) -> None:
        """Each run of rows that have one origin is stored once."""
        old = RepeatedRows.behind(self.keys, self.values)
        old = old or RepeatedRows(materialise(self.keys), materialise(self.values), 1)
        origins = [row // old.repeats for row in rows]
        repeats = math.gcd(*(len(list(run)) for _, run in itertools.groupby(origins)))
        kept, tensors = origins[::repeats], [old.k, old.v]
        if kept != list(range(len(old.k))) or old.repeats == 1:  # Other code may hold unrepeated tensors.
            tensors = [x.index_select(0, torch.tensor(kept, device=x.device)) for x in tensors]
        elif repeats == old.repeats:
            return
        elif repeats == 1:  # These are handed out, while older lazy tensors may still need the originals.
            tensors = [x.clone() for x in tensors]
        self.keys, self.values = RepeatedRows(tensors[0], tensors[1], repeats).pair()

    def __deepcopy__(self, memo: dict[int, Any]) -> "CrossLayer":
        """Nothing ever writes to the rows behind lazy tensors, so a copy shares them."""
        copied = memo[id(self)] = object.__new__(type(self))
        state = dict(vars(self))
        if (rows := RepeatedRows.behind(self.keys, self.values)) is not None:
            del state["keys"], state["values"]
            copied.keys, copied.values = RepeatedRows(rows.k, rows.v, rows.repeats).pair()
        copied.__dict__.update(copy.deepcopy(state, memo))
        return copied

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Pickles are of the original class, so what a user saves does not depend on attnmux."""
        return self._original, (), {name: materialise(x) for name, x in vars(self).items()}


@cache_by_class
def cross_class(original: Any) -> type[CrossLayer] | None:
    """The new class for a layer of a cross-attention cache, or None if that layer stays as it is."""
    if not original.__module__.startswith("transformers.") or original is not internal("DynamicLayer"):
        return None
    return with_mixins(original, f"Cross{original.__name__}", [CrossLayer], _original=original)  # type: ignore[no-any-return]
