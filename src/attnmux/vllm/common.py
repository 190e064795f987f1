"""What the dense and the MLA backend share: a step's metadata, and the refusal of what they cannot serve."""

from dataclasses import dataclass
from typing import Any, NoReturn, TypeVar

import torch
from vllm.config import VllmConfig, get_current_vllm_config
from vllm.logger import init_logger
from vllm.v1.attention.backend import AttentionMetadataBuilder, CommonAttentionMetadata, MultipleOf
from vllm.v1.kv_cache_interface import KVCacheSpec

from attnmux import SelectionError
from attnmux.attention import Attention
from attnmux.vllm.batches import Batches, Ranges

AttentionT = TypeVar("AttentionT", bound=Attention[Any])
_KV_DTYPES = {"auto": "auto", "fp8": "fp8", "fp8_e4m3": "fp8"}


@dataclass
class Metadata:
    """One step of the layers that share a block table. vLLM's own code reads or sets all but `batches`.

    Attributes:
        batches: The step's lengths, block table and spans.
        causal: Whether a query sees no later key, outside its span.
        num_actual_tokens: The number of real tokens. Any rows after them are padding.
        slot_mapping: Where each new token is stored, which attnmux calls its location.
        mm_prefix_range: None unless the tokens of an image all see each other. Up to vLLM 0.35, Gemma 4
            sets it to None for the layers in which they do not. From then on it clears their `use_mm_prefix`.
        num_decodes: This and the other two counts stay 0. vLLM's MLA layer would absorb the projection for
            whatever it is told are decodes, and attnmux makes that choice itself for each sequence.
    """

    batches: Batches
    causal: bool
    num_actual_tokens: int
    slot_mapping: torch.Tensor
    mm_prefix_range: list[Ranges] | None
    num_decodes: int = 0
    num_decode_tokens: int = 0
    num_prefills: int = 0


class MetadataBuilder(AttentionMetadataBuilder):
    """Turns vLLM's description of a step into `Metadata`. The base class's `__init__` is abstract."""

    def __init__(
        self,
        kv_cache_spec: KVCacheSpec,
        layer_names: list[str],
        vllm_config: VllmConfig,
        device: torch.device,
    ) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)

    def build(
        self, common_prefix_len: int, common_attn_metadata: CommonAttentionMetadata, fast_build: bool = False
    ) -> Metadata:
        step = common_attn_metadata
        # Where vLLM says for each request whether it is causal, the layers are, and spans open the others.
        causal, by_request = (
            (True, step.causal) if isinstance(step.causal, torch.Tensor) else (step.causal, None)
        )
        query_lens, images = step.query_start_loc.diff(), step.mm_req_doc_ranges or {}
        batches = Batches(query_lens, step.seq_lens, step.block_table_tensor, images, by_request)
        return Metadata(batches, causal, sum(batches.plain.query_lens), step.slot_mapping, batches.images)


class BackendMixin:
    """What both backends tell vLLM in place of the backends that they derive from."""

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: KVCacheSpec | None = None) -> list[MultipleOf]:
        return [MultipleOf(16)]

    @classmethod
    def get_supported_head_sizes(cls) -> list[int]:
        return []  # To vLLM, this means any size.

    @classmethod
    def supports_kv_cache_dtype(cls, kv_cache_dtype: str | None) -> bool:
        return True  # vLLM's own answer depends on the CPU. A layer refuses what attnmux cannot serve.

    @staticmethod
    def get_builder_cls() -> type[MetadataBuilder]:
        return MetadataBuilder


def logged(attn: AttentionT) -> AttentionT:
    """Say in vLLM's log which backends serve a new attention. A selection's repr has that in one line."""
    summary = repr(attn.selection).removeprefix("<Selection ").removesuffix(">")
    init_logger("vllm.attnmux").info("attnmux: %s", summary)
    return attn


def refuse(what: str) -> NoReturn:
    raise SelectionError(
        f"attnmux cannot serve {what} in vLLM; unset ATTNMUX_VLLM to use vLLM's own attention"
    )


def check_supported(kind: str, other_options: dict[str, object]) -> None:
    """Refuse the engine's settings that attnmux cannot serve, and any option of a layer that it ignores."""
    config = get_current_vllm_config()
    parallel, transfer = config.parallel_config, config.kv_transfer_config
    if transfer is not None and transfer.is_kv_transfer_instance:
        # vLLM's CPU kernels order a block's bytes in another way, and the other end may use either order.
        refuse("a KV connector")
    if parallel.decode_context_parallel_size > 1 or parallel.prefill_context_parallel_size > 1:
        refuse("context parallelism")
    if config.model_config.rswa_window is not None:
        refuse("reference sliding window attention")
    if unknown := [name for name, value in other_options.items() if value is not None]:
        refuse(f"{kind} with {' and '.join(unknown)}")


def kv_dtype_of(cache_dtype: str) -> str:
    """A spec's `kv_dtype` for vLLM's name. While a layer is made, torch's default dtype is the model's."""
    dtype = torch.get_default_dtype()
    if f"torch.{cache_dtype}" == str(dtype):
        return "auto"
    return _KV_DTYPES.get(cache_dtype) or refuse(f"a cache of {cache_dtype} for a model of {dtype}")
