"""A plan as the libraries want it: queries back to back, int32 offsets, and a page in every entry.

Queries that see no key are left out, since each library has its own idea of what they give.
"""

from typing import NamedTuple

import torch
from torch.nn.functional import pad

from attnmux.plan import Plan

_TABLE_STEP = 128  # Keys. TensorRT-LLM's MLA reads a row of the page table in such steps.


def offsets_of(lens: torch.Tensor) -> torch.Tensor:
    return pad(lens.cumsum(0), (1, 0))


def spread(lens: torch.Tensor, count: int) -> tuple[torch.Tensor, torch.Tensor]:
    """For `count` items of runs that lie back to back, each one's run and its place in that."""
    offsets, items = offsets_of(lens), torch.arange(count, device=lens.device)
    runs = torch.searchsorted(offsets[1:], items, right=True).clamp(max=len(lens) - 1)
    return runs, items - offsets[runs]


def owners_of_rows(plan: Plan) -> torch.Tensor:
    """Each row's sequence, or any for a row that has none."""
    rows = torch.arange(len(plan.key_hi), device=plan.key_hi.device)
    ends = plan.query_starts + plan.query_lens
    return torch.searchsorted(ends, rows, right=True).clamp(max=len(ends) - 1)


def _as_slice(starts: torch.Tensor, lens: torch.Tensor) -> slice | None:
    """Of runs on the host, if they have no gaps."""
    ends = starts + lens
    return slice(int(starts[0]), int(ends[-1])) if torch.equal(starts[1:], ends[:-1]) else None


class Metadata(NamedTuple):
    query_offsets: torch.Tensor  # int32 [sequences + 1]
    kv_lens: torch.Tensor  # int32 [sequences], at least 1
    kv_offsets: torch.Tensor
    keys: torch.Tensor  # The int32 page table; without a cache, each sequence's first row in `k`.
    rows: torch.Tensor  # For each packed query, its row in `q`.
    places: torch.Tensor  # The reverse, for a plan on the device.
    blind: torch.Tensor  # The rows that see nothing; for a plan on the device, a mask.


def _metadata(plan: Plan) -> Metadata:
    """Reads no value of a plan on the device."""
    tokens, ends = len(plan.key_hi), plan.query_starts + plan.query_lens
    seeing = offsets_of(plan.key_hi > 0)
    # Blind queries come first in their sequence, so the others stay aligned with its last key.
    lens, kv_lens = seeing[ends] - seeing[plan.query_starts], plan.kv_lens
    starts, keys = ends - lens, plan.key_starts
    if plan.page_table is not None:
        keys = _filled_table(plan, plan.page_table, starts.clamp(max=tokens - 1))
    owners, rows = owners_of_rows(plan), torch.arange(tokens, device=ends.device)
    if plan.on_device:
        kv_lens, count, blind = (kv_lens * (lens > 0)).clamp(min=1), tokens, plan.key_hi == 0
        if plan.max_query_len == 1:  # Decode kernels take one query for each sequence, padding included.
            lens, count = torch.ones_like(lens), len(lens)
        places = (offsets_of(lens)[owners] + rows - starts[owners]).clamp(0, count - 1)
    else:
        blind = rows[(rows >= plan.query_starts[owners]) & (rows < starts[owners])]
        starts, lens, kv_lens, keys = (x[lens > 0] for x in (starts, lens, kv_lens, keys))
        count, places = int(lens.sum()), rows[:0]
    runs, steps = spread(lens, count)
    packed = (starts[runs] + steps).clamp(0, tokens - 1)
    return Metadata(
        offsets_of(lens).int(), kv_lens.int(), offsets_of(kv_lens).int(), keys, packed, places, blind
    )


def _filled_table(plan: Plan, table: torch.Tensor, first_rows: torch.Tensor) -> torch.Tensor:
    """Kernels load pages that they then mask, so an entry that no query sees repeats the nearest seen one."""
    size = plan.page_size
    step = max(_TABLE_STEP // size, 1)
    columns = torch.arange(-(-max(plan.max_kv_len, 1) // (size * step)) * step, device=table.device)
    first, last = plan.key_lo[first_rows].long() // size, (plan.kv_lens - 1) // size
    return table.gather(1, columns.clamp(first[:, None], last[:, None]).clamp(0, table.shape[1] - 1))


class Sequences:
    """Made once for each batch."""

    def __init__(self, plan: Plan, device: torch.device) -> None:
        self.on_device, self.page_size = plan.on_device, plan.page_size
        self.is_paged = plan.page_table is not None
        self.planned = found = _metadata(plan)  # Where the plan is, which is mostly the host.
        self.at = Metadata(*(x.to(device, non_blocking=True) for x in found))
        self.count, self.tokens = len(found.kv_lens), len(found.rows)
        self.max_query_len, self.max_kv_len = plan.max_query_len, max(plan.max_kv_len, 1)
        self.rows: slice | torch.Tensor = self.at.rows
        self._key_rows: slice | None = None
        self._tables: dict[int, torch.Tensor] = {}  # By the number of pages in the cache.
        if self.count and not plan.on_device:
            lens = found.query_offsets.diff()
            self.max_query_len = int(lens.max())
            self.rows = _as_slice(found.rows[found.query_offsets[:-1]], lens) or self.rows
            self._key_rows = None if self.is_paged else _as_slice(found.keys, found.kv_lens)

    @property
    def is_decode(self) -> bool:
        """Whether each sequence has exactly one packed query."""
        return self.max_query_len == 1

    def refresh(self, plan: Plan) -> None:
        for kept, fresh in zip(self.at, _metadata(plan)):
            kept.copy_(fresh)
        for pages, table in self._tables.items():
            torch.clamp(self.at.keys, 0, pages - 1, out=table)

    def page_table(self, pages: int) -> torch.Tensor:
        """Nobody has checked a table on the device, and the libraries do not."""
        if not self.on_device:
            return self.at.keys
        if pages not in self._tables:
            self._tables[pages] = self.at.keys.clamp(0, pages - 1)
        return self._tables[pages]

    def packed_keys(self, k: torch.Tensor) -> torch.Tensor:
        """Of a call without a cache: these sequences' alone, back to back."""
        if self._key_rows is not None:
            return k[self._key_rows]
        count = len(k) + self.count if self.on_device else int(self.planned.kv_offsets[-1])
        return self._gathered(k, self.at.kv_lens, count)

    def keys_in_pages(self, k: torch.Tensor, size: int) -> torch.Tensor:
        """The same, each sequence starting a page, for a kernel that reads nothing else."""
        lens = -(-self.at.kv_lens // size) * size
        return self._gathered(k, lens, (len(k) // size + self.count) * size).view(-1, size, *k.shape[1:])

    def table_of_packed_pages(self, size: int) -> torch.Tensor:
        counts = -(-self.at.kv_lens // size)
        columns = torch.arange(-(-self.max_kv_len // _TABLE_STEP) * _TABLE_STEP // size, device=counts.device)
        return (offsets_of(counts)[:-1, None] + torch.minimum(columns, counts[:, None] - 1)).int()

    def _gathered(self, k: torch.Tensor, lens: torch.Tensor, count: int) -> torch.Tensor:
        runs, steps = spread(lens, count)
        rows = self.at.keys[runs] + torch.minimum(steps, self.at.kv_lens[runs] - 1)
        return k.index_select(0, rows.clamp(0, len(k) - 1))

    def deliver(self, packed: torch.Tensor, target: torch.Tensor) -> None:
        if self.on_device:
            torch.index_select(packed.to(target.dtype), 0, self.at.places, out=target)
        else:
            target[self.rows] = packed.to(target.dtype)

    def fill_blind(self, target: torch.Tensor, value: torch.Tensor | float) -> None:
        blind = self.at.blind
        if not self.on_device:
            if len(blind):
                target[blind] = value
        elif not self.is_decode:  # In decode only padding is blind, and that is overwritten anyway.
            target.copy_(torch.where(blind.view(-1, *[1] * (target.dim() - 1)), value, target))
