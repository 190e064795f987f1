"""FlashInfer's wrappers in their mode for CUDA graphs, which serve a `Batch.on_device`.

In that mode a wrapper's kernel reads the batch from buffers that keep their addresses. It also reads a
schedule, which the wrapper's `plan` makes on the host from the lengths. A dense decode step can have one
schedule for all lengths, which is `FixedSchedule`. Every other step needs a `Rescheduled` one.
"""

import abc
from collections.abc import Callable
from typing import Any, Protocol

import flashinfer
import torch
from torch.nn.functional import pad

from attnmux.backends.vendors.base import WithLSE
from attnmux.backends.vendors.page_lists import PageLists, Pages, lengths_within, listed_pages
from attnmux.backends.vendors.sequences import Sequences, offsets_of
from attnmux.errors import SelectionError
from attnmux.tensors import is_capturing

Run = Callable[[Any, torch.Tensor], WithLSE]
"""Runs a wrapper on some queries, and gives the LSE in base 2."""


class Planner(Protocol):
    """What an adapter does with its kind of wrapper."""

    def graph_wrapper(self, is_decode: bool, buffers: PageLists) -> Any: ...

    def plan(self, wrapper: Any, is_decode: bool, lists: PageLists, pages: Pages) -> None: ...


class Schedule(abc.ABC):
    """A wrapper for `slots` sequences, with its buffers."""

    def __init__(self, planner: Planner, sequences: Sequences, pages: Pages, slots: int) -> None:
        if is_capturing(sequences.meta.kv_lens.device):
            raise SelectionError(
                "backend flashinfer plans on the host at a batch's first call, which a graph cannot hold: "
                "call once with this batch and a cache of this size before capturing"
            )
        self._planner, self._pages = planner, pages
        table = self._table(sequences)
        lengths = slots + 1, slots + 1, table.numel(), slots, slots
        self._buffers = PageLists(*map(table.new_zeros, lengths))
        self._wrapper = planner.graph_wrapper(sequences.is_decode, self._buffers)

    @abc.abstractmethod
    def refresh(self, sequences: Sequences) -> None: ...

    def run(self, run: Run, q: torch.Tensor) -> WithLSE:
        return run(self._wrapper, q)

    def _table(self, sequences: Sequences) -> torch.Tensor:
        if sequences.is_paged:
            return sequences.page_table(self._pages.total)
        return sequences.table_of_packed_pages(self._pages.size)

    def _list_pages(self, sequences: Sequences, counts: torch.Tensor) -> None:
        table = self._table(sequences)
        self._buffers.kv_indices.copy_(listed_pages(table, counts, table.numel()))


class FixedSchedule(Schedule):
    """Dense decode, planned once, so that following the batch never waits for the device.

    The library is told not to split keys, so its schedule is one program for each sequence and KV head, and
    the kernel takes the lengths from the buffers. To fill the GPU all the same, each sequence is given to it
    as `splits` shorter ones, whose results are merged.
    """

    def __init__(self, planner: Planner, sequences: Sequences, pages: Pages, splits: int) -> None:
        slots = sequences.count * splits
        super().__init__(planner, sequences, pages, slots)
        self._splits, indices = splits, self._buffers.kv_indices
        ones = torch.ones(slots, dtype=torch.int32, device="cpu")
        longest = PageLists.of(ones, ones * (len(indices) // slots * pages.size), indices, pages)
        planner.plan(self._wrapper, True, longest, pages)

    def refresh(self, sequences: Sequences) -> None:
        kv_lens, size, splits = sequences.meta.kv_lens, self._pages.size, self._splits
        counts = self._pages.needed_for(kv_lens)
        self._list_pages(sequences, counts)
        # Rounding down leaves the last page, which alone may be partly filled, in the last split.
        ends = counts[:, None] * torch.arange(1, splits + 1, device=counts.device) // splits
        self._buffers.kv_indptr[1:] = (offsets_of(counts)[:-1, None] + ends).flatten()
        in_last = pad((kv_lens[:, None] - 1) % size + 1, (splits - 1, 0), value=size)
        self._buffers.last_page_len.copy_(in_last.flatten())

    def run(self, run: Run, q: torch.Tensor) -> WithLSE:
        if self._splits == 1:
            return super().run(run, q)
        results = super().run(run, q[:, None].expand(-1, self._splits, -1, -1).contiguous().flatten(0, 1))
        v, s = (torch.unflatten(x, 0, (len(q), self._splits)) for x in results)
        out, lse = flashinfer.merge_states(v=v, s=s)
        return out, lse


class Rescheduled(Schedule):
    """Some packed rows of a batch, planned again from their lengths, which takes a wait for the device.

    The library derives its launch from the numbers of rows and sequences, and a graph replays the launch that
    it captured. So both numbers stay the same: a last sequence without keys takes the unused rows.
    """

    def __init__(self, planner: Planner, sequences: Sequences, pages: Pages, rows: slice) -> None:
        # With more sequences than rows, MLA may take a tile that is too small for one query's heads.
        super().__init__(planner, sequences, pages, min(sequences.count + 1, rows.stop - rows.start))
        self._rows = rows

    def refresh(self, sequences: Sequences) -> None:
        if is_capturing(sequences.meta.kv_lens.device):
            raise SelectionError(
                "backend flashinfer fetches this batch's lengths in attn.plan, so call that outside the graph"
            )
        lengths = lengths_within(sequences.meta, self._rows)
        self._list_pages(sequences, self._pages.needed_for(lengths[1]))
        lengths = lengths.cpu()
        lengths = lengths[:, lengths[0] > 0]
        query_lens, kv_lens = pad(lengths, (0, len(self._buffers.kv_lens) - lengths.shape[1]))
        query_lens[-1] += self._rows.stop - self._rows.start - query_lens.sum()
        lists = PageLists.of(query_lens, kv_lens, self._buffers.kv_indices, self._pages)
        self._planner.plan(self._wrapper, sequences.is_decode, lists, self._pages)
