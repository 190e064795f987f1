"""Rows of different lengths that lie back to back in one array."""

from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

Integers: TypeAlias = NDArray[np.int64]


def ranges(starts: Integers, lens: Integers) -> Integers:
    """The numbers from `starts[i]` up to `starts[i] + lens[i]`, for each i in turn."""
    shifts: Integers = (starts - (lens.cumsum() - lens)).repeat(lens)
    return shifts + np.arange(len(shifts))


class Ragged(NamedTuple):
    """Row i has the `lens[i]` values from `starts[i]` on."""

    values: Integers
    starts: Integers
    lens: Integers

    @staticmethod
    def packed(values: Integers, lens: Integers) -> "Ragged":
        return Ragged(values, lens.cumsum() - lens, lens)

    def row(self, i: int) -> Integers:
        return self.values[self.starts[i] : self.starts[i] + self.lens[i]]

    def rows(self) -> list[Integers]:
        return [self.row(i) for i in range(len(self.lens))]
