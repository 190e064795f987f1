"""FlashAttention 2."""

from typing import Any

import flash_attn
import torch

from attnmux.backends.vendors.base import Adapter, Inputs, Result
from attnmux.backends.vendors.sequences import Sequences, spread
from attnmux.specs.softmax import GroupedSpec


def load(spec: GroupedSpec, device: torch.device) -> Adapter:
    return FlashAttention2(spec, device)


class FlashAttention2(Adapter):
    def run(self, sequences: Sequences, inputs: Inputs) -> Result:
        spec, at = self.spec, sequences.at
        options: dict[str, Any] = {"softmax_scale": spec.scale, "softcap": spec.softcap or 0.0}
        options |= {"alibi_slopes": inputs.alibi_slopes, "block_table": inputs.table}
        if sequences.is_decode and inputs.table is not None:
            # A last query needs no causal mask, and without one ALiBi leaves the LSE alone.
            out, lse = flash_attn.flash_attn_with_kvcache(
                q=inputs.q[:, None],
                k_cache=inputs.k,
                v_cache=inputs.v,
                cache_seqlens=at.kv_lens,
                causal=False,
                window_size=(self.window_left, -1),
                return_softmax_lse=True,
                **options,
            )
            return out[:, 0], lse[..., 0]
        # It drops a window of max_seqlen_k or more, which would still limit queries before the first key.
        longest = max(sequences.max_kv_len, sequences.max_query_len)
        out, lse, _ = flash_attn.flash_attn_varlen_func(
            q=inputs.q,
            k=inputs.k,
            v=inputs.v,
            cu_seqlens_q=at.query_offsets,
            cu_seqlens_k=at.kv_offsets,
            max_seqlen_q=max(sequences.max_query_len, 2),  # With 1, the LSE's heads come in another order.
            max_seqlen_k=longest,
            causal=spec.causal,
            window_size=self.window,
            return_attn_probs=True,
            **options,
        )
        if (
            inputs.wants_lse
            and inputs.alibi_slopes is not None
            and spec.causal
            and not 0 <= self.window_left < longest
        ):
            # Its plain causal kernel adds slope * j, where the definition has slope * (j - p).
            lens = at.query_offsets.diff()
            runs, steps = spread(lens, sequences.tokens)
            lse = lse - inputs.alibi_slopes[:, None] * ((at.kv_lens - lens)[runs] + steps)
        return out, lse.T
