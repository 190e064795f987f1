"""FlashMLA: decode of MLA, and sparse attention."""

import weakref
from dataclasses import dataclass, replace
from typing import Any

import flash_mla
import torch
from torch.nn.functional import pad

from attnmux.backends.protocol import Backend, Rows, SparseCall
from attnmux.backends.vendors.base import LATENT_DIM, Adapter, Inputs, Result, aligned, on, with_sinks
from attnmux.backends.vendors.latent import VendorMLA
from attnmux.backends.vendors.sequences import Sequences, owners_of_rows, spread
from attnmux.backends.vendors.writing import Writing
from attnmux.lse import merge
from attnmux.plan import Plan, SparsePlan
from attnmux.specs import MLASpec, SparseSpec
from attnmux.specs.softmax import GroupedSpec

_HEADS_STEP, _KEYS_STEP = 64, 128  # The sparse kernels know nothing in between.
_QUERIES_AT_ONCE = 2048  # The kernel for fp8 rows keeps a float32 output for each.


def load(spec: MLASpec | SparseSpec, device: torch.device) -> Backend[Any]:
    return (
        VendorMLA(spec, device, FlashMLADecode) if isinstance(spec, MLASpec) else FlashMLASparse(spec, device)
    )


class FlashMLADecode(Adapter):
    page_size_without_cache = 64

    def __init__(self, spec: GroupedSpec, device: torch.device) -> None:
        super().__init__(spec, device)
        self._schedules = weakref.WeakKeyDictionary[Sequences, Any]()

    def run(self, sequences: Sequences, inputs: Inputs) -> Result:
        # Its first call fills in a schedule for those lengths, and the ones on the device change.
        schedule, _ = flash_mla.get_mla_metadata()
        if not sequences.on_device:
            schedule = self._schedules.setdefault(sequences, schedule)
        out, lse = flash_mla.flash_mla_with_kvcache(
            q=inputs.q[:, None],
            k_cache=inputs.k,
            block_table=inputs.table,
            cache_seqlens=sequences.at.kv_lens,
            head_dim_v=LATENT_DIM,
            tile_scheduler_metadata=schedule,
            softmax_scale=self.spec.scale,
        )
        return out[:, 0], lse[..., 0]


@dataclass(frozen=True)
class _Keys:
    plan: Plan  # With its tensors on the device.
    most: int  # That a query sees.

    def slots(
        self, rows: torch.Tensor, owners: torch.Tensor, indices: torch.Tensor | None, stored: Rows
    ) -> torch.Tensor:
        """Where in `stored` each query's keys are, or -1: int32 [queries, 1, keys]."""
        lo, hi = self.plan.key_lo[rows, None], self.plan.key_hi[rows, None]
        keys = lo + torch.arange(self.most, device=lo.device) if indices is None else indices[rows]
        is_seen = (keys >= lo) & (keys < hi)
        slots = self.plan.locations(owners[:, None], keys * is_seen)
        is_seen &= (slots >= 0) & (slots < stored.data.shape[:-1].numel())
        return pad(torch.where(is_seen, slots, -1).int(), (0, -keys.shape[1] % _KEYS_STEP), value=-1)[:, None]


@dataclass(frozen=True)
class _Queries:
    rows: torch.Tensor
    owners: torch.Tensor
    ranged: _Keys | None
    listed: _Keys | None


class FlashMLASparse(Writing[SparseSpec]):
    def prepare(self, plans: SparsePlan) -> _Queries:
        plan = plans._either
        if plan.on_device:
            rows, owners = torch.arange(len(plan.key_hi), device=self.device), owners_of_rows(plan)
        else:
            owners, steps = spread(plan.query_lens, int(plan.query_lens.sum()))
            rows = plan.query_starts[owners] + steps
        ranged = None if plans.ranged is None else self._keys(plans.ranged, rows, self.spec.window)
        listed = None if plans.listed is None else self._keys(plans.listed, rows, None)
        return _Queries(rows.to(self.device), owners.to(self.device), ranged, listed)

    def _keys(self, plan: Plan, rows: torch.Tensor, window: int | None) -> _Keys:
        if plan.on_device:
            return _Keys(plan, min(plan.max_kv_len, window or plan.max_kv_len))
        moved: dict[str, Any] = {
            name: x.to(self.device)
            for name in ("key_starts", "key_lo", "key_hi", "page_table")
            if (x := getattr(plan, name)) is not None
        }
        return _Keys(replace(plan, **moved), int((plan.key_hi - plan.key_lo)[rows].max()))

    def refresh(self, prepared: _Queries, plans: SparsePlan) -> None:
        prepared.owners.copy_(owners_of_rows(plans._either))

    def attend(self, prepared: _Queries, call: SparseCall) -> None:
        sources = [
            (keys, stored, indices)
            for keys, stored, indices in (
                (prepared.ranged, call.ranged, None),
                (prepared.listed, call.listed, call.indices),
            )
            if keys is not None and keys.most and len(stored.data) and (indices is None or indices.shape[1])
        ]
        for rows, owners in zip(
            prepared.rows.split(_QUERIES_AT_ONCE), prepared.owners.split(_QUERIES_AT_ONCE)
        ):
            parts = [
                (stored.data, keys.slots(rows, owners, indices, stored)) for keys, stored, indices in sources
            ]
            with on(self.device):
                out, lse = self._softmax(call.q[rows], parts)
            if call.sinks is not None:
                out, lse = with_sinks(out, lse, call.sinks)
            call.out[rows] = out.to(call.out.dtype)
            if call.lse is not None:
                call.lse[rows] = lse

    def _softmax(
        self, q: torch.Tensor, parts: list[tuple[torch.Tensor, torch.Tensor]]
    ) -> tuple[torch.Tensor, torch.Tensor]:
        heads, scale = self.spec.heads, self.spec.scale
        if not parts:
            return q.new_zeros(len(q), heads, LATENT_DIM), q.new_full(
                q.shape[:2], -torch.inf, dtype=torch.float32
            )
        q = pad(q, (0, 0, 0, -heads % _HEADS_STEP)).contiguous()
        if parts[0][0].itemsize == 1:
            # It takes a second cache only of V4's rows.
            calls = [parts] if self.spec.head_dim == LATENT_DIM else [[part] for part in parts]
            results = [self._over_fp8_rows(q, together) for together in calls]
        else:
            results = [
                flash_mla.flash_mla_sparse_fwd(
                    q=q,
                    kv=aligned(data.flatten(0, -2))[:, None],
                    indices=slots,
                    sm_scale=scale,
                    d_v=LATENT_DIM,
                )[::2]
                for data, slots in parts
            ]
        # Its LSE of nothing is plus infinity.
        first, *second = [
            (out[:, :heads], lse.masked_fill(lse.isposinf(), -torch.inf)[:, :heads]) for out, lse in results
        ]
        return merge(*first, *second[0]) if second else first

    def _over_fp8_rows(
        self, q: torch.Tensor, parts: list[tuple[torch.Tensor, torch.Tensor]]
    ) -> tuple[torch.Tensor, torch.Tensor]:
        (pages, slots), *second = [(data[:, :, None], slots) for data, slots in parts]
        extra_pages, extra_slots = second[0] if second else (None, None)
        out, lse = flash_mla.flash_mla_with_kvcache(
            q=q[:, None],
            k_cache=pages,
            block_table=None,
            cache_seqlens=None,
            head_dim_v=LATENT_DIM,
            tile_scheduler_metadata=flash_mla.get_mla_metadata()[0],
            softmax_scale=self.spec.scale,
            is_fp8_kvcache=True,
            indices=slots,
            extra_k_cache=extra_pages,
            extra_indices_in_kvcache=extra_slots,
        )
        return out[:, 0], lse[..., 0]
