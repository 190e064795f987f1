"""A model that declares no implementation but its own eager attention is served if that is a plain one."""

import pytest
import torch
import transformers
from small_models import SEQ2SEQ, assert_same, check, check_fallback, logits, make, prompts
from transformers.models.llama import modeling_llama

from attnmux import hf
from attnmux.hf import compat
from attnmux.hf.eager import is_plain_softmax

plain = modeling_llama.eager_attention_forward


def seq2seq(name, auto, **changes):
    torch.manual_seed(0)
    settings = {key: x for key, x in SEQ2SEQ["bart"].items() if key != "forced_eos_token_id"}
    return auto.from_config(transformers.AutoConfig.for_model(name, **settings | changes)).eval()


@pytest.mark.parametrize("beams", [1, 3])
def test_speech2text(beams):
    model = seq2seq("speech_to_text", transformers.AutoModelForSpeechSeq2Seq, conv_channels=16)
    inputs = {"input_features": torch.randn(2, 21, 80), "attention_mask": prompts("right")["attention_mask"]}
    check(model, lambda model: logits(model, inputs, steps=4, num_beams=beams), [{"dense"}] * 5)


@pytest.mark.parametrize("beams", [1, 3])
def test_nllb_moe_whose_router_reads_the_mask_and_whose_decoder_denies_that_it_is_causal(beams):
    experts = {"num_experts": 4, "encoder_sparse_step": 1, "decoder_sparse_step": 1, "encoder_layers": 2}
    model = seq2seq("nllb-moe", transformers.AutoModelForSeq2SeqLM, **experts)
    inputs = prompts("right") | {"decoder_input_ids": prompts(length=5)["input_ids"]}
    check(model, lambda model: logits(model, inputs, steps=4, num_beams=beams), [{"dense"}] * 6)


@pytest.mark.parametrize("by_name", [False, True])
@pytest.mark.filterwarnings("ignore::attnmux.FallbackWarning")
def test_is_causal_does_not_count_where_eager_attention_gets_no_mask(by_name):
    def model_with(implementation):
        torch.manual_seed(0)
        config = transformers.GitVisionConfig(hidden_size=24, num_hidden_layers=1, image_size=32)
        model = transformers.GitVisionModel._from_config(config, attn_implementation=implementation).eval()
        model.vision_model.encoder.layers[0].self_attn.is_causal = True
        return model

    model, image = model_with("attnmux" if by_name else "eager"), torch.randn(1, 3, 32, 32)
    if not by_name:
        hf.enable(model)
    assert_same(model(image)[0], model_with("eager")(image)[0])


@pytest.mark.filterwarnings("ignore::attnmux.FallbackWarning")
def test_a_layer_that_is_left_alone_gets_no_mask_where_it_got_none():
    def run():
        torch.manual_seed(0)
        past = {"past_values": torch.randn(2, 19), "past_time_features": torch.randn(2, 19, 1)}
        future = {"future_values": torch.randn(2, 4), "future_time_features": torch.randn(2, 4, 1)}
        return model(**past, **future, past_observed_mask=torch.ones(2, 19)).last_hidden_state

    config = transformers.InformerConfig(prediction_length=4, context_length=12, num_time_features=1)
    model = transformers.InformerModel(config).eval()
    expected = run()
    hf.enable(model)
    assert_same(run(), expected)
    assert hf.explain(model).startswith("2 of 6 layers served")


def capped(module, q, k, v, mask, scaling, **kwargs):
    weights = (50 * torch.tanh(q @ k.mT * scaling / 50) + mask).softmax(-1)
    return (weights @ v).transpose(1, 2), weights


def with_a_sink(module, q, k, v, mask, scaling):
    weights = torch.nn.functional.pad(q @ k.mT * scaling + mask, (0, 1)).softmax(-1)[..., :-1]
    return (weights @ v).transpose(1, 2), weights


def with_an_optional_bias(module, q, k, v, mask, scaling, **kwargs):
    return plain(module, q, k, v, mask + getattr(module, "bias", 0), scaling)


def with_a_hidden_keyword(module, q, k, v, mask, scaling, **kwargs):
    return plain(module, q, k, v, mask + kwargs.get("bias", 0), scaling)


def unscaled_by_default(module, q, k, v, mask, scaling=1.0):
    return plain(module, q, k, v, mask, scaling)


@pytest.mark.parametrize(
    "function", [capped, with_a_sink, with_an_optional_bias, with_a_hidden_keyword, unscaled_by_default]
)
def test_other_attention_is_told_from_plain_attention(function):
    assert is_plain_softmax(plain, False) and is_plain_softmax(plain, True)
    assert not is_plain_softmax(function, False)


def test_a_model_with_other_attention_falls_back(monkeypatch, request):
    model = make("llama", num_key_value_heads=4)
    model.model._supports_sdpa = model.model._supports_flash_attn = model.model._supports_flex_attn = False
    monkeypatch.setattr(modeling_llama, "eager_attention_forward", capped)
    compat.code_of.cache_clear()
    request.addfinalizer(compat.code_of.cache_clear)
    check_fallback(model, lambda model: logits(model, prompts(), steps=2), "not plain softmax attention")
