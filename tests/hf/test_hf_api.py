"""`enable`, `disable`, `explain`, and loading a model with attn_implementation="attnmux"."""

import copy

import pytest
import tokenizers
import torch
import transformers
from small_models import assert_same, generate, logits, make, prompts

import attnmux as am
from attnmux import hf
from attnmux.hf import api, attention
from attnmux.hf.discovery import attention_modules
from attnmux.hf.families import compressed, dense, latent, sparse
from attnmux.hf.state import layer_of


@pytest.mark.parametrize(
    ("name", "family"),
    [("llama", dense), ("deepseek_v3", latent), ("glm_moe_dsa", sparse), ("deepseek_v4", compressed)],
)
def test_enable_chooses_each_modules_handler(name, family):
    model = make(name)
    hf.enable(model, strict=True)
    assert {layer_of(item.module).handler for item in attention_modules(model)} == {family.serve}


@pytest.mark.parametrize("by_name", [False, True])
def test_a_handler_is_chosen_once(by_name, monkeypatch):
    asked = []
    for file in (api, attention):
        monkeypatch.setattr(file, "choose_handler", lambda module: asked.append(module) or dense.serve)
    model = make("llama", "attnmux" if by_name else "eager")
    if not by_name:
        hf.enable(model, strict=True)
    generate(model, prompts(), steps=3)
    assert asked == [layer.self_attn for layer in model.model.layers]


@pytest.mark.parametrize("name", ["llama", "gpt_oss"])
def test_loading_by_name(name):
    model = make(name, "attnmux")
    assert_same(logits(model, prompts()), logits(make(name), prompts()))
    assert hf.explain(model).count("cpu [") >= 2 and hf.explain(model).count("paged cache") == 2


@pytest.mark.parametrize("name", ["llama", "deepseek_v32", "qwen3_next"])
def test_a_model_that_shares_the_config_is_unaffected(name):
    model = make(name, "sdpa")
    other = type(model)(model.config).eval()
    expected = logits(other, prompts())
    hf.enable(model)
    generate(model, prompts(), steps=2)
    assert other.config._attn_implementation == "sdpa"
    assert torch.equal(logits(other, prompts()), expected)
    assert "not enabled" in hf.explain(other)


@pytest.mark.parametrize("name", ["llama", "deepseek_v32", "qwen3_next"])
def test_enabling_twice_and_disabling_leaves_nothing_behind(name):
    model = make(name, "sdpa")
    before = [set(vars(module)) for module in model.modules()]
    hf.enable(model)
    hf.enable(model, backend="reference")
    assert "reference [1]" in hf.explain(model)
    hf.disable(model)
    hf.disable(model)
    assert model.config._attn_implementation == "sdpa"
    assert not any(module._forward_pre_hooks for module in model.modules())
    assert [set(vars(module)) for module in model.modules()] == before


@pytest.mark.parametrize("name", ["llama", "deepseek_v32", "qwen3_next"])
def test_an_enabled_model_can_be_copied_and_saved(name, tmp_path):
    model = make(name)
    hf.enable(model, strict=True)
    expected = logits(model, prompts())
    twin = copy.deepcopy(model)
    model.save_pretrained(tmp_path)
    hf.disable(model)
    for parameter in model.parameters():
        parameter.zero_()
    assert torch.equal(logits(twin, prompts()), expected)
    assert "attnmux" not in (tmp_path / "config.json").read_text()


def test_explain_has_a_line_for_each_layer():
    model = make("gpt_oss")
    hf.enable(model, backend="decode=sdpa")
    generate(model, prompts())
    lines = hf.explain(model).splitlines()
    assert lines[0] == "2 of 2 layers served"
    assert lines[1:3] == [
        f"model.layers.{i}.self_attn  dense on cpu/sdpa [{i + 1}], paged cache" for i in range(2)
    ]
    assert "[1] dense 4/2 heads of 16, float32, window 6, sinks on cpu" in lines


def test_the_summary_counts_what_has_run():
    def summary():
        return hf.explain(model).splitlines()[0]

    model = make("llama").train()
    assert summary() == "0 of 2 layers served"
    hf.enable(model)
    assert summary() == "0 of 2 layers served, 2 not called yet"
    model.eval()
    assert summary() == "2 of 2 layers served"
    with pytest.warns(am.FallbackWarning):
        model(**prompts(), output_attentions=True)
    assert summary() == "2 of 2 layers served, 2 of them in part"


def test_a_pipeline_stands_for_its_model():
    words = tokenizers.Tokenizer(tokenizers.models.BPE({c: i for i, c in enumerate("abcdef")}, []))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words)
    pipeline = transformers.pipeline("feature-extraction", make("llama").model, tokenizer=tokenizer)
    expected = pipeline("faded", return_tensors=True)
    hf.enable(pipeline, strict=True)
    assert_same(pipeline("faded", return_tensors=True), expected)
    assert hf.explain(pipeline).startswith("2 of 2 layers served\n")
    hf.disable(pipeline)
    assert pipeline.model.config._attn_implementation == "eager"


def test_bad_options_show_at_once_and_change_nothing():
    model = make("gemma2")
    with pytest.raises(am.InputError, match="layout"):
        hf.enable(model, layout="sideways")
    with pytest.raises(am.SelectionError, match="sdap"):
        hf.enable(model, backend="sdap", strict=True)
    with pytest.raises(am.InputError, match="transformers model"):
        hf.enable(torch.nn.Linear(2, 2))
    assert model.config._attn_implementation == "eager"
    with pytest.warns(am.FallbackWarning, match="sdap"):
        hf.enable(model, backend="sdap")
    generate(model, prompts())  # A second warning would be an error here.
