"""Small random transformers models. Their own eager attention is the right answer."""

import copy
import itertools
import re

import pytest
import torch
import transformers

import attnmux as am
from attnmux import hf
from attnmux.hf.explanation import selections

# Large weights make attention sharp; near-uniform attention would hide a wrong mask.
COMMON = {
    "vocab_size": 96,
    "hidden_size": 48,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "initializer_range": 0.25,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
GROUPED = COMMON | {"num_key_value_heads": 2, "head_dim": 16}
HYBRID = GROUPED | {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]}
EXPERTS = {"num_local_experts": 2, "num_experts_per_tok": 1}
LATENT = COMMON | {
    "num_key_value_heads": 4,
    "kv_lora_rank": 16,
    "q_lora_rank": 16,
    "first_k_dense_replace": 2,
}
LATENT |= {"qk_nope_head_dim": 12, "qk_rope_head_dim": 8, "v_head_dim": 10}
# torch breaks ties in no set order. Many heads make scores of 0 rare, and no token may have a zero embedding.
INDEXED = {"index_topk": 5, "index_n_heads": 16, "index_head_dim": 16, "pad_token_id": None}
DELTA = GROUPED | {"layer_types": ["linear_attention", "full_attention"], "linear_conv_kernel_dim": 4}
DELTA |= {
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 12,
    "linear_value_head_dim": 8,
}
MAMBA = {"mamba_n_heads": 6, "mamba_n_groups": 2, "mamba_d_state": 12, "mamba_chunk_size": 8}
SCAN = {"n_groups": 2, "chunk_size": 8}
SMALL = {"vocab_size": 96, "d_model": 48, "pad_token_id": 0, "decoder_start_token_id": 1}

DECODERS = {
    "llama": GROUPED,
    "gpt2": {name: COMMON[name] for name in COMMON if name != "intermediate_size"},
    "falcon": {name: COMMON[name] for name in COMMON if name != "intermediate_size"},
    "mistral": GROUPED | {"sliding_window": 6},
    "gemma2": HYBRID | {"attn_logit_softcapping": 1.5, "query_pre_attn_scalar": 9},
    "gpt_oss": HYBRID | EXPERTS,
    "llama4_text": GROUPED
    | EXPERTS
    | {"attention_chunk_size": 6, "no_rope_layers": [1, 0], "intermediate_size_mlp": 32},
    "gemma4_text": HYBRID
    | {"num_hidden_layers": 4, "layer_types": HYBRID["layer_types"] * 2, "num_kv_shared_layers": 2}
    | {"global_head_dim": 32, "vocab_size_per_layer_input": 96, "hidden_size_per_layer_input": 8}
    | {"initializer_range": 0.1},
    "deepseek_v3": LATENT,
    "deepseek_v2": LATENT | {"q_lora_rank": None},
    "deepseek_v32": LATENT | INDEXED,
    "glm_moe_dsa": LATENT | INDEXED | {"indexer_types": ["full", "shared"]},
    "hy_v4": LATENT | INDEXED | {"mlp_layer_types": ["dense"] * 2},
    "qwen3_next": DELTA | {"mlp_only_layers": [0, 1]},
    "qwen3_5_text": DELTA,
    "olmo_hybrid": DELTA,
    "kimi_linear": LATENT
    | {"layer_types": DELTA["layer_types"], "mlp_layer_types": ["dense"] * 2}
    | {"linear_num_heads": 2, "linear_head_dim": 12},
    "granitemoehybrid": GROUPED
    | MAMBA
    | {"layer_types": DELTA["layer_types"]}
    | {"num_local_experts": 0, "shared_intermediate_size": 32},
    "bamba": GROUPED | MAMBA | {"attn_layer_indices": [1]},
    "falcon_h1": GROUPED | MAMBA | {"mamba_d_ssm": 48},
    "nemotron_h": {name: GROUPED[name] for name in GROUPED if name != "num_hidden_layers"}
    | SCAN
    | {"hybrid_override_pattern": "M*-", "mamba_num_heads": 4, "mamba_head_dim": 16, "ssm_state_size": 12},
    "zamba2": COMMON
    | {"layers_block_type": ["linear_attention", "hybrid"], "n_mamba_heads": 6, "mamba_d_state": 12}
    | {"chunk_size": 8, "adapter_rank": 4},
    "mamba2": {
        name: COMMON[name] for name in COMMON if name not in ("intermediate_size", "num_attention_heads")
    }
    | SCAN
    | {"num_heads": 6, "head_dim": 16, "state_size": 12},
    # Its cache takes its length from the first layer, which must therefore hold keys.
    "minimax": GROUPED | EXPERTS | {"block_size": 8, "layer_types": ["full_attention", "linear_attention"]},
    "lfm2": GROUPED | {"layer_types": ["conv", "full_attention"]},
    "deepseek_v4": COMMON
    | {
        "num_key_value_heads": 1,
        "head_dim": 32,
        "q_lora_rank": 16,
        "partial_rotary_factor": 0.25,
        "o_groups": 2,
    }
    | {"o_lora_rank": 8, "n_routed_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 8}
    | INDEXED
    | {"sliding_window": 6, "index_topk": 2, "num_hidden_layers": 3, "mlp_layer_types": ["moe"] * 3}
    | {"layer_types": ["sliding_attention", "compressed_sparse_attention", "heavily_compressed_attention"]}
    | {
        "compress_rates": {"compressed_sparse_attention": 4, "heavily_compressed_attention": 8},
        "hc_sinkhorn_iters": 2,
    },
    "bloom": {"vocab_size": 96, "hidden_size": 48, "n_layer": 2, "n_head": 4, "initializer_range": 0.25},
    "mpt": {"vocab_size": 96, "d_model": 48, "n_layers": 2, "n_heads": 4, "use_cache": True},
}
SEQ2SEQ = {
    "bart": SMALL
    | {
        "init_std": 0.25,
        "encoder_layers": 1,
        "decoder_layers": 2,
        "encoder_ffn_dim": 32,
        "decoder_ffn_dim": 32,
    }
    | {"encoder_attention_heads": 4, "decoder_attention_heads": 4, "forced_eos_token_id": None},
    "t5": SMALL | {"d_kv": 12, "d_ff": 32, "num_layers": 2, "num_heads": 4},
}
ENCODERS = {
    "bert": COMMON,
    "modernbert": COMMON
    | {"local_attention": 6, "cls_token_id": 1, "sep_token_id": 2, "initializer_range": 0.1},
    "vit": COMMON | {"image_size": 16, "patch_size": 4},
}
IMAGE = 95
TOWER = {
    "hidden_size": 24,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "patch_size": 4,
}
SIGLIP = TOWER | {"image_size": 12, "model_type": "siglip_vision_model"}
KINDS = [
    (DECODERS, transformers.AutoModelForCausalLM),
    (SEQ2SEQ, transformers.AutoModelForSeq2SeqLM),
    (ENCODERS, transformers.AutoModel),
]


def make(name, implementation="eager", **changes):
    """A small model of that type. Its weights depend only on the name and the changes to its config."""
    settings, auto = next((table[name], auto) for table, auto in KINDS if name in table)
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(name, **settings | changes)
    return auto.from_config(config, attn_implementation=implementation).eval()


def multimodal(name, padding=0):
    """A model and two rows of inputs. Each has an image of 9 tokens, which is more than the window."""
    torch.manual_seed(0)
    ids = torch.randint(3, 90, (2, 22))
    mask = torch.ones_like(ids)
    mask[0, :padding] = 0
    ids[0, 6:15] = ids[1, 2:11] = IMAGE
    inputs = {"input_ids": ids, "attention_mask": mask, "pixel_values": torch.randn(2, 3, 12, 12)}
    if name == "gemma3":
        config = transformers.Gemma3Config(
            text_config=HYBRID, vision_config=dict(SIGLIP), mm_tokens_per_image=9, image_token_index=IMAGE
        )
        inputs["token_type_ids"] = (ids == IMAGE).long()
    elif name == "paligemma":
        text = GROUPED | {"model_type": "gemma"}
        config = transformers.PaliGemmaConfig(
            text_config=text, vision_config=dict(SIGLIP), image_token_index=IMAGE, projection_dim=48
        )
        inputs["token_type_ids"] = (torch.arange(22) >= torch.tensor([[19], [16]])).long()
    else:
        config = transformers.Gemma4Config(
            text_config=DECODERS["gemma4_text"] | {"use_bidirectional_attention": "vision"},
            vision_config=TOWER | {"num_key_value_heads": 2, "head_dim": 12, "pooling_kernel_size": 2},
            audio_config=None,
            image_token_id=IMAGE,
        )
        places = torch.cat([torch.cartesian_prod(torch.arange(6), torch.arange(6)), torch.full((4, 2), -1)])
        inputs |= {"pixel_values": torch.rand(2, 40, 48), "image_position_ids": places.expand(2, -1, -1)}
        inputs["mm_token_type_ids"] = (ids == IMAGE).long()
    model = transformers.AutoModelForImageTextToText.from_config(config, attn_implementation="eager").eval()
    if name == "gemma3":  # It starts as zeros, and all image tokens would be alike.
        model.model.multi_modal_projector.mm_input_projection_weight.normal_(std=0.3)
    return model, inputs


def windowed_tower():
    """Qwen2.5-VL's vision tower, and a function that runs it on two images."""
    from transformers.models.qwen2_5_vl import modeling_qwen2_5_vl as qwen

    config = transformers.Qwen2_5_VLVisionConfig(
        depth=2,
        hidden_size=COMMON["hidden_size"],
        intermediate_size=16,
        out_hidden_size=16,
        num_heads=2,
        patch_size=2,
        window_size=8,
        fullatt_block_indexes=[1],
        initializer_range=0.25,
    )
    tower = qwen.Qwen2_5_VisionTransformerPretrainedModel._from_config(config, attn_implementation="eager")
    patches, grids = torch.randn(60 + 24, 24), torch.tensor([[1, 6, 10], [1, 6, 4]])
    return tower.eval(), lambda model, **options: model(patches.to(model.dtype), grid_thw=grids, **options)[0]


def prompts(padding="left", length=21):
    """Two rows of random tokens, of which the first is padded."""
    ids = torch.randint(3, 96, (2, length), generator=torch.Generator().manual_seed(1))
    mask = torch.ones_like(ids)
    mask[
        0, {"left": slice(5), "right": slice(-5, None), "holes": slice(2, -1, 3), "none": slice(0)}[padding]
    ] = 0
    return {"input_ids": ids, "attention_mask": mask}


def generate(model, inputs, steps=9, **options):
    limits = {"max_new_tokens": steps, "min_new_tokens": steps}
    return model.generate(
        **inputs, **limits, do_sample=False, output_logits=True, return_dict_in_generate=True, **options
    )


def logits(model, inputs, **options):
    return torch.cat(generate(model, inputs, **options).logits)


def cache_of(output):
    """The cache in a model's output, where its name differs between versions of transformers."""
    return next(value for value in output.values() if isinstance(value, transformers.Cache))


def with_cache(cache):
    """The keyword that passes a cache to a model in this version of transformers."""
    return {
        "cache"
        if "cache" in transformers.modeling_outputs.BaseModelOutputWithPast.__annotations__
        else "past_key_values": cache
    }


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, atol=3e-4, rtol=0)


def served(model):
    """For each attention layer, what `explain` says has run in it, such as {"mla"}."""
    lines = hf.explain(model).partition("\n\n")[0].splitlines()[1:]
    return [set(re.findall(r"(\w+) on [\w/]+ \[", line)) for line in lines]


def check(model, run, families=None, **options):
    """Check that `run(model)` gives the same on attnmux, without any fallback. Returns `explain`'s text."""
    expected = run(model)
    hf.enable(model, strict=True, **{"page_size": 4} | options)
    actual = run(model)
    assert_same(actual, expected)
    assert selections(model), "attnmux did not run"
    assert families is None or served(model) == families, hf.explain(model)
    explained = hf.explain(model)
    hf.disable(model)
    assert torch.equal(run(model), expected)
    return explained


def check_fallback(model, run, reason, compare=torch.equal, **options):
    """Check that `run(model)` gives the same after `enable`, and that the reason is reported in each way."""
    expected = run(model)
    with pytest.warns(am.FallbackWarning) as caught:
        hf.enable(model, **options)
        assert compare(run(model), expected) and compare(run(model), expected)
    assert sum(reason in str(warning.message) for warning in caught) == 1
    assert reason in hf.explain(model)
    with pytest.raises(am.SelectionError, match=reason):
        hf.enable(model, strict=True, **options)
        run(model)


def close(actual, expected):
    return torch.allclose(actual, expected, atol=3e-4, rtol=0)


def errors_in(dtype, model, run):
    """The errors of eager attention and of attnmux in that dtype, against the same weights in float32."""
    exact = run(copy.deepcopy(model.to(dtype)).float())
    eager = (run(model) - exact).norm()
    hf.enable(model, strict=True)
    return eager, (run(model) - exact).norm()


def forced(model, inputs, prompt=12):
    """The real tokens' logits, with the inputs fed as a prompt and then one by one (teacher forcing)."""
    ids, mask = inputs["input_ids"], inputs["attention_mask"]
    cache, found = transformers.DynamicCache(config=model.config), []
    for start, end in itertools.pairwise([0, *range(prompt, ids.shape[1] + 1)]):
        found.append(model(ids[:, start:end], attention_mask=mask[:, :end], **with_cache(cache)).logits)
    return torch.cat(found, 1)[mask.bool()]
