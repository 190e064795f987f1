"""TensorRT-LLM's kernels for Blackwell, through FlashInfer."""

from typing import Any

import flashinfer.decode
import flashinfer.mla
import flashinfer.prefill
import torch

from attnmux.backends.gpu_registry import TRTLLM_MOST_DECODED
from attnmux.backends.protocol import Backend
from attnmux.backends.vendors.base import LATENT_DIM, Adapter, Inputs, Result, from_base_2
from attnmux.backends.vendors.flashinfer import FlashInfer
from attnmux.backends.vendors.latent import VendorMLA
from attnmux.backends.vendors.sequences import Sequences
from attnmux.options import fold, variable
from attnmux.specs import MLASpec
from attnmux.specs.softmax import GroupedSpec

_WORKSPACE_BYTES = 128 << 20
_NOPE_DIM = 128  # The MLA call asks for it, and has no use for it.


def load(spec: GroupedSpec | MLASpec, device: torch.device) -> Backend[Any]:
    return VendorMLA(spec, device, TrtllmMLA) if isinstance(spec, MLASpec) else Trtllm(spec, device)


class _Kernels(Adapter):
    page_size_without_cache = 64

    def _options(self, sequences: Sequences, inputs: Inputs) -> dict[str, Any]:
        # For an LSE it sets aside two floats for each head and query, in steps of 256 queries.
        rows = sequences.count * -(-sequences.max_query_len // 256) * 256 * inputs.wants_lse
        return {
            "workspace_buffer": inputs.q.new_empty(
                _WORKSPACE_BYTES + 8 * self.spec.heads * rows, dtype=torch.uint8
            ),
            # Releases without this argument need a workspace of zeros, and so must fail here.
            "multi_ctas_kv_counter_buffer": None,
            "block_tables": inputs.table,
            "seq_lens": sequences.at.kv_lens,
            "bmm1_scale": self.spec.scale,
            "bmm2_scale": 1.0,
            "backend": "trtllm-gen",
            "return_lse": inputs.wants_lse,
        }


class Trtllm(_Kernels):
    def __init__(self, spec: GroupedSpec, device: torch.device) -> None:
        super().__init__(spec, device)
        is_forced = fold(variable("ATTNMUX_USE_TRTLLM") or "auto") != "auto"
        self._for_crowds = None
        if not (is_forced or spec.sinks or spec.kv_dtype != "auto"):
            self._for_crowds = FlashInfer(spec, device)
            self.detail = (
                f"flashinfer decodes steps of over {TRTLLM_MOST_DECODED} tokens, unless on the device"
            )

    def applies_sinks(self, wants_lse: bool) -> bool:
        return not wants_lse  # Nothing says whether its LSE includes them.

    def run(self, sequences: Sequences, inputs: Inputs) -> Result:
        # FlashInfer plans on the host, which a graph cannot replay.
        is_crowd = sequences.is_decode and sequences.tokens > TRTLLM_MOST_DECODED and not sequences.on_device
        if is_crowd and sequences.is_paged and self._for_crowds is not None:
            return self._for_crowds.run(sequences, inputs)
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
                cum_seq_lens_q=sequences.at.query_offsets,
                cum_seq_lens_kv=sequences.at.kv_offsets,
                **options,
            )
        return (result[0], from_base_2(result[1])) if inputs.wants_lse else (result, None)


class TrtllmMLA(_Kernels):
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
