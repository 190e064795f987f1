"""Small random models in the real engine. Their eager attention in transformers is the right answer."""

import pytest
import torch
from running import assert_same_answers, engine, greedy, kernel_calls, logprobs_of
from small_models import make
from transformers.models.llama import modeling_llama as llama

import attnmux as am

NEW_TOKENS = 20
_tokens = torch.randint(3, 96, (200,), generator=torch.Generator().manual_seed(1)).tolist()
PROMPTS = [_tokens[:90], _tokens[90:91], _tokens[91:110]]
SMALL_STEPS = {
    "skip_tokenizer_init": True,
    "max_model_len": 128,
    "block_size": 16,
    "max_num_batched_tokens": 24,
}
WIDE = {"hidden_size": 64, "intermediate_size": 64}


def saved(folder, name, **changes):
    model = make(name, **changes)
    model.save_pretrained(folder)
    return model


def error_of(results, model):
    """The errors of the log-probabilities, against one forward pass of transformers over each whole text."""
    errors = []
    for result in results:
        text = torch.tensor([*result.prompt_token_ids, *result.outputs[0].token_ids])
        scores = model(text[None, :-1], use_cache=False).logits[0, -NEW_TOKENS:].log_softmax(-1)
        errors.append(scores.gather(1, text[-NEW_TOKENS:, None])[:, 0] - torch.tensor(logprobs_of(result)))
    return torch.cat(errors).abs()


def answers(llm):
    """The last prompt comes later, and continues the first."""
    rounds = [PROMPTS, [_tokens[:100]]]
    return [
        result
        for prompts in rounds
        for result in greedy(llm, [{"prompt_token_ids": prompt} for prompt in prompts], NEW_TOKENS)
    ]


@pytest.mark.parametrize(
    ("name", "changes", "shows"),
    [
        ("mistral", {"sliding_window": 21}, lambda spec: spec.window == 21),
        ("gemma2", WIDE, lambda spec: spec.softcap == 1.5 and spec.window == 6),
        ("gpt_oss", WIDE, lambda spec: spec.sinks),
        ("bloom", {}, lambda spec: spec.alibi),
        ("gemma4_text", WIDE, lambda spec: spec.head_dim == 32),  # Two of its layers read the others' cache.
        ("llama4_text", WIDE | {"attention_chunk_size": 32}, lambda spec: spec.causal),
    ],
    ids=["window", "softcap", "sinks", "alibi", "shared-kv", "chunks"],
)
def test_dense_attention_with_chunked_prefill_and_prefix_caching(name, changes, shows, tmp_path):
    model = saved(tmp_path, name, **changes)
    with engine(tmp_path, **SMALL_STEPS) as llm, kernel_calls() as calls:
        results = answers(llm)
    assert any(shows(spec) for spec, _ in calls) and results[-1].num_cached_tokens
    assert error_of(results, model).max() < 1e-3


def test_mla(tmp_path):
    """This compares with stock vLLM, whose DeepSeek differs from transformers' and needs these widths."""
    widths = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "qk_nope_head_dim": 32, "v_head_dim": 16}
    saved(tmp_path, "deepseek_v3", **WIDE | widths | {"initializer_range": 0.1})
    with engine(tmp_path, on_attnmux=False, **SMALL_STEPS) as llm:
        expected = answers(llm)
    with engine(tmp_path, **SMALL_STEPS) as llm, kernel_calls() as calls:
        assert_same_answers(answers(llm), expected)
    assert {spec.head_dim for spec, _ in calls} == {576, 96}, "both the absorbed and the expanded form"


def test_an_fp8_cache(tmp_path, monkeypatch):
    def rounded(module, query, key, value, *arguments, eager=llama.eager_attention_forward, **options):
        key, value = (x.to(torch.float8_e4m3fn).float() for x in (key, value))
        return eager(module, query, key, value, *arguments, **options)

    monkeypatch.setattr(llama, "eager_attention_forward", rounded)
    model = saved(tmp_path, "llama", initializer_range=0.1)
    with engine(tmp_path, kv_cache_dtype="fp8", **SMALL_STEPS) as llm, kernel_calls() as calls:
        results = answers(llm)
    assert {spec.kv_dtype for spec, _ in calls} == {"fp8"}
    assert error_of(results, model).max() < 1e-3


def test_what_is_not_served_stops_the_start(tmp_path):
    saved(tmp_path, "llama")
    store = {"shared_storage_path": str(tmp_path / "store")}
    connector = {"kv_connector": "ExampleConnector", "kv_role": "kv_both", "kv_connector_extra_config": store}
    for options, reason in [
        ({"kv_cache_dtype": "fp8_e5m2"}, "fp8_e5m2"),
        ({"kv_transfer_config": connector}, "a KV connector"),
    ]:
        with pytest.raises(am.SelectionError, match=reason), engine(tmp_path, **SMALL_STEPS | options):
            pass


def test_a_compiled_model_with_speculative_decoding(tmp_path, monkeypatch):
    """This comes last, because vLLM cannot start another engine once its n-gram drafts have loaded numba."""
    monkeypatch.setenv("VLLM_CPU_CI_ENV", "1")  # Traces the model, and leaves out inductor's minutes.
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path / "cache"))
    model = saved(tmp_path, "llama")
    drafting = {
        "method": "ngram",
        "num_speculative_tokens": 3,
        "prompt_lookup_min": 1,
        "prompt_lookup_max": 2,
    }
    options = SMALL_STEPS | {"enforce_eager": False, "speculative_config": drafting}
    with engine(tmp_path, **options) as llm, kernel_calls() as calls:
        results = answers(llm)
    assert calls and error_of(results, model).max() < 1e-3
