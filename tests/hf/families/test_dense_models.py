"""Dense models give what their eager attention gives. Strict mode shows that nothing fell back."""

import pytest
import torch
import transformers
from small_models import check, errors_in, logits, make, prompts

from attnmux import hf

DECODERS = ["llama", "gpt2", "mistral", "gemma2", "gpt_oss", "llama4_text", "gemma4_text"]


@pytest.mark.parametrize("padding", ["none", "left", "right", "holes"])
@pytest.mark.parametrize("name", DECODERS)
def test_generate_with_padding(name, padding):
    check(make(name), lambda model: logits(model, prompts(padding)))


@pytest.mark.parametrize(
    "options",
    [{"num_beams": 3}, {"cache_implementation": "static"}, {"use_cache": False}, {"prefill_chunk_size": 8}],
    ids=str,
)
@pytest.mark.parametrize("name", ["llama", "gemma2", "gpt_oss", "gemma4_text"])
def test_ways_to_generate(name, options):
    check(make(name), lambda model: logits(model, prompts(), **options))


@pytest.mark.parametrize("options", [{"cache_implementation": "static"}, {"prefill_chunk_size": 8}], ids=str)
def test_chunked_attention_has_its_chunk_in_the_spec(options):
    if "cache_implementation" in options and transformers.__version__.startswith("5.19"):
        pytest.skip("this release cannot make a chunked mask for a static cache")
    explained = check(make("llama4_text"), lambda model: logits(model, prompts(), **options))
    assert "chunk 6" in explained and "non_causal" not in explained


@pytest.mark.parametrize("name", ["llama", "mistral"])
def test_a_static_cache_without_padding_is_not_seen_past_its_end(name):
    check(make(name), lambda model: logits(model, prompts("none", 4), cache_implementation="static"))


@pytest.mark.parametrize("name", ["llama", "gemma2", "gemma4_text"])
@pytest.mark.parametrize("drafts", ["assistant", "prompt lookup"])
def test_assisted_decoding(name, drafts):
    assistant = make(name, intermediate_size=16)
    assistant.generation_config.update(num_assistant_tokens=4, assistant_confidence_threshold=0)
    hf.enable(assistant, strict=True, page_size=4)
    options = {"assistant_model": assistant} if drafts == "assistant" else {"prompt_lookup_num_tokens": 4}
    inputs = {"input_ids": torch.arange(3, 96).repeat(1, 2)}
    check(make(name), lambda model: logits(model, inputs, **options))


@pytest.mark.parametrize("backend", ["sdpa", "reference", "prefill=sdpa,decode=cpu"])
@pytest.mark.parametrize("layout", ["NHD", "HND"])
def test_other_backends_and_layouts(backend, layout):
    check(make("gpt_oss"), lambda model: logits(model, prompts("right")), backend=backend, layout=layout)


@pytest.mark.parametrize("name", ["gemma2", "gemma4_text"])
def test_inference_mode(name):
    check(make(name), torch.inference_mode()(lambda model: logits(model, prompts())))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_half_precision_is_as_close_to_float32_as_eager_is(dtype):
    eager, ours = errors_in(dtype, make("llama"), lambda model: model(**prompts("none")).logits)
    assert ours < 1.2 * eager


@pytest.mark.parametrize("implementation", ["eager", "sdpa"])
def test_padding_positions_keep_what_the_model_gave_before(implementation):
    check(make("llama", implementation), lambda model: model(**prompts("left")).logits)


def test_sequences_packed_by_position_ids():
    positions = torch.cat([torch.arange(n) for n in (9, 4, 8)])[None]
    ids = prompts()["input_ids"][:1]
    check(make("mistral"), lambda model: model(ids, position_ids=positions, use_cache=False).logits)


@pytest.mark.parametrize("padding", ["none", "left", "right"])
@pytest.mark.parametrize("name", ["bert", "modernbert"])
def test_encoders(name, padding):
    check(make(name), lambda model: model(**prompts(padding))[0], [{"dense"}] * 2)


@pytest.mark.parametrize("options", [{}, {"num_beams": 2}, {"cache_implementation": "static"}], ids=str)
def test_cross_attention(options):
    check(make("bart"), lambda model: logits(model, prompts("right"), **options))
