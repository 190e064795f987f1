"""What attnmux cannot serve runs as before, and is reported."""

import copy

import pytest
import torch
import transformers
from small_models import assert_same, check_fallback, logits, make, prompts, with_cache

import attnmux as am
from attnmux import hf


@pytest.mark.parametrize("name", ["bloom", "mpt"])
def test_models_that_are_left_alone(name):
    check_fallback(make(name), lambda model: logits(model, prompts()), "does not call")


@pytest.mark.filterwarnings("ignore::attnmux.FallbackWarning")
@pytest.mark.parametrize(
    "name", ["bloom", "mpt", "deepseek_v3", "deepseek_v32", "deepseek_v4", "qwen3_next", "t5"]
)
def test_such_models_are_not_corrupted_when_loaded_by_name(name):
    inputs = prompts()
    assert_same(logits(make(name, "attnmux"), inputs), logits(make(name), inputs))


@pytest.mark.filterwarnings("ignore::attnmux.FallbackWarning")
def test_a_model_that_returns_attention_weights_unasked_keeps_them():
    sizes = {"hidden_size": 64, "num_hidden_layers": 2}
    text = sizes | {"num_attention_heads": 2, "intermediate_size": 16, "vocab_size": 99}
    config = transformers.BridgeTowerConfig(
        text_config=text, vision_config=sizes | {"image_size": 32}, num_attention_heads=2, **sizes
    )
    model, inputs = transformers.BridgeTowerModel(config).eval(), prompts(padding="left")
    inputs = {**inputs, "pixel_values": torch.randn(len(inputs["input_ids"]), 3, 32, 32)}
    expected = model(**inputs)
    hf.enable(model)
    actual = model(**inputs)
    torch.testing.assert_close(actual.attentions, expected.attentions, atol=1e-4, rtol=0)
    assert expected.attentions[0][0] is not None and "dense on cpu" in hf.explain(model)


@pytest.mark.parametrize("implementation", ["eager", "sdpa"])
@pytest.mark.parametrize("padding", ["none", "left"])
def test_gradients(implementation, padding):
    @torch.enable_grad()
    def gradient(model):
        weight = model.model.layers[0].self_attn.k_proj.weight
        return torch.autograd.grad(model(**prompts(padding)).logits.square().mean(), weight)[0]

    check_fallback(make("mistral", implementation), gradient, "gradients")


def test_dropout():
    def run(model):
        torch.manual_seed(0)
        return model.train()(**prompts()).logits

    check_fallback(make("llama", attention_dropout=0.5), run, "dropout")


@pytest.mark.filterwarnings("ignore::attnmux.FallbackWarning")
@pytest.mark.parametrize("name", ["llama", "gpt2"])
@pytest.mark.parametrize("change", ["weights", "scale", "dropout", "mask", "padding"])
def test_a_step_that_differs_from_the_decode_steps_before_it(name, change):
    def run(model):
        ids, cache = prompts()["input_ids"], transformers.DynamicCache(config=model.config)
        for part in ids[:, :20].tensor_split([17, 18, 19], 1):
            model(part, **with_cache(cache))
        torch.manual_seed(0)
        for module in model.modules():
            if change == "scale" and hasattr(module, "scaling"):
                module.scaling *= 30
            if change == "dropout" and hasattr(module, "scaling"):
                module.training = True
        options = {
            "weights": {"output_attentions": True},
            "mask": {"attention_mask": torch.randn(2, 1, 1, 21)},
            "padding": {"attention_mask": prompts("holes")["attention_mask"]},
        }
        out = model(ids[:, 20:], **with_cache(cache), **options.get(change, {}))
        return out.attentions[1] if change == "weights" else out.logits

    model = make(name, attention_dropout=0.5)
    expected = run(copy.deepcopy(model))
    hf.enable(model)
    assert_same(run(model), expected)


@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_attention_weights(name):
    check_fallback(
        make(name),
        lambda model: model(**prompts(), output_attentions=True).attentions[1],
        "output_attentions",
    )


@pytest.mark.filterwarnings("ignore::attnmux.FallbackWarning")
def test_attention_weights_that_a_model_collects_by_hand():
    model = make("falcon")
    expected = model(**prompts(), output_attentions=True).attentions
    hf.enable(model)
    assert_same(model(**prompts(), output_attentions=True).attentions, expected)


def test_a_dtype_without_kernels():
    check_fallback(make("llama").double(), lambda model: logits(model, prompts("none")), "float64")


def test_a_backend_that_knows_only_the_specs_mask_is_not_given_padding():
    am.register("plain", "attnmux.backends.reference:ReferenceBackend", families=["dense"])
    model = make("llama")
    hf.enable(model, backend="plain", strict=True)
    assert_same(logits(model, prompts("none")), logits(make("llama"), prompts("none")))
    with pytest.raises(am.SelectionError, match="key_ranges"):
        model(**prompts())
    hf.enable(model, backend="plain")
    with pytest.warns(am.FallbackWarning, match="key_ranges. Such batches use cpu") as caught:
        assert_same(logits(model, prompts()), logits(make("llama"), prompts()))
    assert len(caught) == 1
