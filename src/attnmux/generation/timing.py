"""Times the prefill and the decode of one call of a transformers model's `generate`."""

import time
from typing import Any, NamedTuple

import torch
from transformers import PreTrainedModel
from transformers.generation.streamers import BaseStreamer


class TimedAnswer(NamedTuple):
    """Prefill lasts until the answer's first token, and decode makes the others. Rates are in tokens/s."""

    prompt_tokens: int
    tokens: list[int]
    prefill_seconds: float
    decode_seconds: float

    @property
    def prefill_rate(self) -> float:
        return self.prompt_tokens / self.prefill_seconds

    @property
    def decode_rate(self) -> float | None:
        return (len(self.tokens) - 1) / self.decode_seconds if len(self.tokens) > 1 else None

    def __str__(self) -> str:
        text = f"prefill {self.prompt_tokens:,} tokens at {self.prefill_rate:,.0f} tokens/s"
        if self.decode_rate:
            text += f", decode {len(self.tokens) - 1} at {self.decode_rate:,.1f} tokens/s"
        return text


class _TimingStreamer(BaseStreamer):
    """Records the seconds of each step, without the time that the inner streamer spends on printing."""

    def __init__(self, inner: BaseStreamer | None) -> None:
        self.inner, self.since = inner, time.perf_counter()
        self.steps: list[float] = []

    def put(self, value: torch.Tensor) -> None:
        self.steps.append(time.perf_counter() - self.since)
        if self.inner is not None:
            self.inner.put(value)
        self.since = time.perf_counter()

    def end(self) -> None:
        if self.inner is not None:
            self.inner.end()


def timed_generate(
    model: PreTrainedModel, prompt: torch.Tensor, streamer: BaseStreamer | None = None, **options: Any
) -> TimedAnswer:
    """`prompt` is [1, tokens], and `options` go to the model's `generate`."""
    timer, size = _TimingStreamer(streamer), prompt.shape[1]
    with torch.inference_mode():
        tokens = model.generate(prompt, attention_mask=torch.ones_like(prompt), streamer=timer, **options)
    # A streamer first gets the prompt. Images may be encoded before that, so prefill is the first two steps.
    return TimedAnswer(size, tokens[0, size:].tolist(), sum(timer.steps[:2]), sum(timer.steps[2:]))
