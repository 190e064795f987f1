"""Loads a transformers model, and turns a prompt into its inputs. Every failure is an error of one line.

A processor is what makes the inputs: the tokenizer of a text model, or for a model that reads images an
object that holds its tokenizer and its image processor.
"""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import torch
import transformers
from transformers import BatchFeature, PreTrainedConfig, PreTrainedTokenizerBase, ProcessorMixin

from attnmux.errors import InputError, first_line

if TYPE_CHECKING:
    from PIL.Image import Image

Processor: TypeAlias = PreTrainedTokenizerBase | ProcessorMixin
_CHARACTERS_PER_TOKEN = 16  # No real text has as many on average.


class Loaded(NamedTuple):
    model: transformers.PreTrainedModel
    tokenizer: PreTrainedTokenizerBase
    inputs: BatchFeature
    context: int | None  # The most tokens that the prompt and the answer may have together.
    is_templated: bool  # Whether the prompt went through a chat template.


def load(name: str, text: str, images: "list[Image]", dtype: str, device: torch.device) -> Loaded:
    """`name` is a folder or a name on the hub. The weights are read last, once the prompt is known to fit."""
    config = _load_config(name)
    if _needs_image_model(name, config, bool(images)):
        model_class = transformers.AutoModelForImageTextToText
        processor = _from_pretrained(transformers.AutoProcessor, name, "processor")
    else:
        model_class = transformers.AutoModelForCausalLM
        processor = _from_pretrained(transformers.AutoTokenizer, name, "tokenizer")
    context = getattr(config.get_text_config(decoder=True), "max_position_embeddings", None)
    inputs = _encode(processor, text, images, context)
    if not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()
    model = _from_pretrained(model_class, name, "weights", dtype=getattr(torch, dtype, "auto")).to(device)
    inputs = inputs.to(device=device, dtype=model.dtype)
    return Loaded(model.eval(), _tokenizer_of(processor), inputs, context, bool(processor.chat_template))


def _from_pretrained(auto_class: Any, name: str, what: str, **options: Any) -> Any:
    try:
        return auto_class.from_pretrained(name, trust_remote_code=False, **options)
    except Exception as error:  # The hub client, safetensors and tokenizers each raise types of their own.
        raise InputError(f"cannot load the {what} of {name!r}: {first_line(error)}") from error


def _load_config(name: str) -> PreTrainedConfig:
    path = Path(name)
    if path.is_dir() and not (path / "config.json").is_file():
        raise InputError(f"the folder {name!r} has no config.json, so it is not a transformers model")
    if not path.is_dir() and (path.is_file() or path.is_absolute() or name.startswith(".")):
        raise InputError(f"{name!r} is not a folder; give a model's folder or its name on the hub")
    return _from_pretrained(transformers.AutoConfig, name, "config")


def _needs_image_model(name: str, config: PreTrainedConfig, has_images: bool) -> bool:
    """Whether to load the model with its vision tower. Raises InputError if it cannot answer the prompt."""
    reads_images = type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    reads_text = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    what_it_is = f"{name!r} is a {config.model_type} model"
    if config.is_encoder_decoder or not (reads_text or reads_images):
        raise InputError(f"{what_it_is}; generate runs decoder-only language models")
    if has_images and not reads_images:
        raise InputError(f"{what_it_is}, which reads no images")
    return has_images or not reads_text


def _tokenizer_of(processor: Processor) -> PreTrainedTokenizerBase:
    return getattr(processor, "tokenizer", processor)


def _encode(processor: Processor, text: str, images: "list[Image]", context: int | None) -> BatchFeature:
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
    return [{"role": "user", "content": text if processor is _tokenizer_of(processor) else parts}]


def _encode_text(processor: Processor, text: str) -> list[int]:
    templated = bool(processor.chat_template)
    if templated:
        chat = _chat(processor, text, [])
        text = processor.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
    return list(_tokenizer_of(processor)(text, add_special_tokens=not templated, verbose=False)["input_ids"])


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
