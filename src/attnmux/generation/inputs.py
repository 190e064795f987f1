"""Turns a prompt into a transformers model's inputs. Every failure is an error of one line.

A processor is what makes the inputs: the tokenizer of a text model, or for a model that reads images an
object that holds its tokenizer and its image processor.
"""

from typing import TYPE_CHECKING, Any, TypeAlias

import torch
from transformers import BatchFeature, PreTrainedTokenizerBase, ProcessorMixin

from attnmux.errors import InputError, first_line

if TYPE_CHECKING:
    from PIL.Image import Image

Processor: TypeAlias = PreTrainedTokenizerBase | ProcessorMixin
_CHARACTERS_PER_TOKEN = 16  # No real text has as many on average.


def tokenizer_of(processor: Processor) -> PreTrainedTokenizerBase:
    return getattr(processor, "tokenizer", processor)


def encode(processor: Processor, text: str, images: "list[Image]", context: int | None) -> BatchFeature:
    """Raises InputError unless the prompt leaves room in the context for one token of an answer."""
    if context is not None:
        # Tokenizing a huge file takes minutes, and its beginning is enough to refuse it.
        beginning, too_many = text[: context * _CHARACTERS_PER_TOKEN], 2 * context
        if len(beginning) < len(text) and len(_encode_text(processor, beginning)) > too_many:
            raise InputError(
                f"the prompt has more than {too_many:,} tokens; the model's context is {context:,}"
            )
    if images:
        inputs = _encode_with_images(processor, text, images)
    else:
        inputs = BatchFeature({"input_ids": torch.tensor([_encode_text(processor, text)])})
    size = inputs["input_ids"].shape[1]
    if not size:
        raise InputError("the model's tokenizer finds no tokens in the prompt; are its files missing?")
    if context is not None and size >= context:
        raise InputError(
            f"the prompt has {size:,} tokens; the model's context is {context:,}, answer included"
        )
    return inputs


def _chat(processor: Processor, text: str, images: "list[Image]") -> list[dict[str, Any]]:
    """A conversation of one message. A tokenizer's template takes plain text, and a processor's a list."""
    parts = [*({"type": "image", "image": image} for image in images), {"type": "text", "text": text}]
    return [{"role": "user", "content": text if processor is tokenizer_of(processor) else parts}]


def _encode_text(processor: Processor, text: str) -> list[int]:
    templated = bool(processor.chat_template)
    if templated:
        chat = _chat(processor, text, [])
        text = processor.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
    return list(tokenizer_of(processor)(text, add_special_tokens=not templated, verbose=False)["input_ids"])


def _encode_with_images(processor: ProcessorMixin, text: str, images: "list[Image]") -> BatchFeature:
    try:
        if processor.chat_template:
            chat = _chat(processor, text, images)
            inputs = processor.apply_chat_template(
                chat, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
            )
        else:
            inputs = processor(text=text, images=images, return_tensors="pt")
    except (ValueError, IndexError, StopIteration) as error:  # An image's token in the text gives these.
        raise InputError(f"the model's processor refuses this prompt: {first_line(error)}") from error
    inputs.pop("attention_mask", None)  # A single row has no padding.
    return inputs
