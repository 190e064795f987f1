"""`attnmux generate`, which prints as it goes: the answer, then the selection and the speed."""

import math
from typing import TYPE_CHECKING, Any

import torch
from transformers import TextStreamer

from attnmux import hf
from attnmux.cli.models import dtype_option, tell_dtype, tell_selection
from attnmux.cli.terminal import tell
from attnmux.errors import InputError, escaped
from attnmux.generation.checkpoints import find_checkpoint
from attnmux.generation.inputs import encode, tokenizer_of
from attnmux.generation.timing import TimedAnswer, timed_generate
from attnmux.hardware import local_platform
from attnmux.options import one_of
from attnmux.specs import KV_DTYPES

if TYPE_CHECKING:
    from PIL.Image import Image


class _EscapingStreamer(TextStreamer):
    """A model can repeat the control codes in its prompt."""

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        super().on_finalized_text(escaped(text), stream_end)


def generate(
    name: str,
    text: str,
    images: "list[Image]",
    backend: str | None,
    dtype: str | None,
    kv_dtype: str,
    device_name: str,
    max_new_tokens: int,
    temperature: float,
    compare: bool,
    verbose: bool = False,
) -> None:
    dtype = dtype_option(dtype)
    kv_dtype = one_of("--kv-dtype", kv_dtype, KV_DTYPES)
    device = local_platform(device_name).device
    assert device is not None
    if not math.isfinite(temperature):
        raise InputError(f"--temperature must be a finite number; got {temperature}")
    checkpoint = find_checkpoint(name)
    if images and not checkpoint.reads_images:
        raise InputError(f"{name!r} is a {checkpoint.config.model_type} model, which reads no images")
    with_vision, context = bool(images) or not checkpoint.has_text_model, checkpoint.context
    processor = checkpoint.load_processor(with_vision)
    inputs = encode(processor, text, images, context)  # The weights are read once the prompt is known to fit.
    model, tokenizer = checkpoint.load_model(with_vision, dtype, device), tokenizer_of(processor)
    tell_dtype(model, checkpoint, dtype)
    inputs = inputs.to(device=device, dtype=model.dtype)
    prompt = inputs.pop("input_ids")
    hf.enable(model, backend=backend, kv_dtype=kv_dtype)
    if not processor.chat_template:
        tell("The model has no chat template, so it continues the prompt as it is.")
    if context is not None and max_new_tokens > context - prompt.shape[1]:
        max_new_tokens = context - prompt.shape[1]
        tell(f"The model's context leaves room for {max_new_tokens} new tokens.")
    options: dict[str, Any] = {"num_beams": 1, "return_dict_in_generate": False}
    options |= {"do_sample": True, "temperature": temperature} if temperature > 0 else {"do_sample": False}
    if model.generation_config.pad_token_id is None:
        options["pad_token_id"] = tokenizer.eos_token_id

    def answer(streamer: TextStreamer | None) -> TimedAnswer:
        torch.manual_seed(seed)  # Both answers of a comparison are sampled alike.
        return timed_generate(model, prompt, streamer, max_new_tokens=max_new_tokens, **inputs, **options)

    def warm_up() -> None:
        """Read the weights from disk, select the backends and compile, none of which should be timed.

        A GPU's kernels are compiled, loaded and tuned for the shapes that they meet, so it takes the whole
        prompt to warm them up. On a CPU that is worth its time only for a comparison.
        """
        if compare or device.type != "cpu":
            timed_generate(model, prompt, max_new_tokens=min(max_new_tokens, 3), **inputs, **options)
        else:
            timed_generate(model, prompt[:, -2:], max_new_tokens=2, **options)

    seed = torch.seed()
    warm_up()
    ours = answer(_EscapingStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True))
    tell_selection(model, verbose)
    tell(f"attnmux:      {ours}")
    if compare:
        hf.disable(model)
        warm_up()
        stock = answer(None)
        tell(f"transformers: {stock}\nspeed-up:     {_comparison(ours, stock)}")


def _comparison(ours: TimedAnswer, stock: TimedAnswer) -> str:
    speeds = f"prefill {ours.prefill_rate / stock.prefill_rate:.2f}x"
    if ours.decode_rate and stock.decode_rate:
        speeds += f", decode {ours.decode_rate / stock.decode_rate:.2f}x"
    first = next((i for i, (a, b) in enumerate(zip(ours.tokens, stock.tokens), 1) if a != b), None)
    return f"{speeds}; the answers {'are the same' if first is None else f'differ from token {first} on'}"
