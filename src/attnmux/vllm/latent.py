"""vLLM's MLA."""

from typing import Any, NoReturn

import torch
from vllm.model_executor.layers.quantization.utils.quant_utils import get_and_maybe_dequant_weights
from vllm.v1.attention.backend import MLAAttentionImpl, MultipleOf
from vllm.v1.attention.backends.mla.cpu_mla import CPUMLABackend

from attnmux.cache import LatentCache
from attnmux.specs import MLASpec
from attnmux.vllm.common import Builder, Metadata, attention, check_engine, kv_dtype_of, refuse


class LatentBackend(CPUMLABackend):
    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[Any]:
        return [MultipleOf(16)]

    @classmethod
    def get_supported_head_sizes(cls) -> list[int]:
        return []  # Any.

    @classmethod
    def supports_block_size(cls, block_size: int | None) -> bool:
        return block_size is None or block_size % 16 == 0

    @staticmethod
    def get_impl_cls() -> type["LatentImpl"]:
        return LatentImpl

    @staticmethod
    def get_builder_cls() -> type[Builder]:
        return Builder


class LatentImpl(MLAAttentionImpl):
    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int,
        kv_cache_dtype: str,
        attn_type: str,
        q_lora_rank: int | None,
        kv_lora_rank: int,
        qk_nope_head_dim: int,
        qk_rope_head_dim: int,
        qk_head_dim: int,
        v_head_dim: int,
        kv_b_proj: torch.nn.Module,
        **options: Any,
    ) -> None:
        check_engine()
        if unknown := [name for name, value in options.items() if value is not None]:
            refuse(f"MLA with {' and '.join(unknown)}")
        if kv_dtype_of(kv_cache_dtype) != "auto":
            refuse(f"MLA with a cache of {kv_cache_dtype}")
        if getattr(kv_b_proj, "bias", None) is not None:
            refuse("MLA whose kv_b_proj has a bias")
        self.num_heads, self.head_size, self.scale = num_heads, head_size, float(scale)
        self._projection = kv_b_proj
        self._spec = MLASpec(
            heads=num_heads,
            latent_dim=kv_lora_rank,
            rope_dim=qk_rope_head_dim,
            nope_dim=qk_nope_head_dim,
            value_dim=v_head_dim,
            scale=self.scale,
            dtype=torch.get_default_dtype(),
        )
        self._wrapped: tuple[torch.Tensor, Any, LatentCache] | None = None

    def process_weights_after_loading(self, act_dtype: torch.dtype) -> None:
        self._up_proj = get_and_maybe_dequant_weights(self._projection, out_dtype=act_dtype).detach()

    def do_kv_cache_update(
        self,
        kv_c_normed: torch.Tensor,
        k_pe: torch.Tensor,
        kv_cache: torch.Tensor,
        slot_mapping: torch.Tensor,
        kv_cache_dtype: str,
        k_scale: torch.Tensor,
    ) -> None:
        if kv_cache.numel():
            tokens = min(len(k_pe), slot_mapping.numel())  # Either may be padded.
            rows = torch.cat([kv_c_normed[:tokens], k_pe[:tokens].flatten(1)], 1)
            self._served(kv_cache)[1].write(rows, slot_mapping.flatten()[:tokens])

    def forward_mha(
        self,
        q: torch.Tensor,
        kv_c_normed: torch.Tensor,
        k_pe: torch.Tensor,
        kv_c_and_k_pe_cache: torch.Tensor,
        attn_metadata: Metadata,
        k_scale: torch.Tensor,
        output: torch.Tensor,
        output_scale: torch.Tensor | None = None,
    ) -> None:
        """Gets the decodes too, since the metadata counts none."""
        if not attn_metadata.causal or attn_metadata.mm_prefix_range is not None:
            refuse("bidirectional MLA")
        attn, pages = self._served(kv_c_and_k_pe_cache)
        out = output.unflatten(1, (self.num_heads, -1))
        attn(q, None, attn_metadata.batch, pages, up_proj=self._up_proj, out=out)

    def forward_mqa(self, *arguments: Any, **keywords: Any) -> NoReturn:
        refuse("a model that absorbs MLA's projection itself")

    def _served(self, kv_cache: torch.Tensor) -> tuple[Any, LatentCache]:
        if self._wrapped is None or self._wrapped[0] is not kv_cache:
            attn, pages = attention(self._spec, kv_cache.shape[1]), LatentCache(kv_cache)
            pages._store = attn._decode.write_rows
            self._wrapped = kv_cache, attn, pages
        return self._wrapped[1:]
