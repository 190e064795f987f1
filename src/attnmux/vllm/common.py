"""What the dense and the latent backend share: a step's batch, the attentions, and the refusals."""

import functools
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from vllm.config import get_current_vllm_config
from vllm.logger import init_logger
from vllm.v1.attention.backend import AttentionMetadataBuilder

from attnmux.attention import build
from attnmux.batch import Batch
from attnmux.errors import SelectionError
from attnmux.specs import Spec

_KV_DTYPES = {"auto": "auto", "fp8": "fp8", "fp8_e4m3": "fp8"}


@dataclass
class Metadata:
    """One step of the layers that share a block table. vLLM's own code reads or sets all but `batch`."""

    batch: Batch
    causal: bool
    num_actual_tokens: int  # Any rows after these are padding.
    slot_mapping: torch.Tensor
    mm_prefix_range: object | None  # None unless images see themselves. Gemma 4 clears it for some layers.
    # An MLA layer absorbs what it is told are decodes. attnmux makes that choice for each sequence itself.
    num_decodes: int = 0
    num_decode_tokens: int = 0
    num_prefills: int = 0


class Builder(AttentionMetadataBuilder):
    def __init__(
        self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device
    ) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)

    def build(self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False) -> Metadata:
        step = common_attn_metadata
        if isinstance(step.causal, torch.Tensor):
            refuse("causal and bidirectional requests in one step")
        spans = _spans(step.mm_req_doc_ranges or {}, step.seq_lens)
        batch = Batch(step.query_start_loc.diff(), step.seq_lens, step.block_table_tensor, spans=spans)
        return Metadata(batch, step.causal, batch._tokens, step.slot_mapping, spans)


def _spans(ranges: dict[int, list[tuple[int, int]]], kv_lens: torch.Tensor) -> list[list[Any]] | None:
    """vLLM's ranges include their last token, and list the images of later chunks too."""
    if not any(ranges.values()):
        return None
    return [
        [(first, min(last + 1, kv_len)) for first, last in ranges.get(i, ()) if first < kv_len]
        for i, kv_len in enumerate(kv_lens.tolist())
    ]


@functools.cache
def attention(spec: Spec, page_size: int, layout: str | None = None) -> Any:
    """Layers with one spec share an attention, and so a step's plan."""
    attn = build(spec, layout=layout, page_size=page_size)  # type: ignore[call-overload]
    init_logger("vllm.attnmux").info("attnmux: %s", attn.selection._summary())
    return attn


def refuse(what: str) -> NoReturn:
    raise SelectionError(
        f"attnmux cannot serve {what} in vLLM; unset ATTNMUX_VLLM to use vLLM's own attention"
    )


def check_engine() -> None:
    config = get_current_vllm_config()
    parallel, transfer = config.parallel_config, config.kv_transfer_config
    if transfer is not None and transfer.is_kv_transfer_instance:
        # vLLM's CPU kernels order a block's bytes in another way, and a peer or a store may hold either.
        refuse("a KV connector")
    if parallel.decode_context_parallel_size > 1 or parallel.prefill_context_parallel_size > 1:
        refuse("context parallelism")
    if config.model_config.rswa_window is not None:
        refuse("reference sliding window attention")


def kv_dtype_of(cache_dtype: str) -> str:
    """Called while a layer is made, when torch's default dtype is the model's."""
    if f"torch.{cache_dtype}" == str(torch.get_default_dtype()):
        return "auto"
    return _KV_DTYPES.get(cache_dtype) or refuse(
        f"a cache of {cache_dtype} for a model of {torch.get_default_dtype()}"
    )
