"""Planning from an engine's tensors, by operations that never fetch a value from the device.

Nothing can be refused without looking at it, so a sequence that breaks a bound is turned into padding.
"""

import torch

from attnmux.batch import NEEDS_SLOTS, NEEDS_TABLE, DeviceTensors
from attnmux.errors import InputError
from attnmux.plan.masks import visible_range
from attnmux.plan.metadata import Metadata, Mode
from attnmux.plan.plans import Plan, StatePlan

DeviceRanges = tuple[torch.Tensor, torch.Tensor]


def table_capacity(given: DeviceTensors, page_size: int) -> int:
    """The most keys that one row of the page table can locate."""
    if given.page_table is None:
        raise InputError(NEEDS_TABLE)
    return given.page_table.shape[1] * page_size


class DeviceQueries:
    """The counterpart of `Queries` on the device. It keeps every sequence, and gives padding a kv_len of 0.

    Args:
        given: The engine's tensors.
        rows: The number of rows that the call has in `q` and in `k`, padding included.
        mode: What the call does with the batch's keys.
        page_size: The size of the pages that hold those keys, or None for the linear family.
        ratio: The number of tokens that one key stands for.
        accepted: A flag for each sequence, which is false where the caller has found it to be padding.

    Attributes:
        seq_of_row: For each row of `q`, the index of its sequence.
        positions: Each row's position in its sequence.
        is_real: For each row, whether it is a token and not padding.
    """

    def __init__(
        self,
        given: DeviceTensors,
        rows: tuple[int, int],
        mode: Mode,
        page_size: int | None = None,
        ratio: int = 1,
        accepted: torch.Tensor | None = None,
    ) -> None:
        tokens, key_rows = rows
        self._given, self._mode, self._ratio, self._key_rows = given, mode, ratio, key_rows
        bounds = given.query_starts.long().clamp(0, tokens).cummax(0).values
        self.starts, lens, kv_lens = bounds[:-1].clone(), bounds.diff(), given.kv_lens.long().clamp(min=0)
        self.lens = lens.clamp(max=given.max_query_len)

        self.max_kv_len = given.max_kv_len
        if page_size is not None:
            held = key_rows if mode is Mode.NO_CACHE else table_capacity(given, page_size)
            self.max_kv_len = min(self.max_kv_len, (held + 1) * ratio - 1)
        in_order = bounds == given.query_starts
        is_valid = in_order[:-1] & in_order[1:] & (lens == self.lens) & (kv_lens <= self.max_kv_len)
        if accepted is not None:
            is_valid &= accepted
        if mode is Mode.WRITE:
            is_valid &= kv_lens >= lens
        # Where the rows of `k` are not those of `q`, each sequence's keys follow those of the one before it.
        self._key_starts = torch.zeros_like(lens)
        if mode is Mode.NO_CACHE or (mode is Mode.WRITE and ratio > 1):
            counts = kv_lens.clamp(max=key_rows * ratio + given.max_kv_len) // ratio
            if mode is Mode.WRITE:
                counts = (counts - (kv_lens - lens).clamp(min=0) // ratio).clamp(min=0)
            ends = counts.cumsum(0)
            is_valid &= ends <= key_rows
            self._key_starts = (ends - counts) * is_valid
        self.kv_lens = kv_lens * is_valid

        each_row = torch.arange(tokens, device=bounds.device)
        self.seq_of_row = torch.searchsorted(bounds[1:-1], each_row, right=True)
        self.kv_len_of_row = self.kv_lens[self.seq_of_row] * (
            (each_row >= bounds[0]) & (each_row < bounds[-1])
        )
        self.is_real = self.kv_len_of_row > 0
        self.positions = each_row + (self.kv_lens - bounds[1:])[self.seq_of_row]

    def visible_keys(
        self, causal: bool = True, window: int | None = None, chunk: int | None = None, ratio: int = 1
    ) -> DeviceRanges:
        lo, hi = visible_range(self.positions, self.kv_len_of_row, causal, window, chunk, ratio)
        return lo.int(), hi.int()

    def metadata(self, visible: DeviceRanges, page_size: int) -> Metadata[Plan]:
        """Plan the reads and writes of the batch's own keys."""
        table = None if self._mode is Mode.NO_CACHE else self._given.page_table
        plan = self.plan(visible, table, page_size, self._ratio)
        return Metadata(plan, self._locations(plan), is_padding=~self.is_real)

    def plan(self, visible: DeviceRanges, table: torch.Tensor | None, page_size: int, ratio: int) -> Plan:
        """The plan of the keys that `table` locates, of which there is one for every `ratio` tokens."""
        most_keys, key_starts = self.max_kv_len // ratio, self._key_starts
        if table is not None:
            table = table[:, : -(-most_keys // page_size) or 1]
            if table.dtype is torch.int64:  # Narrowing must not turn a bad page into a good one.
                table = table.clamp(-1, (1 << 31) - 1)
            table = table.to(torch.int32, copy=True, memory_format=torch.contiguous_format)
            most_keys, key_starts = min(most_keys, table.shape[1] * page_size), torch.zeros_like(self.lens)
        maxima = self._given.max_query_len, most_keys
        kv_lens = self.kv_lens if ratio == 1 else self.kv_lens // ratio
        return Plan(self.starts, self.lens, kv_lens, key_starts, *visible, table, page_size, maxima)

    def _locations(self, plan: Plan) -> torch.Tensor | None:
        """Where each row of `k` is stored. A row that is not to be stored gets a negative location."""
        if self._mode is not Mode.WRITE or plan.page_table is None:
            return None
        ratio, size = self._ratio, plan.page_size
        is_stored, keys = self.is_real, self.positions
        if ratio > 1:
            is_stored, keys = is_stored & ((keys + 1) % ratio == 0), keys // ratio
        keys = keys * is_stored
        locations = torch.where(
            is_stored, plan.page_table[self.seq_of_row, keys // size].long() * size + keys % size, -1
        )
        if ratio == 1:
            return locations
        rows = keys + (self._key_starts - (self.kv_lens - self.lens) // ratio)[self.seq_of_row]
        # A spare element at the end takes the tokens that complete no entry.
        by_entry = locations.new_full((self._key_rows + 1,), -1)
        return by_entry.scatter_(0, torch.where(is_stored, rows, self._key_rows), locations)[:-1]


def state_metadata(given: DeviceTensors, rows: tuple[int, int]) -> Metadata[StatePlan]:
    """Plan which slot each sequence starts from, and which one takes its last state."""
    if given.slots is None:
        raise InputError(NEEDS_SLOTS)
    slots = given.slots.long()
    queries = DeviceQueries(given, rows, Mode.WRITE, accepted=slots >= 0)
    sources = torch.where(queries.kv_lens > queries.lens, slots, -1)
    is_last = queries.is_real & (queries.positions + 1 == queries.kv_len_of_row)
    targets = torch.where(is_last, slots[queries.seq_of_row], -1)
    plan = StatePlan(queries.starts, queries.lens, sources, targets, given.max_query_len)
    return Metadata(plan, is_padding=~queries.is_real)
