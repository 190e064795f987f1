"""One timed generation."""

import time
from dataclasses import dataclass
from typing import Any

import torch
from transformers.generation.streamers import BaseStreamer


@dataclass(frozen=True)
class Run:
    prompt_tokens: int
    answer: list[int]
    prefill_seconds: float  # Until the first token of the answer.
    decode_seconds: float  # For the others.

    @property
    def prefill_rate(self) -> float:
        return self.prompt_tokens / self.prefill_seconds

    @property
    def decode_rate(self) -> float | None:
        return (len(self.answer) - 1) / self.decode_seconds if len(self.answer) > 1 else None

    def __str__(self) -> str:
        decode = (
            f", decode {len(self.answer) - 1} at {self.decode_rate:,.1f} tokens/s" if self.decode_rate else ""
        )
        return f"prefill {self.prompt_tokens:,} tokens at {self.prefill_rate:,.0f} tokens/s{decode}"


class _Clock(BaseStreamer):
    """Times each step, without the time that the inner streamer spends on printing."""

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
    model: Any, prompt: torch.Tensor, streamer: BaseStreamer | None = None, **options: Any
) -> Run:
    clock = _Clock(streamer)
    with torch.inference_mode():
        tokens = model.generate(prompt, attention_mask=torch.ones_like(prompt), streamer=clock, **options)
    # The streamer first gets the prompt, by when the images may have been encoded.
    prefill, decode = clock.steps[:2], clock.steps[2:]
    return Run(prompt.shape[1], tokens[0, prompt.shape[1] :].tolist(), sum(prefill), sum(decode))
