"""Context parallel: each rank stores and attends to its own share of the keys, and the results are merged.

A "spread" attention is what `Ranks.spread` returns. It wraps a "local" one: an ordinary attention, whose
cache holds this rank's share of every page.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Generic, Literal, TypeVar, Unpack, overload

import torch

from attnmux.addresses import apart_from
from attnmux.attention import DenseAttention, MLAAttention
from attnmux.attention.base import Pair, Result, check_pages, in_out
from attnmux.attention.dense import DenseOptions
from attnmux.attention.modifiers import Modifiers, checked_modifiers
from attnmux.batch import Batch, DeviceBatch, PerBatch, check_batch
from attnmux.cache import LatentCache, PagedCache
from attnmux.cache.codec import Scale
from attnmux.compile_op import graph_break
from attnmux.distributed.consistency import BatchChecks, Settings, abridged, spec_settings
from attnmux.distributed.merging import merge_across_ranks
from attnmux.distributed.striping import RankPlan, Striping
from attnmux.distributed.transport import Transport
from attnmux.errors import InputError
from attnmux.plan import Mode
from attnmux.selection import Selection
from attnmux.specs import SCORE_MODIFIERS, DenseSpec, MLASpec, NeoSpec, Spec
from attnmux.transforms import refuse_recording

SpecT = TypeVar("SpecT", DenseSpec, MLASpec)
LocalT = TypeVar("LocalT", DenseAttention, MLAAttention)
_SERVED_MODIFIERS = ("sinks", "alibi_slopes")  # Each needs its own handling, so any other is refused.


def local_spec(spec: Spec) -> DenseSpec | MLASpec:
    """The local attention's spec. Windows and chunks reach it as key ranges, and sinks join in the merge."""
    if not isinstance(spec, DenseSpec | MLASpec):
        got = spec.family if isinstance(spec, Spec) else type(spec).__name__
        raise InputError(f"context parallel serves the dense, neo and mla families, not {got}")
    for name, field in SCORE_MODIFIERS.items():
        if getattr(spec, field, False) and name not in _SERVED_MODIFIERS:
            raise InputError(f"context parallel does not serve {field}")
    if isinstance(spec, MLASpec):
        return spec
    if spec.alibi and (isinstance(spec, NeoSpec) or not spec.causal):
        raise InputError("context parallel serves alibi only where no query sees a later key")
    return replace(spec, window=None, chunk=None, sinks=False)


class SpreadAttention(Generic[SpecT, LocalT]):
    """What the spread attentions of all families share."""

    def __init__(self, spec: SpecT, local: LocalT, transport: Transport, checks: BatchChecks) -> None:
        self._spec: SpecT = spec
        self._local: LocalT = local
        self._transport, self._striping = transport, Striping(spec, local, transport.rank, transport.size)
        self._checks = checks
        self._settings = spec_settings(spec) | {"the page size": self.page_size}
        self._plans: PerBatch[dict[Mode, tuple[RankPlan, Settings]]] = PerBatch()

    @property
    def spec(self) -> SpecT:
        """The spec that the ranks compute together."""
        return self._spec

    @property
    def selection(self) -> Selection:
        """Which backends serve this rank. Its page size is that of this rank's share of a page."""
        return self._local.selection

    @property
    def layout(self) -> str:
        """The layout that its cache must have: "NHD" or "HND"."""
        return self._local.layout

    @property
    def page_size(self) -> int:
        """The number of tokens in a page of the page table. Each rank holds an equal share of them."""
        return self._local.page_size * self._transport.size

    def _plan(self, batch: Batch, mode: Mode) -> tuple[RankPlan, Settings]:
        """This rank's plan, and the settings of a call with the batch. Only the first layer makes them."""
        plans = self._plans.setdefault(batch, {})
        if mode not in plans:
            lengths = {"query_lens": abridged(batch.query_lens), "kv_lens": abridged(batch.kv_lens)}
            # Spans count in every family, since the batch's later layers may be of another.
            spans = {"spans": abridged(batch._spans if any(batch._spans) else None)}
            settings = {**self._settings, **lengths, **spans, "writing": mode is Mode.WRITE}
            plans[mode] = self._striping.plan(batch, mode), settings
        return plans[mode]

    def _run(
        self,
        check_inputs: Callable[[int], Mode],
        attend: Callable[[torch.Tensor, Batch, dict[str, torch.Tensor]], Pair],
        q: torch.Tensor,
        new: Sequence[torch.Tensor | None],
        batch: Batch,
        cache: PagedCache | LatentCache,
        out: torch.Tensor | None,
        return_lse: bool,
        modifiers: Modifiers,
        **weights: torch.Tensor,
    ) -> Result:
        """Check the call on all ranks, store this rank's share of the `new` tokens, attend, and merge.

        A family gives two functions. `check_inputs` checks its tensors and its cache for so many query
        tokens. `attend` calls the local attention without new tokens, and returns its result and LSE. It gets
        the checked modifiers and the `weights` by name.
        """
        refuse_recording()  # The ranks' own messages could not be sent under it either.
        with self._checks.check(batch, self._local._device) as settings:
            check_batch(batch)
            if isinstance(batch, DeviceBatch):
                raise InputError("context parallel takes only a Batch(...), not one from Batch.on_device")
            if batch._key_ranges is not None or batch._parents is not None:
                raise InputError("context parallel serves neither key_ranges nor parents")
            if cache is None:
                raise InputError("context parallel needs a cache, from this attention's new_cache")
            mode = check_inputs(batch._tokens)
            weights |= checked_modifiers(self._spec, modifiers, batch, self._local._device)
            if out is not None:
                self._local._result(out, batch._tokens, q)  # This checks `out`.
            plan, of_call = self._plan(batch, mode)
            check_pages(plan.last_page, cache._tensors()[0])
            settings |= of_call

        with self._transport.fatal_on_error():
            plan.upload.join()
            if len(plan.locations):
                q = apart_from(q, cache._spans)
                weights = {name: apart_from(x, cache._spans) for name, x in weights.items()}
                rows = [x[plan.stored_rows] for x in new if x is not None]
                cache._write_checked(rows, plan.locations, cache._store)
            part, lse = attend(q if plan.order is None else q[plan.order], plan.batch, weights)
            if plan.order is not None:
                part, lse = (torch.empty_like(x).index_copy_(0, plan.order, x) for x in (part, lse))
            if (slopes := weights.get("alibi_slopes")) is not None:
                lse -= plan.alibi_offsets * slopes
            result, lse = merge_across_ranks(self._transport, part, lse, weights.get("sinks"))
        return (in_out(result, out), lse) if return_lse else in_out(result, out)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self._spec}, rank {self._transport.rank} of {self._transport.size}>"


class SpreadDense(SpreadAttention[DenseSpec, DenseAttention]):
    """Context parallel attention: what `Ranks.spread` returns for a DenseSpec or a NeoSpec.

    Every rank makes the same calls in the same order, with the same tensors and lengths, and gets the whole
    result. Each stores only its own share of the keys and values. See `__call__` for the shapes.
    """

    def new_cache(
        self,
        pages: int,
        *,
        k_scale: Scale = None,
        v_scale: Scale = None,
        k_sample: torch.Tensor | None = None,
    ) -> PagedCache:
        """Allocate this rank's share of one layer's cache, filled with zeros. No other rank takes part.

        Args:
            pages: The number of pages, each of `page_size` tokens over all ranks.
            k_scale: For fp8, which stores key / k_scale: a positive number, or one for each KV head.
            v_scale: The same for the values.
            k_sample: For a quantised cache, typical keys, as in `DenseAttention.new_cache`.

        Returns:
            A cache of that many pages, each of `page_size // ranks.size` tokens.

        Raises:
            InputError: If an argument is invalid, or does not apply to the spec's `kv_dtype`.
        """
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
        **options: Unpack[DenseOptions],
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
        **options: Unpack[DenseOptions],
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
        out: torch.Tensor | None = None,
        return_lse: bool = False,
        **modifiers: torch.Tensor | None,
    ) -> Result:
        """Store this rank's share of the new keys and values, then attend to the keys of all ranks.

        The tensors must hold the same values on every rank, which is not checked. On NCCL, the ranks check
        each other only in a batch's first call. An error in a later one is raised on its own rank alone, and
        leaves the group unusable.

        Args:
            q: [tokens, heads, head_dim], the sequences' queries one after another.
            k: The keys of all new tokens as [tokens, kv_heads, head_dim], or None to only read the cache.
            v: The values, as `k` but of `value_dim` channels.
            batch: The step's lengths and pages, which count the tokens of all ranks. It cannot come from
                `Batch.on_device`.
            cache: This rank's cache for the layer, from `new_cache`.
            out: [tokens, heads, value_dim], to receive the result.
            return_lse: Whether to return the log-sum-exp of each query's scores too.
            **modifiers: `sinks` and `alibi_slopes`, each [heads], exactly if the spec asks for it.

        Returns:
            The whole result as [tokens, heads, value_dim], with the same bits on every rank. With
            `return_lse`, a pair of that and the float32 [tokens, heads] log-sum-exp.

        Raises:
            InputError: If one of this rank's arguments does not fit. No rank has written anything then.
            RankError: If another rank's arguments do not fit, the lengths differ between ranks, or a rank
                cannot be reached.
        """

        def check_inputs(tokens: int) -> Mode:
            if unknown := modifiers.keys() - SCORE_MODIFIERS.keys():
                raise TypeError(f"SpreadDense.__call__() got an unexpected keyword argument {min(unknown)!r}")
            return self._local._check_inputs(q, k, v, cache, (tokens, 0))

        def attend(q: torch.Tensor, batch: Batch, weights: dict[str, torch.Tensor]) -> Pair:
            # Neighbours in a rank's cache are as many tokens apart as there are ranks.
            slopes = weights.get("alibi_slopes")
            slopes = None if slopes is None else slopes * self._transport.size
            return self._local(q, None, None, batch, cache, alibi_slopes=slopes, return_lse=True)

        return self._run(check_inputs, attend, q, (k, v), batch, cache, out, return_lse, modifiers)


class SpreadMLA(SpreadAttention[MLASpec, MLAAttention]):
    """Context parallel attention: what `Ranks.spread` returns for an MLASpec.

    Every rank makes the same calls in the same order, with the same tensors and lengths, and gets the whole
    result. Each stores only its own share of the rows. See `__call__` for the shapes.
    """

    def new_cache(self, pages: int, *, k_scale: Scale = None, v_scale: Scale = None) -> LatentCache:
        """Allocate this rank's share of one layer's cache, filled with zeros. No other rank takes part.

        Args:
            pages: The number of pages, each of `page_size` rows over all ranks.
            k_scale: For fp8, which stores row / k_scale: a positive number.
            v_scale: A row is both key and value, so this must be None or equal to `k_scale`.

        Returns:
            A cache of that many pages, each of `page_size // ranks.size` rows.

        Raises:
            InputError: If an argument is invalid, or does not apply to the spec's `kv_dtype`.
        """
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
        """Store this rank's share of the new rows, then attend causally to the rows of all ranks.

        The tensors must hold the same values on every rank, which is not checked. On NCCL, the ranks check
        each other only in a batch's first call. An error in a later one is raised on its own rank alone, and
        leaves the group unusable.

        Args:
            q: [tokens, heads, nope_dim + rope_dim], the sequences' queries one after another.
            kv: The rows of all new tokens as [tokens, latent_dim + rope_dim], or None to only read the cache.
            batch: The step's lengths and pages, which count the tokens of all ranks. It cannot come from
                `Batch.on_device`.
            cache: This rank's cache for the layer, from `new_cache`.
            up_proj: [heads * (nope_dim + value_dim), latent_dim], laid out as DeepSeek's `kv_b_proj.weight`.
            out: [tokens, heads, value_dim], to receive the result.
            return_lse: Whether to return the log-sum-exp of each query's scores too.

        Returns:
            The whole result as [tokens, heads, value_dim], with the same bits on every rank. With
            `return_lse`, a pair of that and the float32 [tokens, heads] log-sum-exp.

        Raises:
            InputError: If one of this rank's arguments does not fit. No rank has written anything then.
            RankError: If another rank's arguments do not fit, the lengths differ between ranks, or a rank
                cannot be reached.
        """

        def check_inputs(tokens: int) -> Mode:
            return self._local._check_inputs(q, kv, cache, up_proj, (tokens, 0))

        def attend(q: torch.Tensor, batch: Batch, weights: dict[str, torch.Tensor]) -> Pair:
            return self._local(q, None, batch, cache, up_proj=weights["up_proj"], return_lse=True)

        return self._run(check_inputs, attend, q, (kv,), batch, cache, out, return_lse, {}, up_proj=up_proj)
