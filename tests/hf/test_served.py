"""Models on attnmux give what their eager attention gives. Strict mode proves that nothing fell back."""

import copy

import pytest
import torch
from small_models import assert_same, check, errors_in, generate, logits, make, prompts

import attnmux as am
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


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_a_compiled_model(cache):
    model = make("llama")
    expected = logits(model, prompts(), steps=3)
    hf.enable(model, strict=True)
    torch.compiler.reset()
    model.forward = torch.compile(model.forward, backend="eager")
    assert_same(logits(model, prompts(), steps=3, cache_implementation=cache), expected)


def test_explain_has_a_line_for_each_layer():
    model = make("gpt_oss")
    hf.enable(model, backend="decode=sdpa")
    generate(model, prompts())
    lines = hf.explain(model).splitlines()
    assert lines[:2] == [
        f"model.layers.{i}.self_attn  dense on cpu/sdpa [{i + 1}], paged cache" for i in range(2)
    ]
    assert "[1] dense 4/2 heads of 16, float32, window 6, sinks on cpu" in lines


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
