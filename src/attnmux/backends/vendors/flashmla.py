"""The adapter of FlashMLA, for MLA's decode and for sparse attention."""

import weakref
from functools import partial
from typing import Any, NamedTuple

import flash_mla
import torch
from torch.nn.functional import pad

from attnmux.backends.protocol import Rows, SparseCall
from attnmux.backends.vendors.base import (
    LATENT_DIM,
    Adapter,
    Inputs,
    Result,
    WithLSE,
    aligned,
    device_guard,
    loader,
    with_sinks,
)
from attnmux.backends.vendors.latent import VendorMLA
from attnmux.backends.vendors.sequences import Sequences, expand_runs, owners_of_rows
from attnmux.backends.vendors.writing import CacheWriter
from attnmux.lse import merge_with_torch
from attnmux.plan import Plan, SparsePlan
from attnmux.plan.pages import Pages
from attnmux.plan.plans import changed
from attnmux.specs import MLASpec, SparseSpec
from attnmux.specs.softmax import GroupedSpec
from attnmux.upload import to_device

_HEADS_STEP, _KEYS_STEP = 64, 128  # The sparse kernels take heads and keys only in such multiples.
_QUERIES_AT_ONCE = 2048  # The kernel for fp8 rows keeps a float32 output for each query.
_SEQUENCES_AT_ONCE = 8192  # The dense kernel's scheduler has 20 bytes of shared memory for each sequence.
_Parts = list[tuple[torch.Tensor, torch.Tensor]]
"""For each set of keys under one softmax, the stored rows and each query's locations in them."""


class FlashMLADecode(Adapter):
    def __init__(self, spec: GroupedSpec, device: torch.device) -> None:
        super().__init__(spec, device)
        self._schedules = weakref.WeakKeyDictionary[Sequences, dict[int, Any]]()

    def page_size_without_cache(self, sequences: Sequences) -> int:
        return 64

    def run(self, sequences: Sequences, inputs: Inputs) -> Result:
        # The first call fills in the schedule for its lengths, so it is kept only if they cannot change.
        schedules = {} if sequences.on_device else self._schedules.setdefault(sequences, {})
        assert inputs.table is not None
        given, results = (inputs.q, inputs.table, sequences.meta.kv_lens), []
        for start in range(0, sequences.count, _SEQUENCES_AT_ONCE):
            q, table, kv_lens = (x[start : start + _SEQUENCES_AT_ONCE] for x in given)
            result = flash_mla.flash_mla_with_kvcache(
                q=q[:, None],
                k_cache=inputs.k,
                block_table=table,
                cache_seqlens=kv_lens,
                head_dim_v=LATENT_DIM,
                tile_scheduler_metadata=schedules.setdefault(start, flash_mla.get_mla_metadata()[0]),
                softmax_scale=self.spec.scale,
            )
            results.append(result)
        out, lse = results[0] if len(results) == 1 else map(torch.cat, zip(*results))
        return out[:, 0], lse[..., 0]


class _Keys(NamedTuple):
    """The keys of one of a SparsePlan's two plans."""

    plan: Plan
    """Its tensors are on the device."""
    max_keys: int
    """The most keys that a query sees."""

    def locations(
        self, rows: torch.Tensor, owners: torch.Tensor, indices: torch.Tensor | None, stored: Rows
    ) -> torch.Tensor:
        """Gives where in `stored` each query's keys are, as int32 [queries, 1, keys] padded with -1."""
        lo, hi = self.plan.key_lo[rows, None], self.plan.key_hi[rows, None]
        keys = lo + torch.arange(self.max_keys, device=lo.device) if indices is None else indices[rows]
        is_seen = (keys >= lo) & (keys < hi)
        locations = self.plan.locations(owners[:, None], keys * is_seen)
        is_seen &= (locations >= 0) & (locations < stored.data.shape[:-1].numel())
        locations = torch.where(is_seen, locations, -1).int()
        return pad(locations, (0, -keys.shape[1] % _KEYS_STEP), value=-1)[:, None]


class _Prepared(NamedTuple):
    rows: torch.Tensor
    """The rows of `q` that this backend serves."""
    owners: torch.Tensor
    """The sequence of each of those rows."""
    ranged: _Keys | None
    listed: _Keys | None


class FlashMLASparse(CacheWriter[SparseSpec]):
    """The library takes a list of locations for each query, so a window is listed key by key too."""

    def prepare(self, plans: SparsePlan) -> _Prepared:
        plan = plans.either
        if plan.on_device:
            rows, owners = torch.arange(len(plan.key_hi), device=self.device), owners_of_rows(plan)
        else:
            owners, steps = expand_runs(plan.query_lens, int(plan.query_lens.sum()))
            rows = plan.query_starts[owners] + steps
        ranged = None if plans.ranged is None else self._keys(plans.ranged, rows, self.spec.window)
        listed = None if plans.listed is None else self._keys(plans.listed, rows, None)
        return _Prepared(to_device(rows, self.device), to_device(owners, self.device), ranged, listed)

    def _keys(self, plan: Plan, rows: torch.Tensor, window: int | None) -> _Keys:
        if plan.on_device:
            return _Keys(plan, min(plan.max_kv_len, window or plan.max_kv_len))
        moved = {x: to_device(getattr(plan, x), self.device) for x in ("key_starts", "key_lo", "key_hi")}
        pages = plan.pages and Pages._make(to_device(x, self.device) for x in plan.pages)
        return _Keys(changed(plan, **moved, page_table=pages), int((plan.key_hi - plan.key_lo)[rows].max()))

    def refresh(self, prepared: _Prepared, plans: SparsePlan) -> None:
        prepared.owners.copy_(owners_of_rows(plans.either))

    def attend(self, prepared: _Prepared, call: SparseCall) -> None:
        given = (prepared.ranged, call.ranged, None), (prepared.listed, call.listed, call.indices)
        sources = [
            (keys, kv, indices)
            for keys, kv, indices in given
            if keys is not None and keys.max_keys and len(kv.data) and (indices is None or indices.shape[1])
        ]
        for rows, owners in zip(*(x.split(_QUERIES_AT_ONCE) for x in (prepared.rows, prepared.owners))):
            parts = [(kv.data, keys.locations(rows, owners, indices, kv)) for keys, kv, indices in sources]
            with device_guard(self.device):
                out, lse = self._softmax(call.q[rows], parts)
            if call.sinks is not None:
                out, lse = with_sinks(out, lse, call.sinks)
            call.out[rows] = out.to(call.out.dtype)
            if call.lse is not None:
                call.lse[rows] = lse

    def _softmax(self, q: torch.Tensor, parts: _Parts) -> WithLSE:
        heads = self.spec.heads
        if not parts:
            lse = q.new_full(q.shape[:2], -torch.inf, dtype=torch.float32)
            return q.new_zeros(len(q), heads, LATENT_DIM), lse
        q = pad(q, (0, 0, 0, -heads % _HEADS_STEP)).contiguous()
        if parts[0][0].itemsize == 1:
            # One call takes a second cache only if the rows are DeepSeek V4's.
            calls = [parts] if self.spec.head_dim == LATENT_DIM else [[part] for part in parts]
            results = [self._over_fp8_rows(q, together) for together in calls]
        else:
            results = [self._over_plain_rows(q, *part) for part in parts]
        # For a fully masked row, the library's LSE is plus infinity.
        first, *second = [
            (out[:, :heads], lse.masked_fill(lse.isposinf(), -torch.inf)[:, :heads]) for out, lse in results
        ]
        return merge_with_torch(*first, *second[0]) if second else first

    def _over_plain_rows(self, q: torch.Tensor, data: torch.Tensor, locations: torch.Tensor) -> WithLSE:
        kv = aligned(data.flatten(0, -2))[:, None]
        out, _, lse = flash_mla.flash_mla_sparse_fwd(
            q=q, kv=kv, indices=locations, sm_scale=self.spec.scale, d_v=LATENT_DIM
        )
        return out, lse

    def _over_fp8_rows(self, q: torch.Tensor, parts: _Parts) -> WithLSE:
        (pages, locations), *second = [(data[:, :, None], locations) for data, locations in parts]
        extra_pages, extra_locations = second[0] if second else (None, None)
        out, lse = flash_mla.flash_mla_with_kvcache(
            q=q[:, None],
            k_cache=pages,
            block_table=None,
            cache_seqlens=None,
            head_dim_v=LATENT_DIM,
            tile_scheduler_metadata=flash_mla.get_mla_metadata()[0],
            softmax_scale=self.spec.scale,
            is_fp8_kvcache=True,
            indices=locations,
            extra_k_cache=extra_pages,
            extra_indices_in_kvcache=extra_locations,
        )
        return out[:, 0], lse[..., 0]


_MLA = partial(VendorMLA, absorbed=FlashMLADecode, expanded=None)
load = loader({MLASpec: _MLA, SparseSpec: FlashMLASparse})
