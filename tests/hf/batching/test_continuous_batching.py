"""transformers' continuous batching on an enabled model."""

import copy
import gc
import random

import pytest
import torch
import transformers
from small_models import DECODERS, make, served
from transformers.generation.continuous_batching import cache_allocators

import attnmux as am
from attnmux import hf
from attnmux.hf.batching import step

NEW_TOKENS = 6
_tokens = torch.randint(3, 96, (60,), generator=torch.Generator().manual_seed(1)).tolist()
# The first and the last share four pages. The windows hold 6 tokens.
PROMPTS = [_tokens[:21], _tokens[21:22], _tokens[22:26], _tokens[26:35], _tokens[:17] + _tokens[40:43]]
# In transformers 5.19 the attention function updates the cache, which is too late for MLA.
MODELS_UPDATE_THE_CACHE = hasattr(cache_allocators, "MLACacheAllocator")


@pytest.fixture(autouse=True)
def no_collection(monkeypatch):
    """A manager collects garbage when it stops, which takes longer than all else here."""
    monkeypatch.setattr(gc, "collect", lambda *_: 0)


@pytest.fixture
def computed(monkeypatch):
    """Records each mask that is built and each gathering of keys, with the step's longest query."""
    found = []

    def watch(kind, method, what):
        compute = getattr(kind, method)

        def watched(self):
            found.append((what, max(self.group.query_lens)))
            return compute(self)

        monkeypatch.setattr(kind, method, watched)

    watch(step.StepMask, "_compute", "mask")
    watch(step.StepUpdate, "compute", "keys")
    return found


def configs(sequences=1, **changes):
    usual = {"page_size": 4, "num_blocks": 64, "max_batch_tokens": 16, "return_logprobs": True}
    generation = transformers.GenerationConfig(
        max_new_tokens=NEW_TOKENS, do_sample=sequences > 1, eos_token_id=-1, num_return_sequences=sequences
    )
    batching = transformers.ContinuousBatchingConfig(**usual | {"auto_switch_to_flash": False} | changes)
    return {"generation_config": generation, "continuous_batching_config": batching}


def batched(model, prompts=PROMPTS, persistent=False, **changes):
    results = model.generate_batch(prompts, persistent_manager=persistent, **configs(**changes))
    assert [result.error for result in results.values()] == [None] * len(results) != []
    return list(results.values())


def assert_right(results, eager, greedy=True):
    """Compare with one forward pass over each whole text, on eager attention and without a cache."""
    for result in results:
        text = torch.tensor([result.prompt_ids + result.generated_tokens])
        scores = eager(text[:, :-1], use_cache=False).logits[0, -NEW_TOKENS:].float().log_softmax(-1)
        chosen = text[0, -NEW_TOKENS:]
        assert len(result.generated_tokens) == NEW_TOKENS and (not greedy or scores.argmax(-1).equal(chosen))
        expected = scores.gather(1, chosen[:, None])[:, 0]
        torch.testing.assert_close(torch.tensor(result.logprobs), expected, atol=3e-4, rtol=0)


def enabled(name, **options):
    model = make(name)
    eager = copy.deepcopy(model)
    hf.enable(model, **{"strict": True} | options)
    return model, eager


def test_the_tokens_are_transformers_own_with_no_mask_and_no_gathering(computed, monkeypatch):
    model = make("llama", "sdpa")
    other = transformers.AutoModelForCausalLM.from_config(model.config).eval()
    other.load_state_dict(model.state_dict())
    hf.enable(model, strict=True, layout="HND", page_size=16)
    batches = []
    monkeypatch.setattr(step, "Batch", lambda *rows: batches.append(rows) or am.Batch(*rows))

    ours, steps = batched(model), len(batches)
    theirs = batched(other)
    assert [result.generated_tokens for result in ours] == [result.generated_tokens for result in theirs]
    assert [result.logprobs for result in ours] != [result.logprobs for result in theirs], "the same bits"
    assert computed == [] and "paged cache" in hf.explain(model)
    first_pages = [[row[0] for row in table] for _, _, table in batches]
    assert any(len(set(pages)) < len(pages) for pages in first_pages), "no prefix was shared"
    assert sum(sum(lens) for lens, _, _ in batches) < sum(len(prompt) + NEW_TOKENS for prompt in PROMPTS)

    hf.disable(model)
    assert [result.logprobs for result in batched(model)] == [result.logprobs for result in theirs]
    assert len(batches) == steps and "init_continuous_batching" not in vars(model)


@pytest.mark.parametrize("name", ["mistral", "gemma2", "gpt_oss"])
@pytest.mark.parametrize(("page_size", "max_batch_tokens"), [(4, 5), (8, 64)])
def test_windows_softcap_and_sinks(name, page_size, max_batch_tokens, computed):
    model, eager = enabled(name)
    assert_right(batched(model, page_size=page_size, max_batch_tokens=max_batch_tokens), eager)
    assert computed and all(what == "keys" and new_tokens > 1 for what, new_tokens in computed)


@pytest.mark.skipif(
    not MODELS_UPDATE_THE_CACHE, reason="this transformers has no continuous batching for MLA"
)
def test_mla_is_not_expanded(computed):
    model, eager = enabled("deepseek_v3")
    assert_right(batched(model), eager)
    assert computed == [] and served(model) == [{"mla"}] * 2


@pytest.mark.parametrize("seed", range(10))
def test_any_window_in_any_pages(seed):
    draw = random.Random(seed).randint
    model = make("gemma2", sliding_window=draw(2, 20))
    eager = copy.deepcopy(model)
    hf.enable(model, strict=True)
    prompts = [_tokens[-draw(1, 30) :] for _ in range(draw(1, 3))]
    assert_right(batched(model, prompts, page_size=draw(4, 9), max_batch_tokens=draw(3, 40)), eager)


def test_forks_and_a_cache_too_small_for_all():
    model, eager = enabled("llama")
    results = batched(model, PROMPTS[:4], sequences=2, num_blocks=12)
    assert len(results) == 8
    assert_right(results, eager, greedy=False)


def test_keys_that_the_model_changes_are_gathered_but_need_no_mask(computed, monkeypatch):
    monkeypatch.setitem(DECODERS, "diffllama", DECODERS["llama"])
    model, eager = enabled("diffllama")
    if not MODELS_UPDATE_THE_CACHE:
        # Each of a layer's two attention calls would overwrite the other's values.
        with pytest.raises(am.SelectionError, match="twice"):
            batched(model)
        return
    assert_right(batched(model), eager)
    assert {what for what, _ in computed} == {"keys"}


def test_a_model_that_ignores_the_cache_is_refused():
    def drop_cache(module, args, kwargs):
        kept = {name: kwargs[name] for name in ("hidden_states", "position_embeddings")}
        return args, kept if isinstance(kwargs["cache"], step.Step) else kwargs

    model = make("llama", "sdpa")
    hf.enable(model)
    for layer in model.model.layers:
        layer.self_attn.register_forward_pre_hook(drop_cache, with_kwargs=True)
    with pytest.raises(am.SelectionError, match="ignore the cache"):
        batched(model)


def test_what_is_not_served_falls_back_once_or_raises(computed):
    model = make("gemma2").double()
    eager = copy.deepcopy(model)
    hf.enable(model)
    with pytest.warns(am.FallbackWarning, match="float64") as caught:
        results = batched(model)
    assert len(caught) == 1 and ("mask", 1) in computed
    assert_right(results, eager)
    hf.enable(model, strict=True)
    with pytest.raises(am.SelectionError, match="float64"):
        batched(model)


@pytest.mark.parametrize(
    ("options", "changes", "reason"),
    [({"kv_dtype": "int8"}, {}, "int8 cannot apply"), ({}, {"default_compile_level": 1}, "compile_config")],
)
def test_an_option_that_cannot_apply(options, changes, reason):
    model, eager = enabled("llama", strict=False, **options)
    with pytest.warns(am.FallbackWarning, match=reason) as caught:
        results = batched(model, PROMPTS[2:4], **changes)
    assert len(caught) == 1
    assert_right(results, eager)
    hf.enable(model, strict=True, **options)
    with pytest.raises(am.SelectionError, match=reason):
        batched(model, **changes)


def test_a_manager_does_not_outlive_the_switch():
    model, eager = enabled("llama")
    for _ in range(2):
        assert_right(batched(model, PROMPTS[2:4], persistent=True), eager)
    hf.disable(model)
    assert_right(batched(model, PROMPTS[2:4]), eager)

    hf.enable(model, strict=True)
    with model.continuous_batching_context_manager(**configs()) as manager:
        with pytest.raises(am.InputError, match="stop it first"):
            hf.disable(model)
        manager.add_request(PROMPTS[0])
        assert_right([manager.get_result(timeout=60)], eager)

    manager = model.init_continuous_batching(**configs())
    hf.disable(model)
    manager.add_request(PROMPTS[0])
    manager.start()
    manager.stop()
    assert "has been switched" in manager.get_result().error


@pytest.mark.extended
def test_a_compiled_model():
    model = make("llama", num_hidden_layers=1)
    hf.enable(model, strict=True)
    expected = model.generate_batch(PROMPTS[2:4], **configs())
    torch.compiler.reset()
    model.forward = torch.compile(model.forward, backend="eager")
    actual = model.generate_batch(PROMPTS[2:4], **configs())
    assert [x.generated_tokens for x in actual.values()] == [x.generated_tokens for x in expected.values()]
