"""A region is the part of one tensor of a cache that holds a sequence: some tokens, or a slot.

Each kind of region has the same three methods. `read` copies it to the tensors that `schema` defines, `check`
refuses tensors that it could not take exactly, and `write` stores them. `memory` and `indices` say what a
write changes, so that overlaps can be found beforehand.
"""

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
    """One state of the linear family. `indices` holds its slot in `memory`, the states of all slots."""

    name: str
    memory: torch.Tensor
    indices: Integers

    def read(self) -> Tensors:
        return {self.name: self.memory[self.indices[0]].clone(memory_format=torch.contiguous_format)}

    def check(self, tensors: Tensors) -> None:
        """Any state of the right spec fits."""

    def write(self, tensors: Tensors) -> None:
        self.memory[self.indices[0]].copy_(tensors[self.name])


@dataclass(frozen=True)
class Tokens:
    """A sequence's keys, values or latent rows in a paged cache.

    Attributes:
        name: The name of its tensor in the export, such as "3.k".
        parts: The stored pages as [pages, page_size, ...]. Where a format keeps a row in several places, the
            row is these tensors side by side.
        codec: The cache's format, scale and offset.
        indices: The tokens' locations, oldest first.
        has_offset: Whether the export holds an offset when the cache is quantised, as it does for keys.
    """

    name: str
    parts: tuple[torch.Tensor, ...]
    codec: Codec
    indices: Integers
    has_offset: bool = False

    @property
    def memory(self) -> torch.Tensor:
        return self.parts[0]

    def _pages_and_offsets(self) -> tuple[torch.Tensor, ...]:
        device, page_size = self.memory.device, self.memory.shape[1]
        return tuple(torch.from_numpy(x).to(device) for x in np.divmod(self.indices, page_size))

    def _calibration(self) -> Tensors:
        """The cache's scale and offset, where the format has them, with the defaults written out."""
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
        index = self._pages_and_offsets()
        parts = [part[index] for part in self.parts]
        rows, extra = parts[0] if len(parts) == 1 else torch.cat(parts, -1), self._calibration()
        if isinstance(self.codec.format, Int8):
            rows, extra["step"], extra["base"] = _unpacked(rows, self.codec.format)
        tensors = {self.name: rows} | {f"{self.name}.{name}": x for name, x in extra.items()}
        return {name: x.contiguous() for name, x in tensors.items()}

    def check(self, tensors: Tensors) -> None:
        for name, ours in self._calibration().items():
            theirs = tensors[f"{self.name}.{name}"].to(ours.device)
            if not torch.equal(ours, theirs):
                where = (ours != theirs).nonzero()[0].tolist()
                raise InputError(
                    f"the {name} of {self.name} is {ours[*where]:.9g} in the cache and {theirs[*where]:.9g} "
                    f"in the export, at {where}, so the import would not be exact; make the cache with "
                    "new_cache(pages, **exported.calibration(layer))"
                )

    def write(self, tensors: Tensors) -> None:
        rows, index = tensors[self.name], self._pages_and_offsets()
        if isinstance(self.codec.format, Int8):
            step, base = tensors[f"{self.name}.step"], tensors[f"{self.name}.base"]
            rows = _packed(rows, step, base, self.codec.format)
        widths = [part.shape[-1] for part in self.parts]
        for part, new in zip(self.parts, rows.to(self.memory.device).split(widths, -1)):
            part[index] = new


def _code_bytes(channels: int, stored_as: Int8) -> int:
    return -(-channels * stored_as.bits // 8)


def _unpacked(rows: torch.Tensor, stored_as: Int8) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Split int8 or int4 rows into their codes, steps and bases. Codes that pad the last group are cut."""
    pairs = rows[..., -4 * stored_as.groups :].clone(memory_format=torch.contiguous_format)
    step, base = pairs.view(torch.bfloat16).unflatten(-1, (stored_as.groups, 2)).unbind(-1)
    return rows[..., : _code_bytes(stored_as.dim, stored_as)], step.clone(), base.clone()


def _packed(codes: torch.Tensor, step: torch.Tensor, base: torch.Tensor, stored_as: Int8) -> torch.Tensor:
    """Undo `_unpacked`. The last group is padded with the last channel's code, as the kernels pad it."""
    last = codes[..., -1:] if stored_as.bits == 8 else (codes[..., -1:] >> 4) * 0x11
    missing = _code_bytes(stored_as.groups * GROUP, stored_as) - codes.shape[-1]
    pairs = torch.stack([step, base], -1).flatten(-2).view(torch.uint8)
    return torch.cat([codes, last.expand(-1, -1, missing), pairs], -1)


Region = Slot | Tokens
