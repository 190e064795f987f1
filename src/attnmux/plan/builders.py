"""What each kind of call needs planned, from a batch on the host or from one on the device."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray

from attnmux.batch import Batch, DeviceBatch, Integers, fetched_keys
from attnmux.errors import InputError
from attnmux.plan.device import DeviceQueries, capacity, state_plan
from attnmux.plan.paged import Mode, Plan, SparsePlan, Step
from attnmux.plan.queries import Queries, Ranges
from attnmux.plan.state import StatePlan, StateStep


class Draft(NamedTuple):
    """A checked step, not yet shared out among backends."""

    plan: Callable[[NDArray[np.bool_]], Any]  # Of the chosen sequences.
    last: int  # The highest page or slot.
    locations: Integers | None = None  # Of the new keys.
    per_token: bool = True  # Whether there is a new key for each token.
    is_padding: NDArray[np.bool_] | None = None  # For each token.
    last_entry_page: int = -1
    allowed: Ranges | None = None  # What each token's indices may name.


class DeviceDraft(NamedTuple):
    plan: Plan | SparsePlan | StatePlan
    locations: torch.Tensor | None
    is_padding: torch.Tensor  # For each row of `q`.

    def tensors(self) -> list[torch.Tensor]:
        plans = (self.plan.ranged, self.plan.listed) if isinstance(self.plan, SparsePlan) else (self.plan,)
        fields = [x for plan in plans if plan is not None for x in vars(plan).values()]
        return [x for x in (*fields, self.locations, self.is_padding) if isinstance(x, torch.Tensor)]


class Recipe(Protocol):
    def on_host(self, queries: Queries) -> Draft: ...

    def on_device(self, batch: DeviceBatch) -> DeviceDraft: ...


def _step(queries: Queries, seen: Ranges, page_size: int, mode: Mode, ratio: int = 1) -> Step:
    """Of the batch's own keys."""
    batch = queries.batch
    step = Step(queries, seen, batch, page_size, mode, ratio)
    if batch._first_rows is not None and (mode is Mode.NO_CACHE or ratio > 1):
        needed = 0 if step.locations is None else len(step.locations)
        needed = int((batch._kv_lens // ratio).sum()) if mode is Mode.NO_CACHE else needed
        if needed > batch._keys:
            raise InputError(f"the batch needs {needed} rows of keys, but the call has {batch._keys}")
    return step


class Masked(NamedTuple):
    """Each query sees one range of keys."""

    mode: Mode
    page_size: int
    causal: bool = True
    window: int | None = None
    chunk: int | None = None
    spans: bool = False

    def on_host(self, queries: Queries) -> Draft:
        seen = queries.keys_seen(self.causal, self.window, self.chunk, self.spans)
        step = _step(queries, seen, self.page_size, self.mode)
        return Draft(step.plan, step.last_page, step.locations)

    def on_device(self, batch: DeviceBatch) -> DeviceDraft:
        queries = DeviceQueries(batch, self.mode, self.page_size)
        plan = queries.plan(queries.keys_seen(self.causal, self.window, self.chunk), self.page_size)
        return DeviceDraft(plan, queries.locations(plan), ~queries.is_real)


class Indexing(NamedTuple):
    """The keys are entries, one for every `ratio` tokens."""

    mode: Mode
    page_size: int
    ratio: int

    def on_host(self, queries: Queries) -> Draft:
        seen = queries.entries_seen(self.ratio, queries.batch)
        step = _step(queries, seen, self.page_size, self.mode, self.ratio)
        return Draft(step.plan, step.last_page, step.locations, per_token=self.ratio == 1)

    def on_device(self, batch: DeviceBatch) -> DeviceDraft:
        queries = DeviceQueries(batch, self.mode, self.page_size, self.ratio)
        plan = queries.plan(queries.entries_seen(self.ratio), self.page_size)
        return DeviceDraft(plan, queries.locations(plan), ~queries.is_real)


class Sparse(NamedTuple):
    mode: Mode
    page_size: int
    window: int | None
    ratio: int | None
    indexed: bool
    entries: Batch | None = None
    entry_page_size: int = 1

    def on_host(self, queries: Queries) -> Draft:
        allowed = seen = queries.keys_seen(window=self.window)
        if self.ratio is not None and self.window is None:
            seen = (np.zeros_like(seen[0]),) * 2
        raw = _step(queries, seen, self.page_size, self.mode)
        ranged: Step | None = raw
        listed: Step | None = None
        if self.ratio is not None:
            entries = self.entries
            entries = fetched_keys(entries._metadata) if isinstance(entries, DeviceBatch) else entries
            allowed = queries.entries_seen(self.ratio, entries or Batch([]))
            listed = self._entry_step(queries, allowed, entries)
        elif self.indexed:
            ranged, listed = None, raw

        def plan(chosen: NDArray[np.bool_]) -> SparsePlan:
            return SparsePlan(*(None if step is None else step.plan(chosen) for step in (ranged, listed)))

        last_entry_page = -1 if listed is None else listed.last_page
        return Draft(plan, raw.last_page, raw.locations, last_entry_page=last_entry_page, allowed=allowed)

    def _entry_step(self, queries: Queries, seen: Ranges, entries: Batch | None) -> Step | None:
        needed = np.maximum.reduceat(seen[1], queries.starts)
        held = entries._kv_lens[queries.numbers] if entries else np.zeros_like(needed)
        if (held < needed).any():
            i = (held < needed).argmax()
            has = f"the compressed batch's kv_len is {held[i]}" if entries else "compressed is None"
            raise InputError(f"sequence {queries.numbers[i]} sees {needed[i]} compressed entries, but {has}")
        return None if entries is None else Step(queries, seen, entries, self.entry_page_size, Mode.READ)

    def on_device(self, batch: DeviceBatch) -> DeviceDraft:
        ratio, source, has_entries = self.ratio, None, None
        if ratio is not None:
            needed = batch._metadata.kv_lens // ratio
            has_entries = needed == 0
            if isinstance(self.entries, DeviceBatch):
                source = self.entries._metadata
                most = min(source.max_kv_len, capacity(source, self.entry_page_size), 1 << 30)
                has_entries = needed <= source.kv_lens.clamp(max=most)
        queries = DeviceQueries(batch, self.mode, self.page_size, accepted=has_entries)
        lo, hi = queries.keys_seen(window=self.window)
        raw = queries.plan((lo, hi * 0 if ratio and self.window is None else hi), self.page_size)
        plan = SparsePlan(None, raw) if self.indexed and ratio is None else SparsePlan(raw, None)
        if ratio is not None and source is not None:
            listed = queries.paged_plan(queries.entries_seen(ratio), source, self.entry_page_size, ratio)
            plan = SparsePlan(raw, listed)
        return DeviceDraft(plan, queries.locations(raw), ~queries.is_real)


class Stateful(NamedTuple):
    """Each sequence advances a state."""

    def on_host(self, queries: Queries) -> Draft:
        step = StateStep(queries)
        return Draft(step.plan, step.last_slot, is_padding=step.is_padding if step.is_padding.any() else None)

    def on_device(self, batch: DeviceBatch) -> DeviceDraft:
        plan, queries = state_plan(batch)
        return DeviceDraft(plan, None, ~queries.is_real)
