"""Code that carries padding into real tokens gets the padding's true values, and `explain` names it."""

import copy

import pytest
import torch
import transformers
from small_models import assert_same, cache_of, logits, make, prompts, with_cache
from torch.nn import functional

import attnmux as am
from attnmux import hf

UNPACKED = "so the call ran unpacked"


class Then(torch.nn.Module):
    """A module, followed by a function of its output."""

    def __init__(self, inner, function):
        super().__init__()
        self.inner, self.function = inner, function

    def forward(self, x):
        return self.function(self.inner(x))


def pair(function, name="llama", **options):
    """A stock model whose first MLP ends in the function, and the same with packing."""
    stock = make(name)
    stock.model.layers[0].mlp = Then(stock.model.layers[0].mlp, function)
    model = copy.deepcopy(stock)
    hf.enable(model, pack=True, strict=True, **options)
    return stock, model


def write_through_a_view(x):
    x[..., :5].mul_(2)
    return x


def write_to_a_picked_column(x):
    x[:, -1].mul_(2)
    return x


def write_to_what_is_a_copy_only_with_padding(x):
    x.transpose(0, 1).contiguous().mul_(2)
    return x


def change_an_operand_afterwards(x):
    scale = torch.full((48,), 2.0)
    x = x * scale
    scale.add_(1)
    return (x * scale).roll(1, 1) / 6


def with_capacity(x):
    is_chosen = (x[..., :1] > 0).flatten(0, 1)
    return x * (is_chosen.cumsum(0) < 12).view(2, -1, 1)


MIXERS = {
    "convolution": lambda x: functional.avg_pool1d(x.mT, 3, 1, 1).mT,
    "shift": lambda x: functional.pad(x, (0, 0, 1, -1)),
    "recurrence": lambda x: x.cumsum(1) / 9,
    "pooling": lambda x: x - x.mean(1, keepdim=True),
    "batch statistics": lambda x: functional.layer_norm(x, x.shape),
    "one scale for the tensor": lambda x: x / x.abs().max(),
    "capacity": with_capacity,
    "regrouping": lambda x: x.mT.reshape(x.shape),
    "numpy": lambda x: torch.from_numpy(x.numpy()[:, ::-1].copy()),
    "view": write_through_a_view,
    "picked": write_to_a_picked_column,
    "copy": write_to_what_is_a_copy_only_with_padding,
    "operand": change_an_operand_afterwards,
}


@pytest.mark.parametrize("mixer", MIXERS)
def test_a_part_that_mixes_positions(mixer):
    (stock, model), inputs = pair(MIXERS[mixer]), prompts("holes")
    for mode in (torch.inference_mode, torch.no_grad):
        hf.enable(model, pack=True, strict=True)
        with mode():
            assert_same(model(**inputs).logits, stock(**inputs).logits)
        (note,) = [line for line in hf.explain(model).splitlines() if line.startswith("pack:")]
        assert note.startswith("pack: model.layers.0.mlp ") and note.endswith(UNPACKED)


@pytest.mark.parametrize(
    ("name", "options"),
    [("llama", {}), ("gemma2", {}), ("llama", {"cache_implementation": "static"})],
)
@pytest.mark.parametrize("chunk", [None, 8])
def test_a_replay_takes_back_the_caches_zeros(name, options, chunk):
    """The function reads padding in every call, and so each is packed at first and then replayed."""
    (stock, model), inputs = pair(lambda x: x + x[:, x.shape[1] // 3, None], name), prompts("none")
    inputs["attention_mask"][0, [2, 7, 10]] = 0
    options = options | {"max_new_tokens": 2, "prefill_chunk_size": chunk, "return_dict_in_generate": True}
    ours, theirs = (cache_of(x.generate(**inputs, **options)) for x in (model, stock))
    for layer, expected in zip(ours.layers, theirs.layers, strict=True):
        assert_same(layer.values, expected.values)
    assert f"reads a padding position, {UNPACKED}" in hf.explain(model)


def test_a_replay_keeps_a_sliding_cache_quantised():
    (unpacked, model), inputs = pair(MIXERS["shift"], "gemma2", kv_dtype="int8"), prompts("holes")
    hf.enable(unpacked, kv_dtype="int8")
    assert_same(logits(model, inputs, steps=2), logits(unpacked, inputs, steps=2))


def test_a_replay_keeps_autocast():
    def in_bfloat16(x):
        with torch.autocast("cpu", torch.bfloat16):
            x = functional.linear(x.sign(), torch.full((48, 48), 1 / 3)).clone()
        return x.float().roll(1, 1)

    (stock, model), inputs = pair(in_bfloat16), prompts("holes")
    assert_same(model(**inputs).logits, stock(**inputs).logits)


def test_a_call_that_was_replayed_is_not_packed_again():
    types = []
    _, model = pair(lambda x: types.append(type(x) is torch.Tensor) or x.roll(1, 1))
    model(**prompts()), model(**prompts())
    assert types == [False, True]


def test_a_tensor_that_outlives_the_call_has_its_true_padding():
    kept = []
    stock, model = pair(lambda x: kept.append(x) or x)
    stock(**prompts("right")), model(**prompts("right"))
    model.model.embed_tokens.weight.zero_(), model.model.layers[0].mlp.inner.up_proj.weight.zero_()
    assert_same(kept[1] + 0, kept[0])
    assert f"keeps a tensor beyond the call, {UNPACKED}" in hf.explain(model)


@pytest.mark.parametrize("read", [lambda cache: cache, copy.deepcopy], ids=["itself", "a copy"])
def test_code_that_reads_the_cache(read):
    caches = []
    stock, model = pair(lambda x: x + read(caches[-1]).layers[0].values.mean())
    found = []
    for x in (stock, model):
        caches.append(transformers.DynamicCache())
        found.append(x(**prompts(), **with_cache(caches[-1])).logits)
    assert_same(*found)
    assert "reads the cache in the call that fills it" in hf.explain(model)


def test_hooks_get_plain_tensors_and_packing_resumes_without_them():
    (stock, model), inputs, seen = pair(lambda x: x), prompts(), []
    for x in (stock, model):
        handle = x.model.layers[1].register_forward_hook(lambda module, args, output: seen.append(output))
        x(**inputs)
    assert type(seen[1]) is torch.Tensor
    assert_same(seen[1], seen[0])
    assert f"model.layers.1 has a hook, {UNPACKED}" in hf.explain(model)
    handle.remove()
    model(**inputs)
    assert "model.layers ran packed" in hf.explain(model)


def test_a_decoder_that_is_not_told_of_the_encoders_padding():
    stock, inputs = make("bart"), prompts("right")
    model = copy.deepcopy(stock)
    hf.enable(model, pack=True, strict=True)
    for x in (stock, model):
        prepare = x.prepare_inputs_for_generation
        x.prepare_inputs_for_generation = lambda *a, f=prepare, **k: f(*a, **k) | {"attention_mask": None}
    assert_same(logits(model, inputs, steps=2), logits(stock, inputs, steps=2))
    assert "a mask that does not hide the padding" in hf.explain(model)


def test_a_method_of_the_model_that_calls_one_of_its_parts():
    class Pooling(transformers.LlamaForCausalLM):
        def embed(self, **inputs):
            return self.model(**inputs)[0].mean(1)

    model = Pooling(make("llama").config).eval()
    expected = model.embed(**prompts())
    hf.enable(model, pack=True, strict=True)
    assert_same(model.embed(**prompts()), expected)
    assert "model was called by embed, which may read its padding" in hf.explain(model)


POOLING = {
    "mean": lambda x, real: (x * real).sum(1),
    "expanded mean": lambda x, real: (x * real.expand_as(x).float()).sum(1),
    "max": lambda x, real: x.masked_fill(~real, -torch.inf).amax(1),
    "last": lambda x, real: x.gather(1, (real.sum(1, keepdim=True) - 1).expand(-1, 1, 48)),
    "no mask": lambda x, real: x.mean(1),
}


@pytest.mark.parametrize("pooling", POOLING)
def test_a_module_around_the_model_is_part_of_the_call(pooling):
    class Embedder(torch.nn.Sequential):
        def forward(self, inputs):
            return POOLING[pooling](self[0](**inputs)[0], inputs["attention_mask"].bool()[..., None])

    model = Embedder(make("bert"))
    expected = model(prompts("right"))
    hf.enable(model, pack=True, strict=True)
    assert_same(model(prompts("right")), expected)
    assert ("0.encoder.layer ran packed" in hf.explain(model)) == (pooling != "no mask")


def test_tokens_that_the_model_hides_are_not_padding():
    class Hiding(transformers.LlamaForCausalLM):
        def forward(self, input_ids, attention_mask):
            return super().forward(input_ids, attention_mask * (input_ids % 2))

    model = Hiding(make("llama").config).eval()
    expected = model(**prompts()).logits
    hf.enable(model, pack=True, strict=True)
    assert_same(model(**prompts()).logits, expected)
    assert "its mask is not one that the caller passed" in hf.explain(model)


def test_attention_that_falls_back():
    model, inputs = make("llama"), prompts()
    expected = model(**inputs, output_attentions=True).attentions
    hf.enable(model, pack=True)
    with pytest.warns(am.FallbackWarning, match="output_attentions"):
        assert_same(model(**inputs, output_attentions=True).attentions, expected)
    assert f"attends with output_attentions, {UNPACKED}" in hf.explain(model)


def test_an_error_is_the_stock_models_and_leaves_the_model_usable():
    broken = [True]
    stock, model = pair(lambda x: x.view(5, -1) if broken else x)
    with pytest.raises(RuntimeError, match="invalid for input of size 2016"):
        model(**prompts())
    broken.clear()
    assert_same(logits(model, prompts(), steps=2), logits(stock, prompts(), steps=2))
    assert "model.layers ran packed" in hf.explain(model)


@pytest.mark.parametrize("name", ["llama", "gemma2"])
@pytest.mark.parametrize("kind", [transformers.DynamicCache, transformers.StaticCache])
def test_code_that_holds_a_layer_of_the_cache(name, kind):
    held, found = [], []
    for model in pair(lambda x: x + held[0].values.mean(), name):
        sizes = {"max_cache_len": 24} if kind is transformers.StaticCache else {}
        cache, (ids, mask) = kind(config=model.config, **sizes), prompts("holes").values()
        held[:] = cache.layers
        model(ids[:, :2], **with_cache(cache))
        found.append(model(ids[:, 2:], attention_mask=mask, **with_cache(cache)).logits)
        assert cache.layers == held and cache.get_seq_length() == 21
    assert_same(*found)
    assert "reads the cache in the call that fills it" in hf.explain(model)
