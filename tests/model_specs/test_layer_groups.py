"""The specs that are found without weights are those that the running model asks for."""

import pytest
import torch
import transformers
from small_models import COMMON, GROUPED, TOWER, generate, make, multimodal, prompts, windowed_tower

from attnmux import hf
from attnmux.errors import InputError
from attnmux.hf.discovery import layers_of
from attnmux.model_specs import weightless
from attnmux.model_specs.layer_groups import specs_from


def asked_for(model):
    return {attn.spec for layer in layers_of(model) for attn in layer.served_by}


def found_for(config, *options):
    return {group.spec for group in specs_from(config, *options).groups}


def summary(kind, kv_dtype="auto", **fields):
    found = specs_from(transformers.AutoConfig.for_model(kind, **fields), "bfloat16", kv_dtype)
    return [(x.part, x.layers, x.caches, str(x.spec)) for x in found.groups], found.notes


@pytest.mark.filterwarnings("ignore::attnmux.FallbackWarning")
@pytest.mark.parametrize(
    ("name", "dtype", "kv_dtype"),
    [
        ("gpt2", "float32", "auto"),
        ("gpt_oss", "float16", "int8"),
        ("llama4_text", "float32", "auto"),
        ("gemma4_text", "bfloat16", "fp8"),
        ("deepseek_v3", "float32", "int4"),
        ("glm_moe_dsa", "bfloat16", "auto"),
        ("deepseek_v4", "float32", "auto"),
        ("qwen3_next", "bfloat16", "auto"),
        ("bart", "float32", "auto"),
    ],
)
def test_models_that_generate(name, dtype, kv_dtype):
    model = make(name).to(getattr(torch, dtype))
    found = found_for(model.config, dtype, kv_dtype)
    hf.enable(model, kv_dtype=kv_dtype, validate=False)
    generate(model, prompts(), steps=2)
    assert found == asked_for(model)


@pytest.mark.parametrize(("name", "changes"), [("modernbert", {}), ("llama", {"is_causal": False})])
def test_bidirectional_models(name, changes):
    model = make(name, **changes)
    found = found_for(model.config, "float32")
    hf.enable(model, strict=True)
    model(**prompts())
    assert found == asked_for(model) and not any(spec.causal for spec in found)


@pytest.mark.parametrize("name", ["gemma3", "gemma4", "paligemma"])
def test_models_whose_image_tokens_see_each_other(name):
    model, inputs = multimodal(name)
    found = found_for(model.config, "float32")
    hf.enable(model, strict=True)
    model(**inputs)
    model(**prompts("none", 4))
    assert found == asked_for(model) and {spec.family for spec in found} == {"dense", "neo", "vision"}


def test_a_tower_that_no_auto_class_loads():
    tower, run = windowed_tower()
    found = found_for(tower.config, "float32")
    hf.enable(tower, strict=True)
    run(tower)
    assert found == asked_for(tower)


def test_a_tower_that_turns_large_queries_as_complex_numbers():
    groups, _ = summary("llama4_vision_model", num_hidden_layers=1)
    assert groups == [("model", (0,), 0, "vision 16/16 heads of 48, bfloat16")]


def test_only_a_decoders_own_keys_count_as_its_cache():
    groups, notes = summary("whisper", encoder_layers=1, decoder_layers=2)
    assert notes == [] and groups == [
        ("encoder", (0,), 0, "dense 6/6 heads of 64, bfloat16, non_causal"),
        ("decoder", (0, 1), 2, "dense 6/6 heads of 64, bfloat16"),
        ("decoder", (0, 1), 0, "dense 6/6 heads of 64, bfloat16, non_causal"),
    ]


def test_a_layer_that_reads_anothers_keys_has_no_cache():
    groups = specs_from(make("gemma4_text").config, "float32").groups
    assert [(x.layers, x.caches) for x in groups] == [((0, 2), 1), ((1, 3), 1)]


def test_a_hybrid_lists_its_recurrent_layers():
    groups, notes = summary("nemotron_h", hybrid_override_pattern="M*EM*")
    assert [group[1:3] for group in groups] == [((0, 3), 2), ((0, 3), 2), ((1, 4), 2)] and not notes
    assert "10240 channels" in groups[0][3] and "128/8 heads of 128 by 64" in groups[1][3]
    assert groups[2][3] == "dense 32/8 heads of 128, bfloat16"


def test_a_recurrence_of_another_kind_is_noted():
    groups, (note,) = summary("jamba", num_hidden_layers=3, attn_layer_offset=1, num_experts=1)
    assert groups == [("model", (1,), 1, "dense 32/8 heads of 128, bfloat16")]
    assert note.startswith("model.layers.0.mamba and 1 more: left to") and note.endswith("a recurrence")


def test_a_layer_that_cannot_be_quantised_is_noted():
    groups, (note,) = summary("deepseek_v3", "int4", num_hidden_layers=2)
    assert "int4" not in groups[0][3] and note.startswith("model.layers.0.self_attn and 1 more: not int4")


def test_a_null_that_the_model_cannot_run_with_gets_the_usual_value():
    groups, (note,) = summary("ministral", num_hidden_layers=1, head_dim=None)
    assert "heads of 128" in groups[0][3] and "head_dim is null" in note


def test_a_padding_token_beyond_the_vocabulary():
    groups, (note,) = summary("llama", **GROUPED | {"pad_token_id": 32000})
    assert groups[0][2] == 2 and "pad_token_id is 32000" in note


def test_a_tower_that_cannot_be_built_is_left_out():
    tower = TOWER | {"model_type": "siglip_vision_model", "hidden_act": "magic"}
    groups, (note,) = summary("llava", text_config=GROUPED | {"model_type": "llama"}, vision_config=tower)
    assert [x[2] for x in groups] == [2] and "all but the text part is left out" in note and "magic" in note


def test_counts_that_multiply_are_refused(monkeypatch):
    monkeypatch.setattr(weightless, "_MAX_MODULES", 100)
    with pytest.raises(InputError, match="more than 100 modules"):
        summary("llama", **COMMON | {"num_hidden_layers": 50})
