"""Reads a model's config.json, without its weights and without any code from its repository."""

import copy
import json
import re
from pathlib import Path
from typing import Any, NamedTuple

import transformers
from transformers import PreTrainedConfig

from attnmux.errors import InputError, describe, first_line
from attnmux.model_specs.counts import check_counts

_MAX_BYTES = 32 << 20
# While it builds a model, transformers may fetch and run the code that these fields name.
_NAMES_CODE = "auto_map", "attn_implementation", "_attn_implementation", "_attn_implementation_internal"


class ModelConfig(NamedTuple):
    """transformers' config, which has the defaults that a file leaves out, and notes for the user.

    `weights_at` is the model's folder or its name on the hub. It is None for a config that has neither.
    """

    config: PreTrainedConfig
    notes: list[str]
    weights_at: Path | str | None


def read_config(model: str) -> ModelConfig:
    """`model` is a file, a folder or a name on the hub."""
    file, weights_at = _locate(model)
    fields = _parse(file)
    check_counts(fields, file)
    kind = fields.get("model_type")
    if not isinstance(kind, str):
        raise InputError(f"the architecture of {model!r} is unknown: its config has no model_type")
    if kind not in transformers.CONFIG_MAPPING:
        version = transformers.__version__
        raise InputError(f"the architecture {kind!r} of {model!r} is unknown to transformers {version}")
    notes = []
    if fields.get("auto_map"):
        notes.append(f"the model's own code is not run, so this is transformers' {kind}")
    for section in _sections(fields):
        for field in _NAMES_CODE:
            section.pop(field, None)
    if [section for section in _sections(fields) if section.pop("output_attentions", None)]:
        notes.append("output_attentions is taken to be off, since a call that wants the weights falls back")
    while True:
        try:
            config = transformers.CONFIG_MAPPING[kind].from_dict(copy.deepcopy(fields))
            return ModelConfig(config, notes, weights_at)
        except Exception as error:  # Each config class checks in its own way.
            if (name := _drop_refused_null(fields, error)) is None:
                raise InputError(_refusal(file, fields, error)) from error
            notes.append(f"{name} is null, so it has transformers' default")


def _locate(model: str) -> tuple[Path, Path | str | None]:
    """The config's file, and where the weights would be."""
    path = Path(model)
    try:
        if path.is_dir():
            return path / "config.json", path
        if path.exists() or path.is_absolute() or model.startswith((".", "~")) or model.endswith(".json"):
            return path, path.parent if path.name == "config.json" else None
    except OSError as error:
        raise InputError(f"cannot read {model!r}: {error.strerror}") from error
    try:
        return Path(transformers.utils.cached_file(model, "config.json") or ""), model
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
        # Given bytes, json understands byte order marks and UTF-16.
        fields = json.loads(data, object_hook=_decode_float)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{file} is not valid JSON: {error}") from error
    if not isinstance(fields, dict):
        raise InputError(f"{file} must hold a JSON object; got {type(fields).__name__}")
    return fields


def _decode_float(fields: dict[str, Any]) -> object:
    """JSON has no infinity, so transformers saves one as {"__float__": "Infinity"}."""
    return float(str(fields["__float__"])) if fields.keys() == {"__float__"} else fields


def _sections(fields: dict[str, Any]) -> list[dict[str, Any]]:
    """The top level of a config, and then all that is nested in it, such as "text_config"."""
    sections = [fields]
    for section in sections:
        sections += [x for x in section.values() if isinstance(x, dict)]
    return sections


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


def repair(config: PreTrainedConfig) -> list[str]:
    """Mend the fields that a config class accepts and its model may be unable to run with. Returns notes."""
    text = config.get_text_config(decoder=True)
    heads, width = (getattr(text, name, None) for name in ("num_attention_heads", "hidden_size"))
    fields = vars(text)
    # Attention does not depend on the numbers of experts, or on the padding token.
    usual = {name: 2 for name in fields if re.fullmatch(r"(n|num)_\w*experts\w*", name)}
    if isinstance(heads, int) and isinstance(width, int) and heads > 0:
        usual |= {"head_dim": width // heads, "num_key_value_heads": heads}
    changes = {name: value for name, value in usual.items() if fields.get(name, value) is None}
    match fields:
        case {"pad_token_id": int(pad), "vocab_size": int(size)} if pad >= size:
            changes["pad_token_id"] = 0
    notes = [
        f"{name} is {json.dumps(fields[name])}, which cannot run, so {changes[name]} is assumed"
        for name in changes
    ]
    text.update(changes)
    return notes
