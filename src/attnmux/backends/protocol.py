"""What a backend implements. The built-in ones use nothing else.

A call holds one layer's tensors, checked, with any strides. New tokens are already in the cache.
"""

import abc
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import torch

from attnmux.cache.latent import LatentCache, store_rows_with_torch
from attnmux.cache.latent import write_rows_skipping as write_rows_skipping
from attnmux.cache.paged import PagedCache, store_with_torch
from attnmux.cache.paged import write_skipping as write_skipping
from attnmux.specs import Spec

SpecT = TypeVar("SpecT", bound=Spec)


@dataclass(slots=True)
class DenseCall:
    """Of the dense, neo and vision families, with a Plan."""

    q: torch.Tensor
    k: torch.Tensor
    """The cache's pages, as stored; without a cache, all keys as [keys, kv_heads, head_dim]."""
    v: torch.Tensor
    cache: PagedCache | None
    out: torch.Tensor
    lse: torch.Tensor | None
    """To be filled where given: contiguous float32 [tokens, heads], natural log, sinks included."""
    sinks: torch.Tensor | None
    """Contiguous float32 [heads], as are the slopes."""
    alibi_slopes: torch.Tensor | None

    def gather(self, locations: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Copies of the keys and values at `Plan.locations`, as [*locations.shape, kv_heads, dim].

        From a quantised cache they come as float32.
        """
        locations = locations.to(self.k.device)
        if self.cache is None:
            return self.k[locations], self.v[locations]
        return self.cache._gather(locations)


@dataclass(slots=True)
class Rows:
    """Keys that all heads share."""

    data: torch.Tensor
    """The cache's pages, as stored; without a cache, [keys, width]."""
    cache: LatentCache | None

    def gather(self, locations: torch.Tensor) -> torch.Tensor:
        """A copy of the rows at `Plan.locations`. From a quantised cache they come as float32."""
        locations = locations.to(self.data.device)
        return self.data[locations] if self.cache is None else self.cache._gather(locations)


@dataclass(slots=True)
class MLACall:
    """With a Plan."""

    q: torch.Tensor
    kv: Rows
    up_proj: torch.Tensor
    out: torch.Tensor
    lse: torch.Tensor | None


@dataclass(slots=True)
class SparseCall:
    """With a SparsePlan, whose two plans locate `ranged` and `listed`."""

    q: torch.Tensor
    ranged: Rows
    listed: Rows
    indices: torch.Tensor | None
    """Contiguous int32 [tokens, at most topk]: -1, or inside the query's range in the listed plan.

    A backend that declares "on_device" gets them unchecked, and must skip any outside that range.
    """
    out: torch.Tensor
    lse: torch.Tensor | None
    sinks: torch.Tensor | None


@dataclass(slots=True)
class IndexerCall:
    """With a Plan, whose keys are entries where the spec has a ratio."""

    q: torch.Tensor
    k: Rows
    weights: torch.Tensor
    """Contiguous float32 [tokens, heads]."""
    out: torch.Tensor
    """Contiguous too."""


@dataclass(slots=True)
class LinearCall:
    """With a StatePlan. The gates are contiguous float32."""

    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor
    g: torch.Tensor
    beta: torch.Tensor
    state: torch.Tensor
    out: torch.Tensor


@dataclass(slots=True)
class ConvCall:
    """With a StatePlan."""

    x: torch.Tensor
    weight: torch.Tensor
    bias: torch.Tensor | None
    state: torch.Tensor
    out: torch.Tensor


class Backend(abc.ABC, Generic[SpecT]):
    """Made once per `build`. An exception from importing or making it is a reason to reject it."""

    detail = ""
    """Shown beside the backend's name in the selection."""

    def __init__(self, spec: SpecT, device: torch.device) -> None:
        self.spec, self.device = spec, device

    def prepare(self, plan: Any) -> Any:
        """Called once per batch. `attend` gets the result, for every layer."""
        return plan

    def refresh(self, prepared: Any, plan: Any) -> None:
        """The tensors of an on-device plan have changed: update in place what `prepare` derived from them.

        Neither method may fetch such a plan's values, since a graph replays `attend` as it was captured.
        """

    @abc.abstractmethod
    def attend(self, prepared: Any, call: Any) -> None:
        """Fill the rows of `call.out` and `call.lse` that belong to the plan's sequences."""

    def write(self, cache: PagedCache, k: torch.Tensor, v: torch.Tensor, locations: torch.Tensor) -> None:
        """Store tokens at int64 locations, which are on the device, inside the cache and all different.

        A backend that declares "on_device" and overrides this must skip locations outside the cache.
        """
        store_with_torch(cache, k, v, locations)

    def write_rows(self, cache: LatentCache, kv: torch.Tensor, locations: torch.Tensor) -> None:
        """The same for a latent cache."""
        store_rows_with_torch(cache, kv, locations)
