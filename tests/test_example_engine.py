"""The example engine gives each request what transformers gives it alone."""

import runpy
import sys
from pathlib import Path

import pytest
import torch
from small_models import make

EXAMPLE = str(Path(__file__).parents[1] / "examples" / "engine.py")
Engine = runpy.run_path(EXAMPLE)["Engine"]


@pytest.mark.parametrize("pages", [13, 64], ids=["pages run out", "enough pages"])
def test_requests_that_come_and_go(pages):
    model = make("llama")
    engine = Engine(model, pages=pages, step_tokens=16, page_size=4)
    requests = []
    for length, new in [(40, 12), (3, 20), (17, 1), (1, 30), (25, 9)]:
        requests.append(engine.add(torch.randint(3, 90, (length,)).tolist(), new))
        engine.step()
    list(engine.run())
    for request in requests:
        prompt = torch.tensor([request.prompt])
        options = {"attention_mask": torch.ones_like(prompt), "do_sample": False}
        alone = model.generate(prompt, max_new_tokens=request.max_new_tokens, **options)
        assert request.prompt + request.answer == alone[0].tolist()
    assert sorted(engine.free_pages) == list(range(pages))


def test_a_request_that_can_never_fit():
    with pytest.raises(ValueError, match="at most 8 tokens"):
        Engine(make("llama"), pages=2, page_size=4).add([1] * 6, 3)


def test_the_real_model(smollm, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["", "The capital of France is", "1, 2, 3,", "--max-new-tokens=3"])
    runpy.run_path(EXAMPLE, run_name="__main__")
    out = capsys.readouterr().out
    assert "is Paris" in out and "3, 4" in out
