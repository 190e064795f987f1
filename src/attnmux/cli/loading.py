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
    config = _load(transformers.AutoConfig, name, "config")
    if config.is_encoder_decoder or type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        raise InputError(
            f"{name!r} is a {config.model_type} model; generate runs decoder-only language models"
        )
    return config


def load_tokenizer(name: str) -> Any:
    return _load(transformers.AutoTokenizer, name, "tokenizer")


def load_model(name: str, dtype: str, device: torch.device) -> Any:
    if not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()
    model = _load(transformers.AutoModelForCausalLM, name, "weights", dtype=getattr(torch, dtype, "auto"))
    return model.to(device).eval()


def encode(tokenizer: Any, text: str, context: int | None) -> torch.Tensor:
    """[1, tokens], through the chat template if there is one. Leaves room for a token of the answer."""

    def tokens(message: str) -> list[int]:
        templated = bool(tokenizer.chat_template)
        if templated:
            turn = [{"role": "user", "content": message}]
            message = tokenizer.apply_chat_template(turn, add_generation_prompt=True, tokenize=False)
        return list(tokenizer(message, add_special_tokens=not templated, verbose=False)["input_ids"])

    if context is not None:
        # Tokenizing a huge file takes minutes, and its beginning is enough to refuse it.
        beginning = text[: context * _CHARACTERS_PER_TOKEN]
        if len(beginning) < len(text) and len(tokens(beginning)) > 2 * context:
            raise InputError(
                f"the prompt has more than {2 * context:,} tokens; the model's context is {context:,}"
            )
    ids = tokens(text)
    if not ids:
        raise InputError("the model's tokenizer finds no tokens in the prompt; are its files missing?")
    if context is not None and len(ids) >= context:
        raise InputError(
            f"the prompt has {len(ids):,} tokens; the model's context is {context:,}, answer included"
        )
    return torch.tensor([ids])
