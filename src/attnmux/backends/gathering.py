"""Turning part of a plan on the host into a plan without a cache, over a copy of the keys that it sees."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch

from attnmux.batch import Integers
from attnmux.options import MAX_LENGTH
from attnmux.plan import Plan
from attnmux.ragged import ranges
from attnmux.upload import to_device


class Spans(NamedTuple):
    """Some sequences of a plan, in its order, each with the keys from `first` up to `end`."""

    sequences: Integers
    first: Integers
    end: Integers

    @property
    def lens(self) -> Integers:
        return self.end - self.first

    def at(self, index: slice | Integers) -> "Spans":
        return Spans(*(x[index] for x in self))


class Gathered(NamedTuple):
    """The keys to copy for some spans, and the plan of a call on that copy.

    Attributes:
        rows: The rows of the original call that the new call has. Other sequences may lie among them.
        plan: The new call's plan, which has no page table.
        locations: int64, on the device: what the original call's `gather` needs to make the copy.
    """

    rows: slice
    plan: Plan
    locations: torch.Tensor


def visible_spans(plan: Plan) -> Spans:
    """Every sequence, with its keys from the first that any query sees to the last."""
    lens = plan.query_lens.numpy()
    rows, starts = ranges(plan.query_starts.numpy(), lens), lens.cumsum() - lens
    lo, hi = plan.key_lo.numpy()[rows].astype(np.int64), plan.key_hi.numpy()[rows].astype(np.int64)
    first, end = np.minimum.reduceat(np.where(hi, lo, MAX_LENGTH), starts), np.maximum.reduceat(hi, starts)
    return Spans(np.arange(len(lens)), np.minimum(first, end), end)


def packs(sizes: Integers, limit: int) -> Iterator[slice]:
    """Cut a list into runs whose sizes add up to at most `limit`. A larger item gets a run to itself."""
    ends, start = sizes.cumsum(), 0
    while start < len(sizes):
        stop = max(int(ends.searchsorted(ends[start] - sizes[start] + limit, "right")), start + 1)
        yield slice(start, stop)
        start = stop


def gathered(plan: Plan, spans: Spans, device: torch.device) -> Gathered:
    """Plan a call on the spans' keys, back to back. Each query sees what its range shares with its span."""
    starts, lens = plan.query_starts.numpy()[spans.sequences], plan.query_lens.numpy()[spans.sequences]
    rows, own, kv_lens = slice(int(starts[0]), int(starts[-1] + lens[-1])), ranges(starts, lens), spans.lens
    first, count = spans.first.repeat(lens), kv_lens.repeat(lens)
    lo, hi = (
        np.maximum(plan.key_lo.numpy()[own] - first, 0),
        np.minimum(plan.key_hi.numpy()[own] - first, count),
    )
    visible = np.zeros((2, rows.stop - rows.start), np.int32)
    visible[:, own - rows.start] = np.array([lo, hi]) * (lo < hi)

    fields = starts - rows.start, lens, kv_lens, kv_lens.cumsum() - kv_lens, visible[0], visible[1]
    query_starts, query_lens, key_lens, key_starts, key_lo, key_hi = map(torch.from_numpy, fields)
    packed = Plan(query_starts, query_lens, key_lens, key_starts, key_lo, key_hi, None, 1)
    owners, keys = map(torch.from_numpy, (spans.sequences.repeat(kv_lens), ranges(spans.first, kv_lens)))
    return Gathered(rows, packed, to_device(plan.locations(owners, keys), device))
