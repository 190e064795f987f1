"""attnmux as vLLM's backend for MLA."""

import functools
from typing import NoReturn

import torch
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.quantization.utils.quant_utils import get_and_maybe_dequant_weights
from vllm.v1.attention.backend import MLAAttentionImpl
from vllm.v1.attention.backends.mla.cpu_mla import CPUMLABackend

from attnmux import LatentCache, MLASpec, build
from attnmux.attention import MLAAttention
from attnmux.vllm.common import BackendMixin, Metadata, check_supported, kv_dtype_of, logged, refuse


@functools.cache
def _shared_attention(spec: MLASpec, page_size: int) -> MLAAttention:
    """Layers with the same spec share one attention, so that a step is planned once for all of them."""
    return logged(build(spec, page_size=page_size))


class LatentBackend(BackendMixin, CPUMLABackend):
    """The replacement of vLLM's CPU_MLA and AMX_MLA."""

    @classmethod
    def supports_block_size(cls, block_size: int | None) -> bool:
        return block_size is None or block_size % 16 == 0

    @staticmethod
    def get_impl_cls() -> type["LatentImpl"]:
        return LatentImpl


class LatentImpl(MLAAttentionImpl):
    """One layer's attention. vLLM dictates the signatures, and reads the public attributes."""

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
        **options: object,
    ) -> None:
        check_supported("MLA", options)
        if kv_dtype_of(kv_cache_dtype) != "auto":
            refuse(f"MLA with a cache of {kv_cache_dtype}")
        if getattr(kv_b_proj, "bias", None) is not None:
            refuse("MLA whose kv_b_proj has a bias")
        self.num_heads, self.head_size, self.scale = num_heads, head_size, float(scale)
        self._projection = kv_b_proj
        lora = get_current_vllm_config().lora_config
        adapted = [] if lora is None else lora.target_modules or ["kv_b_proj"]
        self._may_be_adapted = any(name.endswith("kv_b_proj") for name in adapted)
        self._spec = MLASpec(
            heads=num_heads,
            latent_dim=kv_lora_rank,
            rope_dim=qk_rope_head_dim,
            nope_dim=qk_nope_head_dim,
            value_dim=v_head_dim,
            scale=self.scale,
            dtype=torch.get_default_dtype(),
        )
        self._wrapped: tuple[torch.Tensor, MLAAttention, LatentCache] | None = None

    def process_weights_after_loading(self, act_dtype: torch.dtype) -> None:
        # From 0.35, vLLM marks the projection and applies its adapters, which `_up_proj` would leave out.
        if self._may_be_adapted and getattr(self._projection, "is_mla_kv_b_proj", False):
            refuse("MLA with LoRA, unless --lora-target-modules leaves out kv_b_proj,")
        self._up_proj = get_and_maybe_dequant_weights(self._projection, out_dtype=act_dtype).detach()

    def do_kv_cache_update(
        self,
        kv_c_normed: torch.Tensor,
        k_pe: torch.Tensor,
        kv_cache: torch.Tensor,
        slot_mapping: torch.Tensor,
        kv_cache_dtype: str,
        k_scale: torch.Tensor,
        skip_scale: bool = False,  # It concerns only a quantised cache, which is refused.
    ) -> None:
        if kv_cache.numel():
            tokens = min(len(k_pe), slot_mapping.numel())  # Either may be padded.
            rows = torch.cat([kv_c_normed[:tokens], k_pe[:tokens].flatten(1)], 1)
            self._attention_and_cache(kv_cache)[1].write(rows, slot_mapping.flatten()[:tokens])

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
        """Attend for the whole step. vLLM means this for prefills, but `Metadata` reports no decodes."""
        batches = attn_metadata.batches
        if not attn_metadata.causal or batches.images is not None or batches.longest_bidirectional:
            refuse("bidirectional MLA")
        attn, cache = self._attention_and_cache(kv_c_and_k_pe_cache)
        out = output.unflatten(1, (self.num_heads, -1))
        attn(q, None, batches.plain, cache, up_proj=self._up_proj, out=out)

    def forward_mqa(self, *arguments: object, **keywords: object) -> NoReturn:
        refuse("a model that absorbs MLA's projection itself")

    def _attention_and_cache(self, kv_cache: torch.Tensor) -> tuple[MLAAttention, LatentCache]:
        """Wrap vLLM's tensor, and do so again only if it changes. Only the tensor tells the page size."""
        if self._wrapped is None or self._wrapped[0] is not kv_cache:
            attn = _shared_attention(self._spec, kv_cache.shape[1])
            self._wrapped = kv_cache, attn, attn.wrap_cache(kv_cache)
        return self._wrapped[1:]
