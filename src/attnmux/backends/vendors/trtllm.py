"""The adapter of TensorRT-LLM's kernels for Blackwell, which FlashInfer ships."""

from functools import partial
from typing import Any

import flashinfer.decode
import flashinfer.mla
import flashinfer.prefill
import torch

from attnmux.backends.gpu_registry import TRTLLM_MAX_DECODE_TOKENS
from attnmux.backends.vendors.base import LATENT_DIM, Adapter, Inputs, Result, from_base_2, loader
from attnmux.backends.vendors.flashinfer import FlashInfer
from attnmux.backends.vendors.latent import VendorMLA
from attnmux.backends.vendors.sequences import Sequences
from attnmux.options import fold, variable
from attnmux.specs import DenseSpec, MLASpec
from attnmux.specs.softmax import GroupedSpec

_WORKSPACE_BYTES = 128 << 20
_NOPE_DIM = 128  # The MLA call requires this argument, and does not use it.


class _TrtllmAdapter(Adapter):
    def page_size_without_cache(self, sequences: Sequences) -> int:
        return 64

    def _options(self, sequences: Sequences, inputs: Inputs) -> dict[str, Any]:
        """Gives the arguments that all three of the library's calls take."""
        # For an LSE the library needs two floats for each head and query, in steps of 256 queries.
        rows = sequences.count * -(-sequences.max_query_len // 256) * 256 * inputs.wants_lse
        size = _WORKSPACE_BYTES + 8 * self.spec.heads * rows
        return {
            "workspace_buffer": inputs.q.new_empty(size, dtype=torch.uint8),
            # Releases without this argument need a workspace of zeros, and so must fail here.
            "multi_ctas_kv_counter_buffer": None,
            "block_tables": inputs.table,
            "seq_lens": sequences.meta.kv_lens,
            "bmm1_scale": self.spec.scale,
            "bmm2_scale": 1.0,
            "backend": "trtllm-gen",
            "return_lse": inputs.wants_lse,
        }


class Trtllm(_TrtllmAdapter):
    """Hands large decode steps to FlashInfer's own kernel, as vLLM does."""

    def __init__(self, spec: GroupedSpec, device: torch.device) -> None:
        super().__init__(spec, device)
        is_forced = fold(variable("ATTNMUX_USE_TRTLLM") or "auto") != "auto"
        self._for_large_steps = None
        if not (is_forced or spec.sinks or spec.kv_dtype != "auto"):
            self._for_large_steps = FlashInfer(spec, device)
            self.detail = (
                f"flashinfer decodes steps of over {TRTLLM_MAX_DECODE_TOKENS} tokens, unless on the device"
            )

    def applies_sinks(self, wants_lse: bool) -> bool:
        return not wants_lse  # It is not documented whether the LSE includes them.

    def run(self, sequences: Sequences, inputs: Inputs) -> Result:
        # A batch on the device stays here, because FlashInfer would need wrappers of its own for it.
        is_large = (
            sequences.is_decode and sequences.tokens > TRTLLM_MAX_DECODE_TOKENS and not sequences.on_device
        )
        if is_large and sequences.is_paged and self._for_large_steps is not None:
            return self._for_large_steps.run(sequences, inputs)
        options = self._options(sequences, inputs) | {
            "query": inputs.q,
            "kv_cache": (inputs.k.transpose(1, 2), inputs.v.transpose(1, 2)),
            "kv_layout": "HND",
            "window_left": self.window_left,
            "sinks": inputs.sinks,
            "out": inputs.out,
        }
        if sequences.is_decode:
            result = flashinfer.decode.trtllm_batch_decode_with_kv_cache(
                max_seq_len=sequences.max_kv_len, **options
            )
        else:
            result = flashinfer.prefill.trtllm_batch_context_with_kv_cache(
                max_q_len=sequences.max_query_len,
                max_kv_len=sequences.max_kv_len,
                batch_size=sequences.count,
                cum_seq_lens_q=sequences.meta.cu_seqlens_q,
                cum_seq_lens_kv=sequences.meta.cu_seqlens_k,
                **options,
            )
        return (result[0], from_base_2(result[1])) if inputs.wants_lse else (result, None)


class TrtllmMLA(_TrtllmAdapter):
    def run(self, sequences: Sequences, inputs: Inputs) -> Result:
        result = flashinfer.mla.trtllm_batch_decode_with_kv_cache_mla(
            query=inputs.q[:, None],
            kv_cache=inputs.k[:, :, 0],
            qk_nope_head_dim=_NOPE_DIM,
            kv_lora_rank=LATENT_DIM,
            qk_rope_head_dim=self.spec.head_dim - LATENT_DIM,
            max_seq_len=sequences.max_kv_len,
            **self._options(sequences, inputs),
        )
        if not inputs.wants_lse:
            return result[:, 0], None
        return result[0][:, 0], from_base_2(result[1].view(sequences.tokens, -1))


_MLA = partial(VendorMLA, absorbed=TrtllmMLA, expanded=None)
load = loader({DenseSpec: Trtllm, MLASpec: _MLA})
