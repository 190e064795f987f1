"""Finds a LoRA adapter that PEFT has saved, and merges it into its base model."""

import importlib.util
import json
from pathlib import Path
from typing import NamedTuple

from transformers import PreTrainedModel

from attnmux.errors import AttnmuxError, InputError, first_line


class Adapter(NamedTuple):
    folder: Path
    base: str  # The folder or the name on the hub of the model that it was trained on.


def find_adapter(name: str) -> Adapter | None:
    """The adapter in the folder `name`, if there is one. Raises an error if it could not be loaded."""
    folder = Path(name)
    if not (file := folder / "adapter_config.json").is_file():
        return None
    try:
        settings = json.loads(file.read_bytes())
        kind, base = settings.get("peft_type"), settings.get("base_model_name_or_path")
    except (OSError, ValueError, AttributeError) as error:
        raise InputError(f"cannot read {file}: {first_line(error)}") from error
    if kind != "LORA":
        raise InputError(f"{name!r} is an adapter of the type {kind}; only LoRA adapters are loaded")
    if not any((folder / f"adapter_model.{suffix}").is_file() for suffix in ("safetensors", "bin")):
        raise InputError(f"the adapter {name!r} has no adapter_model.safetensors")
    if importlib.util.find_spec("peft") is None:
        raise AttnmuxError(
            f"{name!r} is a LoRA adapter, which needs peft: install attnmux with its 'lora' extra"
        )
    if (folder / "config.json").is_file():
        return None  # The folder also holds the base model, and transformers loads the two together.
    if not base or not isinstance(base, str):
        raise InputError(f"{file} names no base model; set its base_model_name_or_path")
    return Adapter(folder, base)


def merged(model: PreTrainedModel, adapter: Adapter) -> PreTrainedModel:
    """Once merged, an adapter costs no time."""
    from peft import PeftModel

    try:
        # By default PEFT only warns of weights that do not fit, and the base model would then answer.
        options = {"strict_adapter_check": "error", "torch_device": "cpu"}
        return PeftModel.from_pretrained(model, adapter.folder, **options).merge_and_unload()
    except Exception as error:  # PEFT, torch and safetensors each raise types of their own.
        cause = " ".join(str(error).split())[:300]
        raise InputError(f"cannot apply {str(adapter.folder)!r} to {adapter.base!r}: {cause}") from error
