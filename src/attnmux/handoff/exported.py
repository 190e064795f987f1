"""`export`, and what it returns."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Self

import numpy as np
import torch

from attnmux.batch import Integers
from attnmux.errors import InputError
from attnmux.handoff import files
from attnmux.handoff.layers import Layer, Located, in_layer, index_of, locate
from attnmux.handoff.regions import Tensors
from attnmux.handoff.schema import Record


def export(layers: Sequence[Layer], sequence: int = 0) -> "Export":
    """A copy of all that later tokens of one of the batch's sequences can see, in every layer.

    A layer is (attn, cache, batch), as in a call, and `compressed` after them where it has entries.
    """
    located = locate(layers, sequence)
    with torch.no_grad():
        parts = [region.read() for layer in located for region in layer.regions]
    return Export(
        [layer.record for layer in located], {name: x for part in parts for name, x in part.items()}
    )


class Export:
    """One sequence's cache, in no layout and no pages. Made by `export`, `load` or `Ranks.receive`."""

    def __init__(self, records: list[Record], tensors: Tensors) -> None:
        self._records, self._tensors = records, tensors

    @property
    def kv_lens(self) -> tuple[int, ...]:
        """The sequence's length in each layer."""
        return tuple(record.kv_len for record in self._records)

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self._tensors.values())

    def calibration(self, layer: int, device: str | torch.device = "cpu") -> dict[str, torch.Tensor]:
        """The keywords that give `new_cache` this layer's scales and key offsets, if it has any."""
        layer = index_of("layer", layer, len(self._records))
        names = {"k.scale": "k_scale", "kv.scale": "k_scale", "v.scale": "v_scale", "k.offset": "k_sample"}
        found = {
            keyword: tensor.to(device, copy=True)
            for name, keyword in names.items()
            if (tensor := self._tensors.get(f"{layer}.{name}")) is not None and tensor.any()
        }
        if "k_sample" in found:
            found["k_sample"] = found["k_sample"][None]  # The mean of one key is that key.
        return found

    def import_into(self, layers: Sequence[Layer], sequence: int = 0) -> None:
        """Write the sequence into these layers' pages and slots: all of it exactly, or nothing."""
        located = locate(layers, sequence)
        if len(located) != len(self._records):
            raise InputError(f"the export has {len(self._records)} layers; got {len(located)}")
        for number, (ours, theirs) in enumerate(zip(located, self._records)):
            with in_layer(number):
                _check_alike(ours.record, theirs)
                for region in ours.regions:
                    region.check(self._tensors)
        _refuse_overlaps(located)
        with torch.inference_mode():  # In which any tensor can be written.
            for layer in located:
                for region in layer.regions:
                    region.write(self._tensors)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a safetensors file. If that fails, what was at `path` stays."""
        files.save(_path(path), self._records, self._tensors)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Read and check a whole file, into the CPU's memory."""
        return cls(*files.load(_path(path)))

    def __repr__(self) -> str:
        return f"<Export of {max(self.kv_lens)} tokens in {len(self._records)} layers, {self.nbytes:,} bytes>"


def _path(path: str | os.PathLike[str]) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise InputError(f"path must be a string or a Path; got {type(path).__name__}")
    return Path(path)


def _check_alike(ours: Record, theirs: Record) -> None:
    if ours.kind != theirs.kind:
        raise InputError(f"it is {ours.kind} here and {theirs.kind} in the export")
    here, there = ({**record.fields(), "kv_len": record.kv_len} for record in (ours, theirs))
    if differing := [name for name in here if here[name] != there[name]]:
        raise InputError(
            "; ".join(f"{name} is {here[name]} here and {there[name]} in the export" for name in differing)
        )


def _refuse_overlaps(located: list[Located]) -> None:
    written: dict[tuple[torch.device, int], Integers] = {}
    for number, layer in enumerate(located):
        for region in layer.regions:
            if not region.memory.numel():
                continue
            key = region.memory.device, region.memory.data_ptr()
            places = written[key] = np.sort(
                np.concatenate([written.get(key, region.places[:0]), region.places])
            )
            if (places[1:] == places[:-1]).any():
                raise InputError(
                    f"layer {number}: a page or a slot would be written twice; a page table repeats it, "
                    "or a cache is listed twice"
                )
