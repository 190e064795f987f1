"""attnmux as vLLM's backend for dense attention, in decoders, encoders and cross-attention."""

import functools
from typing import Any

import torch
from vllm.v1.attention.backend import AttentionImpl, AttentionLayer, AttentionType
from vllm.v1.attention.backends.cpu_attn import CPUAttentionBackend

from attnmux import DenseAttention, DenseSpec, NeoSpec, PagedCache, build
from attnmux.vllm.common import BackendMixin, Metadata, check_supported, kv_dtype_of, logged, refuse

_ANY_PAGE_SIZE = 16  # An encoder has no cache, so its page size does not matter.


@functools.cache
def _shared_attention(spec: DenseSpec, page_size: int) -> DenseAttention:
    """Layers with the same spec share one attention, so that a step is planned once for all of them."""
    return logged(build(spec, layout="HND", page_size=page_size))


class DenseBackend(BackendMixin, CPUAttentionBackend):
    """The replacement of vLLM's CPU_ATTN.

    Like that one, it updates the cache in a call of its own, before `forward`. vLLM reuses a compiled model
    whichever backend it was compiled with, so both backends must give the same graph.
    """

    @staticmethod
    def get_impl_cls() -> type["DenseImpl"]:
        return DenseImpl


class DenseImpl(AttentionImpl):
    """One layer's attention. vLLM dictates the signatures, and reads the public attributes."""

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
        **options: object,
    ) -> None:
        check_supported("attention", options)
        self.num_heads, self.num_kv_heads, self.head_size = num_heads, num_kv_heads, head_size
        self.scale, self.kv_cache_dtype, self.sinks = float(scale), kv_cache_dtype, sinks
        self._slopes = None if alibi_slopes is None else torch.tensor(alibi_slopes, dtype=torch.float32)
        self._has_cache = attn_type not in (AttentionType.ENCODER, AttentionType.ENCODER_ONLY)
        self._spec_fields: dict[str, Any] = {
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
        self._attentions: dict[tuple[int, bool, bool], DenseAttention] = {}
        self._wrapped: tuple[torch.Tensor, tuple[float, float], PagedCache] | None = None

    def do_kv_cache_update(
        self,
        layer: AttentionLayer,
        key: torch.Tensor,
        value: torch.Tensor,
        kv_cache: torch.Tensor,
        slot_mapping: torch.Tensor,
    ) -> None:
        if self._has_cache and kv_cache.numel():
            tokens = min(len(key), len(slot_mapping))  # Either may be padded.
            self._cache(layer, kv_cache).write(key[:tokens], value[:tokens], slot_mapping[:tokens])

    def forward(
        self,
        layer: AttentionLayer,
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
        if attn_metadata is None:  # vLLM is only warming up.
            return output.zero_()
        tokens = attn_metadata.num_actual_tokens
        q, out = query[:tokens], output[:tokens]
        sees_images = attn_metadata.mm_prefix_range is not None and layer.use_mm_prefix
        batch, has_spans = attn_metadata.batches.for_layer(sees_images, self._spec_fields["window"])
        if self._has_cache:  # The new tokens are already in the cache.
            k, v, cache, page_size = None, None, self._cache(layer, kv_cache), kv_cache.shape[2]
        else:
            k, v, cache, page_size = key[:tokens], value[:tokens], None, _ANY_PAGE_SIZE
        attn = self._attention(layer, page_size, attn_metadata.causal, has_spans)
        attn(q, k, v, batch, cache, sinks=self.sinks, alibi_slopes=self._slopes, out=out)
        if tokens < len(output):
            output[tokens:] = 0
        return output

    def _attention(
        self, layer: AttentionLayer, page_size: int, causal: bool, has_spans: bool
    ) -> DenseAttention:
        """The attention is built at first use, since vLLM gives the constructor none of these arguments."""
        if (attn := self._attentions.get(key := (page_size, causal, has_spans))) is None:
            fields = self._spec_fields | {"value_dim": layer.head_size_v}
            spec = NeoSpec(**fields) if causal and has_spans else DenseSpec(**fields, causal=causal)
            attn = self._attentions[key] = _shared_attention(spec, page_size)
        return attn

    def _cache(self, layer: AttentionLayer, kv_cache: torch.Tensor) -> PagedCache:
        """Wrap vLLM's tensor, and do so again only if the tensor or its scales change.

        Within a block, each head holds all its keys and then all its values, so that both are read in order.
        """
        scales = layer._k_scale_float, layer._v_scale_float
        if self._wrapped is None or self._wrapped[0] is not kv_cache or self._wrapped[1] != scales:
            blocks, heads, page_size, _ = kv_cache.shape
            halves = kv_cache.view(blocks, heads, -1).tensor_split([page_size * self.head_size], 2)
            k, v = (half.unflatten(2, (page_size, -1)) for half in halves)
            k_scale, v_scale = scales if self._spec_fields["kv_dtype"] == "fp8" else (None, None)
            attn = self._attention(layer, page_size, causal=True, has_spans=False)
            self._wrapped = kv_cache, scales, attn.wrap_cache(k, v, k_scale=k_scale, v_scale=v_scale)
        return self._wrapped[2]
