"""Context parallel: each rank attends to its own share of the keys, and the parts are merged by LSE."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, Generic, TypeVar

import torch

from attnmux.attention import DenseAttention, MLAAttention
from attnmux.attention.base import Result, check_pages, checked_modifiers, in_out
from attnmux.batch import Batch, DeviceBatch, PerBatch, check_batch
from attnmux.distributed.consistency import Facts, abridged, agreement, facts_of
from attnmux.distributed.merging import merged
from attnmux.distributed.striping import Stripe, Striping
from attnmux.distributed.transport import Peers
from attnmux.errors import InputError, SelectionError
from attnmux.plan import Mode, Queries
from attnmux.selection import Selection
from attnmux.specs import DenseSpec, MLASpec, NeoSpec, Spec
from attnmux.tensors import check_tensor, check_writable

SpecT = TypeVar("SpecT", DenseSpec, MLASpec)
LocalT = TypeVar("LocalT", DenseAttention, MLAAttention)
NewTokens = Mapping[str, tuple[torch.Tensor | None, tuple[int, ...]]]  # Each with one token's shape.


def local_spec(spec: Spec) -> DenseSpec | MLASpec:
    """What a rank's backend computes. Masks reach it as key ranges, and sinks join in the merge."""
    if isinstance(spec, MLASpec):
        return spec
    if not isinstance(spec, DenseSpec):
        got = spec.family if isinstance(spec, Spec) else type(spec).__name__
        raise InputError(f"context parallel serves the dense, neo and mla families, not {got}")
    if spec.alibi and (isinstance(spec, NeoSpec) or not spec.causal):
        raise InputError("context parallel serves alibi only where no query sees a later key")
    return replace(spec, window=None, chunk=None, sinks=False)


def _checked_mode(new: NewTokens, q: torch.Tensor) -> Mode:
    if all(x is None for x, _ in new.values()):
        return Mode.READ
    for name, (x, shape) in new.items():
        check_tensor(name, x, (len(q), *shape), "sum of query_lens first", q.dtype, q.device)
    return Mode.WRITE


class Spread(Generic[SpecT, LocalT]):
    """Made by `Ranks.spread`. Every rank makes the same calls, with the same tensors and lengths."""

    def __init__(self, spec: SpecT, local: LocalT, peers: Peers) -> None:
        self._spec: SpecT = spec
        self._local: LocalT = local
        self._peers, self._no_batch = peers, Batch([], page_table=[])
        self._plans: PerBatch[dict[Mode, tuple[Stripe, Facts]]] = PerBatch()
        self._mask: dict[str, Any] = {"causal": True}
        if isinstance(spec, DenseSpec):
            self._mask = {"causal": spec.causal, "window": spec.window, "chunk": spec.chunk}
            self._mask["spans"] = isinstance(spec, NeoSpec)
        masks = [name for name in ("window", "chunk", "spans") if self._mask.get(name)]
        if masks and local._without_key_ranges:
            raise SelectionError(
                f"context parallel with {masks[0]} needs key_ranges, which backend "
                f"{local._without_key_ranges[0]} does not support; name another"
            )
        causal = self._mask["causal"]
        regrouped = causal and bool(getattr(spec, "alibi", False) or local._without_key_ranges)
        ranged = bool(masks) or (causal and not regrouped)
        self._striping = Striping(peers.rank, peers.size, self.page_size, regrouped, ranged)
        self._facts = facts_of(spec) | {"the page size": self.page_size}

    @property
    def spec(self) -> SpecT:
        return self._spec

    @property
    def selection(self) -> Selection:
        """Of this rank's share."""
        return self._local.selection

    @property
    def layout(self) -> str:
        return self._local.layout

    @property
    def page_size(self) -> int:
        """The tokens of a page in the page table. Each rank holds an equal share of every page."""
        return self._local.page_size * self._peers.size

    def _plan(self, batch: Batch, mode: Mode) -> tuple[Stripe, Facts]:
        plans = self._plans.setdefault(batch, {})
        if mode not in plans:
            queries = Queries(batch)
            stripe = self._striping.plan(queries, queries.keys_seen(**self._mask), mode, self._local._device)
            facts = {"query_lens": abridged(batch.query_lens), "kv_lens": abridged(batch.kv_lens)}
            facts |= {"spans": abridged(batch._spans)} if self._mask.get("spans") else {}
            plans[mode] = stripe, facts | {"writing": mode is Mode.WRITE}
        return plans[mode]

    def _attend(
        self,
        attend: Callable[[torch.Tensor, Batch], tuple[torch.Tensor, torch.Tensor]],
        q: torch.Tensor,
        new: NewTokens,
        batch: Batch,
        cache: Any,
        out: torch.Tensor | None,
        return_lse: bool,
        sinks: torch.Tensor | None = None,
        slopes: torch.Tensor | None = None,
    ) -> Result:
        """`attend` only reads the cache."""
        spec, local = self._spec, self._local
        dtype, device = local._dtype, local._device
        with agreement(self._peers, "attention") as facts:
            check_batch(batch)
            if isinstance(batch, DeviceBatch) or batch._key_ranges is not None:
                raise InputError("context parallel takes only a Batch(...), not one from Batch.on_device")
            if cache is None:
                raise InputError("context parallel needs a cache, from this attention's new_cache")
            tokens = batch._tokens
            size = spec.head_dim if isinstance(spec, DenseSpec) else spec.nope_dim + spec.rope_dim
            check_tensor("q", q, (tokens, spec.heads, size), "sum of query_lens, heads, size", dtype, device)
            mode = _checked_mode(new, q)
            checked = checked_modifiers(spec, {"sinks": sinks, "alibi_slopes": slopes}, device)
            sinks, slopes = checked.get("sinks"), checked.get("alibi_slopes")
            if out is not None:
                shape = (tokens, spec.heads, spec.value_dim)
                check_tensor("out", out, shape, "tokens, heads, value_dim", dtype, device)
                check_writable("out", out)
            attend(q[:0], self._no_batch)  # Checks the cache and the weights.
            stripe, of_batch = self._plan(batch, mode)
            check_pages(stripe.last_page, cache._tensors()[0])
            facts |= self._facts | of_batch

        with self._peers.in_step():
            if len(stripe.locations):
                rows = [x[stripe.new_tokens] for x, _ in new.values() if x is not None]
                cache._write_checked(rows, stripe.locations, cache._store)
            if stripe.order is None:
                part, lse = attend(q, stripe.batch)
            else:
                results = attend(q[stripe.order], stripe.batch)
                part, lse = (torch.empty_like(x).index_copy_(0, stripe.order, x) for x in results)
            if slopes is not None:
                lse -= stripe.lag * slopes
            result, lse = merged(self._peers, part, lse, sinks)
        return (in_out(result, out), lse) if return_lse else in_out(result, out)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self._spec}, rank {self._peers.rank} of {self._peers.size}>"
