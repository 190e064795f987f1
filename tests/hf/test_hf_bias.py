"""Position biases, and masks that a caller or a model has built, are served as a bias."""

import itertools

import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from small_models import assert_same, check, check_fallback, errors_in, logits, make, prompts, with_cache
from transformers.models.t5 import modeling_t5

import attnmux as am
from attnmux import hf
from attnmux.hf import bias
from attnmux.hf.call import Call

attend = transformers.AttentionInterface()["attnmux"]
mask_for = transformers.AttentionMaskInterface()["attnmux"]
LOWEST = torch.finfo(torch.float32).min
extended = pytest.mark.extended


def definition(q, k, v, terms, scale=0.3):
    """In float64, the lowest float32 swallows a score as it does in float32. A row of -inf gives zeros."""
    k, v = (x.double().repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    weights = (q.double() @ k.mT * scale + terms).softmax(-1).nan_to_num(0)
    return (weights @ v).transpose(1, 2).float()


@pytest.fixture(scope="module", params=["cpu", "reference"])
def layers(request):
    """Two attention modules of one model. Their fast paths carry over from one example to the next."""
    model = make("t5", "sdpa")
    hf.enable(model, strict=True, backend=request.param)
    return [block.layer[0].SelfAttention for block in model.encoder.block]


@settings(max_examples=70)
@given(st.data())
def test_any_mask_with_any_position_bias(layers, data):
    def draw(*choices):
        return data.draw(st.sampled_from(choices))

    def terms():
        x = torch.randn([draw(size, size, 1) for size in shape])
        return draw(x, x.permute(3, 2, 1, 0).contiguous().permute(3, 2, 1, 0), x.expand(shape), x[0])

    torch.manual_seed(data.draw(st.integers(0, 99)))
    shape = rows, heads, queries, keys = draw(1, 3), 4, draw(1, 5, 19), draw(1, 7, 40)
    q, (k, v) = (
        torch.randn(rows, queries, heads, 8).transpose(1, 2),
        torch.randn(2, rows, draw(2, 4), keys, 8),
    )
    position_bias = terms() if draw(True, False) else None
    hidden = -torch.inf if position_bias is None else LOWEST  # This is what transformers' sdpa does.
    mask, total = None, torch.zeros(()).double()
    match draw("none", "bool", "lowest", "-inf", "padding"):
        case "bool":
            mask = terms() > -0.3
            total = torch.where(mask, total, hidden)
        case "lowest" | "-inf" as kind:
            mask = (x := terms()).masked_fill(x < -0.3, LOWEST if kind == "lowest" else -torch.inf)
            total = mask.double()
        case "padding":
            real = torch.rand(rows, keys) < 0.7
            function = transformers.masking_utils.bidirectional_mask_function
            mask = mask_for(rows, queries, keys, mask_function=function, attention_mask=real)
            total = torch.where(real[:, None, None], total, hidden)
    expected = definition(q, k, v, total if position_bias is None else total + position_bias)
    for layer in layers[:1] * 2:
        assert_same(attend(layer, q, k, v, mask, scaling=0.3, position_bias=position_bias)[0], expected)


@pytest.mark.parametrize("is_inference", [False, True])
@pytest.mark.parametrize("kind", ["mask", "position_bias"])
def test_a_converted_copy_follows_every_change(layers, kind, is_inference):
    def check_layer(layer):
        mask, position_bias = (terms, None) if kind == "mask" else (None, terms)
        out, _ = attend(layer, q, k, v, mask, scaling=0.3, position_bias=position_bias)
        assert_same(out, definition(q, k, v, terms))

    with torch.inference_mode(is_inference), torch.no_grad():
        q, k, v = torch.randn(3, 1, 2, 200, 8)
        terms = torch.full((200, 200), LOWEST).triu(1).mT[None, None]
        terms[..., 3, :] = LOWEST  # This row gives the mean of all values.
        check_layer(layers[0])
        terms[..., 150:] = 2
        check_layer(layers[1])
        terms.numpy()[..., 9] = 5  # torch does not count this change, which comes between two passes.
        check_layer(layers[1])


def test_layers_share_one_copy_of_a_position_bias(monkeypatch):
    copies, copied, kept = [], bias._copied, len(bias._converted)
    monkeypatch.setattr(bias, "_copied", lambda x: copies.append(x.shape) or copied(x))
    check(make("t5"), lambda model: model.encoder(**prompts("right", 70))[0])
    assert copies == [(1, 4, 70, 70)] and len(bias._converted) <= kept


@pytest.mark.parametrize(
    ("implementation", "padding", "generation", "options"),
    [
        ("sdpa", "right", {"num_beams": 3}, {"page_size": "auto"}),
        ("eager", "holes", {"num_beams": 2}, {}),
        ("eager", "left", {"num_beams": 2}, {"backend": "reference"}),
        ("sdpa", "left", {"cache_implementation": "static"}, {}),
        ("sdpa", "none", {"use_cache": False}, {}),
        ("sdpa", "right", {}, {"pack": True}),
    ],
)
def test_t5(implementation, padding, generation, options):
    def run(model):
        return logits(model, prompts(padding), steps=6, **generation)

    explained = check(make("t5", implementation), run, [{"dense"}] * 6, **options)
    assert explained.startswith("6 of 6 layers served\n") and "bias" in explained
    assert "pack" not in options or "pack: encoder.block ran packed" in explained


@pytest.mark.parametrize("implementation", ["eager", "sdpa"])
def test_padding_that_sees_no_key_gets_what_it_got_before(implementation):
    inputs = {"input_ids": prompts()["input_ids"]} | {f"decoder_{name}": x for name, x in prompts().items()}
    check(make("t5", implementation), lambda model: torch.cat([model(**inputs).logits for _ in range(2)]))


def test_a_second_generation_never_reaches_the_handler(monkeypatch):
    model = make("t5", "sdpa")
    expected = logits(model, prompts("right", 11), steps=3, num_beams=2)
    hf.enable(model, strict=True)
    logits(model, prompts("right"), steps=3, num_beams=2)
    monkeypatch.setattr(Call, "check_support", lambda *_, **__: pytest.fail("the handler ran"))
    assert_same(logits(model, prompts("right", 11), steps=3, num_beams=2), expected)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_t5_in_16_bits(dtype):
    eager, ours = errors_in(dtype, make("t5"), lambda model: model.encoder(**prompts("right"))[0].float())
    assert ours < 1.5 * eager


def test_t5_under_autocast():
    def run(model):
        return model(**prompts("right"), decoder_input_ids=prompts()["input_ids"]).logits.float()

    model = make("t5")
    exact = run(model)
    with torch.autocast("cpu", torch.bfloat16):
        eager = (run(model) - exact).norm()
        hf.enable(model, strict=True)
        assert all((run(model) - exact).norm() < 1.5 * eager for _ in range(2))


def in_steps(model, kind):
    """A prompt and then steps, each under a mask of the caller's that has a bias or hides random keys."""
    generator, ids = torch.Generator().manual_seed(0), prompts()["input_ids"]
    cache, found = transformers.DynamicCache(config=model.config), []
    for start, end in itertools.pairwise([0, 12, 13, 14, 17, 18, 19, 21]):
        keys, _ = cache.get_mask_sizes(end - start, 0)
        terms = torch.randn(2, 1, end - start, keys, generator=generator)
        terms[..., -1] = 0
        mask = terms > -0.5 if kind == "bool" else terms.masked_fill(terms < -0.5, LOWEST)
        found.append(model(ids[:, start:end], attention_mask=mask, **with_cache(cache)).logits)
    return torch.cat(found, 1)


@pytest.mark.parametrize(
    ("name", "changes", "kind", "options"),
    [
        ("llama", {}, "float", {}),
        ("llama", {}, "bool", {"page_size": "auto"}),
        ("llama", {}, "float", {"pack": True}),
        ("mistral", {}, "bool", {}),
        ("mistral", {}, "float", {"backend": "reference"}),
        ("gemma2", {"layer_types": ["sliding_attention"] * 2}, "float", {}),
        ("gpt_oss", {"layer_types": ["sliding_attention"] * 2}, "float", {}),
    ],
)
def test_a_callers_masks_on_a_cache(name, changes, kind, options):
    model = make(name, "sdpa" if kind == "bool" else "eager", **changes)
    assert "paged cache" in check(model, lambda model: in_steps(model, kind), **options)


@pytest.mark.parametrize("name", ["t5", "mistral"])
def test_a_bias_on_a_quantised_cache(name):
    def run(model):
        if name == "mistral":
            return in_steps(model, "float")
        return model(**prompts(), decoder_input_ids=prompts()["input_ids"], use_cache=True).logits

    model = make(name)
    expected = run(model)
    hf.enable(model, strict=True, kv_dtype="int8", page_size=4)
    assert 0 < (run(model) - expected).norm() < 0.05 * expected.norm()
    assert hf.explain(model).count("paged int8 cache") == 2


@pytest.mark.parametrize("implementation", ["eager", "sdpa"])
def test_padding_in_very_many_pieces(implementation):
    ids, mask = torch.randint(3, 96, (1, 200)), torch.arange(200)[None] % 2
    check(make("llama", implementation), lambda model: model(ids, attention_mask=mask).logits)


SWIN = {"embed_dim": 16, "depths": [2], "num_heads": [2], "window_size": 4}
BEIT = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 16}


@pytest.mark.parametrize(
    ("name", "fields"),
    [
        ("swin", SWIN),
        ("beit", BEIT | {"use_relative_position_bias": True}),
        pytest.param("pixtral", BEIT | {"head_dim": 16}, marks=extended),
    ],
)
def test_vision_models(name, fields):
    config = transformers.AutoConfig.for_model(name, image_size=32, patch_size=4, **fields)
    model, images = transformers.AutoModel.from_config(config).eval(), torch.randn(2, 3, 32, 32)
    for weight in model.parameters():
        weight.normal_(std=0.3)
    check(model, lambda model: model(images)[0], [{"vision"}] * 2)


def with_mask(mask):
    return lambda model: model(prompts()["input_ids"], attention_mask=mask).logits


def test_what_takes_no_bias_falls_back():
    check_fallback(make("deepseek_v3"), with_mask(torch.randn(2, 1, 21, 21)), "arbitrary mask")
    check_fallback(make("llama"), with_mask(torch.randn(2, 1, 21, 21) > 0), "eager attention adds")


def test_a_bias_that_needs_gradients_falls_back():
    @torch.enable_grad()
    def gradient(model):
        mask = torch.zeros(2, 1, 21, 21, requires_grad=True)
        return torch.autograd.grad(with_mask(mask)(model).square().mean(), mask)[0]

    model = make("llama", num_hidden_layers=1).requires_grad_(False)
    check_fallback(model, gradient, "gradients")


@pytest.mark.parametrize(
    ("keywords", "reason"),
    [
        ({"position_bias": torch.zeros(1, 2, 5, 6)}, "does not broadcast"),
        ({"position_bias": torch.zeros(1, 2, 5, 5).double()}, "float64"),
        ({"position_bias": torch.zeros(1, 2, 5, 5).bool()}, "bool"),
        ({"position_bias": [0.0]}, "not a tensor"),
        ({"position_bias": torch.zeros(1, 2, 5, 5), "softcap": 3.0}, "softcap"),
    ],
)
def test_no_unusual_position_bias_is_served(layers, keywords, reason):
    q, k, v = torch.randn(3, 1, 2, 5, 8)
    attend(layers[0], q, k, v, None, position_bias=torch.zeros(1, 2, 5, 5))
    with pytest.raises(am.SelectionError, match=reason):
        attend(layers[0], q, k, v, None, **keywords)


def test_a_position_bias_that_eager_attention_uses_in_another_way(monkeypatch):
    def scaled(module, q, k, v, mask, scaling=None, position_bias=None, **kwargs):
        return original(module, q, k, v, mask, scaling, position_bias=position_bias * 2)

    original, model = modeling_t5.eager_attention_forward, make("t5")
    monkeypatch.setattr(modeling_t5, "eager_attention_forward", scaled)
    kind = type("OtherAttention", (modeling_t5.T5Attention,), {})
    for block in model.encoder.block:
        block.layer[0].SelfAttention.__class__ = kind
    check_fallback(model, lambda model: model.encoder(**prompts())[0], "does not just add")
