"""The adapter of FlashAttention 3. Its fp8 kernels need the query in fp8 too, so they are not used."""

from functools import partial

import flash_attn_interface

from attnmux.backends.vendors.base import LATENT_DIM, Adapter, Inputs, Result, loader
from attnmux.backends.vendors.latent import VendorMLA
from attnmux.backends.vendors.sequences import Sequences
from attnmux.specs import DenseSpec, MLASpec, VisionSpec


class FlashAttention3(Adapter):
    def run(self, sequences: Sequences, inputs: Inputs) -> Result:
        spec, meta, q, k, qv = self.spec, sequences.meta, inputs.q, inputs.k, None
        if self.is_absorbed:  # It takes the rotary channels as q and k, and the query's latent as qv.
            q, k, qv = q[..., LATENT_DIM:], k[..., LATENT_DIM:], q[..., :LATENT_DIM]
        options = {
            "q": q,
            "qv": qv,
            "cu_seqlens_q": meta.cu_seqlens_q,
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
                cu_seqlens_k=meta.cu_seqlens_k,
                max_seqlen_k=sequences.max_kv_len,
                return_attn_probs=True,
                **options,
            )
        else:
            out, lse, *_ = flash_attn_interface.flash_attn_with_kvcache(
                k_cache=k,
                v_cache=inputs.v,
                cache_seqlens=meta.kv_lens,
                page_table=inputs.table,
                return_softmax_lse=True,
                **options,
            )
        return out, lse.T


_MLA = partial(VendorMLA, absorbed=FlashAttention3, expanded=FlashAttention3)
load = loader({DenseSpec: FlashAttention3, VisionSpec: FlashAttention3, MLASpec: _MLA})
