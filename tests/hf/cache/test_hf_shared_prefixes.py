"""Rows that hold the same pages read them once, and no other batch is searched for such pages."""

import copy

import pytest
import torch
import transformers
from small_models import assert_same, cache_of, check, logits, make, prompts, with_cache

from attnmux import hf
from attnmux.backends.cpu import softmax
from attnmux.plan import sharing

LONG = 300


@pytest.fixture
def searches(monkeypatch):
    """Whether each search for shared keys has found any."""

    def search(*arguments):
        found.append((runs := original(*arguments)) is not None)
        return runs

    found, original = [], sharing.shared_keys
    for module in (sharing, softmax):
        monkeypatch.setattr(module, "shared_keys", search)
    return found


@pytest.mark.parametrize(
    ("name", "changes", "padding"),
    [
        ("llama", {}, "left"),
        ("mistral", {"sliding_window": 280}, "none"),
        ("gpt_oss", {}, "left"),
        ("deepseek_v3", {}, "left"),
    ],
)
def test_beams(searches, name, changes, padding):
    check(make(name, **changes), lambda model: logits(model, prompts(padding, LONG), steps=4, num_beams=3))
    assert searches == [True] * 3  # All layers share one search in each decode step.


def test_beams_on_a_quantised_cache(searches, monkeypatch):
    model = make("llama")
    hf.enable(model, strict=True, kv_dtype="int8")
    shared = logits(model, prompts("left", LONG), steps=3, num_beams=2)
    monkeypatch.setattr("attnmux.hf.cache.table.PageTable.shares_pages", property(lambda _: False))
    assert_same(shared, logits(model, prompts("left", LONG), steps=3, num_beams=2))
    assert searches == [True] * 2


def test_the_rows_of_a_fork_with_a_callers_mask(searches):
    def run(model):
        prompt = cache_of(model(prompts("none", LONG)["input_ids"][:1], use_cache=True))
        (fork := copy.deepcopy(prompt)).batch_repeat_interleave(3)
        return model(torch.arange(3, 9).view(3, 2), attention_mask=mask, **with_cache(fork)).logits

    mask = torch.randn(3, 1, 2, LONG + 2)
    check(make("llama"), run)
    assert searches == [True]


@pytest.mark.parametrize(
    ("length", "beams", "backend"), [(LONG, 1, "cpu"), (40, 2, "cpu"), (LONG, 2, "reference")]
)
def test_nothing_is_searched_where_it_would_not_pay(searches, length, beams, backend):
    def run(model):
        return logits(model, prompts("left", length), steps=3, num_beams=beams)

    check(make("llama"), run, backend=backend)
    assert not searches


@pytest.mark.extended
def test_requests_with_one_prefix_in_continuous_batching(searches):
    model, prefix = make("llama", eos_token_id=None), prompts("none", 520)["input_ids"][0].tolist()
    requests = [[*prefix, token] for token in range(3, 7)]
    expected = model.generate(torch.tensor(requests), max_new_tokens=6, do_sample=False)[:, -6:]
    hf.enable(model, strict=True)
    config = transformers.ContinuousBatchingConfig(num_blocks=32, max_batch_tokens=260)
    results = model.generate_batch(requests, max_new_tokens=6, continuous_batching_config=config)
    assert [x.generated_tokens for x in results.values()] == expected.tolist() and any(searches)
