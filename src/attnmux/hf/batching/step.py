"""One step of continuous batching: its batches, and stand-ins for its masks and cached keys.

A stand-in that reaches attnmux untouched is served from the manager's pages. Any other use of one gives
the dense mask or the gathered keys that transformers would have made.
"""

import copy
import functools
from typing import Any, NamedTuple

import torch
from transformers.generation.continuous_batching.utils import build_attention_mask

from attnmux.batch import Batch
from attnmux.cache import LatentCache, PagedCache
from attnmux.errors import SelectionError
from attnmux.hf.lazy import Deferred, concrete
from attnmux.hf.state import Routing
from attnmux.specs.base import DTYPES


class Pools:
    """The manager's cache, as a cache of ours for each layer. Nothing is copied."""

    def __init__(self, cache: Any, routing: Routing) -> None:
        self.cache = cache
        self.of_layer = {
            layer: _wrapped(allocator, place)
            for allocator in cache.cache_allocators.values()
            for place, layer in enumerate(allocator.layer_indices)
        }
        page_size = next(iter(cache.cache_allocators.values())).tokens_per_page
        # The pages are transformers', whatever `enable` was told. The copy shares what has been warned of.
        self.routing = copy.copy(routing)
        self.routing._options = routing._options._replace(layout="NHD", page_size=page_size)
        self.routing._attentions = {}


def _wrapped(allocator: Any, place: int) -> PagedCache | LatentCache | None:
    """A block holds a page for each layer of its allocator. None for what attnmux cannot read."""
    stored, kind = allocator.cache_tensor, type(allocator).__name__
    blocks = (-1, len(allocator.layer_indices))
    if str(stored.dtype).removeprefix("torch.") not in DTYPES:
        return None
    if kind in ("FullAttentionCacheAllocator", "SlidingAttentionCacheAllocator"):
        k, v = stored.view(*blocks, 2, allocator.tokens_per_page, *stored.shape[2:])[:, place].unbind(1)
        return PagedCache(k, v, "NHD")
    if kind == "MLACacheAllocator":
        return LatentCache(stored.view(*blocks, allocator.tokens_per_page, stored.shape[1])[:, place])
    return None


class _Request(NamedTuple):
    name: str
    past: int
    new: int


class Group:
    """A step as the layers of one allocator see it. A sliding layer's pages are a ring of `window` slots."""

    def __init__(self, allocator: Any, requests: list[_Request]) -> None:
        self.allocator, self._requests = allocator, requests
        self.window: int | None = getattr(allocator, "sliding_window", None)
        self.query_lens = [request.new for request in requests]
        self.key_lens = [allocator.get_seqlen_k(request.past, request.new) for request in requests]
        wrapped = [new for _, past, new in requests if self.window and past + new > self.window]
        self.wraps = bool(wrapped)
        # One new token takes the slot of a key that has just left its window. More would take slots in use.
        self.in_place = max(wrapped, default=1) == 1

    @functools.cached_property
    def paged(self) -> Batch:
        """A single query sees all of a full ring, so the order of the slots does not matter."""
        table = [self.allocator.block_table[request.name] for request in self._requests]
        return Batch(self.query_lens, self.key_lens, table)

    @functools.cached_property
    def packed(self) -> Batch:
        return Batch(self.query_lens, self.key_lens)

    @functools.cached_property
    def ring_locations(self) -> list[int]:
        indices = self._indices(self.allocator.get_write_indices)
        blocks = (divmod(index, self.allocator.block_physical_stride) for index in indices)
        return [block * self.allocator.tokens_per_page + offset for block, offset in blocks]

    @functools.cached_property
    def read_and_write_indices(self) -> list[torch.Tensor]:
        return [
            torch.tensor(self._indices(method), device=self.allocator.cache_tensor.device)
            for method in (self.allocator.get_read_indices, self.allocator.get_write_indices)
        ]

    def _indices(self, method: Any) -> list[int]:
        return [index for request in self._requests for index in method(*request)]


class Update:
    """One layer's new keys and values as [tokens, heads, dim], which are stored when they are first used."""

    def __init__(self, group: Group, layer: int, k: torch.Tensor, v: torch.Tensor) -> None:
        self.group, self.layer, self.k, self.v = group, layer, k, v

    @functools.cached_property
    def gathered(self) -> tuple[torch.Tensor, torch.Tensor]:
        """The same whether or not attnmux has stored the new tokens, in a step that it serves in place."""
        k, v = self.group.allocator.update(self.k, self.v, self.layer, *self.group.read_and_write_indices)
        return k, v


class Stored(Deferred):
    """Stands in for a layer's keys (0) or values (1), of all requests in a row."""

    update: Update
    which: int

    def _compute(self) -> torch.Tensor:
        return self.update.gathered[self.which].transpose(0, 1)[None]


class StepMask(Deferred):
    group: Group
    pools: Pools

    def _compute(self) -> torch.Tensor:
        mask = torch.full(self.shape, torch.finfo(self.dtype).min, dtype=self.dtype, device=self.device)
        query_starts, key_starts = (
            torch.tensor([0, *lens]).cumsum(0).tolist()
            for lens in (self.group.query_lens, self.group.key_lens)
        )
        build_attention_mask(mask, query_starts, key_starts, self.group.window or 1)
        return mask


class Step:
    """What the model gets as its cache."""

    def __init__(self, pools: Pools, scheduled: list[Any]) -> None:
        self._pools = pools
        self._updated: set[int] = set()
        requests = [
            _Request(item.state.request_id, item.state.position_offset - item.query_length, item.query_length)
            for item in scheduled
            if item.query_length
        ]
        self._has_tokens = bool(requests)
        allocators = pools.cache.cache_allocators
        self._groups = {kind: Group(allocator, requests) for kind, allocator in allocators.items()}

    def masks(self) -> StepMask | dict[str, StepMask]:
        masks, cache = {}, self._pools.cache
        for kind, group in self._groups.items():
            shape = (1, 1, sum(group.query_lens), sum(group.key_lens))
            mask = masks[kind] = StepMask._shell(shape, cache.dtype, cache.cache_tensor.device)
            mask.group, mask.pools = group, self._pools
        return masks if len(masks) > 1 else masks.popitem()[1]

    def check_used(self) -> None:
        """Without the cache, each step would see only its own tokens."""
        if self._has_tokens and not self._updated:
            raise SelectionError("continuous batching cannot run this model: its layers ignore the cache")

    def update(
        self, key_states: torch.Tensor, value_states: torch.Tensor, layer_idx: int, kwargs: Any = None
    ) -> tuple[Stored, Stored]:
        if layer_idx in self._updated:
            raise SelectionError(
                f"continuous batching cannot run this model: layer {layer_idx} updates its cache twice a step"
            )
        self._updated.add(layer_idx)
        group = self._groups[self._pools.cache.layer_to_allocator[layer_idx].layer_type]
        k, v = (concrete(states)[0].transpose(0, 1) for states in (key_states, value_states))
        update = Update(group, layer_idx, k, v)

        def lazy_states(which: int, new: torch.Tensor) -> Stored:
            stored = Stored._shell(
                (1, new.shape[1], sum(group.key_lens), new.shape[2]), new.dtype, new.device
            )
            stored.update, stored.which = update, which
            return stored

        return lazy_states(0, k), lazy_states(1, v)


def through_cache(
    module: Any, key: torch.Tensor, value: torch.Tensor, keywords: dict[str, Any]
) -> tuple[torch.Tensor, torch.Tensor]:
    """transformers 5.19 leaves it to the attention function to update the cache."""
    if isinstance(keywords.get("cache"), Step):
        return keywords.pop("cache").update(key, value, module.layer_idx)  # type: ignore[no-any-return]
    return key, value
