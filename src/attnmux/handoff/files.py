"""Saving an export as a safetensors file, and loading one that may be damaged or foreign."""

import os
import stat
import uuid
import zlib
from pathlib import Path

import safetensors
import safetensors.torch
import torch

from attnmux.errors import InputError, describe
from attnmux.handoff import schema
from attnmux.handoff.regions import Tensors

MAX_HEADER_BYTES = 8 << 20
_DTYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16, "U8": torch.uint8}


def as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """View a contiguous tensor as a flat one of bytes."""
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)


def _checksum(layers: str, tensors: Tensors) -> str:
    crc = zlib.crc32(layers.encode())
    for name in sorted(tensors):
        if tensors[name].numel():  # zlib takes a null buffer as a request to start again.
            crc = zlib.crc32(as_bytes(tensors[name]).numpy().data, crc)
    return f"{crc:08x}"


def save(path: Path, records: list[schema.Record], tensors: Tensors) -> None:
    """Write to a temporary file and then rename it, so that a failure leaves `path` as it was."""
    tensors = {name: tensor.cpu() for name, tensor in tensors.items()}
    metadata = schema.to_metadata(records)
    metadata["crc32"] = _checksum(metadata["layers"], tensors)
    temporary = path.parent / f".{uuid.uuid4().hex}.part"
    try:
        temporary.touch()
        mode = temporary.stat().st_mode  # It follows the umask, which some versions of safetensors ignore.
        safetensors.torch.save_file(tensors, str(temporary), metadata)
        temporary.chmod(mode)
        with temporary.open("r+b") as file:
            os.fsync(file.fileno())
        temporary.replace(path)
    except safetensors.SafetensorError as error:
        raise OSError(f"cannot write {path}: {error}") from error
    finally:
        temporary.unlink(missing_ok=True)


def load(path: Path) -> tuple[list[schema.Record], Tensors]:
    _check_start(path)
    try:
        with safetensors.safe_open(str(path), "pt") as file:
            metadata = file.metadata()
            records = schema.from_metadata(metadata, str(path))
            types = schema.tensor_types(records)
            if odd := set(file.keys()) ^ set(types):
                raise InputError(f"{path} is damaged: it has a missing or unknown tensor, {min(odd)[:100]}")
            for name, expected in types.items():
                stored = file.get_slice(name)
                if (_DTYPES.get(stored.get_dtype()), tuple(stored.get_shape())) != expected:
                    raise InputError(
                        f"{path} is damaged: {name} is {stored.get_dtype()} {stored.get_shape()[:8]}, "
                        f"but its layer has {expected}"
                    )
            # These must be copied, since they are views of a file that may change.
            tensors = {name: file.get_tensor(name).clone() for name in types}
    except safetensors.SafetensorError as error:
        raise InputError(f"{path} is truncated or damaged ({describe(error)})") from error
    if metadata.get("crc32") != _checksum(metadata["layers"], tensors):
        raise InputError(f"{path} is damaged: its checksum is wrong")
    return records, tensors


def _check_start(path: Path) -> None:
    """Refuse what cannot be an export by its first bytes, before safetensors reads a header of any size."""
    if not stat.S_ISREG(path.stat().st_mode):
        raise InputError(f"{path} is not a regular file")
    with path.open("rb") as file:
        start = file.read(9)
    if len(start) < 9:
        raise InputError(f"{path} is truncated: it has {len(start)} bytes")
    if start[8:] != b"{":
        raise InputError(f"{path} is not an attnmux export: it is no safetensors file")
    if (size := int.from_bytes(start[:8], "little")) > MAX_HEADER_BYTES:
        raise InputError(
            f"{path} is damaged or not an attnmux export: it claims a header of {size:,} bytes, "
            f"and the limit is {MAX_HEADER_BYTES:,}"
        )
