"""`export`, and what it returns."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Self

import torch

from attnmux.errors import InputError
from attnmux.handoff import files
from attnmux.handoff.layers import Layer, checked_index, in_layer, locate
from attnmux.handoff.overlaps import refuse_overlaps
from attnmux.handoff.regions import Tensors
from attnmux.handoff.schema import Record


def export(layers: Sequence[Layer], sequence: int = 0) -> "Export":
    """Copy one sequence out of the caches of a model's layers, so that it can continue elsewhere.

    The copy holds what the sequence's later tokens can see. Pages behind a window or a chunk are not read.

    Args:
        layers: An `(attn, cache, batch)` for each layer, as in its call. A sparse layer whose spec has a
            ratio adds its `compressed` as a fourth item. An indexer and a convolution are layers of their
            own. List a cache that several layers share only once.
        sequence: The sequence's index in each batch, which gives its `kv_len` and its pages or slot. If it
            has snapshots, the last of them is copied.

    Returns:
        An `Export`, whose tensors are on the caches' devices and share no memory with them.

    Raises:
        InputError: If a cache does not fit its attention, the sequence or one of its pages is missing, or a
            layer is of the vision family, which has no cache. The message names the layer.

    Example:
        >>> attn = attnmux.build(attnmux.DenseSpec(heads=8, kv_heads=2, head_dim=64), page_size=16)
        >>> exported = attnmux.export([(attn, attn.new_cache(2), attnmux.Batch([0], [20], [[0, 1]]))])
        >>> exported.import_into([(attn, attn.new_cache(8), attnmux.Batch([0], [20], [[5, 2]]))])
        >>> exported.kv_lens
        (20,)
    """
    located = locate(layers, sequence)
    with torch.no_grad():
        tensors = {name: x for layer in located for part in layer.regions for name, x in part.read().items()}
    return Export([layer.record for layer in located], tensors)


class Export:
    """One sequence's keys, values and states in all layers of a model, independent of layout and pages.

    `attnmux.export`, `Export.load` and `Ranks.receive` return one; it is not meant to be constructed. It
    imports into any layout, page size and device, bit for bit. It records the layers' specs but nothing of
    the weights, so it cannot tell two models of the same shape apart.
    """

    def __init__(self, records: list[Record], tensors: Tensors) -> None:
        self._records, self._tensors = records, tensors

    @property
    def kv_lens(self) -> tuple[int, ...]:
        """The sequence's length in each layer."""
        return tuple(record.kv_len for record in self._records)

    @property
    def nbytes(self) -> int:
        """The size of its tensors, in bytes."""
        return sum(tensor.nbytes for tensor in self._tensors.values())

    def calibration(self, layer: int, device: str | torch.device = "cpu") -> dict[str, torch.Tensor]:
        """Get the fp8 scales and the key offsets that a quantised cache needs to take a layer's import.

        Args:
            layer: The layer's index in the export.
            device: The device of the new cache.

        Returns:
            The keywords for `attn.new_cache(pages, **keywords)`: those of `k_scale`, `v_scale` and `k_sample`
            that the layer has. For a cache that is not quantised there are none.

        Raises:
            InputError: If there is no such layer.
        """
        layer = checked_index("layer", layer, len(self._records))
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
        """Write the sequence into the pages and slots that the batches name.

        Args:
            layers: An `(attn, cache, batch)` for each layer, in the form and order that `export` was given.
                The layouts, page sizes and devices may differ from those of the export.
            sequence: The index in each batch of the row that has the sequence's `kv_len`, and its new pages
                or slot. Pages behind a window or a chunk are not written, and may be -1.

        Raises:
            InputError: If a spec, a length, a scale or a key offset is not the export's, or if a page or a
                slot is missing or named twice. Nothing has been written then, in any layer.
        """
        located = locate(layers, sequence)
        if len(located) != len(self._records):
            raise InputError(f"the export has {len(self._records)} layers; got {len(located)}")
        for number, (ours, theirs) in enumerate(zip(located, self._records)):
            with in_layer(number):
                _check_same_layer(ours.record, theirs)
                for region in ours.regions:
                    region.check(self._tensors)
        refuse_overlaps(located)
        with torch.inference_mode():  # Only in this mode can every kind of tensor be written.
            for layer in located:
                for region in layer.regions:
                    region.write(self._tensors)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the export to a safetensors file, which every later release of attnmux can load.

        Args:
            path: The file to create or replace. Its folder must exist. A link is followed, and a file that
                exists keeps its permissions.

        Raises:
            InputError: If `path` is neither a string nor a path.
            OSError: If the file cannot be written, or is not a regular file. It then stays as it was.
        """
        files.save(_path(path), self._records, self._tensors)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Read and check a whole file that `save` has written. Nothing is unpickled.

        Args:
            path: The file.

        Returns:
            The export, in the CPU's memory and independent of the file.

        Raises:
            InputError: If the file is truncated, damaged, not an export, or from a newer attnmux, or if
                another program writes into it meanwhile. `save` never does that.
            OSError: If the file is missing or cannot be read.
        """
        return cls(*files.load(_path(path)))

    def __repr__(self) -> str:
        return f"<Export of {max(self.kv_lens)} tokens in {len(self._records)} layers, {self.nbytes:,} bytes>"


def _path(path: str | os.PathLike[str]) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise InputError(f"path must be a string or a Path; got {type(path).__name__}")
    return Path(path)


def _check_same_layer(ours: Record, theirs: Record) -> None:
    if ours.kind != theirs.kind:
        raise InputError(f"it is {ours.kind} here and {theirs.kind} in the export")
    here, there = ({**record.fields(), "kv_len": record.kv_len} for record in (ours, theirs))
    if differing := [name for name in here if here[name] != there[name]]:
        raise InputError(
            "; ".join(f"{name} is {here[name]} here and {there[name]} in the export" for name in differing)
        )
