"""With `pack=True`, real tokens get what the stock model gives them in float64, and padding costs nothing."""

import copy
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers
from small_models import COMMON, assert_same, cache_of, forced, logits, make, multimodal, prompts, with_cache
from torch.utils.flop_counter import FlopCounterMode

import attnmux as am
from attnmux import hf

SIDES = ["left", "right", "holes"]


def pair(model, **options):
    """The stock model in float64, and the same model with packing."""
    model = make(model) if isinstance(model, str) else model
    stock = copy.deepcopy(model).double()
    stock.set_experts_implementation("eager")
    # Eager attention's softmax is in float32, where the mask of float64 would make a padding row NaN.
    if stock._supports_sdpa and not getattr(stock.config, "attn_logit_softcapping", None):
        stock.set_attn_implementation("sdpa")
    else:
        stock.float()
    hf.enable(model, **{"pack": True, "strict": True, "page_size": 4} | options)
    return stock, model


def notes(model):
    return [
        line.removeprefix("pack: ") for line in hf.explain(model).splitlines() if line.startswith("pack: ")
    ]


def assert_packed(model):
    assert any(note.endswith("ran packed") for note in notes(model)), notes(model)
    assert not any("the call ran unpacked" in note for note in notes(model)), notes(model)


def assert_real_tokens(actual, expected, inputs):
    real = inputs["attention_mask"].bool()
    assert type(actual) is torch.Tensor and actual.shape == expected.shape and actual.isfinite().all()
    assert_same(actual[real], expected[real].float())


def work(model, inputs):
    """The multiplications of the linear layers."""
    with FlopCounterMode(display=False) as counter:
        model(**inputs)
    counts = counter.get_flop_counts()["Global"]
    return counts.get(torch.ops.aten.mm, 0) + counts.get(torch.ops.aten.addmm, 0)


MORE = ["gpt_oss", "gemma4_text", "deepseek_v2", "qwen3_next", "olmo_hybrid"]


@pytest.mark.parametrize(
    "name",
    [
        *["llama", "gpt2", "gemma2", "deepseek_v3", "qwen3_5_text", "bert", "modernbert"],
        *(pytest.param(name, marks=pytest.mark.extended) for name in MORE),
    ],
)
def test_real_tokens_with_padding_anywhere(name):
    stock, model = pair(name)
    for side in SIDES:
        inputs = prompts(side)
        actual, expected = (x(**inputs, output_hidden_states=True) for x in (model, stock))
        for ours, theirs in zip((actual[0], *actual.hidden_states), (expected[0], *expected.hidden_states)):
            assert_real_tokens(ours, theirs, inputs)
    assert_packed(model)


@pytest.mark.parametrize(("name", "side"), [("llama", "left"), ("gpt2", "holes"), ("modernbert", "right")])
def test_the_work_is_that_of_the_real_tokens(name, side):
    (stock, model), inputs = pair(name), prompts(side)
    mask = inputs["attention_mask"]
    assert work(model, inputs) * mask.numel() == work(stock, inputs) * int(mask.sum()) > 0


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("llama", {"num_beams": 2}),
        ("llama", {"prefill_chunk_size": 7}),
        ("gemma2", {"prefill_chunk_size": 8}),
        ("gemma2", {"cache_implementation": "static"}),
        ("deepseek_v3", {"prefill_chunk_size": 8}),
        ("qwen3_5_text", {}),
        ("bart", {"num_beams": 2}),
    ],
)
def test_later_steps_on_the_cache(name, options):
    (stock, model), inputs = pair(name), prompts("left")
    inputs["attention_mask"][1, 9:14] = 0
    assert_same(logits(model, inputs, steps=3, **options), logits(stock, inputs, steps=3, **options).float())
    assert_packed(model)


@pytest.mark.parametrize(
    "name",
    [
        *["granitemoehybrid", "kimi_linear", "minimax", "falcon_h1", "zamba2"],
        *(pytest.param(x, marks=pytest.mark.extended) for x in ("mamba2", "bamba", "nemotron_h", "lfm2")),
    ],
)
def test_recurrent_layers(name):
    stock, inputs = make(name), prompts("left")
    inputs["attention_mask"][1, 9:14] = 0
    hf.enable(model := copy.deepcopy(stock), pack=True, strict=True)
    assert_same(logits(model, inputs, steps=2), logits(stock, inputs, steps=2))
    assert_packed(model)


@pytest.mark.parametrize("name", ["granitemoehybrid", "lfm2"])
def test_a_recurrent_layers_projections_skip_the_padding(name):
    (_, model), (_, padded), inputs = pair(name), pair(name, pack=False), prompts("left")
    mask = inputs["attention_mask"]
    assert work(model, inputs) * mask.numel() == work(padded, inputs) * int(mask.sum()) > 0


def test_a_projections_bias_reaches_the_tokens_after_padding():
    stock, inputs = make("lfm2", conv_bias=True), prompts("holes")
    stock.model.layers[0].conv.in_proj.bias.normal_()
    hf.enable(model := copy.deepcopy(stock), pack=True, strict=True)
    assert_real_tokens(model(**inputs).logits, stock(**inputs).logits, inputs)
    assert_packed(model)


@pytest.mark.parametrize("name", ["falcon_h1", "zamba2", "minimax"])
def test_a_replay_takes_back_keys_and_keeps_states(name):
    stock, inputs = make(name), prompts("left")
    stock.lm_head = torch.nn.Sequential(torch.nn.AvgPool2d((3, 1), 1, (1, 0)), stock.lm_head)
    hf.enable(model := copy.deepcopy(stock), pack=True, strict=True)
    ours, theirs = (cache_of(x(**inputs, use_cache=True)) for x in (model, stock))
    assert any("the call ran unpacked" in note for note in notes(model))
    step = {"input_ids": torch.tensor([[5], [6]])}
    step["attention_mask"] = torch.nn.functional.pad(inputs["attention_mask"], (0, 1), value=1)
    assert_same(model(**step, **with_cache(ours)).logits, stock(**step, **with_cache(theirs)).logits)


def test_the_cache_keeps_its_columns_and_serves_the_stock_model():
    (stock, model), inputs = pair("llama"), prompts("holes")
    ours, theirs = cache_of(model(**inputs)), cache_of(stock(**inputs))
    assert "update" not in vars(ours) and ours.get_seq_length() == 21
    for layer, expected in zip(ours.layers, theirs.layers, strict=True):
        assert_real_tokens(layer.keys.transpose(1, 2), expected.keys.transpose(1, 2), inputs)
        assert_real_tokens(layer.values.transpose(1, 2), expected.values.transpose(1, 2), inputs)
    hf.disable(model)
    step = {"input_ids": torch.tensor([[5], [6]])}
    step["attention_mask"] = torch.nn.functional.pad(inputs["attention_mask"], (0, 1), value=1)
    assert_same(model(**step, **with_cache(ours)).logits, stock(**step, **with_cache(theirs)).logits.float())


def test_a_quantised_cache_gives_what_it_does_without_packing():
    (_, model), unpacked = pair("llama", kv_dtype="int8"), pair("llama", kv_dtype="int8", pack=False)[1]
    assert_same(forced(model, prompts(), prompt=19), forced(unpacked, prompts(), prompt=19))
    assert_packed(model)


def test_experts_are_packed():
    config = transformers.MixtralConfig(**COMMON, num_key_value_heads=2, num_local_experts=4)
    (stock, model), inputs = pair(transformers.MixtralForCausalLM(config).eval()), prompts()
    assert_real_tokens(model(**inputs).logits, stock(**inputs).logits, inputs)
    assert_packed(model)


def test_an_images_tokens_see_each_other():
    model, inputs = multimodal("gemma3", padding=4)
    stock, model = pair(model)
    assert_real_tokens(model(**inputs).logits, stock(**inputs).logits, inputs)
    assert_packed(model)


def test_an_encoder_and_a_decoder_with_padding_of_their_own():
    (stock, model), target = pair("bart"), prompts("right", length=9)
    inputs = prompts("holes") | {f"decoder_{name}": x for name, x in target.items()}
    assert_real_tokens(model(**inputs).logits, stock(**inputs).logits, target)
    assert notes(model) == ["model.encoder.layers ran packed", "model.decoder.layers ran packed"]


def test_heads_that_read_the_first_or_the_last_column_get_it_even_from_padding():
    stock, model = pair("bert")
    assert_same(model(**prompts("left")).pooler_output, stock(**prompts("left")).pooler_output.float())
    assert_packed(model)
    stock, model = pair("llama")
    assert_same(*(x(**prompts("right"), logits_to_keep=1).logits.float() for x in (model, stock)))
    assert_packed(model)
    assert_same(*(x(**prompts("right"), logits_to_keep=3).logits.float() for x in (model, stock)))
    assert "the model reads a padding position, so the call ran unpacked" in notes(model)


@pytest.mark.parametrize("side", ["left", "right"])
def test_a_loss(side):
    """With padding on the left, the last padding position predicts the first real token."""
    model, inputs = make("llama"), prompts(side)
    inputs["labels"] = inputs["input_ids"].masked_fill(inputs["attention_mask"] == 0, -100)
    expected = model(**inputs).loss
    hf.enable(model, pack=True, strict=True)
    assert_same(model(**inputs).loss, expected)
    assert ("model.layers ran packed" in notes(model)) == (side == "right")


@pytest.mark.parametrize("name", ["llama", "bert"])
def test_one_row_and_a_row_of_padding_alone(name):
    (stock, model), inputs = pair(make(name, "sdpa")), prompts("holes")
    one_row = {key: x[:1] for key, x in inputs.items()}
    inputs["attention_mask"] = inputs["attention_mask"] * torch.tensor([[1], [0]])
    for batch in (one_row, inputs):
        assert_real_tokens(model(**batch)[0], stock(**batch)[0], batch)
    assert_packed(model)


def test_gradients_are_those_of_the_stock_model():
    (stock, model), inputs = pair("llama", strict=False), prompts("right")
    with torch.enable_grad(), pytest.warns(am.FallbackWarning, match="gradients"):
        for x in (stock, model):
            x.train()(**inputs).logits.square().mean().backward()
    for ours, theirs in zip(model.parameters(), stock.parameters(), strict=True):
        assert_same(ours.grad, theirs.grad.float())
    assert notes(model) == ["the model needs gradients, so the call ran unpacked"]


def test_threads_in_inference_mode():
    (stock, model), together = pair("llama"), threading.Barrier(3)

    def run(side):
        with torch.inference_mode():
            together.wait()
            return [model(**prompts(side)).logits for _ in range(3)][-1]

    with ThreadPoolExecutor(3) as pool:
        for side, actual in zip(SIDES, pool.map(run, SIDES)):
            assert_real_tokens(actual, stock(**prompts(side)).logits, prompts(side))
    assert_packed(model)


def test_copies_stay_apart_and_disable_leaves_nothing():
    model, inputs = make("llama"), prompts()
    attributes, expected = [set(vars(module)) for module in model.modules()], logits(model, inputs, steps=2)
    hf.enable(model, pack=True)
    copies = copy.deepcopy(model), pickle.loads(pickle.dumps(model))
    hf.disable(model)
    assert [set(vars(module)) for module in model.modules()] == attributes
    assert not any(module._forward_pre_hooks for module in model.modules())
    assert torch.equal(logits(model, inputs, steps=2), expected) and notes(model) == []
    model.lm_head.weight.zero_()
    for other in copies:
        assert_same(logits(other, inputs, steps=2), expected)
        assert_packed(other)


def test_a_batch_with_little_or_no_padding_is_left_alone():
    (_, model), unpacked = pair("llama"), pair("llama", pack=False)[1]
    inputs = prompts("none")
    for padding in (0, 1):
        inputs["attention_mask"][0, :padding] = 0
        assert torch.equal(model(**inputs).logits, unpacked(**inputs).logits)
    assert notes(model) == ["no layer has been given enough padding to skip"] and notes(unpacked) == []


def test_pack_must_be_a_bool():
    with pytest.raises(am.InputError, match="pack must be True or False; got 'no'"):
        hf.enable(make("llama"), pack="no")


@pytest.mark.extended
def test_a_model_still_compiles_into_one_graph():
    stock, model = pair("llama")
    model.forward = torch.compile(model.forward, backend="eager", fullgraph=True)
    actual = logits(model, prompts(), steps=3, cache_implementation="static")
    assert_same(actual, logits(stock, prompts(), steps=3).float())


@pytest.mark.extended
def test_compiled_code_never_gets_a_taped_tensor():
    (stock, model), inputs = pair("llama"), prompts()
    expected = stock(**inputs).logits
    assert_real_tokens(torch.compile(model, backend="eager")(**inputs).logits, expected, inputs)
    model.model.layers[1].mlp.compile(backend="eager")
    assert_real_tokens(model(**inputs).logits, expected, inputs)
    assert len(notes(model)) == 1 and "model.layers.1.mlp is compiled" in notes(model)[0]
