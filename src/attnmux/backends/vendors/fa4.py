"""The adapter of FlashAttention 4. Its fp8 kernels need the query in fp8 too, so they are not used."""

from functools import partial

import torch
from flash_attn.cute import flash_attn_varlen_func

from attnmux import hardware
from attnmux.backends.vendors.base import LATENT_DIM, Adapter, Inputs, Result, loader
from attnmux.backends.vendors.latent import VendorMLA
from attnmux.backends.vendors.sequences import Sequences
from attnmux.specs import DenseSpec, MLASpec, VisionSpec
from attnmux.specs.softmax import GroupedSpec


class FlashAttention4(Adapter):
    def __init__(self, spec: GroupedSpec, device: torch.device) -> None:
        super().__init__(spec, device)
        self._can_split = hardware.generation_of(device) != "sm90"

    def applies_sinks(self, wants_lse: bool) -> bool:
        return True

    def run(self, sequences: Sequences, inputs: Inputs) -> Result:
        spec, meta, q, k, qv = self.spec, sequences.meta, inputs.q, inputs.k, None
        if self.is_absorbed:  # It takes the rotary channels as q and k, and the query's latent as qv.
            q, k, qv = q[..., LATENT_DIM:], k[..., LATENT_DIM:], q[..., :LATENT_DIM]
        is_paged = inputs.table is not None
        out, lse = flash_attn_varlen_func(
            q=q,
            k=k,
            v=inputs.v,
            qv=qv,
            cu_seqlens_q=meta.cu_seqlens_q,
            cu_seqlens_k=None if is_paged else meta.cu_seqlens_k,
            seqused_k=meta.kv_lens if is_paged else None,
            page_table=inputs.table,
            max_seqlen_q=sequences.max_query_len,
            max_seqlen_k=sequences.max_kv_len,
            softmax_scale=spec.scale,
            causal=spec.causal,
            # Here no limit is None, and not -1.
            window_size=tuple(None if reach < 0 else reach for reach in self.window),
            learnable_sink=inputs.sinks,
            softcap=spec.softcap or 0.0,
            num_splits=0 if sequences.is_decode and self._can_split else 1,  # 0 lets the library choose.
            return_lse=inputs.wants_lse,
        )
        return out, lse if lse is None or self.is_absorbed else lse.T


_MLA = partial(VendorMLA, absorbed=FlashAttention4, expanded=FlashAttention4)
load = loader({DenseSpec: FlashAttention4, VisionSpec: FlashAttention4, MLASpec: _MLA})
