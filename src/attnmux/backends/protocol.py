"""What a backend implements, and what it is given. The built-in backends use nothing else.

A backend gets a plan (attnmux.plan) once for each batch, and then a call for each layer. A call holds that
layer's tensors, which have been checked and may have any strides unless a field says otherwise. The new
tokens are already in the cache. In the shapes below, `tokens` is the number of rows in `q`.
"""

import abc
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, TypeAlias, TypeVar

import torch

from attnmux.cache.latent import LatentCache, store_rows_with_torch
from attnmux.cache.latent import store_rows_skipping as store_rows_skipping
from attnmux.cache.paged import PagedCache, store_with_torch
from attnmux.cache.paged import store_skipping as store_skipping
from attnmux.plan.device import Recipe
from attnmux.plan.metadata import AnyMetadata
from attnmux.specs import Spec

SpecT = TypeVar("SpecT", bound=Spec)
FusedCall: TypeAlias = Callable[[Any, Any, Any, PagedCache, Any], torch.Tensor | None]
FusedRead: TypeAlias = Callable[..., torch.Tensor | None]


@dataclass(slots=True)
class DenseCall:
    """One layer's tensors in the dense, neo or vision family. Its plan is a `Plan`.

    Attributes:
        q: [tokens, heads, head_dim].
        k: The cache's pages as they are stored, or without a cache all keys as [keys, kv_heads, head_dim].
        v: The values, likewise.
        cache: The cache, which has the layout, formats, scales and offsets of those pages, or None.
        out: [tokens, heads, value_dim], to be filled.
        lse: Contiguous float32 [tokens, heads], to be filled unless it is None. It is the natural log of
            the softmax's denominator, sinks included.
        sinks: Contiguous float32 [heads] if the spec has sinks, and otherwise None.
        alibi_slopes: Contiguous float32 [heads] if the spec has ALiBi, and otherwise None.
        bias: [sequences, heads, queries, keys] if the spec has a bias, and otherwise None. It is float32, the
            spec's dtype or bool, and an axis that the caller broadcast has a stride of 0. The plan's
            `batch_indices` number its sequences. Its last two sizes cover every sequence of the plan.
    """

    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor
    cache: PagedCache | None
    out: torch.Tensor
    lse: torch.Tensor | None
    sinks: torch.Tensor | None = None
    alibi_slopes: torch.Tensor | None = None
    bias: torch.Tensor | None = None

    def gather(self, locations: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Copy some keys and values, whatever their layout and format.

        Args:
            locations: int64 locations of any shape, from `Plan.locations`.

        Returns:
            The keys and the values, each as [*locations.shape, kv_heads, dim]. From a quantised cache they
            come dequantised, as float32.
        """
        locations = locations.to(self.k.device)
        if self.cache is None:
            return self.k[locations], self.v[locations]
        return self.cache._gather(locations)


@dataclass(slots=True)
class Rows:
    """Keys that all heads share, with one row for each token or compressed entry.

    Attributes:
        data: The cache's pages as they are stored, or without a cache all rows as [keys, width].
        cache: The cache, which has the format and scale of those pages, or None.
    """

    data: torch.Tensor
    cache: LatentCache | None

    def gather(self, locations: torch.Tensor) -> torch.Tensor:
        """Copy some rows, whatever their format.

        Args:
            locations: int64 locations of any shape, from `Plan.locations`.

        Returns:
            [*locations.shape, width]. From a quantised cache the rows come dequantised, as float32.
        """
        locations = locations.to(self.data.device)
        return self.data[locations] if self.cache is None else self.cache._gather(locations)

    def as_one_head(self, value_dim: int) -> tuple[torch.Tensor, torch.Tensor, PagedCache | None]:
        """View MLA's rows as the single KV head of dense attention, without a copy.

        Args:
            value_dim: How many of a row's first channels are its value.

        Returns:
            The `k`, `v` and `cache` of a `DenseCall`.
        """
        cache = None if self.cache is None else self.cache._as_paged(value_dim)
        k = self.data[:, None] if cache is None else cache.k
        return k, k[..., :value_dim], cache


@dataclass(slots=True)
class MLACall:
    """One layer's tensors in the MLA family. Its plan is a `Plan`.

    Attributes:
        q: [tokens, heads, nope_dim + rope_dim].
        kv: The rows, each of latent_dim + rope_dim channels.
        up_proj: [heads * (nope_dim + value_dim), latent_dim].
        out: [tokens, heads, value_dim], to be filled.
        lse: Contiguous float32 [tokens, heads], to be filled unless it is None.
    """

    q: torch.Tensor
    kv: Rows
    up_proj: torch.Tensor
    out: torch.Tensor
    lse: torch.Tensor | None


@dataclass(slots=True)
class SparseCall:
    """One layer's tensors in sparse attention. Its plan is a `SparsePlan`.

    Attributes:
        q: [tokens, heads, head_dim].
        ranged: The rows that the plan's `ranged` locates.
        listed: The rows that the plan's `listed` locates.
        indices: Contiguous int32 [tokens, at most topk], or None. Each is -1 or lies in the query's range in
            the listed plan. A backend that declares "on_device" gets them unchecked, and must skip all
            others.
        out: [tokens, heads, value_dim], to be filled.
        lse: Contiguous float32 [tokens, heads], to be filled unless it is None.
        sinks: Contiguous float32 [heads] if the spec has sinks, and otherwise None.
    """

    q: torch.Tensor
    ranged: Rows
    listed: Rows
    indices: torch.Tensor | None
    out: torch.Tensor
    lse: torch.Tensor | None
    sinks: torch.Tensor | None = None


@dataclass(slots=True)
class IndexerCall:
    """One layer's tensors in the indexer. Its plan is a `Plan`, which counts entries if the spec has a ratio.

    Attributes:
        q: [tokens, heads, head_dim].
        k: The keys, each of head_dim channels.
        weights: Contiguous float32 [tokens, heads].
        out: Contiguous int32 [tokens, topk], to be filled in ascending order and padded with -1.
    """

    q: torch.Tensor
    k: Rows
    weights: torch.Tensor
    out: torch.Tensor


@dataclass(slots=True)
class LinearCall:
    """One layer's tensors in linear attention, by the spec's `rule`. Its plan is a `StatePlan`.

    Attributes:
        q: [tokens, key_heads, key_dim].
        k: The keys, in the shape of `q`.
        v: [tokens, value_heads, value_dim].
        g: Contiguous float32 [tokens, value_heads], the log of the decay, from 0 down to -inf. If the spec's
            `gate` is "channel", it is [tokens, value_heads, key_dim], with one for each row of the state.
        beta: Contiguous float32 [tokens, value_heads]. In the additive rule it has no bound.
        state: float32 [slots, value_heads, key_dim, value_dim], to be updated at the plan's targets.
        out: [tokens, value_heads, value_dim], to be filled.
    """

    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor
    g: torch.Tensor
    beta: torch.Tensor
    state: torch.Tensor
    out: torch.Tensor


@dataclass(slots=True)
class ConvCall:
    """One layer's tensors in the convolution, with the spec's `activation`. Its plan is a `StatePlan`.

    Attributes:
        x: [tokens, channels].
        weight: [channels, width].
        bias: [channels], or None.
        state: [slots, channels, width - 1], oldest input first, to be updated at the plan's targets.
        out: [tokens, channels], to be filled.
    """

    x: torch.Tensor
    weight: torch.Tensor
    bias: torch.Tensor | None
    state: torch.Tensor
    out: torch.Tensor


Call: TypeAlias = DenseCall | MLACall | SparseCall | IndexerCall | LinearCall | ConvCall


class Backend(abc.ABC, Generic[SpecT]):
    """The base class of a backend. Only `attend` has to be written; `register` makes the class known.

    One is made for each `build`. An exception from importing or making it is a reason to reject it.

    Args:
        spec: What it is to compute, within the `Limits` that it was registered with. Kept as `self.spec`.
        device: The device of the calls' tensors. Kept as `self.device`.

    Attributes:
        detail: Text that the selection shows beside the backend's name, such as an instruction set.
    """

    detail = ""
    _fused_checks_all = False  # Whether its fused call needs none of the checks in attention/fused.py.

    def __init__(self, spec: SpecT, device: torch.device) -> None:
        self.spec, self.device = spec, device

    def _variants(self) -> list[str]:
        """The names of its builds for this spec that are worth timing, with the default first."""
        return []

    def _use_variants(self, prefill: str, decode: str) -> None:
        """Use these of its variants. Selection calls this before any batch is prepared."""

    def prepare(self, plan: Any) -> Any:
        """Work out what all layers of a step can share. It is called once for each batch.

        Args:
            plan: The `Plan`, `SparsePlan` or `StatePlan` of the sequences that this backend serves.

        Returns:
            Anything, which `attend` then gets for each layer. The default is the plan itself.
        """
        return plan

    def refresh(self, prepared: Any, plan: Any) -> None:
        """Update in place what `prepare` derived from an on-device plan, whose tensors have changed.

        Neither method may fetch such a plan's values, since a graph replays `attend` as it was captured.

        Args:
            prepared: What `prepare` returned.
            plan: The plan that `prepare` was given.
        """

    def _planning_kernel(self, recipe: Recipe, metadata: AnyMetadata) -> Callable[[], None] | None:
        """A function that overwrites an on-device plan as the recipe says, or None to leave that to torch."""
        return None

    @abc.abstractmethod
    def attend(self, prepared: Any, call: Any) -> None:
        """Fill the rows of the plan's sequences in `call.out`, and in `call.lse` if there is one.

        Args:
            prepared: What `prepare` returned.
            call: One layer's tensors: a `DenseCall`, or its counterpart for the spec's family.
        """

    def write(self, cache: PagedCache, k: torch.Tensor, v: torch.Tensor, locations: torch.Tensor) -> None:
        """Store new tokens, before `attend`. The decode backend does so for the whole batch.

        A backend that declares "on_device" and overrides this gets unchecked locations, and must skip those
        outside the cache. `store_skipping`, of this module, does that with torch.

        Args:
            cache: The cache to write to, which has the formats, scales and offsets.
            k: [tokens, kv_heads, head_dim], not yet quantised.
            v: [tokens, kv_heads, value_dim].
            locations: int64 [tokens] on the device, each `page * page_size + offset`. They lie inside the
                cache and are all different.
        """
        store_with_torch(cache, k, v, locations)

    def write_rows(self, cache: LatentCache, kv: torch.Tensor, locations: torch.Tensor) -> None:
        """Store new rows in a latent cache, by the rules of `write`. Its helper is `store_rows_skipping`.

        Args:
            cache: The cache to write to.
            kv: [tokens, width], not yet quantised.
            locations: int64 [tokens] on the device.
        """
        store_rows_with_torch(cache, kv, locations)

    def prepare_fused(
        self, prepared: Any, call: DenseCall, locations: torch.Tensor | None, last_page: int
    ) -> FusedCall | None:
        """Offer one function that checks, writes and attends for the later layers of a step.

        This is optional, and saves the Python that takes most of a small call's time. It is asked after a
        batch's first dense or neo call with a cache, if this backend served and wrote all of it, the batch is
        on the host, and the call had no sinks, slopes, bias or LSE.

        Args:
            prepared: What `prepare` returned for the batch.
            call: The call that has just been served.
            locations: Where the new tokens are stored, or None if these calls only read.
            last_page: The highest page that the batch uses.

        Returns:
            None, or a function of `(q, k, v, cache, out)` that returns the result, in `out` unless that is
            None. The cache has the layout, sizes, type and device of `call.cache`, but its own scales and
            number of pages. The other tensors hold their values in memory, need no gradients and lie apart
            from the cache. Nothing else has been checked. If anything is unusual, such as another shape or
            dtype, too few pages or tensors that overlap, the function must write nothing and return
            None. The call then takes the ordinary way, which serves or refuses it.
        """
        return None

    def _prepare_fused_read(
        self,
        lo: Any,
        hi: Any,
        kv_len: int,
        page_table: Any,
        page_size: int,
        layout: str,
        share_prefixes: bool = False,
    ) -> FusedRead | None:
        """A fused call that only reads, planned straight from numpy arrays. It is not for plugins.

        The sequences all have `kv_len` keys and the same number of queries, and query t sees the keys
        [lo.flat[t], hi.flat[t]). The call takes as its cache any object with pages in `k` and `v`. If the
        spec has a bias, the call must get that as a sixth argument, in any shape that a caller may pass.
        """
        return None
