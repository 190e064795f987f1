"""The adapter of FlashAttention 2."""

from typing import Any

import flash_attn

from attnmux.backends.vendors.base import Adapter, Inputs, Result, loader
from attnmux.backends.vendors.sequences import Sequences, expand_runs
from attnmux.specs import DenseSpec, VisionSpec


class FlashAttention2(Adapter):
    def run(self, sequences: Sequences, inputs: Inputs) -> Result:
        spec, meta, slopes = self.spec, sequences.meta, inputs.call.alibi_slopes
        options: dict[str, Any] = {"softmax_scale": spec.scale, "softcap": spec.softcap or 0.0}
        options |= {"alibi_slopes": slopes, "block_table": inputs.table}
        if sequences.is_decode and inputs.table is not None:
            # The last query needs no causal mask, and without one the library's LSE is right under ALiBi.
            out, lse = flash_attn.flash_attn_with_kvcache(
                q=inputs.q[:, None],
                k_cache=inputs.k,
                v_cache=inputs.v,
                cache_seqlens=meta.kv_lens,
                causal=False,
                window_size=(self.window_left, -1),
                return_softmax_lse=True,
                **options,
            )
            return out[:, 0], lse[..., 0]
        # The library drops a window of max_seqlen_k or more, though it limits queries before the first key.
        longest = max(sequences.max_kv_len, sequences.max_query_len)
        out, lse, _ = flash_attn.flash_attn_varlen_func(
            q=inputs.q,
            k=inputs.k,
            v=inputs.v,
            cu_seqlens_q=meta.cu_seqlens_q,
            cu_seqlens_k=meta.cu_seqlens_k,
            max_seqlen_q=max(sequences.max_query_len, 2),  # With 1, the LSE's heads are reordered.
            max_seqlen_k=longest,
            causal=spec.causal,
            window_size=self.window,
            return_attn_probs=True,
            **options,
        )
        if inputs.wants_lse and slopes is not None and spec.causal and not 0 <= self.window_left < longest:
            # Its causal kernel adds slope * key in place of slope * (key - query), which shifts the LSE.
            lens = meta.cu_seqlens_q.diff()
            runs, steps = expand_runs(lens, sequences.tokens)
            lse = lse - slopes[:, None] * ((meta.kv_lens - lens)[runs] + steps)
        return out, lse.T


load = loader({DenseSpec: FlashAttention2, VisionSpec: FlashAttention2})
