"""Where a sequence lies in a layer's cache, and the copying of it to and from the format's tensors."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import torch

from attnmux.batch import Integers
from attnmux.cache.codec import Codec
from attnmux.cache.formats import GROUP, Fp8, Int8
from attnmux.errors import InputError

Tensors = dict[str, torch.Tensor]


@dataclass(frozen=True)
class Slot:
    name: str
    memory: torch.Tensor
    places: Integers  # Of one slot.

    def read(self) -> Tensors:
        return {self.name: self.memory[self.places[0]].clone(memory_format=torch.contiguous_format)}

    def check(self, tensors: Mapping[str, torch.Tensor]) -> None:
        """Any state of the right spec fits."""

    def write(self, tensors: Mapping[str, torch.Tensor]) -> None:
        self.memory[self.places[0]].copy_(tensors[self.name])


@dataclass(frozen=True)
class Tokens:
    name: str
    parts: tuple[torch.Tensor, ...]  # [pages, page_size, ...] each. Side by side they are the rows.
    codec: Codec
    places: Integers
    has_offset: bool = False

    @property
    def memory(self) -> torch.Tensor:
        return self.parts[0]

    def _index(self) -> tuple[torch.Tensor, ...]:
        pages_and_offsets = np.divmod(self.places, self.memory.shape[1])
        return tuple(torch.from_numpy(x).to(self.memory.device) for x in pages_and_offsets)

    def _calibration(self) -> Tensors:
        codec, device = self.codec, self.memory.device
        heads = self.memory.shape[2] if self.memory.dim() == 4 else 1
        found = {}
        if isinstance(codec.format, Fp8):
            ones = torch.ones(heads, dtype=torch.float32, device=device)
            found["scale"] = ones if codec.scale is None else codec.scale.clone()
        if self.has_offset and not codec.plain:
            zeros = torch.zeros(heads, codec.format.dim, dtype=torch.float32, device=device)
            found["offset"] = zeros if codec.offset is None else codec.offset.clone()
        return found

    def read(self) -> Tensors:
        index = self._index()
        parts = [part[index] for part in self.parts]
        rows, extra = parts[0] if len(parts) == 1 else torch.cat(parts, -1), self._calibration()
        if isinstance(self.codec.format, Int8):
            rows, extra["step"], extra["base"] = _unpacked(rows, self.codec.format)
        tensors = {self.name: rows} | {f"{self.name}.{name}": x for name, x in extra.items()}
        return {name: x.contiguous() for name, x in tensors.items()}

    def check(self, tensors: Mapping[str, torch.Tensor]) -> None:
        for name, ours in self._calibration().items():
            theirs = tensors[f"{self.name}.{name}"].to(ours.device)
            if not torch.equal(ours, theirs):
                place = (ours != theirs).nonzero()[0].tolist()
                raise InputError(
                    f"the {name} of {self.name} is {ours[*place]:.9g} in the cache and {theirs[*place]:.9g} "
                    f"in the export, at {place}, so the import would not be exact; make the cache with "
                    "new_cache(pages, **exported.calibration(layer))"
                )

    def write(self, tensors: Mapping[str, torch.Tensor]) -> None:
        rows, index = tensors[self.name], self._index()
        if isinstance(self.codec.format, Int8):
            step, base = tensors[f"{self.name}.step"], tensors[f"{self.name}.base"]
            rows = _packed(rows, step, base, self.codec.format)
        widths = [part.shape[-1] for part in self.parts]
        for part, new in zip(self.parts, rows.to(self.memory.device).split(widths, -1)):
            part[index] = new


def _code_bytes(channels: int, stored_as: Int8) -> int:
    return -(-channels * stored_as.bits // 8)


def _unpacked(rows: torch.Tensor, stored_as: Int8) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """The codes without those that fill the last group, the steps, and the bases."""
    pairs = rows[..., -4 * stored_as.groups :].clone(memory_format=torch.contiguous_format)
    step, base = pairs.view(torch.bfloat16).unflatten(-1, (stored_as.groups, 2)).unbind(-1)
    return rows[..., : _code_bytes(stored_as.dim, stored_as)], step.clone(), base.clone()


def _packed(codes: torch.Tensor, step: torch.Tensor, base: torch.Tensor, stored_as: Int8) -> torch.Tensor:
    last = codes[..., -1:] if stored_as.bits == 8 else (codes[..., -1:] >> 4) * 0x11
    missing = _code_bytes(stored_as.groups * GROUP, stored_as) - codes.shape[-1]
    pairs = torch.stack([step, base], -1).flatten(-2).view(torch.uint8)
    return torch.cat([codes, last.expand(-1, -1, missing), pairs], -1)


Region = Slot | Tokens
