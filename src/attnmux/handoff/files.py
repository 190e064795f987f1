"""Saving an export as a safetensors file, and loading one that may be damaged or foreign."""

import json
import math
import os
import stat
import zlib
from pathlib import Path
from typing import Any, BinaryIO

import safetensors
import safetensors.torch
import torch

from attnmux.atomic_file import replacing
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
    tensors = {name: tensor.cpu() for name, tensor in tensors.items()}
    metadata = schema.to_metadata(records)
    metadata["crc32"] = _checksum(metadata["layers"], tensors)
    with replacing(path) as new:
        try:
            safetensors.torch.save_file(tensors, str(new), metadata)
        except safetensors.SafetensorError as error:
            raise OSError(str(error)) from error


def load(path: Path) -> tuple[list[schema.Record], Tensors]:
    """Open the file once, so that all of it is of one version, and read it without mapping it.

    A mapped file that another program shortens ends the process with SIGBUS.
    """
    if not stat.S_ISREG(path.stat().st_mode):
        raise InputError(f"{path} is not a regular file")
    with path.open("rb") as file:
        before = os.fstat(file.fileno())
        try:
            return _read(path, file, before.st_size)
        except InputError:
            after = os.fstat(file.fileno())
            if (after.st_size, after.st_mtime_ns) != (before.st_size, before.st_mtime_ns):
                raise InputError(f"{path} changed while it was read; another program is writing it") from None
            raise


def _read(path: Path, file: BinaryIO, size: int) -> tuple[list[schema.Record], Tensors]:
    """The header must account for the file's size, so a foreign or damaged file is never read whole."""
    header = _read_header(path, file)
    metadata: Any = header.pop("__metadata__", None)
    records = schema.from_metadata(metadata, str(path))
    types = schema.tensor_types(records)
    _check_types(path, header, types)
    needed = file.tell() + sum(x.dtype.itemsize * math.prod(x.shape) for x in types.values())
    if size != needed:
        raise InputError(f"{path} is truncated or damaged: it has {size:,} bytes and should have {needed:,}")
    file.seek(0)
    try:
        stored = dict(safetensors.deserialize(file.read(size)))  # type: ignore[no-untyped-call]
    except safetensors.SafetensorError as error:
        raise InputError(f"{path} is truncated or damaged ({describe(error)})") from error
    _check_types(path, stored, types)
    tensors = {name: _tensor(stored.pop(name)["data"], x) for name, x in types.items()}
    if metadata.get("crc32") != _checksum(metadata["layers"], tensors):
        raise InputError(f"{path} is damaged: its checksum is wrong")
    return records, tensors


def _tensor(data: bytearray, tensor_type: schema.TensorType) -> torch.Tensor:
    dtype, shape = tensor_type
    return (
        torch.frombuffer(data, dtype=dtype).view(shape)
        if data
        else torch.empty(shape, dtype=dtype, device="cpu")
    )


def _read_header(path: Path, file: BinaryIO) -> dict[str, Any]:
    """safetensors gives the metadata only of a file that it maps."""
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
    file.seek(8)
    try:
        return dict(json.loads(file.read(size).decode()))
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is truncated or damaged in its header ({describe(error)})") from error


def _check_types(path: Path, stored: dict[str, Any], types: dict[str, schema.TensorType]) -> None:
    if odd := set(stored) ^ set(types):
        raise InputError(f"{path} is damaged: it has a missing or unknown tensor, {min(odd)[:100]}")
    for name, expected in types.items():
        entry = stored[name] if isinstance(stored[name], dict) else {}
        dtype, shape = str(entry.get("dtype")), entry.get("shape")
        if (_DTYPES.get(dtype), shape) != (expected.dtype, list(expected.shape)):
            raise InputError(
                f"{path} is damaged: {name} is {dtype:.20} {shape!s:.100}, but its layer has {expected}"
            )
