"""A float32 model under autocast is served, as accurately as stock attention computes it."""

import copy
import itertools

import pytest
import torch
import transformers
from small_models import cache_of, generate, make, multimodal, prompts, served, windowed_tower, with_cache

from attnmux import hf
from attnmux.hf.state import layer_of

FAMILIES = {
    "llama": {"dense"},
    "gpt2": {"dense"},
    "gpt_oss": {"dense"},
    "deepseek_v2": {"mla"},
    "deepseek_v3": {"mla"},
    "deepseek_v32": {"sparse", "indexer"},
    "deepseek_v4": {"sparse", "indexer"},
    "qwen3_next": {"dense", "linear", "convolution"},
}
# With a top k that takes every key, rounding cannot change which keys are attended to.
CHANGES = {"deepseek_v32": {"index_topk": 32}, "deepseek_v4": {"index_topk": 32, "num_experts_per_tok": 2}}
CHANGES["gpt_oss"] = {"num_experts_per_tok": 2}


def autocast(enabled=True, dtype=torch.bfloat16):
    return torch.autocast("cpu", dtype, enabled=enabled)


def in_steps(model, switches):
    """The real tokens' logits and the cache after a prompt and steps, each with autocast on or off."""
    ids, mask = prompts().values()
    cache, found = transformers.DynamicCache(config=model.config), []
    for (start, end), is_on in zip(itertools.pairwise([0, *range(22 - len(switches), 22)]), switches):
        with autocast(bool(is_on)):
            output = model(ids[:, start:end], attention_mask=mask[:, :end], **with_cache(cache))
        found.append(output.logits.float())
    return torch.cat(found, 1)[mask.bool()], cache


def assert_as_accurate(model, run, dtype=torch.bfloat16, **options):
    exact = run(model)
    with autocast(dtype=dtype):
        stock = run(model)
        hf.enable(model, strict=True, **options)
        ours = [run(model), run(model)]  # The second call takes the fast path.
    for found in ours:
        assert found.dtype is stock.dtype and (found - exact).norm() < 1.5 * (stock - exact).norm()


# DeepSeek V4's own compressor fails when autocast is switched.
SWITCHED = itertools.product([x for x in FAMILIES if x != "deepseek_v4"], [(1, 1, 0, 1), (0, 1, 1, 0)])


@pytest.mark.parametrize(("name", "switches"), [*SWITCHED, ("deepseek_v4", (1, 1, 1))], ids=str)
def test_steps_on_one_cache(name, switches):
    model = make(name, **CHANGES.get(name, {}))
    exact, (stock, stock_cache) = in_steps(model, [0] * len(switches))[0], in_steps(model, switches)
    hf.enable(model, strict=True, page_size=4)
    ours, cache = in_steps(model, switches)
    assert (ours - exact).norm() < 1.5 * (stock - exact).norm()
    assert set().union(*served(model)) == FAMILIES[name]
    layer, stock_layer = cache.layers[-1], stock_cache.layers[-1]
    assert layer._pages is not None and not layer.is_read_at_each_step
    assert (layer.keys.dtype, layer.values.dtype) == (stock_layer.keys.dtype, stock_layer.values.dtype)


@pytest.mark.parametrize("page_size", [4, "auto"])
@pytest.mark.parametrize("name", ["llama", "deepseek_v3"])
def test_only_tokens_from_under_autocast_are_rounded(name, page_size):
    model, switches = make(name), (0, 1, 1, 0)
    expected = in_steps(model, switches)[1].layers[0].keys
    hf.enable(model, strict=True, page_size=page_size)
    assert torch.equal(in_steps(model, switches)[1].layers[0].keys, expected)
    assert torch.equal(in_steps(model, (1, 1, 0))[1].layers[0].keys[:, :, -1], expected[:, :, -1])


@pytest.mark.parametrize("page_size", [4, "auto"])
def test_decode_steps_stay_in_16_bits_and_on_the_fast_path(page_size):
    if page_size == "auto" and transformers.__version__.startswith("5.19"):
        pytest.skip("its short cache widens the values to the keys' dtype")
    model, handled = make("llama", "sdpa"), []
    hf.enable(model, strict=True, page_size=page_size)
    layer = layer_of(model.model.layers[0].self_attn)
    layer.handler = lambda call, handler=layer.handler: handled.append(call) or handler(call)
    with autocast():
        generate(model, prompts(), num_beams=2)
    assert len(handled) == 1 and [attn.spec.dtype for attn in layer.served_by] == ["bfloat16"]


@pytest.mark.parametrize("pack", [False, True])
@pytest.mark.parametrize("name", ["llama", "bert", "deepseek_v3", "qwen3_next"])
def test_without_a_cache(name, pack):
    model, inputs = make(name, "sdpa"), prompts()
    real = inputs["attention_mask"].bool()
    assert_as_accurate(model, lambda model: model(**inputs, use_cache=False)[0][real], pack=pack)
    assert not pack or "ran packed" in hf.explain(model)


@pytest.mark.parametrize(
    ("name", "options"), [("gpt2", {"cache_implementation": "static"}), ("bart", {"num_beams": 3})]
)
def test_generate_in_float16(name, options):
    def run(model):
        only_one = {"prefix_allowed_tokens_fn": lambda row, ids: [5]}  # Every run must take the same tokens.
        output = generate(model, prompts(), steps=4, **only_one, **options)
        return torch.stack(output.logits)[:, :: options.get("num_beams", 1)]

    assert_as_accurate(make(name), run, torch.float16)


def test_images():
    model, inputs = multimodal("gemma3")
    assert_as_accurate(model, lambda model: model(**inputs).logits)
    assert set().union(*served(model)) == {"vision", "neo"}
    assert_as_accurate(*windowed_tower())


@pytest.mark.parametrize("name", ["llama", "deepseek_v3"])
def test_a_quantised_cache(name):
    model = make(name)
    exact = in_steps(model, [0] * 4)[0]
    hf.enable(model, strict=True, kv_dtype="fp8")
    usual = (in_steps(model, [0] * 4)[0] - exact).norm()
    assert (in_steps(model, (1, 1, 0, 1))[0] - exact).norm() < 1.5 * usual


@pytest.mark.extended
@pytest.mark.parametrize("name", ["llama", "deepseek_v3"])
def test_a_compiled_step_on_a_paged_cache(name):
    model, ids = make(name, num_hidden_layers=1), prompts()["input_ids"]
    hf.enable(model, strict=True, page_size=4)
    torch.compiler.reset()
    with autocast():
        cache = transformers.DynamicCache(config=model.config)
        model(ids[:, :20], **with_cache(cache))
        expected = model(ids[:, 20:], **with_cache(copy.deepcopy(cache))).logits
        compiled = torch.compile(model.forward, fullgraph=True, backend="aot_eager")
        output = compiled(ids[:, 20:], **with_cache(cache))
    assert (output.logits - expected).norm() < 0.02 * expected.norm()
    assert cache_of(output).get_seq_length() == 21 and served(model) == [FAMILIES[name]]
