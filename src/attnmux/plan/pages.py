"""The pages that a plan's sequences use, in memory that follows their number."""

from typing import NamedTuple

import numpy as np
import torch

from attnmux.errors import InputError
from attnmux.ragged import Integers, Ragged, ranges


class Pages(NamedTuple):
    """A page table without its unused entries, as `Plan.pages` gives it.

    Attributes:
        entries: int32, the pages of all sequences.
        starts: int64 [sequences]. Column c of sequence i's row is `entries[starts[i] + c]`. A start may be
            negative, since the columns before `first` are not there.
        first: int64 [sequences], each one's first column that is there.
        end: int64 [sequences], the column after its last.
    """

    entries: torch.Tensor
    starts: torch.Tensor
    first: torch.Tensor
    end: torch.Tensor

    @staticmethod
    def of_table(table: torch.Tensor) -> "Pages":
        """All entries of a dense table, which is not copied if it is contiguous."""
        rows, width = torch.arange(len(table), device=table.device), table.shape[1]
        return Pages(table.reshape(-1), rows * width, torch.zeros_like(rows), torch.full_like(rows, width))

    def of(self, sequences: np.ndarray) -> "Pages":
        """The rows of some sequences on the host, which are given by indices or by flags."""
        return Pages(self.entries, *(torch.from_numpy(x.numpy()[sequences]) for x in self[1:]))

    def at(self, sequence: int | torch.Tensor, columns: torch.Tensor) -> torch.Tensor:
        """The entries of the dense table, which has -1 for those that are not there."""
        is_there = (columns >= self.first[sequence]) & (columns < self.end[sequence])
        return torch.where(is_there, self.entries[(self.starts[sequence] + columns) * is_there], -1)

    def dense(self) -> torch.Tensor:
        starts, first, end = (x.numpy() for x in self[1:])
        table = np.full((len(end), end.max(initial=1)), -1, np.int32)
        taken = ranges(starts + first, end - first)
        table.flat[taken + (np.arange(len(end)) * table.shape[1] - starts).repeat(end - first)] = (
            self.entries.numpy()[taken]
        )
        return torch.from_numpy(table)


def pages_in_use(
    table: Ragged, seq_ids: Integers, kv_lens: Integers, size: int, first: Integers, end: Integers
) -> Pages:
    """The checked pages that hold each sequence's keys [first, end)."""
    end = -(-end // size)
    first = np.minimum(first // size, end)
    if (is_short := end > table.lens[seq_ids]).any():
        i = is_short.argmax()
        raise InputError(
            f"sequence {seq_ids[i]} needs {end[i]} pages of {size} for its "
            f"{kv_lens[i]} tokens, but its row of the page table has {table.lens[seq_ids[i]]}"
        )
    counts = end - first
    ends = counts.cumsum()
    entries = table.values[ranges(table.starts[seq_ids] + first, counts)]
    if (is_bad := entries >> 31).any():
        at = np.flatnonzero(is_bad)[0]
        i = ends.searchsorted(at, "right")
        raise InputError(
            f"sequence {seq_ids[i]} needs page_table[{seq_ids[i]}][{at - ends[i] + end[i]}] (pages hold "
            f"{size} tokens), which is {'missing' if entries[at] == -1 else entries[at]}"
        )
    # A kernel needs an address.
    kept = entries.astype(np.int32) if len(entries) else np.full(1, -1, np.int32)
    return Pages(*map(torch.from_numpy, (kept, ends - end, first, end)))
