"""What is read from a config is what the running model asks for."""

import copy
import importlib

import pytest
import torch
import transformers
from small_models import (
    COMMON,
    DECODERS,
    DELTA,
    ENCODERS,
    EXPERTS,
    GROUPED,
    HYBRID,
    LATENT,
    TOWER,
    multimodal,
)

from attnmux import hf
from attnmux.hf.discovery import attention_modules
from attnmux.hf.state import layer_of
from attnmux.model_specs.architectures import COMPOSITES, READERS
from attnmux.model_specs.layer_groups import specs_from

FEW = EXPERTS | {
    "num_experts": 2,
    "n_routed_experts": 2,
    "n_group": 1,
    "topk_group": 1,
    "moe_intermediate_size": 8,
}
FEW |= {"shared_expert_intermediate_size": 8}
# Every model gets a window and layer types, whether it knows them or not.
TEMPTING = HYBRID | FEW | {"use_sliding_window": True}
WITHOUT_HEAD_DIM = {name: value for name, value in TEMPTING.items() if name != "head_dim"}
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 40.0, "mscale": 1.0, "mscale_all_dim": 1.0}
YARN |= {"original_max_position_embeddings": 16, "llama_4_scaling_beta": 0.1}
MROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 2, 2]}}
QWEN_TOWER = {"depth": 1, "hidden_size": 24, "embed_dim": 32, "num_heads": 2, "intermediate_size": 8}
QWEN_TOWER |= {
    "patch_size": 2,
    "out_hidden_size": 8,
    "num_position_embeddings": 4,
    "deepstack_visual_indexes": [],
}
SETTINGS = (
    DECODERS
    | ENCODERS
    | {
        **dict.fromkeys(
            ["deepseek_v2", "deepseek_v3", "glm4_moe_lite", "minicpm3", "mistral4"],
            LATENT | FEW | {"rope_parameters": YARN},
        ),
        **dict.fromkeys(["qwen3_vl_text", "qwen3_vl_moe_text"], TEMPTING | MROPE),
        **dict.fromkeys(["roberta", "xlm-roberta", "distilbert", "gpt_neox"], COMMON),
        "llama": TEMPTING,
        **dict.fromkeys(["qwen2_vl_text", "qwen2_5_vl_text"], WITHOUT_HEAD_DIM | MROPE),
        "llama4_vision_model": TOWER
        | {"image_size": 8, "intermediate_size": 96, "projector_input_dim": 8, "projector_output_dim": 8},
        **dict.fromkeys(["helium", "olmoe"], TEMPTING | {"head_dim": 12}),
        "gpt2": DECODERS["gpt2"] | {"scale_attn_by_inverse_layer_idx": True},
        "gemma3_text": GROUPED | HYBRID | {"query_pre_attn_scalar": 9, "attn_logit_softcapping": 3.0},
        "qwen3_5_moe_text": DELTA | FEW,
    }
)


def run_small(kind):
    is_tower = "vision" in kind or kind in ("vit", "dinov2")
    is_qwen = is_tower and kind.startswith("qwen")
    settings = SETTINGS.get(
        kind, QWEN_TOWER if is_qwen else TOWER | {"image_size": 8} if is_tower else TEMPTING
    )
    config = transformers.AutoConfig.for_model(kind, **copy.deepcopy(settings))
    model = model_class(config)(config).eval()
    hf.enable(model, strict=True)
    if is_qwen:
        model(torch.randn(4, 24), torch.tensor([[1, 2, 2]]))
    elif is_tower:
        model(torch.randn(1, 3, config.image_size, config.image_size))
    else:
        model(torch.randint(3, 96, (1, 21)))
    return model


def model_class(config):
    """Parts of larger models are missing from the auto classes."""
    if type(config) in transformers.MODEL_MAPPING:
        return transformers.MODEL_MAPPING[type(config)]
    code = importlib.import_module(type(config).__module__.replace("configuration_", "modeling_"))
    stem = type(config).__name__.removesuffix("Config")
    names = (f"{stem}Model", f"{stem}Transformer", f"{stem.replace('VL', '')}TransformerPretrainedModel")
    return next(getattr(code, name) for name in names if hasattr(code, name))


def alike(spec):
    """transformers repeats a delta rule's key heads, and gives a chunk as ranges of keys."""
    fields = dict(vars(spec), key_heads=None)
    if fields.get("chunk"):
        fields |= {"chunk": None, "causal": False}
    return type(spec), *(f"{value:.6g}" if isinstance(value, float) else value for value in fields.values())


def asked_for(model):
    return [
        {alike(attn.spec) for attn in layer_of(item.module).served_by} for item in attention_modules(model)
    ]


def read(config):
    """For each layer, the tower's first. With images, a layer's neo spec takes the place of its dense one."""
    layers = {}
    for group in specs_from(config).groups:
        for index in group.layers:
            specs = layers.setdefault((group.part != "vision", index), set())
            if group.part == "text with images":
                specs.clear()
            specs.add(alike(group.spec))
    return [layers[key] for key in sorted(layers)]


@pytest.mark.parametrize("kind", [kind for kind in READERS if kind != "gemma4_vision"])
def test_each_architecture(kind):
    if kind not in transformers.CONFIG_MAPPING:
        pytest.skip("this version of transformers lacks it")
    model = run_small(kind)
    assert read(model.config) == asked_for(model)


@pytest.mark.parametrize("kind", [kind for kind, has_spans in COMPOSITES.items() if has_spans])
def test_models_whose_image_tokens_see_each_other(kind):
    model, inputs = multimodal(kind)
    hf.enable(model, strict=True)
    model(**inputs)
    assert read(model.config) == asked_for(model)


@pytest.mark.parametrize("kind", COMPOSITES)
def test_a_composites_parts_are_read_or_said_to_be_unknown(kind):
    found = specs_from(transformers.AutoConfig.for_model(kind))
    unknown = ["the vision part is left out: 'pixtral' is unknown to attnmux"] * (kind == "mistral3")
    assert found.notes == unknown and "text" in {group.part for group in found.groups}
