"""FlashAttention 3. Its fp8 kernels need the query in fp8 too, and are not used."""

from typing import Any

import flash_attn_interface
import torch

from attnmux.backends.protocol import Backend
from attnmux.backends.vendors.base import LATENT_DIM, Adapter, Inputs, Result
from attnmux.backends.vendors.latent import VendorMLA
from attnmux.backends.vendors.sequences import Sequences
from attnmux.specs import MLASpec
from attnmux.specs.softmax import GroupedSpec


def load(spec: GroupedSpec | MLASpec, device: torch.device) -> Backend[Any]:
    if isinstance(spec, MLASpec):
        return VendorMLA(spec, device, FlashAttention3, FlashAttention3)
    return FlashAttention3(spec, device)


class FlashAttention3(Adapter):
    def run(self, sequences: Sequences, inputs: Inputs) -> Result:
        spec, at, q, k, qv = self.spec, sequences.at, inputs.q, inputs.k, None
        if self.is_absorbed:
            q, k, qv = q[..., LATENT_DIM:], k[..., LATENT_DIM:], q[..., :LATENT_DIM]
        options = {
            "q": q,
            "qv": qv,
            "cu_seqlens_q": at.query_offsets,
            "max_seqlen_q": sequences.max_query_len,
            "softmax_scale": spec.scale,
            "causal": spec.causal,
            "window_size": self.window,
            "attention_chunk": spec.chunk or 0,
            "softcap": spec.softcap or 0.0,
        }
        if inputs.table is None:
            out, lse = flash_attn_interface.flash_attn_varlen_func(
                k=k,
                v=inputs.v,
                cu_seqlens_k=at.kv_offsets,
                max_seqlen_k=sequences.max_kv_len,
                return_attn_probs=True,
                **options,
            )
        else:
            out, lse, *_ = flash_attn_interface.flash_attn_with_kvcache(
                k_cache=k,
                v_cache=inputs.v,
                cache_seqlens=at.kv_lens,
                page_table=inputs.table,
                return_softmax_lse=True,
                **options,
            )
        return out, lse.T
