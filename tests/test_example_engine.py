"""The example engines give each request what transformers gives it alone."""

import runpy
import sys
from pathlib import Path

import pytest
import torch
import transformers
from small_models import make

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture
def example(monkeypatch):
    """Runs an example as a module, and gives its names."""
    monkeypatch.syspath_prepend(EXAMPLES)
    return lambda name, **options: runpy.run_path(str(EXAMPLES / f"{name}.py"), **options)


def greedy(model, prompt, new_tokens):
    ids = torch.tensor([prompt])
    out = model.generate(ids, attention_mask=torch.ones_like(ids), do_sample=False, max_new_tokens=new_tokens)
    return out[0, len(prompt) :].tolist()


def check_answers(engine, prompts):
    """Add a request in every step, and run them all to their end."""
    requests = []
    for prompt, new_tokens in prompts:
        requests.append(engine.add(prompt, new_tokens))
        engine.step()
    list(engine.run())
    for request in requests:
        assert request.answer == greedy(engine.model, request.prompt, request.max_new_tokens)
    assert sorted(engine.free_pages) == list(range(engine.capacity // engine.attn.page_size))


@pytest.mark.parametrize("pages", [13, 64], ids=["pages run out", "enough pages"])
def test_requests_that_come_and_go(example, pages):
    engine = example("engine")["Engine"](make("llama"), pages=pages, step_tokens=16, page_size=4)
    sizes = [(40, 12), (3, 20), (17, 1), (1, 30), (25, 9)]
    check_answers(engine, [(torch.randint(3, 90, (length,)).tolist(), new) for length, new in sizes])


def test_a_request_that_can_never_fit(example):
    with pytest.raises(ValueError, match="at most 8 tokens"):
        example("engine")["Engine"](make("llama"), pages=2, page_size=4).add([1] * 6, 3)


@pytest.mark.parametrize(
    "options",
    [{"pages": 27, "step_tokens": 16}, {"pages": 64}, {"pages": 64, "max_running": 2}],
    ids=["pages run out", "enough pages", "rows run out"],
)
def test_shared_prefixes_and_trees_of_drafts_change_no_answer(example, options):
    # Among so few tokens, drafts branch often, and many of them are right.
    model = make("llama", vocab_size=6, eos_token_id=None)
    engine = example("speculative_engine")["SpeculativeEngine"](model, page_size=4, **options)
    text, other = torch.randint(1, 6, (2, 80)).tolist()
    prompts = [text, text, text[:70] + other[:9], other[:1], other[:4] + text[4:30], text[:72]]
    check_answers(engine, zip(prompts, [25, 20, 15, 30, 10, 1]))
    assert engine.reused_tokens >= 64 and engine.moved_tokens and engine.answer_tokens > engine.answer_steps
    assert not engine.rows


def test_an_end_token_among_the_accepted_drafts_ends_the_answer(example):
    model, prompt = make("llama", vocab_size=6, eos_token_id=None), torch.randint(1, 6, (60,)).tolist()
    for end in set(greedy(model, prompt, 12)):
        model.generation_config.eos_token_id = end
        check_answers(example("speculative_engine")["SpeculativeEngine"](model), [(prompt, 12)])


def test_the_real_model(example, smollm, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["", "The capital of France is", "1, 2, 3,", "--max-new-tokens=3"])
    example("engine", run_name="__main__")
    out = capsys.readouterr().out
    assert "is Paris" in out and "3, 4" in out


@pytest.mark.extended
def test_speculation_on_the_real_model(example, smollm, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [""])
    names = example("speculative_engine", run_name="__main__")
    out = capsys.readouterr().out
    print(out)
    tokenizer = transformers.AutoTokenizer.from_pretrained(smollm)
    model = transformers.AutoModelForCausalLM.from_pretrained(smollm, dtype=torch.float32)
    tokens = 0
    for question in names["QUESTIONS"]:
        chat = [{"role": "user", "content": f"{names['DOCUMENT']}\n\n{question}"}]
        answer = greedy(
            model, tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"], 64
        )
        assert f"{question}\n{tokenizer.decode(answer, skip_special_tokens=True)!r}\n" in out
        tokens += len(answer)
    assert f"tokens per step of a request: {tokens} in " in out and f"{tokens} in {tokens}." not in out
