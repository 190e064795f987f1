"""FlashAttention 4. Its fp8 kernels need the query in fp8 too, and are not used."""

from typing import Any

import torch
from flash_attn.cute import flash_attn_varlen_func

from attnmux import hardware
from attnmux.backends.protocol import Backend
from attnmux.backends.vendors.base import LATENT_DIM, Adapter, Inputs, Result
from attnmux.backends.vendors.latent import VendorMLA
from attnmux.backends.vendors.sequences import Sequences
from attnmux.specs import MLASpec
from attnmux.specs.softmax import GroupedSpec


def load(spec: GroupedSpec | MLASpec, device: torch.device) -> Backend[Any]:
    if isinstance(spec, MLASpec):
        return VendorMLA(spec, device, FlashAttention4, FlashAttention4)
    return FlashAttention4(spec, device)


class FlashAttention4(Adapter):
    def __init__(self, spec: GroupedSpec, device: torch.device) -> None:
        super().__init__(spec, device)
        self._can_split = hardware.generation_of(device) != "sm90"

    def applies_sinks(self, wants_lse: bool) -> bool:
        return True

    def run(self, sequences: Sequences, inputs: Inputs) -> Result:
        spec, at, q, k, qv = self.spec, sequences.at, inputs.q, inputs.k, None
        if self.is_absorbed:
            q, k, qv = q[..., LATENT_DIM:], k[..., LATENT_DIM:], q[..., :LATENT_DIM]
        is_paged = inputs.table is not None
        out, lse = flash_attn_varlen_func(
            q=q,
            k=k,
            v=inputs.v,
            qv=qv,
            cu_seqlens_q=at.query_offsets,
            cu_seqlens_k=None if is_paged else at.kv_offsets,
            seqused_k=at.kv_lens if is_paged else None,
            page_table=inputs.table,
            max_seqlen_q=sequences.max_query_len,
            max_seqlen_k=sequences.max_kv_len,
            softmax_scale=spec.scale,
            causal=spec.causal,
            # Only None is no limit here.
            window_size=tuple(None if reach < 0 else reach for reach in self.window),
            learnable_sink=inputs.sinks,
            softcap=spec.softcap or 0.0,
            num_splits=0 if sequences.is_decode and self._can_split else 1,  # 0 leaves it to the library.
            return_lse=inputs.wants_lse,
        )
        return out, lse if lse is None or self.is_absorbed else lse.T
