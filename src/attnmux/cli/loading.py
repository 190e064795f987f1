"""Loading a model, its tokenizer and the prompt's tokens, with errors of one line."""

import sys
from pathlib import Path
from typing import Any

import torch
import transformers

from attnmux.errors import InputError, first_line

_CHARACTERS_PER_TOKEN = 16  # More than any real text has on average.


def _load(loader: Any, name: str, what: str, **options: Any) -> Any:
    try:
        return loader.from_pretrained(name, trust_remote_code=False, **options)
    except Exception as error:  # The hub client, safetensors and tokenizers each have types of their own.
        raise InputError(f"cannot load the {what} of {name!r}: {first_line(error)}") from error


def load_config(name: str) -> Any:
    path = Path(name)
    if path.is_dir() and not (path / "config.json").is_file():
        raise InputError(f"the folder {name!r} has no config.json, so it is not a transformers model")
    if not path.is_dir() and (path.is_file() or path.is_absolute() or name.startswith(".")):
        raise InputError(f"{name!r} is not a folder; give a model's folder or its name on the hub")
    return _load(transformers.AutoConfig, name, "config")


def _model_loader(name: str, config: Any, has_images: bool) -> Any:
    reads_images = type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    reads_text = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    if config.is_encoder_decoder or not (reads_text or reads_images):
        raise InputError(
            f"{name!r} is a {config.model_type} model; generate runs decoder-only language models"
        )
    if has_images and not reads_images:
        raise InputError(f"{name!r} is a {config.model_type} model, which reads no images")
    if has_images or not reads_text:
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


def load_processor(name: str, config: Any, has_images: bool) -> Any:
    """The tokenizer, or a model of images' processor, which has the chat template."""
    if _model_loader(name, config, has_images) is transformers.AutoModelForCausalLM:
        return _load(transformers.AutoTokenizer, name, "tokenizer")
    return _load(transformers.AutoProcessor, name, "processor")


def tokenizer_of(processor: Any) -> Any:
    return getattr(processor, "tokenizer", processor)


def load_model(name: str, config: Any, has_images: bool, dtype: str, device: torch.device) -> Any:
    if not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()
    loader = _model_loader(name, config, has_images)
    return _load(loader, name, "weights", dtype=getattr(torch, dtype, "auto")).to(device).eval()


def encode(processor: Any, text: str, images: list[Any], context: int | None) -> Any:
    """The model's inputs, through the chat template if there is one. Leaves room for an answer's token."""
    if context is not None:
        # Tokenizing a huge file takes minutes, and its beginning is enough to refuse it.
        beginning = text[: context * _CHARACTERS_PER_TOKEN]
        if len(beginning) < len(text) and len(_tokens(processor, beginning)) > 2 * context:
            raise InputError(
                f"the prompt has more than {2 * context:,} tokens; the model's context is {context:,}"
            )
    if images:
        inputs = _with_images(processor, text, images)
    else:
        inputs = transformers.BatchFeature({"input_ids": torch.tensor([_tokens(processor, text)])})
    count = inputs["input_ids"].shape[1]
    if not count:
        raise InputError("the model's tokenizer finds no tokens in the prompt; are its files missing?")
    if context is not None and count >= context:
        raise InputError(
            f"the prompt has {count:,} tokens; the model's context is {context:,}, answer included"
        )
    return inputs


def _turn(processor: Any, text: str, images: list[Any]) -> list[dict[str, Any]]:
    parts = [*({"type": "image", "image": image} for image in images), {"type": "text", "text": text}]
    return [{"role": "user", "content": text if processor is tokenizer_of(processor) else parts}]


def _tokens(processor: Any, text: str) -> list[int]:
    templated = bool(processor.chat_template)
    if templated:
        turn = _turn(processor, text, [])
        text = processor.apply_chat_template(turn, add_generation_prompt=True, tokenize=False)
    return list(tokenizer_of(processor)(text, add_special_tokens=not templated, verbose=False)["input_ids"])


def _with_images(processor: Any, text: str, images: list[Any]) -> Any:
    options = {"return_tensors": "pt"}
    try:
        if processor.chat_template:
            inputs = processor.apply_chat_template(
                _turn(processor, text, images),
                add_generation_prompt=True,
                tokenize=True,
                return_dict=True,
                **options,
            )
        else:
            inputs = processor(text=text, images=images, **options)
    except (ValueError, IndexError, StopIteration) as error:  # Such as an image's token in the text.
        raise InputError(f"the model's processor refuses this prompt: {first_line(error)}") from error
    inputs.pop("attention_mask", None)  # One row has no padding.
    return inputs
