"""The dtype that transformers takes from a model's weights if its config has none. No weights are read."""

import contextlib
import json
from pathlib import Path

import huggingface_hub
import torch
import transformers

_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
_MAX_HEADER_BYTES = 100_000_000  # safetensors has the same limit.
# Narrower types are those of quantised weights, in which no model computes.
_DTYPES = {"F64": "float64", "F32": "float32", "BF16": "bfloat16", "F16": "float16"}


def weights_dtype(source: Path | str, named_file: str | None) -> str | None:
    """`source` is a folder, or a name on the hub. `named_file` is the config's `transformers_weights`."""
    for name in [named_file] if named_file else _FILES:
        # A file may be missing, damaged or out of reach, and each library has its own errors for that.
        with contextlib.suppress(Exception):
            return _dtype_of(source, name)
    return None


def _dtype_of(source: Path | str, name: str) -> str | None:
    if name.endswith(".json"):
        index = json.loads(Path(transformers.utils.cached_file(source, name) or "").read_bytes())
        return index.get("metadata", {}).get("dtype") or _dtype_of(source, min(index["weight_map"].values()))
    file = source / name if isinstance(source, Path) else huggingface_hub.try_to_load_from_cache(source, name)
    if not isinstance(file, str | Path):
        tensors = huggingface_hub.parse_safetensors_file_metadata(str(source), name).tensors
        dtypes = [_DTYPES.get(tensors[key].dtype) for key in sorted(tensors)]
    elif not Path(file).is_file():
        raise FileNotFoundError(file)
    elif name.endswith(".safetensors"):
        dtypes = [_DTYPES.get(x) for x in _types_in_header(Path(file))]
    else:
        weights = torch.load(file, map_location="meta", weights_only=True)
        dtypes = [str(x.dtype).removeprefix("torch.") for x in weights.values()]
    return next((dtype for dtype in dtypes if dtype in _DTYPES.values()), None)


def _types_in_header(file: Path) -> list[str]:
    """`safe_open` would map the whole file, which a process with little address space cannot."""
    with file.open("rb") as stream:
        header = json.loads(stream.read(min(int.from_bytes(stream.read(8), "little"), _MAX_HEADER_BYTES)))
    return [header[key]["dtype"] for key in sorted(header) if key != "__metadata__"]
