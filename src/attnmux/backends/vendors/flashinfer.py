"""FlashInfer's own kernels, through the wrappers that plan a batch on the host."""

import abc
import functools
import threading
from dataclasses import dataclass
from typing import Any

import flashinfer
import flashinfer.mla
import torch

from attnmux import hardware
from attnmux.backends.protocol import Backend
from attnmux.backends.vendors.base import LATENT_DIM, Adapter, Inputs, Result, from_base_2
from attnmux.backends.vendors.latent import VendorMLA
from attnmux.backends.vendors.sequences import Sequences, offsets_of
from attnmux.cache.formats import FP8
from attnmux.specs import MLASpec
from attnmux.specs.softmax import GroupedSpec

_WORKSPACE_BYTES = 384 << 20
_turn = threading.Lock()  # A call is several kernels that share the workspace.


def load(spec: GroupedSpec | MLASpec, device: torch.device) -> Backend[Any]:
    if isinstance(spec, MLASpec):
        return VendorMLA(spec, device, FlashInferMLA, FlashInfer)
    return FlashInfer(spec, device)


@functools.cache
def _workspace(device: torch.device, stream: object) -> torch.Tensor:
    with torch.inference_mode(False):
        return torch.empty(_WORKSPACE_BYTES, dtype=torch.uint8, device=device)


@dataclass
class _Slot:
    """A wrapper holds one plan at a time."""

    wrapper: Any
    plan_was_sent: Any  # An event.
    sequences: Sequences | None = None


def _page_lists(sequences: Sequences, size: int) -> tuple[torch.Tensor, torch.Tensor]:
    """The page table as offsets into one list, on the host."""
    table, counts = sequences.planned.keys, -(-sequences.planned.kv_lens // size)
    offsets = offsets_of(counts).int()
    if not sequences.is_paged:
        return offsets, torch.arange(int(offsets[-1]), dtype=torch.int32, device="cpu")
    return offsets, table[torch.arange(table.shape[1], device="cpu") < counts[:, None]]


class _Wrapped(Adapter):
    def __init__(self, spec: GroupedSpec, device: torch.device) -> None:
        super().__init__(spec, device)
        self._slots: dict[object, _Slot] = {}
        # On later GPUs "auto" may pick kernels that it downloads, or that give no LSE.
        self._kernels = "auto" if hardware.generation_of(device) == "sm90" else "fa2"

    @abc.abstractmethod
    def _wrapper_for(self, sequences: Sequences) -> functools.partial[Any]: ...

    @abc.abstractmethod
    def _plan(self, wrapper: Any, sequences: Sequences, inputs: Inputs) -> None: ...

    @abc.abstractmethod
    def _run(self, wrapper: Any, inputs: Inputs) -> tuple[torch.Tensor, torch.Tensor]: ...

    def run(self, sequences: Sequences, inputs: Inputs) -> Result:
        module, make = torch.get_device_module(self.device), self._wrapper_for(sequences)
        stream = module.current_stream(self.device)
        key = (make.func, stream, inputs.k.dtype)
        with _turn:
            if (slot := self._slots.get(key)) is None:
                with torch.inference_mode(False):
                    wrapper = make(float_workspace_buffer=_workspace(self.device, stream))
                slot = self._slots[key] = _Slot(wrapper, module.Event())
            if slot.sequences is not sequences:
                # Planning overwrites pinned memory, from which the GPU may not yet have taken the last plan.
                slot.plan_was_sent.synchronize()
                slot.sequences = None
                with torch.inference_mode(False):  # A later plan may reuse its buffers.
                    self._plan(slot.wrapper, sequences, inputs)
                slot.plan_was_sent.record(stream)
                slot.sequences = sequences
            out, lse = self._run(slot.wrapper, inputs)
        return out, from_base_2(lse) if inputs.wants_lse else None


class FlashInfer(_Wrapped):
    """Sinks come from the LSE: these wrappers take the argument, and ignore it."""

    def _wrapper_for(self, sequences: Sequences) -> functools.partial[Any]:
        if not sequences.is_paged:
            return functools.partial(flashinfer.BatchPrefillWithRaggedKVCacheWrapper, backend=self._kernels)
        if not sequences.is_decode:
            return functools.partial(flashinfer.BatchPrefillWithPagedKVCacheWrapper, backend=self._kernels)
        # Without tensor cores it knows only a few sizes of group.
        return functools.partial(
            flashinfer.BatchDecodeWithPagedKVCacheWrapper, use_tensor_cores=True, backend="fa2"
        )

    def _plan(self, wrapper: Any, sequences: Sequences, inputs: Inputs) -> None:
        spec, planned, size = self.spec, sequences.planned, sequences.page_size
        options = {"num_qo_heads": spec.heads, "num_kv_heads": spec.kv_heads, "sm_scale": spec.scale}
        options |= {"window_left": self.window_left, "logits_soft_cap": spec.softcap or 0.0}
        types = {"q_data_type": inputs.q.dtype, "kv_data_type": inputs.k.dtype}
        prefill = {"qo_indptr": planned.query_offsets, "causal": spec.causal, **options, **types}
        prefill |= {"head_dim_qk": spec.head_dim, "head_dim_vo": spec.value_dim}
        if not sequences.is_paged:
            wrapper.plan(kv_indptr=planned.kv_offsets, **prefill)
            return
        (offsets, pages), in_last = _page_lists(sequences, size), (planned.kv_lens - 1) % size + 1
        if sequences.is_decode:
            lists = {"indptr": offsets, "indices": pages, "last_page_len": in_last}
            wrapper.plan(head_dim=spec.head_dim, page_size=size, **lists, **options, **types)
        else:
            lists = {"paged_kv_indptr": offsets, "paged_kv_indices": pages, "paged_kv_last_page_len": in_last}
            wrapper.plan(page_size=size, **lists, **prefill)

    def _run(self, wrapper: Any, inputs: Inputs) -> tuple[torch.Tensor, torch.Tensor]:
        keys = (
            {"k": inputs.k, "v": inputs.v}
            if inputs.table is None
            else {"paged_kv_cache": (inputs.k, inputs.v)}
        )
        out, lse = wrapper.run(q=inputs.q, out=inputs.out, return_lse=True, **keys)
        return out, lse


class FlashInferMLA(_Wrapped):
    page_size_without_cache = 16

    def _wrapper_for(self, sequences: Sequences) -> functools.partial[Any]:
        return functools.partial(flashinfer.mla.BatchMLAPagedAttentionWrapper, backend=self._kernels)

    def _plan(self, wrapper: Any, sequences: Sequences, inputs: Inputs) -> None:
        planned, size = sequences.planned, inputs.k.shape[1]
        offsets, pages = _page_lists(sequences, size)
        wrapper.plan(
            metadata=flashinfer.mla.MLAPlanMetadata.csr(
                qo_indptr=planned.query_offsets,
                kv_indptr=offsets,
                kv_indices=pages,
                kv_len_arr=planned.kv_lens,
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

    def _run(self, wrapper: Any, inputs: Inputs) -> tuple[torch.Tensor, torch.Tensor]:
        scales = {"ckv_scale": 1.0, "kpe_scale": 1.0} if inputs.k.dtype is FP8 else {}
        out, lse = wrapper.run(
            query=inputs.q, kv_cache=inputs.k[:, :, 0], out=inputs.out, return_lse=True, **scales
        )
        return out, lse
