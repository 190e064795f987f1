"""Finds a language model by its name or folder, and loads it. Every failure is an error of one line."""

import contextlib
import copy
import json
import sys
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from transformers import PreTrainedConfig, PreTrainedModel

from attnmux.errors import InputError, first_line
from attnmux.generation.adapters import Adapter, find_adapter, merged
from attnmux.generation.speed import faster_dtype, speed_up
from attnmux.model_specs.counts import check_counts
from attnmux.model_specs.weightless import without_storage

_OTHER_CONFIGS = ["adapter", "generation", "tokenizer", "processor", "preprocessor", "video_preprocessor"]


class Checkpoint(NamedTuple):
    """A decoder-only language model whose weights have not been read yet.

    Attributes:
        name: Its folder or its name on the hub. With an adapter, that is the base model's.
    """

    name: str
    config: PreTrainedConfig
    adapter: Adapter | None

    @property
    def reads_images(self) -> bool:
        return type(self.config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING

    @property
    def has_text_model(self) -> bool:
        """Whether it can be loaded without a vision tower."""
        return type(self.config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING

    @property
    def context(self) -> int | None:
        """The most tokens that a prompt and its answer may have together."""
        return getattr(self.config.get_text_config(decoder=True), "max_position_embeddings", None)

    def load_processor(self, with_vision: bool) -> Any:
        """An adapter that was saved with a tokenizer may have its own chat template, so that one is used."""
        file = "processor_config.json" if with_vision else "tokenizer_config.json"
        name = (
            str(self.adapter.folder) if self.adapter and (self.adapter.folder / file).is_file() else self.name
        )
        if with_vision:
            return _from_pretrained(transformers.AutoProcessor, name, "processor")
        return _from_pretrained(transformers.AutoTokenizer, name, "tokenizer")

    def skeleton(self, with_vision: bool) -> PreTrainedModel:
        """The model's modules, without any storage."""
        try:
            with without_storage():
                return _auto_class(with_vision).from_config(
                    copy.deepcopy(self.config), trust_remote_code=False
                )
        except Exception as error:  # A config's wrong value may raise anything in the model's own code.
            raise InputError(f"cannot build {self.name!r} from its config: {first_line(error)}") from error

    def load_model(self, with_vision: bool, dtype: str | None, device: torch.device) -> PreTrainedModel:
        """`dtype` is a dtype's name, "auto" for the checkpoint's own, or None for the fastest."""
        if not sys.stderr.isatty():
            transformers.logging.disable_progress_bar()
        skeleton = self.skeleton(with_vision)  # This refuses absurd counts before any memory is taken.
        chosen = self._fastest_dtype(skeleton, device) if dtype is None else getattr(torch, dtype, "auto")
        options = {"dtype": chosen, "output_loading_info": True}
        model, report = _from_pretrained(_auto_class(with_vision), self.name, "weights", **options)
        if missing := sorted(report["missing_keys"]):  # transformers fills them with random numbers.
            others = f" and {len(missing) - 1} more" if len(missing) > 1 else ""
            raise InputError(f"{self.name!r} lacks weights of a language model: {missing[0]}{others}")
        if self.adapter is not None:
            model = merged(model, self.adapter)
        model = model.to(device).eval()
        speed_up(model)
        return model

    def _fastest_dtype(self, skeleton: PreTrainedModel, device: torch.device) -> torch.dtype | str:
        own = self.config.dtype or torch.float32
        if device.type != "cpu" or own is torch.bfloat16 or getattr(self.config, "quantization_config", None):
            return "auto"
        return faster_dtype(own, skeleton.num_parameters()) or "auto"


def find_checkpoint(name: str) -> Checkpoint:
    """`name` is a name on the hub, a model's folder or an adapter's. Only configs are read."""
    if (adapter := find_adapter(name)) is None:
        checkpoint = Checkpoint(name, _load_config(name), None)
    else:
        _check_other_configs(name)
        try:
            checkpoint = Checkpoint(adapter.base, _load_config(adapter.base), adapter)
        except InputError as error:
            raise InputError(f"the adapter {name!r} needs its base model: {error}") from error
    _check_language_model(checkpoint)
    return checkpoint


def _check_language_model(checkpoint: Checkpoint) -> None:
    """transformers would put a language head on an encoder or a classifier too, and that writes noise."""
    name, config, _ = checkpoint
    saved_as = [getattr(transformers, x) for x in config.architectures or () if hasattr(transformers, x)]
    is_encoder = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING and not getattr(
        config, "is_decoder", getattr(config, "causal", False)
    )
    if config.is_encoder_decoder or not (checkpoint.has_text_model or checkpoint.reads_images):
        raise InputError(f"{name!r} is a {config.model_type} model, not a decoder-only language model")
    if saved_as and not any(kind.can_generate() for kind in saved_as):
        raise InputError(
            f"{name!r} is a {saved_as[0].__name__}, which has no language head to write text with"
        )
    if is_encoder:
        raise InputError(f"{name!r} is a {config.model_type} encoder, not a decoder-only language model")


def _auto_class(with_vision: bool) -> Any:
    return transformers.AutoModelForImageTextToText if with_vision else transformers.AutoModelForCausalLM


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
    try:
        fields, _ = PreTrainedConfig.get_config_dict(name)
    except Exception as error:  # The hub client has types of its own.
        raise InputError(f"cannot load the config of {name!r}: {first_line(error)}") from error
    check_counts(fields, f"the config of {name!r}")
    _check_other_configs(name)
    return _from_pretrained(transformers.AutoConfig, name, "config")


def _check_other_configs(name: str) -> None:
    """A file that is missing or unreadable is left to transformers, which knows whether it needs it."""
    for file in (f"{kind}_config.json" for kind in _OTHER_CONFIGS):
        fields = None
        with contextlib.suppress(OSError, ValueError, RecursionError):
            fields = json.loads(Path(transformers.utils.cached_file(name, file) or "").read_bytes())
        check_counts(fields, f"{file} of {name!r}")
