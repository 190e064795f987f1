"""One step of continuous batching: its batches, and lazy tensors for its masks and its cached keys.

transformers has an allocator for each kind of layer, such as full or sliding attention. It packs the tokens
of all requests into one row.
"""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from attnmux.batch import Batch
from attnmux.cache import LatentCache, PagedCache
from attnmux.errors import SelectionError
from attnmux.hf.cache.prefixes import MIN_SHARED_TOKENS
from attnmux.hf.compat import internal
from attnmux.hf.lazy import KVSource, LazyKV, LazyTensor, materialise
from attnmux.hf.state import ModelState, Unsupported
from attnmux.specs.base import DTYPES

Pools = dict[int, PagedCache | LatentCache]


def wrap_pools(cache: Any, model: ModelState) -> Pools:
    """Views of the manager's pages as attnmux's caches, by layer. Layers that we cannot read are left out.

    A block of an allocator holds one page for each of its layers.
    """
    pools: Pools = {}
    dense_kinds = internal("FullAttentionCacheAllocator"), internal("SlidingAttentionCacheAllocator")
    for allocator in cache.cache_allocators.values():
        stored, layers, page_size = allocator.cache_tensor, allocator.layer_indices, allocator.tokens_per_page
        try:
            if str(stored.dtype).removeprefix("torch.") not in DTYPES:
                continue
            if type(allocator) in dense_kinds:
                pages = stored.view(-1, len(layers), 2, page_size, *stored.shape[2:]).unbind(1)
                pools |= {layer: PagedCache(x[:, 0], x[:, 1], "NHD") for layer, x in zip(layers, pages)}
            elif type(allocator) is internal("MLACacheAllocator"):
                pages = stored.view(-1, len(layers), page_size, stored.shape[1]).unbind(1)
                pools |= {layer: LatentCache(x) for layer, x in zip(layers, pages)}
        except Unsupported as reason:
            model.report_fallback(
                f"attnmux cannot read the manager's pages: {reason}", "The keys are gathered"
            )
    return pools


class LayerGroup:
    """A step as the layers of one allocator see it. A sliding layer's pages are a ring of `window` places.

    Attributes:
        requests: Each request's id, number of earlier tokens and number of new tokens.
        wraps: Whether some request has gone round its ring.
        in_place: Whether the new tokens can be stored before attention reads the pages. In a full ring, one
            new token takes the place of a key that has just left its window. More would overwrite keys that
            this step still needs.
    """

    def __init__(self, allocator: Any, requests: list[tuple[str, int, int]]) -> None:
        self.allocator, self.requests = allocator, requests
        self.window: int | None = getattr(allocator, "sliding_window", None)
        self.query_lens = [new for _, _, new in requests]
        self.key_lens = [allocator.get_seqlen_k(past, new) for _, past, new in requests]
        wrapped = [new for _, past, new in requests if self.window and past + new > self.window]
        self.wraps, self.in_place = bool(wrapped), max(wrapped, default=1) == 1

    @functools.cached_property
    def paged_batch(self) -> Batch:
        """A single query sees all of a full ring, so the order of the keys in it does not matter."""
        table = [self.allocator.block_table[request_id] for request_id, _, _ in self.requests]
        return Batch(self.query_lens, self.key_lens, table)

    @functools.cached_property
    def shares_pages(self) -> bool:
        """As `PageTable.shares_pages`. The manager lets requests with one prefix hold the same pages."""
        column, tables = (MIN_SHARED_TOKENS - 1) // self.allocator.tokens_per_page, self.allocator.block_table
        long_enough = [name for name, past, _ in self.requests if past >= MIN_SHARED_TOKENS]
        pages = [] if self.window else [tables[name][column] for name in long_enough]
        return len(set(pages)) < len(pages)

    @functools.cached_property
    def packed_batch(self) -> Batch:
        return Batch(self.query_lens, self.key_lens)

    @functools.cached_property
    def ring_locations(self) -> list[int]:
        """Where the new tokens go in a layer's pool. A ring wraps, so the batch cannot say that."""
        indices = self._indices(self.allocator.get_write_indices)
        blocks = (divmod(index, self.allocator.block_physical_stride) for index in indices)
        return [block * self.allocator.tokens_per_page + offset for block, offset in blocks]

    @functools.cached_property
    def read_and_write_indices(self) -> list[torch.Tensor]:
        """What the allocator's own `update` needs to store and gather the keys."""
        methods = self.allocator.get_read_indices, self.allocator.get_write_indices
        return [torch.tensor(self._indices(x), device=self.allocator.cache_tensor.device) for x in methods]

    def _indices(self, method: Any) -> list[int]:
        return [index for request in self.requests for index in method(*request)]


@dataclass(eq=False)
class StepUpdate(KVSource):
    """One layer's new keys and values as [tokens, heads, dim]. They are stored when they are first used."""

    group: LayerGroup
    layer: int
    pool: PagedCache | LatentCache | None
    k: torch.Tensor
    v: torch.Tensor

    def compute(self) -> Sequence[torch.Tensor]:
        """Store and gather as transformers does. It does no harm if attnmux has already stored them."""
        gathered = self.group.allocator.update(self.k, self.v, self.layer, *self.group.read_and_write_indices)
        return [x.transpose(0, 1)[None] for x in gathered]


class StepMask(LazyTensor):
    """To other code this is the float mask over all requests' tokens that transformers would have built."""

    group: LayerGroup

    def _compute(self) -> torch.Tensor:
        mask = torch.full(self.shape, torch.finfo(self.dtype).min, dtype=self.dtype, device=self.device)
        starts = ([0, *itertools.accumulate(lens)] for lens in (self.group.query_lens, self.group.key_lens))
        internal("build_attention_mask")(mask, *starts, self.group.window or 1)
        return mask

    @property
    def is_unchanged(self) -> bool:
        """A compiled model makes the mask real without changing it, so then the values have to tell."""
        return self.untouched or (self.in_graph and torch.equal(materialise(self), self._compute()))


class Step:
    """What the model gets as its cache for one step."""

    def __init__(self, cache: Any, pools: Pools, scheduled: list[Any]) -> None:
        self._cache, self._pools = cache, pools
        self._updated: set[int] = set()
        self._requests = [
            (item.state.request_id, item.state.position_offset - item.query_length, item.query_length)
            for item in scheduled
            if item.query_length
        ]
        self._groups = {kind: LayerGroup(x, self._requests) for kind, x in cache.cache_allocators.items()}

    def masks(self) -> StepMask | dict[str, StepMask]:
        """The step's mask, or a mask for each kind of layer if the model has several kinds."""
        masks = {}
        for kind, group in self._groups.items():
            shape = (1, 1, sum(group.query_lens), sum(group.key_lens))
            masks[kind] = StepMask.create(
                shape, self._cache.dtype, self._cache.cache_tensor.device, group=group
            )
        return masks if len(masks) > 1 else masks.popitem()[1]

    @torch.compiler.disable
    def update(
        self, key_states: torch.Tensor, value_states: torch.Tensor, layer_idx: int, kwargs: Any = None
    ) -> tuple[LazyKV, LazyKV]:
        if layer_idx in self._updated:
            raise SelectionError(
                f"continuous batching cannot run this model: layer {layer_idx} updates its cache twice a step"
            )
        self._updated.add(layer_idx)
        group = self._groups[self._cache.layer_to_allocator[layer_idx].layer_type]
        k, v = (materialise(states)[0].transpose(0, 1) for states in (key_states, value_states))
        update, count = StepUpdate(group, layer_idx, self._pools.get(layer_idx), k, v), sum(group.key_lens)
        rows, heads, _, dim = key_states.shape
        return update.lazy_pair(
            (rows, heads, count, dim), value_states.shape[3], (k.dtype, v.dtype), k.device
        )

    def check_used(self) -> None:
        """Raise if no layer has used the cache, because each step would then see only its own tokens."""
        if self._requests and not self._updated:
            raise SelectionError("continuous batching cannot run this model: its layers ignore the cache")
