"""vLLM's dense attention: decoders, encoders and cross-attention."""

from typing import Any

import torch
from vllm.v1.attention.backend import AttentionImpl, AttentionType, MultipleOf
from vllm.v1.attention.backends.cpu_attn import CPUAttentionBackend

from attnmux.cache import PagedCache
from attnmux.specs import DenseSpec, NeoSpec
from attnmux.vllm.common import Builder, Metadata, attention, check_engine, kv_dtype_of, refuse

_ANY_PAGE_SIZE = 16  # For encoders, which have no cache.


class DenseBackend(CPUAttentionBackend):
    """It keeps vLLM's separate call for the cache update.

    vLLM reuses a compiled model whichever backend it was compiled with, so both must give one graph.
    """

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[Any]:
        return [MultipleOf(16)]

    @classmethod
    def get_supported_head_sizes(cls) -> list[int]:
        return []  # Any.

    @staticmethod
    def get_impl_cls() -> type["DenseImpl"]:
        return DenseImpl

    @staticmethod
    def get_builder_cls() -> type[Builder]:
        return Builder


class DenseImpl(AttentionImpl):
    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int,
        alibi_slopes: list[float] | None,
        sliding_window: int | None,
        kv_cache_dtype: str,
        logits_soft_cap: float | None = None,
        attn_type: str = AttentionType.DECODER,
        kv_sharing_target_layer_name: str | None = None,
        sinks: torch.Tensor | None = None,
        **options: Any,
    ) -> None:
        check_engine()
        if unknown := [name for name, value in options.items() if value is not None]:
            refuse(f"attention with {' and '.join(unknown)}")
        self.num_heads, self.num_kv_heads, self.head_size = num_heads, num_kv_heads, head_size
        self.scale, self.kv_cache_dtype, self.sinks = float(scale), kv_cache_dtype, sinks
        self._slopes = None if alibi_slopes is None else torch.tensor(alibi_slopes, dtype=torch.float32)
        self._has_cache = attn_type not in (AttentionType.ENCODER, AttentionType.ENCODER_ONLY)
        self._fields: dict[str, Any] = {
            "heads": num_heads,
            "kv_heads": num_kv_heads,
            "head_dim": head_size,
            "scale": self.scale,
            "window": None if sliding_window in (None, -1) else sliding_window,
            "softcap": logits_soft_cap or None,
            "alibi": alibi_slopes is not None,
            "sinks": sinks is not None,
            "dtype": torch.get_default_dtype(),
            "kv_dtype": kv_dtype_of(kv_cache_dtype) if self._has_cache else "auto",
        }
        self._attentions: dict[tuple[Any, ...], Any] = {}
        self._wrapped: tuple[torch.Tensor, tuple[float, float], PagedCache] | None = None

    def do_kv_cache_update(
        self,
        layer: Any,
        key: torch.Tensor,
        value: torch.Tensor,
        kv_cache: torch.Tensor,
        slot_mapping: torch.Tensor,
    ) -> None:
        if self._has_cache and kv_cache.numel():
            tokens = min(len(key), len(slot_mapping))  # Either may be padded.
            self._pages(layer, kv_cache).write(key[:tokens], value[:tokens], slot_mapping[:tokens])

    def forward(
        self,
        layer: Any,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        kv_cache: torch.Tensor,
        attn_metadata: Metadata | None,
        output: torch.Tensor,
        output_scale: torch.Tensor | None = None,
        output_block_scale: torch.Tensor | None = None,
    ) -> torch.Tensor:
        if output_scale is not None or output_block_scale is not None:
            refuse("a quantised output")
        if attn_metadata is None:  # A warm-up.
            return output.zero_()
        tokens, batch = attn_metadata.num_actual_tokens, attn_metadata.batch
        pages = self._pages(layer, kv_cache) if self._has_cache else None
        k, v = (key[:tokens], value[:tokens]) if pages is None else (None, None)
        page_size = _ANY_PAGE_SIZE if pages is None else kv_cache.shape[2]
        attn = self._attention(
            layer, page_size, attn_metadata.causal, attn_metadata.mm_prefix_range is not None
        )
        attn(
            query[:tokens],
            k,
            v,
            batch,
            pages,
            sinks=self.sinks,
            alibi_slopes=self._slopes,
            out=output[:tokens],
        )
        if tokens < len(output):
            output[tokens:] = 0
        return output

    def _attention(self, layer: Any, page_size: int, causal: bool = True, has_images: bool = False) -> Any:
        """vLLM tells these only once the layer has been made."""
        if (attn := self._attentions.get(key := (page_size, causal, has_images))) is None:
            fields = self._fields | {"value_dim": layer.head_size_v}
            spec = NeoSpec(**fields) if causal and has_images else DenseSpec(**fields, causal=causal)
            attn = self._attentions[key] = attention(spec, page_size, "HND")
        return attn

    def _pages(self, layer: Any, kv_cache: torch.Tensor) -> PagedCache:
        """A head's part of a block holds its keys and then its values, so that each is read in order."""
        scales = layer._k_scale_float, layer._v_scale_float
        if self._wrapped is None or self._wrapped[0] is not kv_cache or self._wrapped[1] != scales:
            blocks, heads, page_size, _ = kv_cache.shape
            halves = kv_cache.view(blocks, heads, -1).tensor_split([page_size * self.head_size], 2)
            k, v = (half.unflatten(2, (page_size, -1)) for half in halves)
            k_scale, v_scale = scales if self._fields["kv_dtype"] == "fp8" else (None, None)
            pages = PagedCache(k, v, "HND", k_scale=k_scale, v_scale=v_scale)
            pages._store = self._attention(layer, page_size)._decode.write
            self._wrapped = kv_cache, scales, pages
        return self._wrapped[2]
