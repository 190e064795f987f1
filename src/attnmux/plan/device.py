"""Plans from an engine's tensors, by operations that never fetch a value.

Nothing can be refused without looking, so a sequence that breaks a bound becomes padding.
"""

import torch

from attnmux.batch import DeviceBatch, Metadata
from attnmux.errors import InputError
from attnmux.plan.paged import NEEDS_TABLE, Mode, Plan
from attnmux.plan.state import NEEDS_SLOTS, StatePlan

DeviceRanges = tuple[torch.Tensor, torch.Tensor]


def capacity(source: Metadata, page_size: int) -> int:
    """The most keys that a row of the page table locates."""
    if source.page_table is None:
        raise InputError(NEEDS_TABLE)
    return source.page_table.shape[1] * page_size


class DeviceQueries:
    """`owners`, `positions` and `is_real` have an entry for each row of `q`. Padding has a `kv_len` of 0.

    The batch's own keys, one for every `ratio` tokens, are in pages of `page_size`, or else in no pages.
    """

    def __init__(
        self,
        batch: DeviceBatch,
        mode: Mode,
        page_size: int | None = None,
        ratio: int = 1,
        accepted: torch.Tensor | None = None,
    ) -> None:
        given = self._given = batch._metadata
        self._mode, self._ratio, self._key_rows = mode, ratio, batch._keys
        bounds = given.query_starts.long().clamp(0, batch._tokens).cummax(0).values
        self.starts, lens, kv_lens = bounds[:-1].clone(), bounds.diff(), given.kv_lens.long().clamp(min=0)
        self.lens = lens.clamp(max=given.max_query_len)

        self.max_kv_len = given.max_kv_len
        if page_size is not None:
            held = batch._keys if mode is Mode.NO_CACHE else capacity(given, page_size)
            self.max_kv_len = min(self.max_kv_len, (held + 1) * ratio - 1)
        in_order = bounds == given.query_starts
        sound = in_order[:-1] & in_order[1:] & (lens == self.lens) & (kv_lens <= self.max_kv_len)
        if accepted is not None:
            sound &= accepted
        if mode is Mode.WRITE:
            sound &= kv_lens >= lens
        self._first_keys = torch.zeros_like(lens)  # In `k`, where its rows are not those of `q`.
        if mode is Mode.NO_CACHE or (mode is Mode.WRITE and ratio > 1):
            counts = kv_lens.clamp(max=batch._keys * ratio + given.max_kv_len) // ratio
            if mode is Mode.WRITE:
                counts = (counts - (kv_lens - lens).clamp(min=0) // ratio).clamp(min=0)
            ends = counts.cumsum(0)
            sound &= ends <= batch._keys
            self._first_keys = (ends - counts) * sound
        self.kv_lens = kv_lens * sound

        rows = torch.arange(batch._tokens, device=bounds.device)
        self.owners = torch.searchsorted(bounds[1:-1], rows, right=True)
        self._kv_len_of_row = self.kv_lens[self.owners] * ((rows >= bounds[0]) & (rows < bounds[-1]))
        self.is_real = self._kv_len_of_row > 0
        self.positions = rows + (self.kv_lens - bounds[1:])[self.owners]

    def keys_seen(
        self, causal: bool = True, window: int | None = None, chunk: int | None = None
    ) -> DeviceRanges:
        """As `masks.visible_range`."""
        positions, hi = self.positions, self._kv_len_of_row
        lo = torch.zeros_like(hi)
        if causal:
            hi = torch.minimum(hi, positions + 1)
        if window:
            lo, hi = torch.maximum(lo, positions + (1 - window)), torch.minimum(hi, positions + window)
        if chunk:
            start = positions // chunk * chunk
            lo, hi = torch.maximum(lo, start), torch.minimum(hi, start + chunk)
        sees = lo < hi
        return (lo * sees).int(), (hi * sees).int()

    def entries_seen(self, ratio: int) -> DeviceRanges:
        hi = ((self.positions + 1).clamp(min=0) // ratio * self.is_real).int()
        return torch.zeros_like(hi), hi

    def plan(self, seen: DeviceRanges, page_size: int) -> Plan:
        """Of the batch's own keys."""
        if self._mode is Mode.NO_CACHE:
            return self._plan(seen, self._first_keys, None, page_size, self._ratio)
        return self.paged_plan(seen, self._given, page_size, self._ratio)

    def paged_plan(self, seen: DeviceRanges, source: Metadata, page_size: int, ratio: int) -> Plan:
        assert source.page_table is not None
        table = source.page_table[:, : -(-(self.max_kv_len // ratio) // page_size) or 1]
        if table.dtype is torch.int64:  # Narrowing must not turn a bad page into a good one.
            table = table.clamp(-1, (1 << 31) - 1)
        table = table.to(torch.int32, copy=True, memory_format=torch.contiguous_format)
        return self._plan(seen, torch.zeros_like(self.lens), table, page_size, ratio)

    def _plan(
        self,
        seen: DeviceRanges,
        key_starts: torch.Tensor,
        table: torch.Tensor | None,
        page_size: int,
        ratio: int,
    ) -> Plan:
        most_keys = self.max_kv_len // ratio
        if table is not None:
            most_keys = min(most_keys, table.shape[1] * page_size)
        maxima = self._given.max_query_len, most_keys
        kv_lens = self.kv_lens if ratio == 1 else self.kv_lens // ratio
        return Plan(self.starts, self.lens, kv_lens, key_starts, *seen, table, page_size, maxima)

    def locations(self, plan: Plan) -> torch.Tensor | None:
        """For each row of `k`, in the plan of the batch's own keys; negative for one that is not stored."""
        if self._mode is not Mode.WRITE or plan.page_table is None:
            return None
        ratio, size = self._ratio, plan.page_size
        is_stored, keys = self.is_real, self.positions
        if ratio > 1:
            is_stored, keys = is_stored & ((keys + 1) % ratio == 0), keys // ratio
        keys = keys * is_stored
        locations = torch.where(
            is_stored, plan.page_table[self.owners, keys // size].long() * size + keys % size, -1
        )
        if ratio == 1:
            return locations
        rows = keys + (self._first_keys - (self.kv_lens - self.lens) // ratio)[self.owners]
        by_entry = locations.new_full((self._key_rows + 1,), -1)  # The last takes the tokens that store none.
        return by_entry.scatter_(0, torch.where(is_stored, rows, self._key_rows), locations)[:-1]


def state_plan(batch: DeviceBatch) -> tuple[StatePlan, DeviceQueries]:
    given = batch._metadata
    if given.slots is None:
        raise InputError(NEEDS_SLOTS)
    slots = given.slots.long()
    queries = DeviceQueries(batch, Mode.WRITE, accepted=slots >= 0)
    sources = torch.where(queries.kv_lens > queries.lens, slots, -1)
    is_last = queries.is_real & (queries.positions + 1 == queries._kv_len_of_row)
    targets = torch.where(is_last, slots[queries.owners], -1)
    return StatePlan(queries.starts, queries.lens, sources, targets, given.max_query_len), queries
