"""The adapter of FlashInfer's own kernels.

FlashInfer serves through wrapper objects. A wrapper's `plan` takes a batch's lengths on the host, and its
`run` is then called for each layer.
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
from attnmux.backends.vendors.base import LATENT_DIM, Adapter, Inputs, Result, WithLSE, from_base_2, loader
from attnmux.backends.vendors.latent import VendorMLA
from attnmux.backends.vendors.sequences import Sequences, offsets_of
from attnmux.cache.formats import FP8
from attnmux.specs import DenseSpec, MLASpec
from attnmux.specs.softmax import GroupedSpec

_WORKSPACE_BYTES = 384 << 20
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


def _page_lists(sequences: Sequences, size: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Gives the page table in FlashInfer's CSR form, on the host: `indptr` and `indices`."""
    table, counts = sequences.host_meta.table, -(-sequences.host_meta.kv_lens // size)
    offsets = offsets_of(counts).int()
    if not sequences.is_paged:
        return offsets, torch.arange(int(offsets[-1]), dtype=torch.int32, device="cpu")
    return offsets, table[torch.arange(table.shape[1], device="cpu") < counts[:, None]]


class _WrapperAdapter(Adapter):
    """Keeps a wrapper of each kind for each stream, and plans again only when the batch has changed."""

    def __init__(self, spec: GroupedSpec, device: torch.device) -> None:
        super().__init__(spec, device)
        self._wrappers: dict[object, _PlannedWrapper] = {}
        # On later GPUs "auto" may pick kernels that it downloads, or that give no LSE.
        self._kernels = "auto" if hardware.generation_of(device) == "sm90" else "fa2"

    @abc.abstractmethod
    def _wrapper_for(self, sequences: Sequences) -> functools.partial[Any]: ...

    @abc.abstractmethod
    def _plan(self, wrapper: Any, sequences: Sequences, inputs: Inputs) -> None: ...

    @abc.abstractmethod
    def _run(self, wrapper: Any, inputs: Inputs) -> WithLSE: ...

    def run(self, sequences: Sequences, inputs: Inputs) -> Result:
        module, make = torch.get_device_module(self.device), self._wrapper_for(sequences)
        stream = module.current_stream(self.device)
        key = (make.func, stream, inputs.k.dtype)
        with _workspace_lock:
            if (held := self._wrappers.get(key)) is None:
                with torch.inference_mode(False):
                    wrapper = make(float_workspace_buffer=_workspace(self.device, stream))
                held = self._wrappers[key] = _PlannedWrapper(wrapper, module.Event())
            if held.sequences is not sequences:
                # Planning overwrites pinned memory, from which the GPU may not yet have taken the last plan.
                held.plan_was_sent.synchronize()
                held.sequences = None
                with torch.inference_mode(False):  # A later plan may reuse its buffers.
                    self._plan(held.wrapper, sequences, inputs)
                held.plan_was_sent.record(stream)
                held.sequences = sequences
            out, lse = self._run(held.wrapper, inputs)
        return out, from_base_2(lse) if inputs.wants_lse else None


class FlashInfer(_WrapperAdapter):
    """Sinks are applied from the LSE, because these wrappers take the argument and ignore it."""

    def _wrapper_for(self, sequences: Sequences) -> functools.partial[Any]:
        if not sequences.is_paged:
            return functools.partial(flashinfer.BatchPrefillWithRaggedKVCacheWrapper, backend=self._kernels)
        if not sequences.is_decode:
            return functools.partial(flashinfer.BatchPrefillWithPagedKVCacheWrapper, backend=self._kernels)
        # Without tensor cores, it supports only a few ratios of query heads to KV heads.
        return functools.partial(
            flashinfer.BatchDecodeWithPagedKVCacheWrapper, use_tensor_cores=True, backend="fa2"
        )

    def _plan(self, wrapper: Any, sequences: Sequences, inputs: Inputs) -> None:
        spec, meta, size = self.spec, sequences.host_meta, sequences.page_size
        options = {"num_qo_heads": spec.heads, "num_kv_heads": spec.kv_heads, "sm_scale": spec.scale}
        options |= {"window_left": self.window_left, "logits_soft_cap": spec.softcap or 0.0}
        types = {"q_data_type": inputs.q.dtype, "kv_data_type": inputs.k.dtype}
        prefill = {"qo_indptr": meta.cu_seqlens_q, "causal": spec.causal, **options, **types}
        prefill |= {"head_dim_qk": spec.head_dim, "head_dim_vo": spec.value_dim}
        if not sequences.is_paged:
            wrapper.plan(kv_indptr=meta.cu_seqlens_k, **prefill)
            return
        (offsets, pages), in_last = _page_lists(sequences, size), (meta.kv_lens - 1) % size + 1
        if sequences.is_decode:
            lists = {"indptr": offsets, "indices": pages, "last_page_len": in_last}
            wrapper.plan(head_dim=spec.head_dim, page_size=size, **lists, **options, **types)
        else:
            lists = {"paged_kv_indptr": offsets, "paged_kv_indices": pages, "paged_kv_last_page_len": in_last}
            wrapper.plan(page_size=size, **lists, **prefill)

    def _run(self, wrapper: Any, inputs: Inputs) -> WithLSE:
        k, v = inputs.k, inputs.v
        keys = {"k": k, "v": v} if inputs.table is None else {"paged_kv_cache": (k, v)}
        out, lse = wrapper.run(q=inputs.q, out=inputs.out, return_lse=True, **keys)
        return out, lse


class FlashInferMLA(_WrapperAdapter):
    page_size_without_cache = 16

    def _wrapper_for(self, sequences: Sequences) -> functools.partial[Any]:
        return functools.partial(flashinfer.mla.BatchMLAPagedAttentionWrapper, backend=self._kernels)

    def _plan(self, wrapper: Any, sequences: Sequences, inputs: Inputs) -> None:
        meta, size = sequences.host_meta, inputs.k.shape[1]
        offsets, pages = _page_lists(sequences, size)
        wrapper.plan(
            metadata=flashinfer.mla.MLAPlanMetadata.csr(
                qo_indptr=meta.cu_seqlens_q,
                kv_indptr=offsets,
                kv_indices=pages,
                kv_len_arr=meta.kv_lens,
            ),
            num_heads=self.spec.heads,
            head_dim_ckv=LATENT_DIM,
            head_dim_kpe=self.spec.head_dim - LATENT_DIM,
            page_size=size,
            causal=not sequences.is_decode,
            sm_scale=self.spec.scale,
            q_data_type=inputs.q.dtype,
            kv_data_type=inputs.k.dtype,
            lse_mode="base2",
            scale_mode="kv-per-tensor" if inputs.k.dtype is FP8 else "default",
        )

    def _run(self, wrapper: Any, inputs: Inputs) -> WithLSE:
        scales = {"ckv_scale": 1.0, "kpe_scale": 1.0} if inputs.k.dtype is FP8 else {}
        kv = inputs.k[:, :, 0]
        out, lse = wrapper.run(query=inputs.q, kv_cache=kv, out=inputs.out, return_lse=True, **scales)
        return out, lse


_MLA = functools.partial(VendorMLA, absorbed=FlashInferMLA, expanded=FlashInfer)
load = loader({DenseSpec: FlashInfer, MLASpec: _MLA})
