"""The adapter of FlashInfer's own kernels.

FlashInfer serves through wrapper objects. A wrapper's `plan` takes a batch's lengths on the host, and its
`run` is then called for each layer. `flashinfer_graphs` does that for a batch on the device.
"""

import abc
import functools
import threading
from dataclasses import dataclass
from typing import Any

import flashinfer
import flashinfer.mla
import torch

from attnmux import hardware
from attnmux.backends.vendors.base import (
    LATENT_DIM,
    Adapter,
    Inputs,
    Result,
    WithLSE,
    device_guard,
    from_base_2,
    loader,
)
from attnmux.backends.vendors.flashinfer_graphs import FixedSchedule, Rescheduled, Schedule
from attnmux.backends.vendors.latent import VendorMLA
from attnmux.backends.vendors.page_lists import PageLists, Pages, lengths_within
from attnmux.backends.vendors.sequences import Sequences, expand_runs, offsets_of
from attnmux.cache.formats import FP8
from attnmux.plan import Plan
from attnmux.specs import DenseSpec, MLASpec
from attnmux.specs.softmax import GroupedSpec

_WORKSPACE_BYTES = 384 << 20
_PAGE_SIZE = 16
"""Keys that are in no cache are copied into pages of this size, for a wrapper that reads only pages."""
_PROGRAMS = 512
"""This many programs fill any GPU, so a step that has them need not split its keys."""
_MIN_SPLIT_KEYS = 256
_MAX_MERGED_CHANNELS = 8192
"""`merge_states` has a thread for every 8 channels of a token's heads, in one block of at most 1,024."""
_MAX_TILE = 128
"""A dense program serves at most this many pairs of a query and a head."""
_MLA_TILE = 64
"""An MLA work item serves at least this many such pairs, unless its sequence has fewer left."""
_MAX_MLA_TILES = 16384 - _PROGRAMS
"""An MLA plan holds 16,384 work items. Splitting keys adds at most one for each of the GPU's processors."""
_workspace_lock = threading.Lock()  # A call is several kernels that share the workspace.


@functools.cache
def _workspace(device: torch.device, stream: object) -> torch.Tensor:
    """Gives the scratch memory that all wrappers on one stream share."""
    with torch.inference_mode(False):
        return torch.empty(_WORKSPACE_BYTES, dtype=torch.uint8, device=device)


@dataclass
class _PlannedWrapper:
    """A wrapper and the batch that it has planned. It holds only one plan at a time."""

    wrapper: Any
    plan_was_sent: torch.Event
    sequences: Sequences | None = None


class _DeviceSequences(Sequences):
    """A batch on the device. It owns its wrappers, since a graph replays theirs and no other plan."""

    def __init__(self, plan: Plan, device: torch.device) -> None:
        super().__init__(plan, device)
        self.schedules: dict[tuple[Pages, int], Schedule] = {}  # The number is a call's first row.

    def refresh(self, plan: Plan) -> None:
        super().refresh(plan)
        with device_guard(self.meta.kv_lens.device), torch.inference_mode(False):
            for schedule in self.schedules.values():
                schedule.refresh(self)


def _pages_of(inputs: Inputs) -> Pages:
    return Pages(len(inputs.k), inputs.k.shape[1], inputs.k.dtype)


class _WrapperAdapter(Adapter):
    """Keeps a wrapper of each kind for each stream, and plans again only when the batch has changed."""

    def __init__(self, spec: GroupedSpec, device: torch.device) -> None:
        super().__init__(spec, device)
        self._wrappers: dict[object, _PlannedWrapper] = {}
        self._is_hopper = hardware.generation_of(device) == "sm90"

    @abc.abstractmethod
    def graph_wrapper(self, is_decode: bool, buffers: PageLists) -> Any: ...

    @abc.abstractmethod
    def plan(self, wrapper: Any, is_decode: bool, lists: PageLists, pages: Pages) -> None: ...

    @abc.abstractmethod
    def _wrapper_for(self, sequences: Sequences) -> functools.partial[Any]: ...

    @abc.abstractmethod
    def _run(self, inputs: Inputs, wrapper: Any, q: torch.Tensor) -> WithLSE: ...

    def _most_rows(self, sequences: Sequences) -> int:
        """How many packed queries one call of the library can take."""
        return sequences.tokens

    def _schedule_for(self, sequences: Sequences, pages: Pages, rows: slice) -> Schedule:
        return Rescheduled(self, sequences, pages, rows)

    def _stream(self) -> Any:
        return torch.get_device_module(self.device).current_stream(self.device)

    def prepare(self, plan: Plan) -> Sequences:
        if plan.on_device:
            return _DeviceSequences(plan, self.device)
        return Sequences(plan, self.device, wants_table=False)

    def run(self, sequences: Sequences, inputs: Inputs) -> Result:
        tokens, step = sequences.tokens, self._most_rows(sequences)
        if tokens <= step:
            out, lse = self._run_rows(sequences, inputs, slice(0, tokens))
        else:
            calls = [slice(start, min(start + step, tokens)) for start in range(0, tokens, step)]
            parts = [self._run_rows(sequences, inputs._replace(q=inputs.q[x], out=None), x) for x in calls]
            out, lse = map(torch.cat, zip(*parts))
        return out, from_base_2(lse) if inputs.wants_lse else None

    def _run_rows(self, sequences: Sequences, inputs: Inputs, rows: slice) -> WithLSE:
        with _workspace_lock:
            if isinstance(sequences, _DeviceSequences):
                schedule = self._schedule(sequences, _pages_of(inputs), rows)
                return schedule.run(functools.partial(self._run, inputs), inputs.q)
            return self._run(inputs, self._planned(sequences, inputs, rows), inputs.q)

    def _schedule(self, sequences: _DeviceSequences, pages: Pages, rows: slice) -> Schedule:
        if (schedule := sequences.schedules.get((pages, rows.start))) is None:
            with torch.inference_mode(False):
                schedule = self._schedule_for(sequences, pages, rows)
                schedule.refresh(sequences)
            sequences.schedules[pages, rows.start] = schedule
        return schedule

    def _planned(self, sequences: Sequences, inputs: Inputs, rows: slice) -> Any:
        """Gives a wrapper that holds the plan of these rows of a batch on the host."""
        make, stream = self._wrapper_for(sequences), self._stream()
        key = (make.func, stream, inputs.k.dtype, rows.start)
        if (held := self._wrappers.get(key)) is None:
            with torch.inference_mode(False):
                wrapper = make(float_workspace_buffer=_workspace(self.device, stream))
            held = self._wrappers[key] = _PlannedWrapper(
                wrapper, torch.get_device_module(self.device).Event()
            )
        if held.sequences is not sequences:
            # Planning overwrites pinned memory, from which the GPU may not yet have taken the last plan.
            held.plan_was_sent.synchronize()
            held.sequences = None
            with torch.inference_mode(False):  # A later plan may reuse its buffers.
                self._plan_on_host(held.wrapper, sequences, _pages_of(inputs), rows)
            held.plan_was_sent.record(stream)
            held.sequences = sequences
        return held.wrapper

    def _plan_on_host(self, wrapper: Any, sequences: Sequences, pages: Pages, rows: slice) -> None:
        meta = sequences.host_meta
        query_lens, kv_lens = lengths_within(meta, rows)
        counts, is_there = pages.needed_for(kv_lens), query_lens > 0
        owners, columns = expand_runs(counts, int(counts.sum()))
        if sequences.is_paged:
            indices = sequences.pages_at(owners, columns)
        else:  # These are the pages of `keys_in_pages`.
            indices = offsets_of(pages.needed_for(meta.kv_lens))[owners] + columns
        lists = PageLists.of(query_lens[is_there], kv_lens[is_there], indices, pages)
        self.plan(wrapper, sequences.is_decode, lists, pages)


class FlashInfer(_WrapperAdapter):
    """Sinks are applied from the LSE, because these wrappers take the argument and ignore it."""

    def page_size_without_cache(self, sequences: Sequences) -> int | None:
        return _PAGE_SIZE if sequences.on_device else None

    def _wrapper_for(self, sequences: Sequences) -> functools.partial[Any]:
        # On later GPUs "auto" may pick kernels that it downloads, or that give no LSE.
        kernels = "auto" if self._is_hopper else "fa2"
        if not sequences.is_paged:
            return functools.partial(flashinfer.BatchPrefillWithRaggedKVCacheWrapper, backend=kernels)
        if not sequences.is_decode:
            return functools.partial(flashinfer.BatchPrefillWithPagedKVCacheWrapper, backend=kernels)
        return self._decoder()

    def _decoder(self) -> functools.partial[Any]:
        # Without tensor cores, it supports only a few ratios of query heads to KV heads.
        return functools.partial(
            flashinfer.BatchDecodeWithPagedKVCacheWrapper, use_tensor_cores=True, backend="fa2"
        )

    def graph_wrapper(self, is_decode: bool, buffers: PageLists) -> Any:
        workspace = _workspace(self.device, self._stream())
        if is_decode:
            return self._decoder()(
                float_workspace_buffer=workspace,
                use_cuda_graph=True,
                paged_kv_indptr_buffer=buffers.kv_indptr,
                paged_kv_indices_buffer=buffers.kv_indices,
                paged_kv_last_page_len_buffer=buffers.last_page_len,
            )
        return flashinfer.BatchPrefillWithPagedKVCacheWrapper(
            float_workspace_buffer=workspace,
            use_cuda_graph=True,
            qo_indptr_buf=buffers.qo_indptr,
            paged_kv_indptr_buf=buffers.kv_indptr,
            paged_kv_indices_buf=buffers.kv_indices,
            paged_kv_last_page_len_buf=buffers.last_page_len,
            backend="fa2",  # "auto" would choose by the lengths of the first batch.
        )

    def _schedule_for(self, sequences: Sequences, pages: Pages, rows: slice) -> Schedule:
        if not sequences.is_decode:
            return super()._schedule_for(sequences, pages, rows)
        spec = self.spec
        wanted = _PROGRAMS // (sequences.count * spec.kv_heads)
        splits = min(wanted, sequences.max_kv_len // max(_MIN_SPLIT_KEYS, pages.size))
        # The kernel would count a window back from the end of each split.
        may_split = not spec.window and spec.heads * spec.value_dim <= _MAX_MERGED_CHANNELS
        return FixedSchedule(self, sequences, pages, max(splits, 1) if may_split else 1)

    def _options(self, is_decode: bool, kv_dtype: torch.dtype) -> dict[str, Any]:
        spec = self.spec
        options = {"num_qo_heads": spec.heads, "num_kv_heads": spec.kv_heads, "sm_scale": spec.scale}
        options |= {"window_left": self.window_left, "logits_soft_cap": spec.softcap or 0.0}
        types = {"q_data_type": getattr(torch, spec.dtype), "kv_data_type": kv_dtype}
        prefill = {"causal": spec.causal, "head_dim_qk": spec.head_dim, "head_dim_vo": spec.value_dim}
        return options | types | ({"head_dim": spec.head_dim} if is_decode else prefill)

    def _plan_on_host(self, wrapper: Any, sequences: Sequences, pages: Pages, rows: slice) -> None:
        if sequences.is_paged:
            super()._plan_on_host(wrapper, sequences, pages, rows)
        else:
            meta, options = sequences.host_meta, self._options(False, pages.dtype)
            wrapper.plan(qo_indptr=meta.cu_seqlens_q, kv_indptr=meta.cu_seqlens_k, **options)

    def plan(self, wrapper: Any, is_decode: bool, lists: PageLists, pages: Pages) -> None:
        options = self._options(is_decode, pages.dtype) | {"page_size": pages.size}
        if wrapper.is_cuda_graph_enabled:
            # For a graph it would keep room for the partial results of every tile, however many there are.
            tiles = int(lists.qo_indptr[-1]) * self.spec.heads // _MAX_TILE
            is_full = tiles + len(lists.kv_lens) * self.spec.kv_heads > _PROGRAMS
            options["disable_split_kv"] = is_decode or is_full
        if is_decode:
            wrapper.plan(
                indptr=lists.kv_indptr, indices=lists.kv_indices, last_page_len=lists.last_page_len, **options
            )
        else:
            wrapper.plan(
                qo_indptr=lists.qo_indptr,
                paged_kv_indptr=lists.kv_indptr,
                paged_kv_indices=lists.kv_indices,
                paged_kv_last_page_len=lists.last_page_len,
                **options,
            )

    def _run(self, inputs: Inputs, wrapper: Any, q: torch.Tensor) -> WithLSE:
        k, v = inputs.k, inputs.v
        keys = {"k": k, "v": v} if inputs.table is None else {"paged_kv_cache": (k, v)}
        out, lse = wrapper.run(q=q, out=inputs.out, return_lse=True, **keys)
        return out, lse


class FlashInferMLA(_WrapperAdapter):
    def page_size_without_cache(self, sequences: Sequences) -> int:
        return _PAGE_SIZE

    def _most_rows(self, sequences: Sequences) -> int:
        return _MAX_MLA_TILES // -(-self.spec.heads // _MLA_TILE)

    def _wrapper(self) -> functools.partial[Any]:
        kernels = "fa3" if self._is_hopper else "fa2"
        return functools.partial(flashinfer.mla.BatchMLAPagedAttentionWrapper, backend=kernels)

    def _wrapper_for(self, sequences: Sequences) -> functools.partial[Any]:
        return self._wrapper()

    def graph_wrapper(self, is_decode: bool, buffers: PageLists) -> Any:
        return self._wrapper()(
            float_workspace_buffer=_workspace(self.device, self._stream()),
            use_cuda_graph=True,
            qo_indptr=buffers.qo_indptr,
            kv_indptr=buffers.kv_indptr,
            kv_indices=buffers.kv_indices,
            kv_len_arr=buffers.kv_lens,
        )

    def plan(self, wrapper: Any, is_decode: bool, lists: PageLists, pages: Pages) -> None:
        wrapper.plan(
            metadata=flashinfer.mla.MLAPlanMetadata.csr(
                qo_indptr=lists.qo_indptr,
                kv_indptr=lists.kv_indptr,
                kv_indices=lists.kv_indices,
                kv_len_arr=lists.kv_lens,
            ),
            num_heads=self.spec.heads,
            head_dim_ckv=LATENT_DIM,
            head_dim_kpe=self.spec.head_dim - LATENT_DIM,
            page_size=pages.size,
            causal=not is_decode,
            sm_scale=self.spec.scale,
            q_data_type=getattr(torch, self.spec.dtype),
            kv_data_type=pages.dtype,
            lse_mode="base2",
            scale_mode="kv-per-tensor" if pages.dtype is FP8 else "default",
        )

    def _run(self, inputs: Inputs, wrapper: Any, q: torch.Tensor) -> WithLSE:
        scales = {"ckv_scale": 1.0, "kpe_scale": 1.0} if inputs.k.dtype is FP8 else {}
        kv = inputs.k[:, :, 0]
        out, lse = wrapper.run(query=q, kv_cache=kv, out=inputs.out, return_lse=True, **scales)
        return out, lse


_MLA = functools.partial(VendorMLA, absorbed=FlashInferMLA, expanded=FlashInfer)
load = loader({DenseSpec: FlashInfer, MLASpec: _MLA})
