"""The calls of context parallel attention, which are those of one process."""

from typing import Literal, TypedDict, Unpack, overload

import torch

from attnmux.attention import DenseAttention, MLAAttention
from attnmux.attention.base import Result
from attnmux.batch import Batch
from attnmux.cache import LatentCache, PagedCache
from attnmux.cache.codec import Scale
from attnmux.compile_op import graph_break
from attnmux.distributed.context import Spread
from attnmux.specs import DenseSpec, MLASpec

Pair = tuple[torch.Tensor, torch.Tensor]


class _Options(TypedDict, total=False):
    sinks: torch.Tensor | None
    alibi_slopes: torch.Tensor | None
    out: torch.Tensor | None


class SpreadDense(Spread[DenseSpec, DenseAttention]):
    def new_cache(
        self,
        pages: int,
        *,
        k_scale: Scale = None,
        v_scale: Scale = None,
        k_sample: torch.Tensor | None = None,
    ) -> PagedCache:
        """This rank's share of that many pages."""
        return self._local.new_cache(pages, k_scale=k_scale, v_scale=v_scale, k_sample=k_sample)

    @overload
    def __call__(
        self,
        q: torch.Tensor,
        k: torch.Tensor | None,
        v: torch.Tensor | None,
        batch: Batch,
        cache: PagedCache,
        *,
        return_lse: Literal[False] = False,
        **options: Unpack[_Options],
    ) -> torch.Tensor: ...

    @overload
    def __call__(
        self,
        q: torch.Tensor,
        k: torch.Tensor | None,
        v: torch.Tensor | None,
        batch: Batch,
        cache: PagedCache,
        *,
        return_lse: Literal[True],
        **options: Unpack[_Options],
    ) -> Pair: ...

    @graph_break
    def __call__(
        self,
        q: torch.Tensor,
        k: torch.Tensor | None,
        v: torch.Tensor | None,
        batch: Batch,
        cache: PagedCache,
        *,
        sinks: torch.Tensor | None = None,
        alibi_slopes: torch.Tensor | None = None,
        out: torch.Tensor | None = None,
        return_lse: bool = False,
    ) -> Result:
        """Store this rank's share of `k` and `v`, then attend to the keys of all ranks."""
        spec = self._spec

        def attend(q: torch.Tensor, batch: Batch) -> Pair:
            # Neighbours in a rank's cache are as many tokens apart as there are ranks.
            slopes = None if alibi_slopes is None else alibi_slopes.float() * self._peers.size
            return self._local(q, None, None, batch, cache, alibi_slopes=slopes, return_lse=True)

        new = {"k": (k, (spec.kv_heads, spec.head_dim)), "v": (v, (spec.kv_heads, spec.value_dim))}
        return self._attend(attend, q, new, batch, cache, out, return_lse, sinks, alibi_slopes)


class SpreadMLA(Spread[MLASpec, MLAAttention]):
    def new_cache(self, pages: int, *, k_scale: Scale = None, v_scale: Scale = None) -> LatentCache:
        """This rank's share of that many pages."""
        return self._local.new_cache(pages, k_scale=k_scale, v_scale=v_scale)

    @overload
    def __call__(
        self,
        q: torch.Tensor,
        kv: torch.Tensor | None,
        batch: Batch,
        cache: LatentCache,
        *,
        up_proj: torch.Tensor,
        out: torch.Tensor | None = None,
        return_lse: Literal[False] = False,
    ) -> torch.Tensor: ...

    @overload
    def __call__(
        self,
        q: torch.Tensor,
        kv: torch.Tensor | None,
        batch: Batch,
        cache: LatentCache,
        *,
        up_proj: torch.Tensor,
        out: torch.Tensor | None = None,
        return_lse: Literal[True],
    ) -> Pair: ...

    @graph_break
    def __call__(
        self,
        q: torch.Tensor,
        kv: torch.Tensor | None,
        batch: Batch,
        cache: LatentCache,
        *,
        up_proj: torch.Tensor,
        out: torch.Tensor | None = None,
        return_lse: bool = False,
    ) -> Result:
        """Store this rank's share of `kv`, then attend to the rows of all ranks."""

        def attend(q: torch.Tensor, batch: Batch) -> Pair:
            return self._local(q, None, batch, cache, up_proj=up_proj, return_lse=True)

        new = {"kv": (kv, (self._spec.latent_dim + self._spec.rope_dim,))}
        return self._attend(attend, q, new, batch, cache, out, return_lse)
