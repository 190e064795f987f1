"""Which state slots a batch reads and writes."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray

from attnmux.errors import InputError
from attnmux.plan.paged import longest
from attnmux.plan.queries import Queries

NEEDS_SLOTS = "the linear family needs a Batch with slots"


@dataclass(frozen=True)
class StatePlan:
    """The sequences that one backend serves in a step, as checked int64 CPU tensors.

    No slot is written twice, or written by one sequence and read by another. Padding rows are left out.

    With `on_device` the tensors are on the backend's device, and change in place. Rows stay in bounds, but
    slots are unchecked, a sequence may have no query, and padding is there, with no source or target.
    """

    query_starts: torch.Tensor
    """[sequences]: each one's first row in the inputs and in `out`."""
    query_lens: torch.Tensor
    sources: torch.Tensor
    """[sequences]: the slot that each starts from, or -1 to start from zero."""
    targets: torch.Tensor
    """[tokens]: the slot that takes the state after the token in row t, or -1 for none."""
    _most_queries: int | None = None  # Where the lengths cannot be looked at.

    @property
    def on_device(self) -> bool:
        return self._most_queries is not None

    @cached_property
    def max_query_len(self) -> int:
        return self._most_queries or longest(self.query_lens)


class StateStep:
    """A batch as the linear family sees it. Making one checks all that needs no tensor."""

    def __init__(self, queries: Queries) -> None:
        batch = queries.batch
        if batch._slots is None:
            raise InputError(NEEDS_SLOTS)
        queries.refuse_short_sequences()
        slots = batch._slots[queries.numbers]
        self._queries, self._real = queries, slots >= 0
        self._sources = np.where(queries.kv_lens > queries.lens, slots, -1)
        self._targets = np.full(len(queries.owners), -1)
        self._targets[queries.starts + queries.lens - 1] = slots
        for i in np.flatnonzero(self._real) if batch._snapshots else ():
            if snapshots := batch._snapshots[queries.numbers[i]]:
                self._targets[queries.starts[i] : queries.starts[i] + len(snapshots)] = snapshots
        self._refuse_conflicts()
        self.last_slot = int(max(slots.max(initial=-1), self._targets.max(initial=-1)))
        self.is_padding = ~self._real[queries.owners]

    def _refuse_conflicts(self) -> None:
        numbers, rows = self._queries.numbers, np.flatnonzero(self._targets >= 0)
        writers: dict[int, int] = {}
        for slot, writer in zip(self._targets[rows].tolist(), numbers[self._queries.owners[rows]].tolist()):
            if slot in writers:
                raise InputError(f"two states would be written to one slot: {slot}")
            writers[slot] = writer
        for slot, reader in zip(self._sources.tolist(), numbers.tolist()):
            if writers.get(slot, reader) != reader:
                raise InputError(
                    f"sequence {reader} starts from slot {slot}, which sequence {writers[slot]} overwrites"
                )

    def plan(self, chosen: NDArray[np.bool_]) -> StatePlan:
        chosen = chosen & self._real
        columns = (self._queries.first_rows[chosen], self._queries.lens[chosen], self._sources[chosen])
        starts, lens, sources = map(torch.from_numpy, columns)
        return StatePlan(starts, lens, sources, torch.from_numpy(self._queries.by_row(self._targets, -1)))
