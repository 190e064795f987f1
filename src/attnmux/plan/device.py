"""Planning from an engine's tensors, by operations that never fetch a value from the device.

Nothing can be refused without looking at it, so a sequence that breaks a bound is turned into padding.

The code here is the definition. A backend may follow a `Recipe` with a kernel of its own, to the same result.
"""

from typing import NamedTuple

import torch

from attnmux.batch import NEEDS_SLOTS, NEEDS_TABLE, DeviceTensors
from attnmux.errors import InputError
from attnmux.plan.masks import visible_range
from attnmux.plan.metadata import Metadata, Mode
from attnmux.plan.plans import Plan
from attnmux.plan.trees import Trees


def table_capacity(given: DeviceTensors, page_size: int) -> int:
    """The most keys that one row of the page table can locate."""
    if given.page_table is None:
        raise InputError(NEEDS_TABLE)
    return given.page_table.shape[1] * page_size


class KeyRule(NamedTuple):
    """Where some keys are stored, and which of them a query sees. There is one for every `ratio` tokens."""

    table: torch.Tensor | None
    page_size: int
    ratio: int = 1
    causal: bool = True
    window: int | None = None
    chunk: int | None = None
    is_hidden: bool = False  # Whether the keys are only stored, and no query sees any.


class Recipe(NamedTuple):
    """All that decides a plan on the device.

    Attributes:
        given: The engine's tensors.
        rows: The number of rows that the call has in `q` and in `k`, padding included.
        mode: What the call does with the batch's keys.
        rules: The rule of those keys, and then that of any compressed entries. The linear family has none.
        entry_ratio: If given, a sequence is padding unless it has an entry for every so many tokens.
        entry_lens: Each sequence's number of entries, or None if there are none.
        most_entries: The most entries that a sequence can have.
    """

    given: DeviceTensors
    rows: tuple[int, int]
    mode: Mode
    rules: tuple[KeyRule, ...] = ()
    entry_ratio: int | None = None
    entry_lens: torch.Tensor | None = None
    most_entries: int = 0

    def tensors(self) -> list[torch.Tensor]:
        """The engine's tensors that it reads."""
        found = (*self.given.tensors(), *(rule.table for rule in self.rules[1:]), self.entry_lens)
        return [x for x in found if x is not None]

    @property
    def ratio(self) -> int:
        """The number of tokens that one of the batch's own keys stands for."""
        return self.rules[0].ratio if self.rules else 1

    @property
    def max_kv_len(self) -> int:
        """The most tokens that a sequence can have, given what holds its keys."""
        if not self.rules:
            return self.given.max_kv_len
        is_cached = self.mode is not Mode.NO_CACHE
        held = table_capacity(self.given, self.rules[0].page_size) if is_cached else self.rows[1]
        return min(self.given.max_kv_len, (held + 1) * self.ratio - 1)

    @property
    def counts_keys(self) -> bool:
        """Whether the rows of `k` are not those of `q`. A sequence's then follow those of the one before."""
        return self.mode is Mode.NO_CACHE or (self.mode is Mode.WRITE and self.ratio > 1)

    @property
    def most_counted(self) -> int:
        """A length that the rows of `k` cannot hold. Longer ones count as this, so that no sum overflows."""
        return self.rows[1] * self.ratio + self.given.max_kv_len


def own_table(given: DeviceTensors, mode: Mode) -> torch.Tensor | None:
    return None if mode is Mode.NO_CACHE else given.page_table


def _accepted(recipe: Recipe) -> torch.Tensor | None:
    """Which sequences have the slot or the entries that they need, if they need any."""
    given = recipe.given
    if not recipe.rules:
        if given.slots is None:
            raise InputError(NEEDS_SLOTS)
        return given.slots >= 0
    if recipe.entry_ratio is None:
        return None
    needed = given.kv_lens // recipe.entry_ratio
    if recipe.entry_lens is None:
        return needed == 0
    return needed <= recipe.entry_lens.clamp(max=recipe.most_entries)


class DeviceQueries:
    """The counterpart of `Queries` on the device. It keeps every sequence, and gives padding a kv_len of 0.

    Attributes:
        seq_of_row: For each row of `q`, the index of its sequence.
        positions: Each row's position in its sequence.
        is_real: For each row, whether it is a token and not padding.
        indices: Each token's index among its sequence's new tokens, or None if the batch has no parents.
        parents: Each token's parent among those, or None. Padding has an index of 0 and a parent of -1.
    """

    def __init__(self, recipe: Recipe) -> None:
        given, (tokens, key_rows), mode, ratio = recipe.given, recipe.rows, recipe.mode, recipe.ratio
        self._given, self._mode, self._ratio, self._key_rows = given, mode, ratio, key_rows
        bounds = given.query_starts.long().clamp(0, tokens).cummax(0).values
        self.starts, lens, kv_lens = bounds[:-1].clone(), bounds.diff(), given.kv_lens.long().clamp(min=0)
        self.lens = lens.clamp(max=given.max_query_len)

        self.max_kv_len, accepted = recipe.max_kv_len, _accepted(recipe)
        in_order = bounds == given.query_starts
        is_valid = in_order[:-1] & in_order[1:] & (lens == self.lens) & (kv_lens <= self.max_kv_len)
        if accepted is not None:
            is_valid &= accepted
        if mode is Mode.WRITE:
            is_valid &= kv_lens >= lens
        each_row = torch.arange(tokens, device=bounds.device)
        self.seq_of_row = torch.searchsorted(bounds[1:-1], each_row, right=True)
        in_sequence = (each_row >= bounds[0]) & (each_row < bounds[-1])
        self.indices = self.parents = None
        if given.parents is not None:
            self.indices, self.parents = (
                each_row - self.starts[self.seq_of_row],
                given.parents[:tokens].long(),
            )
            is_bad = in_sequence & ((self.parents < -1) | (self.parents >= self.indices))
            is_valid &= (self.count(is_bad) == 0) & (kv_lens >= lens)
        self._key_starts = torch.zeros_like(lens)
        if recipe.counts_keys:
            counts = kv_lens.clamp(max=recipe.most_counted) // ratio
            if mode is Mode.WRITE:
                counts = (counts - (kv_lens - lens).clamp(min=0) // ratio).clamp(min=0)
            ends = counts.cumsum(0)
            is_valid &= ends <= key_rows
            self._key_starts = (ends - counts) * is_valid
        self.kv_lens = kv_lens * is_valid

        self.kv_len_of_row = self.kv_lens[self.seq_of_row] * in_sequence
        self.is_real = self.kv_len_of_row > 0
        self.positions = each_row + (self.kv_lens - bounds[1:])[self.seq_of_row]
        if self.indices is not None and self.parents is not None:
            self.indices, self.parents = (
                self.indices * self.is_real,
                torch.where(self.is_real, self.parents, -1),
            )

    def count(self, flags: torch.Tensor) -> torch.Tensor:
        """For each sequence, how many of its rows are flagged. Rows of no sequence must not be."""
        return torch.zeros_like(self.lens).index_add_(0, self.seq_of_row, flags.long())

    def metadata(self, rule: KeyRule) -> Metadata[Plan]:
        """Plan the reads and writes of the batch's own keys."""
        plan = self.plan(rule)
        return Metadata(plan, self._locations(plan), is_padding=~self.is_real)

    def plan(self, rule: KeyRule) -> Plan:
        table, page_size, ratio, causal, window, chunk, is_hidden = rule
        kv_lens = self.kv_len_of_row * 0 if is_hidden else self.kv_len_of_row
        lo, hi = visible_range(self.positions, kv_lens, causal, window, chunk, ratio)
        tree = None
        if self.indices is not None and self.parents is not None:
            trees = Trees(self.parents, self.indices, self._given.max_query_len)
            lo = trees.first_keys(self.positions, window, chunk) * self.is_real
            branches = self.count(self.parents != self.indices - 1) > 0
            tree = trees.numbers(~(branches[self.seq_of_row] & self.is_real))
        most_keys, key_starts = self.max_kv_len // ratio, self._key_starts
        if table is not None:
            table = table[:, : -(-most_keys // page_size) or 1]
            if table.dtype is torch.int64:  # Narrowing must not turn a bad page into a good one.
                table = table.clamp(-1, (1 << 31) - 1)
            table = table.to(torch.int32, copy=True, memory_format=torch.contiguous_format)
            most_keys, key_starts = min(most_keys, table.shape[1] * page_size), torch.zeros_like(self.lens)
        maxima = self._given.max_query_len, most_keys
        kv_lens = self.kv_lens if ratio == 1 else self.kv_lens // ratio
        return Plan(
            self.starts,
            self.lens,
            kv_lens,
            key_starts,
            lo.int(),
            hi.int(),
            table,
            page_size,
            maxima,
            tree=tree,
        )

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
