"""Every command refuses an absurd count before transformers expands it."""

import json
import re

import pytest

from attnmux.errors import InputError
from attnmux.model_specs.counts import check_counts

HUGE = 10**9


@pytest.mark.parametrize(
    ("fields", "path"),
    [
        ({"num_labels": HUGE}, "num_labels"),
        ({"num_labels": str(HUGE)}, "num_labels"),
        ({"n_layer": 1e9}, "n_layer"),
        ({"num_hidden_layers": float("inf")}, "num_hidden_layers"),
        ({"encoder_layers": 10**400}, "encoder_layers"),
        ({"thinker_config": {"vision_config": {"depth": 5000}}}, "thinker_config.vision_config.depth"),
        ({"backbone": {"depths": [2, HUGE]}}, "backbone.depths"),
        ({"attention_types": [[["global"], HUGE]]}, "attention_types"),
        ({"n_routed_experts": HUGE}, "n_routed_experts"),
        ({"hc_sinkhorn_iters": HUGE}, "hc_sinkhorn_iters"),
        ({"hidden_size": HUGE}, "hidden_size"),
        ({"vocab_size": HUGE}, "vocab_size"),
        ({"max_position_embeddings": 10**12}, "max_position_embeddings"),
        ({"num_things_to_come": HUGE}, "num_things_to_come"),
        ({"hybrid_override_pattern": "M" * 5000}, "the length of hybrid_override_pattern"),
        ({"rank_pattern": {"q_proj": HUGE}}, "rank_pattern.q_proj"),
    ],
)
def test_the_error_names_the_field(fields, path):
    with pytest.raises(InputError, match=f"^{path} in a file must be at most"):
        check_counts(fields, "a file")


def test_the_large_numbers_of_real_configs_are_accepted():
    sizes = {"max_position_embeddings": 10_485_760, "vocab_size_per_layer_input": 262_144}
    others = {"layer_rope_theta": [1e10], "eos_token_id": [200_002], "image_token_index": 262_144}
    others |= {"model_max_length": 1e30, "num_parameters": 7e10, "label2id": {"layers": 20_000}}
    others |= {"quantization_config": {"ignored_layers": ["lm_head"] * 20_000}, "max_window_layers": 9999}
    assert check_counts(sizes | others, "a file") is None


@pytest.mark.parametrize("name", ["explain", "tune", "bench", "generate", "serve"])
def test_each_command(command, tmp_path, monkeypatch, name):
    monkeypatch.setattr("attnmux.cli.serve._check_address", lambda host, port: None)
    config = {"model_type": "llava", "text_config": {"model_type": "llama", "num_labels": 200_000}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    code, _, _ = command(name, tmp_path, *["--prompt", "hi"] * (name == "generate"))
    assert re.fullmatch("error: text_config.num_labels in .* must be at most 100,000; got 200,000", code)


@pytest.mark.parametrize(
    ("file", "field"),
    [("generation", "num_beams"), ("tokenizer", "extra_ids"), ("preprocessor", "max_image_tiles")],
)
def test_a_models_other_configs(command, tmp_path, file, field):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama"}))
    (tmp_path / f"{file}_config.json").write_text(json.dumps({field: HUGE}))
    assert f"{field} in {file}_config.json" in command("generate", tmp_path, "--prompt", "hi")[0]


def test_an_adapters_config(command, tmp_path):
    settings = {"peft_type": "LORA", "base_model_name_or_path": str(tmp_path / "base"), "r": HUGE}
    (tmp_path / "adapter_config.json").write_text(json.dumps(settings))
    (tmp_path / "adapter_model.safetensors").touch()
    assert "r in adapter_config.json" in command("generate", tmp_path, "--prompt", "hi")[0]
