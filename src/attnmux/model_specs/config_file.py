"""Reads a model's config.json, without its weights and without any code from its repository."""

import copy
import json
from collections.abc import Container
from pathlib import Path
from typing import Any

import transformers
from transformers import PreTrainedConfig

from attnmux.errors import InputError, describe, first_line

_MAX_BYTES = 32 << 20
_MAX_LAYERS = 10_000


def read_config(model: str, known: Container[str]) -> tuple[PreTrainedConfig, list[str]]:
    """Return transformers' config, which has the defaults that a file leaves out, and notes for the user.

    `model` is a file, a folder or a name on the hub. Its `model_type` must be one of the `known` ones.
    """
    file = _file_of(model)
    fields = _parse(file)
    kind = fields.get("model_type")
    if not isinstance(kind, str):
        raise InputError(f"the architecture of {model!r} is unknown: its config has no model_type")
    if kind not in known:
        raise InputError(f"the architecture {kind!r} of {model!r} is unknown to attnmux")
    if kind not in transformers.CONFIG_MAPPING:
        raise InputError(f"the architecture {kind!r} is unknown to transformers {transformers.__version__}")
    _check_layer_counts(file, fields)
    notes = []
    if fields.get("auto_map"):
        notes.append(f"the model's own code is not run, so this is transformers' {kind}")
    while True:
        try:
            return transformers.CONFIG_MAPPING[kind].from_dict(copy.deepcopy(fields)), notes
        except Exception as error:  # Each config class checks in its own way.
            if (name := _drop_refused_null(fields, error)) is None:
                raise InputError(_refusal(file, fields, error)) from error
            notes.append(f"{name} is null, so it has transformers' default")


def _file_of(model: str) -> Path:
    path = Path(model)
    try:
        if path.is_dir():
            return path / "config.json"
        if path.exists() or path.is_absolute() or model.startswith((".", "~")) or model.endswith(".json"):
            return path
    except OSError as error:
        raise InputError(f"cannot read {model!r}: {error.strerror}") from error
    try:
        return Path(transformers.utils.cached_file(model, "config.json") or "")
    except Exception as error:  # The hub client has types of its own.
        raise InputError(f"cannot load the config of {model!r}: {first_line(error)}") from error


def _parse(file: Path) -> dict[str, Any]:
    try:
        with file.open("rb") as stream:
            data = stream.read(_MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"cannot read {file}: {error.strerror}") from error
    if len(data) > _MAX_BYTES:
        raise InputError(f"{file} is larger than {_MAX_BYTES >> 20} MiB, so it is not a config.json")
    try:
        fields = json.loads(data)  # Given bytes, json understands byte order marks and UTF-16.
    except (ValueError, RecursionError) as error:
        raise InputError(f"{file} is not valid JSON: {error}") from error
    if not isinstance(fields, dict):
        raise InputError(f"{file} must hold a JSON object; got {type(fields).__name__}")
    return fields


def _sections(fields: dict[str, Any]) -> list[dict[str, Any]]:
    """The top level of a config, and then those of its parts, such as "text_config"."""
    return [fields, *(x for name, x in fields.items() if name.endswith("_config") and isinstance(x, dict))]


def _check_layer_counts(file: Path, fields: dict[str, Any]) -> None:
    """Config classes make a list with an item for each layer, so an absurd count would exhaust memory."""
    for section in _sections(fields):
        for name in ("num_hidden_layers", "n_layer", "n_layers", "depth"):
            if isinstance(count := section.get(name), int) and not 0 < count <= _MAX_LAYERS:
                raise InputError(f"{name} in {file} must be from 1 to {_MAX_LAYERS}; got {count}")


def _refusal(file: Path, fields: dict[str, Any], error: Exception) -> str:
    """The message for a config that transformers has refused with this error."""
    for section in _sections(fields):
        kind = section.get("model_type")
        if isinstance(kind, str) and kind not in transformers.CONFIG_MAPPING and kind in str(error):
            return f"the architecture {kind!r} of a part in {file} is unknown"
    return f"{file} is not a valid {fields['model_type']} config: {describe(error)}"


def _drop_refused_null(fields: dict[str, Any], error: Exception) -> str | None:
    """Delete the null field that the error complains of, if there is one, and return its name.

    Other nulls stay, since a class accepts null where it has a meaning, such as no window.
    """
    for section in _sections(fields):
        for name, value in section.items():
            if value is None and f"field '{name}'" in str(error):
                del section[name]
                return name
    return None
