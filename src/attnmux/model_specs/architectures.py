"""A reader for each architecture that attnmux knows, which gives a layer's specs from the model's config.

A field's name does not say what a model does with it: Llama ignores a `sliding_window`, and Mistral applies
it everywhere. So each model type is listed, and a test compares its specs with the running model's.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

from transformers import PreTrainedConfig as Config

from attnmux.errors import InputError
from attnmux.specs import ConvSpec, DenseSpec, IndexerSpec, LinearSpec, MLASpec, SparseSpec, Spec, VisionSpec


class LayerSpec(NamedTuple):
    """One of a layer's specs, still in float32 and unquantised. A sparse or linear layer may have two.

    `has_cache` is false in an encoder, and in a layer that reads another layer's cache.
    """

    spec: Spec
    has_cache: bool = True


Reader = Callable[[Config, int], list[LayerSpec]]  # It takes a config and a layer's index.


def _heads(config: Config) -> dict[str, Any]:
    """The sizes of a model that has neither grouped heads nor a head size of its own."""
    heads = config.num_attention_heads
    return {"heads": heads, "head_dim": config.hidden_size // heads}


def _grouped_heads(config: Config) -> dict[str, Any]:
    head_dim = getattr(config, "head_dim", None) or _heads(config)["head_dim"]
    return {"heads": config.num_attention_heads, "kv_heads": config.num_key_value_heads, "head_dim": head_dim}


def _layer_type(config: Config, index: int, *known: str) -> str:
    kind: str = config.layer_types[index]
    if kind not in known:
        raise InputError(f"the layer type {kind!r} is unknown to attnmux in a {config.model_type} model")
    return kind


def _window(config: Config, index: int) -> int | None:
    kind = _layer_type(config, index, "full_attention", "sliding_attention")
    return config.sliding_window if kind == "sliding_attention" else None


def _dense(config: Config, index: int, **fields: Any) -> list[LayerSpec]:
    return [LayerSpec(DenseSpec(**_grouped_heads(config) | fields))]


def _ungrouped(config: Config, index: int) -> list[LayerSpec]:
    return [LayerSpec(DenseSpec(**_heads(config)))]


def _always_sliding(config: Config, index: int) -> list[LayerSpec]:
    return _dense(config, index, window=config.sliding_window)


def _sliding_by_layer(config: Config, index: int, **fields: Any) -> list[LayerSpec]:
    return _dense(config, index, window=_window(config, index), **fields)


def _gpt2(config: Config, index: int) -> list[LayerSpec]:
    heads = _heads(config)
    scale = heads["head_dim"] ** -0.5 if config.scale_attn_weights else 1
    divisor = index + 1 if config.scale_attn_by_inverse_layer_idx else 1
    return [LayerSpec(DenseSpec(**heads, scale=scale / divisor))]


def _granite(config: Config, index: int) -> list[LayerSpec]:
    return _dense(config, index, scale=config.attention_multiplier)


def _qwen2_vl(config: Config, index: int) -> list[LayerSpec]:
    return _sliding_by_layer(config, index, **_heads(config))


def _gemma2(config: Config, index: int) -> list[LayerSpec]:
    scale = config.query_pre_attn_scalar**-0.5
    return _sliding_by_layer(config, index, scale=scale, softcap=config.attn_logit_softcapping)


def _gemma3(config: Config, index: int) -> list[LayerSpec]:
    return _sliding_by_layer(config, index, scale=config.query_pre_attn_scalar**-0.5)


def _gemma4(config: Config, index: int) -> list[LayerSpec]:
    spec = DenseSpec(**_grouped_heads(config.per_layer_config[index]), window=_window(config, index), scale=1)
    return [LayerSpec(spec, has_cache=index < config.num_hidden_layers - config.num_kv_shared_layers)]


def _llama4(config: Config, index: int) -> list[LayerSpec]:
    is_chunked = _layer_type(config, index, "full_attention", "chunked_attention") == "chunked_attention"
    return _dense(config, index, chunk=config.attention_chunk_size if is_chunked else None)


def _latent_scale(config: Config) -> float:
    """The softmax scale of a DeepSeek-style layer, with the correction of YaRN's long-context RoPE."""
    rope, scale = config.rope_parameters, (config.qk_nope_head_dim + config.qk_rope_head_dim) ** -0.5
    if rope.get("rope_type", "default") != "default" and rope.get("mscale_all_dim") and rope["factor"] > 1:
        scale *= (0.1 * rope["mscale_all_dim"] * math.log(rope["factor"]) + 1) ** 2
    return float(scale)


def _mla(config: Config, index: int) -> list[LayerSpec]:
    spec = MLASpec(
        heads=config.num_attention_heads,
        latent_dim=config.kv_lora_rank,
        rope_dim=config.qk_rope_head_dim,
        nope_dim=config.qk_nope_head_dim,
        value_dim=config.v_head_dim,
        scale=_latent_scale(config),
    )
    return [LayerSpec(spec)]


def _indexer(config: Config, ratio: int = 1) -> LayerSpec:
    heads, head_dim = config.index_n_heads, config.index_head_dim
    return LayerSpec(IndexerSpec(heads=heads, head_dim=head_dim, topk=config.index_topk, ratio=ratio))


def _sparse(config: Config, index: int, sinks: bool = False) -> list[LayerSpec]:
    spec = SparseSpec(
        heads=config.num_attention_heads,
        head_dim=config.kv_lora_rank + config.qk_rope_head_dim,
        value_dim=config.kv_lora_rank,
        scale=_latent_scale(config),
        topk=config.index_topk,
        sinks=sinks,
    )
    return [LayerSpec(spec), _indexer(config)]


def _sparse_sharing_indices(config: Config, index: int, sinks: bool = False) -> list[LayerSpec]:
    """A "shared" layer uses an earlier layer's indices, so it has no indexer."""
    return _sparse(config, index, sinks)[: 1 if config.indexer_types[index] == "shared" else 2]


def _compressed(config: Config, index: int) -> list[LayerSpec]:
    """A layer of DeepSeek V4, which sees a window of tokens and perhaps compressed entries."""
    indexed = "compressed_sparse_attention"
    kind = _layer_type(config, index, "sliding_attention", indexed, "heavily_compressed_attention")
    spec = SparseSpec(
        heads=config.num_attention_heads,
        head_dim=config.head_dim,
        value_dim=config.head_dim,
        scale=config.head_dim**-0.5,
        topk=config.index_topk,
        window=config.sliding_window,
        ratio=None if kind == "sliding_attention" else config.compress_rates[kind],
        sinks=True,
    )
    indexers = [_indexer(config, config.compress_rates[kind])] if kind == indexed else []
    return [LayerSpec(spec), *indexers]


def _gated_delta(config: Config, index: int) -> list[LayerSpec]:
    if _layer_type(config, index, "full_attention", "linear_attention") == "full_attention":
        return _dense(config, index)
    spec = LinearSpec(
        key_heads=config.linear_num_key_heads,
        value_heads=config.linear_num_value_heads,
        key_dim=config.linear_key_head_dim,
        value_dim=config.linear_value_head_dim,
    )
    channels = 2 * spec.key_heads * spec.key_dim + spec.value_heads * spec.value_dim
    return [LayerSpec(spec), LayerSpec(ConvSpec(channels=channels, width=config.linear_conv_kernel_dim))]


def _encoder(config: Config, index: int) -> list[LayerSpec]:
    causal = bool(getattr(config, "is_decoder", False))
    return [LayerSpec(DenseSpec(**_heads(config), causal=causal), has_cache=causal)]


def _modernbert(config: Config, index: int) -> list[LayerSpec]:
    window = _window(config, index)
    spec = DenseSpec(**_heads(config), causal=False, window=window and window + 1)
    return [LayerSpec(spec, has_cache=False)]


def _tower(config: Config, index: int) -> list[LayerSpec]:
    """A layer of a vision tower, which is the encoder of a model's images."""
    return [LayerSpec(VisionSpec(**_heads(config)), has_cache=False)]


def _qwen_tower(config: Config, index: int) -> list[LayerSpec]:
    width = config.embed_dim if type(config).model_type == "qwen2_vl_vision" else config.hidden_size
    spec = VisionSpec(heads=config.num_heads, head_dim=width // config.num_heads)
    return [LayerSpec(spec, has_cache=False)]


def _gemma4_tower(config: Config, index: int) -> list[LayerSpec]:
    return [LayerSpec(VisionSpec(**_grouped_heads(config), scale=1), has_cache=False)]


_MODEL_TYPES: dict[Reader, str] = {
    _dense: "llama gemma olmo olmo2 olmoe phi cohere glm glm4 glm4_moe ernie4_5 seed_oss nemotron apertus "
    "arcee helium qwen3_vl_text qwen3_vl_moe_text",
    _ungrouped: "gpt_neox",
    _always_sliding: "mistral mixtral ministral3 phi3 phimoe starcoder2 qwen3_moe",
    _sliding_by_layer: "qwen2 qwen2_moe qwen3 smollm3 olmo3 cohere2 exaone4 ministral",
    _qwen2_vl: "qwen2_vl_text qwen2_5_vl_text",
    functools.partial(_sliding_by_layer, sinks=True): "gpt_oss",
    _gpt2: "gpt2",
    _granite: "granite granitemoe",
    _gemma2: "gemma2",
    _gemma3: "gemma3_text",
    _gemma4: "gemma4_text",
    _llama4: "llama4_text",
    _mla: "deepseek_v2 deepseek_v3 glm4_moe_lite minicpm3 mistral4",
    _sparse: "deepseek_v32",
    _sparse_sharing_indices: "glm_moe_dsa",
    functools.partial(_sparse_sharing_indices, sinks=True): "hy_v4",
    _compressed: "deepseek_v4",
    _gated_delta: "qwen3_next qwen3_5_text qwen3_5_moe_text olmo_hybrid",
    _encoder: "bert roberta xlm-roberta distilbert",
    _modernbert: "modernbert",
    _tower: "vit dinov2 clip_vision_model siglip_vision_model idefics3_vision smolvlm_vision "
    "llama4_vision_model",
    _qwen_tower: "qwen2_vl_vision qwen2_5_vl_vision qwen3_vl_vision qwen3_vl_moe_vision qwen3_5_vision "
    "qwen3_5_moe_vision",
    _gemma4_tower: "gemma4_vision",
}
READERS = {name: reader for reader, names in _MODEL_TYPES.items() for name in names.split()}


def _all_layers(text_config: Config, spec: DenseSpec) -> bool:
    return True


def _gemma4_spans(text_config: Config, spec: DenseSpec) -> bool:
    return text_config.use_bidirectional_attention == "vision" and spec.window is not None


# A composite joins a text model and a vision tower. Where an image's tokens see each other in the text model,
# the value says whether they do so in the layers that have a given spec.
COMPOSITES: dict[str, Callable[[Config, DenseSpec], bool] | None] = {
    **dict.fromkeys(["llava", "llava_next", "llava_onevision", "idefics3", "smolvlm", "mistral3", "llama4"]),
    **dict.fromkeys(["qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"]),
    **{"gemma3": _all_layers, "paligemma": _all_layers, "gemma4": _gemma4_spans},
}
