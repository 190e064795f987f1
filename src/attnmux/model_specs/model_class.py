"""Which of transformers' classes to build for a config."""

import importlib
from typing import Any

import transformers
from transformers import PreTrainedConfig, PreTrainedModel

from attnmux.errors import InputError


def model_class(config: PreTrainedConfig) -> type[PreTrainedModel]:
    """The class that the model was saved from, or else the one that an auto class would load."""
    kind = type(config)
    for name in config.architectures or ():
        if _is_model_for(kind, saved_as := getattr(transformers, name, None)):
            return saved_as  # type: ignore[return-value]
    tables = [transformers.MODEL_MAPPING, transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING]
    # Of a model with several parts, the causal class would have only the decoder.
    has_parts = config.is_encoder_decoder or config.get_text_config() is not config
    tables.insert(len(tables) if has_parts else 0, transformers.MODEL_FOR_CAUSAL_LM_MAPPING)
    for table in tables:
        if kind in table:
            return found[0] if isinstance(found := table[kind], tuple) else found  # type: ignore[no-any-return]
    # The auto classes leave out most parts of larger models, such as their towers.
    code = importlib.import_module(kind.__module__.replace(".configuration_", ".modeling_"))
    for found in vars(code).values():
        if _is_model_for(kind, found) and "forward" in vars(found):
            return found  # type: ignore[no-any-return]
    raise InputError(f"transformers has no model for a {kind.model_type} config alone")


def _is_model_for(kind: type[PreTrainedConfig], found: Any) -> bool:
    is_model = isinstance(found, type) and issubclass(found, PreTrainedModel)
    return is_model and found.config_class is kind
