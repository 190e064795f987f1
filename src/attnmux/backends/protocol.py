"""What a backend implements. The built-in ones use nothing else."""

import abc
from dataclasses import dataclass
from typing import Any

import torch

from attnmux.cache.paged import PagedCache, store_with_torch
from attnmux.plan import Plan
from attnmux.specs import DenseSpec


@dataclass(slots=True)
class DenseCall:
    """One layer's tensors, checked, with any strides. New tokens are already in the cache."""

    q: torch.Tensor
    k: torch.Tensor
    """The cache's pages; without a cache, all keys as [keys, kv_heads, head_dim]."""
    v: torch.Tensor
    cache: PagedCache | None
    out: torch.Tensor
    lse: torch.Tensor | None
    """To be filled where given: contiguous float32 [tokens, heads], natural log, sinks included."""
    sinks: torch.Tensor | None
    """Contiguous float32 [heads], as are the slopes."""
    alibi_slopes: torch.Tensor | None

    def gather(self, locations: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Copies of the keys and values at `Plan.locations`, as [*locations.shape, kv_heads, dim]."""
        locations = locations.to(self.k.device)
        if self.cache is None:
            return self.k[locations], self.v[locations]
        return self.cache._gather(locations)


class Backend(abc.ABC):
    """Made once per `build`. An exception from importing or making it is a reason to reject it."""

    detail = ""
    """Shown beside the backend's name in the selection."""

    def __init__(self, spec: DenseSpec, device: torch.device) -> None:
        self.spec, self.device = spec, device

    def prepare(self, plan: Plan) -> Any:
        """Called once per batch. `attend` gets the result, for every layer."""
        return plan

    @abc.abstractmethod
    def attend(self, prepared: Any, call: DenseCall) -> None:
        """Fill the rows of `call.out` and `call.lse` that belong to the plan's sequences."""

    def write(self, cache: PagedCache, k: torch.Tensor, v: torch.Tensor, locations: torch.Tensor) -> None:
        """Store tokens at int64 locations, which are on the device, inside the cache and all different."""
        store_with_torch(cache, k, v, locations)
