"""A plan in the libraries' variable-length form: packed queries, int32 offsets, and a page in every entry.

Packed means back to back, without the rows of other backends' sequences. Fully masked rows, which are queries
that see no key, are left out too, because each library has its own idea of what they give.
"""

from typing import NamedTuple

import torch
from torch.nn.functional import pad

from attnmux.plan import Plan

_TABLE_STEP = 128
"""TensorRT-LLM's MLA reads a row of the page table in steps of this many keys."""


def offsets_of(lens: torch.Tensor) -> torch.Tensor:
    """Gives where each run of these lengths starts when they are packed, and then their total."""
    return pad(lens.cumsum(0), (1, 0))


def expand_runs(lens: torch.Tensor, count: int) -> tuple[torch.Tensor, torch.Tensor]:
    """For the first `count` items of packed runs, gives each item's run and its number within that run."""
    offsets, items = offsets_of(lens), torch.arange(count, device=lens.device)
    runs = torch.searchsorted(offsets[1:], items, right=True).clamp(max=len(lens) - 1)
    return runs, items - offsets[runs]


def owners_of_rows(plan: Plan) -> torch.Tensor:
    """Gives the sequence of each row of `q`. A row that belongs to none gets an arbitrary one."""
    rows = torch.arange(len(plan.key_hi), device=plan.key_hi.device)
    ends = plan.query_starts + plan.query_lens
    return torch.searchsorted(ends, rows, right=True).clamp(max=len(ends) - 1)


def _as_slice(starts: torch.Tensor, lens: torch.Tensor) -> slice | None:
    """Gives one slice for runs that have no gaps between them. The tensors must be on the host."""
    ends = starts + lens
    return slice(int(starts[0]), int(ends[-1])) if torch.equal(starts[1:], ends[:-1]) else None


class Metadata(NamedTuple):
    cu_seqlens_q: torch.Tensor
    """int32 [sequences + 1]: where each sequence's packed queries start."""
    kv_lens: torch.Tensor
    """int32 [sequences], each at least 1."""
    cu_seqlens_k: torch.Tensor
    table: torch.Tensor
    """The int32 page table. Without a cache, or where none is wanted, each sequence's first row in `k`."""
    rows: torch.Tensor
    """For each packed query, its row in `q`."""
    packed_rows: torch.Tensor
    """For each row of `q`, its packed query. Only a plan on the device has it."""
    fully_masked: torch.Tensor
    """The rows of `q` that see no key: their numbers, or a boolean mask for a plan on the device."""


def _metadata(plan: Plan) -> Metadata:
    """For a plan on the device it fetches no value, and gives shapes that do not depend on any."""
    tokens, ends = len(plan.key_hi), plan.query_starts + plan.query_lens
    seeing = offsets_of(plan.key_hi > 0)
    # Fully masked rows come first in their sequence, so the others stay aligned with its last key.
    lens, kv_lens = seeing[ends] - seeing[plan.query_starts], plan.kv_lens
    starts, table = ends - lens, plan.key_starts
    if plan.on_device and plan.page_table is not None:
        table = _filled_table(plan, plan.page_table, starts.clamp(max=tokens - 1))
    owners, rows = owners_of_rows(plan), torch.arange(tokens, device=ends.device)
    if plan.on_device:
        kv_lens, count, fully_masked = (kv_lens * (lens > 0)).clamp(min=1), tokens, plan.key_hi == 0
        if plan.max_query_len == 1:  # Decode kernels take one query for each sequence, even padding.
            lens, count = torch.ones_like(lens), len(lens)
        packed_rows = (offsets_of(lens)[owners] + rows - starts[owners]).clamp(0, count - 1)
    else:
        fully_masked = rows[(rows >= plan.query_starts[owners]) & (rows < starts[owners])]
        starts, lens, kv_lens, table = (x[lens > 0] for x in (starts, lens, kv_lens, table))
        count, packed_rows = int(lens.sum()), rows[:0]
    runs, steps = expand_runs(lens, count)
    lengths = offsets_of(lens).int(), kv_lens.int(), offsets_of(kv_lens).int()
    return Metadata(*lengths, table, (starts[runs] + steps).clamp(0, tokens - 1), packed_rows, fully_masked)


def _columns(plan: Plan) -> torch.Tensor:
    """Numbers the columns of the table that the libraries get."""
    step = max(_TABLE_STEP // plan.page_size, 1)
    width = -(-max(plan.max_kv_len, 1) // (plan.page_size * step)) * step
    return torch.arange(width, device=plan.kv_lens.device)


def _filled_table(plan: Plan, table: torch.Tensor, first_rows: torch.Tensor) -> torch.Tensor:
    """Fills each entry that no query sees with the nearest seen one, since kernels load pages they mask."""
    size, columns = plan.page_size, _columns(plan)
    first, last = plan.key_lo[first_rows].long() // size, (plan.kv_lens - 1) // size
    return table.gather(1, columns.clamp(first[:, None], last[:, None]).clamp(0, table.shape[1] - 1))


class Sequences:
    """What an adapter prepares once for each batch. `meta` holds its tensors on the device.

    Without `wants_table`, a plan on the host gets no page table, whose size is sequences times the longest.
    """

    def __init__(self, plan: Plan, device: torch.device, wants_table: bool = True) -> None:
        self.on_device, self.page_size = plan.on_device, plan.page_size
        self.is_paged, meta = plan.pages is not None, _metadata(plan)
        if plan.pages is not None and not plan.on_device:
            sees_keys = plan.key_hi.numpy()[plan.query_starts.numpy() + plan.query_lens.numpy() - 1] > 0
            self._pages = plan.pages.of(sees_keys)
            if wants_table:
                each = torch.arange(len(meta.kv_lens), device="cpu")[:, None]
                meta = meta._replace(table=self.pages_at(each, _columns(plan)))
        self.host_meta = meta
        """It is where the plan is, so it is on the host unless `on_device`."""
        self.meta = Metadata(*(x.to(device, non_blocking=True) for x in meta))
        self.count, self.tokens = len(meta.kv_lens), len(meta.rows)
        self.max_query_len, self.max_kv_len = plan.max_query_len, max(plan.max_kv_len, 1)
        self.rows: slice | torch.Tensor = self.meta.rows
        """Picks the packed queries out of `q`. It is a slice where they already lie back to back."""
        self._key_rows: slice | None = None
        self._tables: dict[int, torch.Tensor] = {}  # The key is the number of pages in the cache.
        if self.count and not plan.on_device:
            lens = meta.cu_seqlens_q.diff()
            self.max_query_len = int(lens.max())
            self.rows = _as_slice(meta.rows[meta.cu_seqlens_q[:-1]], lens) or self.rows
            self._key_rows = None if self.is_paged else _as_slice(meta.table, meta.kv_lens)

    @property
    def is_decode(self) -> bool:
        """Whether each sequence has exactly one packed query."""
        return self.max_query_len == 1

    def refresh(self, plan: Plan) -> None:
        for kept, fresh in zip(self.meta, _metadata(plan)):
            kept.copy_(fresh)
        for pages, table in self._tables.items():
            torch.clamp(self.meta.table, 0, pages - 1, out=table)

    def pages_at(self, sequences: torch.Tensor, columns: torch.Tensor) -> torch.Tensor:
        """Gives some entries of the page table of a plan on the host, filled as by `_filled_table`."""
        starts, first, end = (x[sequences] for x in self._pages[1:])
        return self._pages.entries[columns.clamp(first, end - 1).add_(starts)]

    def page_table(self, pages: int) -> torch.Tensor:
        """Gives the table for a cache of so many pages. One that was never checked is clamped into it."""
        if not self.on_device:
            return self.meta.table
        if pages not in self._tables:
            self._tables[pages] = self.meta.table.clamp(0, pages - 1)
        return self._tables[pages]

    def packed_keys(self, k: torch.Tensor) -> torch.Tensor:
        """Packs these sequences' keys, for a call without a cache."""
        if self._key_rows is not None:
            return k[self._key_rows]
        count = len(k) + self.count if self.on_device else int(self.host_meta.cu_seqlens_k[-1])
        return self._gathered(k, self.meta.kv_lens, count)

    def keys_in_pages(self, k: torch.Tensor, size: int) -> torch.Tensor:
        """Copies these sequences' keys into pages, for a kernel that reads nothing else."""
        lens = -(-self.meta.kv_lens // size) * size
        return self._gathered(k, lens, (len(k) // size + self.count) * size).view(-1, size, *k.shape[1:])

    def table_of_packed_pages(self, size: int) -> torch.Tensor:
        """Gives the page table that goes with `keys_in_pages`."""
        counts = -(-self.meta.kv_lens // size)
        columns = torch.arange(-(-self.max_kv_len // _TABLE_STEP) * _TABLE_STEP // size, device=counts.device)
        return (offsets_of(counts)[:-1, None] + torch.minimum(columns, counts[:, None] - 1)).int()

    def _gathered(self, k: torch.Tensor, lens: torch.Tensor, count: int) -> torch.Tensor:
        runs, steps = expand_runs(lens, count)
        rows = self.meta.table[runs] + torch.minimum(steps, self.meta.kv_lens[runs] - 1)
        return k.index_select(0, rows.clamp(0, len(k) - 1))

    def unpack(self, packed: torch.Tensor, target: torch.Tensor) -> None:
        """Copies a packed result to its rows of `target`."""
        if self.on_device:
            torch.index_select(packed.to(target.dtype), 0, self.meta.packed_rows, out=target)
        else:
            target[self.rows] = packed.to(target.dtype)

    def fill_fully_masked(self, target: torch.Tensor, value: torch.Tensor | float) -> None:
        rows = self.meta.fully_masked
        if not self.on_device:
            if len(rows):
                target[rows] = value
        elif not self.is_decode:  # In decode only padding is fully masked, and the caller zeroes that.
            target.copy_(torch.where(rows.view(-1, *[1] * (target.dim() - 1)), value, target))
