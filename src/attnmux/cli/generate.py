"""`attnmux generate`."""

import math
import sys
from typing import Any

import torch
from transformers import TextStreamer

from attnmux import hf
from attnmux.cli.loading import encode, load_config, load_model, load_processor, tokenizer_of
from attnmux.cli.timing import Run, timed_generate
from attnmux.errors import InputError
from attnmux.hardware import local_platform
from attnmux.hf.api import selections
from attnmux.options import fold, one_of
from attnmux.specs import KV_DTYPES, parse_dtype


def generate(
    name: str,
    text: str,
    images: list[Any],
    backend: str | None,
    dtype: str,
    kv_dtype: str,
    device_name: str,
    max_new_tokens: int,
    temperature: float,
    compare: bool,
) -> None:
    dtype = "auto" if fold(dtype) == "auto" else parse_dtype(dtype)
    kv_dtype = one_of("--kv-dtype", kv_dtype, KV_DTYPES)
    device = local_platform(device_name).device
    assert device is not None
    if not math.isfinite(temperature):
        raise InputError(f"--temperature must be a finite number; got {temperature}")
    config = load_config(name)
    processor = load_processor(name, config, bool(images))
    tokenizer = tokenizer_of(processor)
    context = getattr(config.get_text_config(decoder=True), "max_position_embeddings", None)
    inputs = encode(processor, text, images, context)
    model = load_model(name, config, bool(images), dtype, device)
    inputs = inputs.to(device=device, dtype=model.dtype)
    prompt = inputs.pop("input_ids")
    hf.enable(model, backend=backend, kv_dtype=kv_dtype)
    if not processor.chat_template:
        _tell("The model has no chat template, so it continues the prompt as it is.")
    if context is not None and max_new_tokens > context - prompt.shape[1]:
        max_new_tokens = context - prompt.shape[1]
        _tell(f"The model's context leaves room for {max_new_tokens} new tokens.")
    options = _decoding(model, tokenizer, temperature)

    def run(streamer: TextStreamer | None) -> Run:
        torch.manual_seed(seed)
        return timed_generate(model, prompt, streamer, max_new_tokens=max_new_tokens, **inputs, **options)

    def warm_up() -> None:
        """Reads the weights from disk and makes the selection, neither of which is generating."""
        timed_generate(model, prompt[:, -2:], max_new_tokens=2, **options)

    seed = torch.seed()
    warm_up()
    shown = selections(model)
    _tell("\n".join(map(str, shown)) or "attnmux serves no layer of this model.")
    ours = run(TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True))
    for selection in selections(model):
        if selection not in shown:  # Such as a vision tower's, which the warm-up does not reach.
            _tell(str(selection))
    _tell(f"attnmux:      {ours}")
    if compare:
        hf.disable(model)
        warm_up()
        stock = run(None)
        _tell(f"transformers: {stock}\n{_comparison(ours, stock)}")


def _decoding(model: Any, tokenizer: Any, temperature: float) -> dict[str, Any]:
    options: dict[str, Any] = {"num_beams": 1, "do_sample": temperature > 0, "return_dict_in_generate": False}
    if temperature > 0:
        options["temperature"] = temperature
    if model.generation_config.pad_token_id is None:
        options["pad_token_id"] = tokenizer.eos_token_id
    return options


def _comparison(ours: Run, stock: Run) -> str:
    speeds = f"prefill {ours.prefill_rate / stock.prefill_rate:.2f}x"
    if ours.decode_rate and stock.decode_rate:
        speeds += f", decode {ours.decode_rate / stock.decode_rate:.2f}x"
    parting = next((i for i, (a, b) in enumerate(zip(ours.answer, stock.answer)) if a != b), None)
    answers = (
        "the answers are the same" if parting is None else f"the answers differ from token {parting + 1} on"
    )
    return f"speed-up:     {speeds}; {answers}"


def _tell(message: str) -> None:
    print(message, file=sys.stderr, flush=True)
