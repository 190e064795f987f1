"""Which positions of a padded batch are computed, and how a tensor holds them."""

import functools
from dataclasses import dataclass, field

import numpy as np
import torch

from attnmux.batch import Integers
from attnmux.hf.masks import Flags
from attnmux.hf.state import Unsupported


class ReadsPadding(Unsupported):
    """An operation needs the value of a padding position. In another batch it may not."""


@dataclass(eq=False)
class Tokens:
    """The positions of one padded batch. Each array is [rows, columns].

    Attributes:
        real: False for padding.
        kept: The positions that are computed: the real ones, and padding that a model's head may read.
        exact: The kept positions that hold what they would without packing. It includes all real ones.
        derived: What other code has worked out for these tokens, so that later layers need not.
    """

    real: Flags
    kept: Flags
    exact: Flags
    derived: dict[object, object] = field(default_factory=dict)
    _indices: dict[torch.device, tuple[torch.Tensor, ...]] = field(default_factory=dict)

    @functools.cached_property
    def lengths(self) -> Integers:
        """The number of kept positions in each row."""
        return self.kept.sum(1)  # type: ignore[no-any-return]

    def indices(self, device: torch.device) -> tuple[torch.Tensor, ...]:
        """For each kept position: its row, its column, and its index among all positions."""
        if device not in self._indices:
            arrays = (*self.kept.nonzero(), np.flatnonzero(self.kept))
            self._indices[device] = tuple(torch.tensor(array, device=device) for array in arrays)
        return self._indices[device]


@dataclass(eq=False, slots=True)
class Packed:
    """A padded tensor's values at the kept positions.

    `data` has the dimensions of the padded tensor, but one row, whose columns are all the kept positions.
    So an operation on other dimensions applies to it with the same arguments.

    Attributes:
        row: The dimension of the rows, counted from the end as broadcasting does. It is None where rows and
            columns have been flattened into one dimension.
        column: The dimension of the columns, or the flattened one.
    """

    data: torch.Tensor
    tokens: Tokens
    row: int | None
    column: int

    @property
    def sizes(self) -> dict[int, int]:
        """The dimensions that run over positions, with their padded sizes."""
        rows, columns = self.tokens.kept.shape
        return {self.column: rows * columns} if self.row is None else {self.row: rows, self.column: columns}

    @property
    def shape(self) -> list[int]:
        """The shape of the padded tensor."""
        shape = list(self.data.shape)
        for dim, size in self.sizes.items():
            shape[dim] = size
        return shape

    def holding(self, data: torch.Tensor) -> "Packed":
        return Packed(data, self.tokens, self.row, self.column)

    def gather(self, padded: torch.Tensor) -> torch.Tensor:
        """The kept positions of a tensor that broadcasts with the padded one, laid out as `data` is."""
        if padded.dim() < -max(sizes := self.sizes):
            return padded
        found = [padded.shape[dim] if -dim <= padded.dim() else 1 for dim in sizes]
        if all(size == 1 for size in found):
            return padded
        if any(size not in (1, own) for size, own in zip(found, sizes.values())):
            raise Unsupported
        rows, columns, flat = self.tokens.indices(padded.device)
        if self.row is None:
            return padded.index_select(self.column, flat)
        dims = (self.row, self.column)
        front = padded[(None,) * (-min(dims) - padded.dim())].movedim(dims, (0, 1))
        front = front.expand(*self.tokens.kept.shape, *front.shape[2:])
        return front[rows, columns][None].movedim((0, 1), dims)

    def padded(self, fill: float = 0) -> torch.Tensor:
        """The padded tensor, with `fill` at the positions that are not kept."""
        *_, flat = self.tokens.indices(self.data.device)
        if self.row is None:
            return self.data.new_full(self.shape, fill).index_copy_(self.column, flat, self.data)
        dims, kept = (self.row, self.column), self.tokens.kept
        front = self.data.movedim(dims, (0, 1))[0]
        whole = front.new_full((kept.size, *front.shape[1:]), fill).index_copy_(0, flat, front)
        return whole.view(*kept.shape, *front.shape[1:]).movedim((0, 1), dims)

    def spread(self, flags: Flags) -> torch.Tensor:
        """A flag for each position, as a tensor that broadcasts with the padded one."""
        tensor = torch.tensor(flags, device=self.data.device)
        tensor = tensor.flatten() if self.row is None else tensor
        ones = (1,) * (self.data.dim() - tensor.dim())
        return tensor.view(*tensor.shape, *ones).movedim(tuple(range(tensor.dim())), tuple(self.sizes))


@dataclass(frozen=True, eq=False, slots=True)
class Stored:
    """Keys or values that a cache has returned, as [rows, heads, keys, dim]. Only attention can use them.

    The keys from `start` on are those of `tokens`, and their padding is not what it would be without packing.
    """

    data: torch.Tensor
    tokens: Tokens
    start: int


@dataclass(frozen=True, eq=False, slots=True)
class Picked:
    """Exact positions of a packed tensor, such as its last column.

    `data` is a copy where the padded batch would give a view, so it may be read but not written.
    """

    data: torch.Tensor
