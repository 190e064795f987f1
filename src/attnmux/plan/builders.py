"""A plan builder for each kind of call. It is a hashable value, and so also the key of what it builds."""

from dataclasses import replace
from typing import NamedTuple, Protocol, cast

import numpy as np
import torch

from attnmux.batch import Batch, DeviceBatch, DeviceTensors, fetched_keys
from attnmux.errors import InputError
from attnmux.options import MAX_LENGTH
from attnmux.plan import device, host, states
from attnmux.plan.device import KeyRule, Recipe
from attnmux.plan.metadata import AnyMetadata, Metadata, Mode
from attnmux.plan.plans import Plan, SparsePlan
from attnmux.plan.queries import Queries, Ranges


class PlanBuilder(Protocol):
    def on_host(self, queries: Queries) -> AnyMetadata:
        """Check the batch and plan it. The metadata's tensors are on the CPU."""

    def recipe(self, given: DeviceTensors, rows: tuple[int, int]) -> Recipe:
        """Say how to plan on the device, for a call with so many rows in `q` and in `k`."""

    def on_device(self, recipe: Recipe) -> AnyMetadata:
        """Follow that recipe, without fetching a value."""


def _refuse_trees(has_trees: bool) -> None:
    if has_trees:
        raise InputError("the sparse family takes no trees, and the batch's parents describe one")


class RangeBuilder(NamedTuple):
    """Plans the calls in which each query sees one range of keys: dense, neo, vision, MLA and the indexer."""

    mode: Mode
    page_size: int
    causal: bool = True
    window: int | None = None
    chunk: int | None = None
    spans: bool = False
    ratio: int = 1
    takes_trees: bool = True

    def on_host(self, queries: Queries) -> Metadata[Plan]:
        batch, tree = queries.batch, None
        _refuse_trees(not self.takes_trees and batch._branches is not None)
        visible = queries.visible_keys(self.causal, self.window, self.chunk, self.spans, self.ratio)
        # Parents that only form chains say no more than a causal mask does.
        says_more = batch._branches is not None or not self.causal or batch._key_ranges is not None
        if batch._parents is not None and says_more and self.takes_trees:
            visible, tree = queries.in_trees(visible, self.window, self.chunk)
        return host.paged_metadata(queries, visible, self.page_size, self.mode, self.ratio, tree=tree)

    def recipe(self, given: DeviceTensors, rows: tuple[int, int]) -> Recipe:
        _refuse_trees(not self.takes_trees and given.parents is not None)
        table = device.own_table(given, self.mode)
        causal = self.causal or given.parents is not None  # A token sees only the path that leads to it.
        rule = KeyRule(table, self.page_size, self.ratio, causal, self.window, self.chunk)
        return Recipe(given, rows, self.mode, (rule,))

    def on_device(self, recipe: Recipe) -> Metadata[Plan]:
        return device.DeviceQueries(recipe).metadata(recipe.rules[0])


class SparseBuilder(NamedTuple):
    """Plans sparse attention: over the batch's tokens and, with a ratio, over the compressed `entries`."""

    mode: Mode
    page_size: int
    window: int | None
    ratio: int | None
    has_indices: bool
    entries: Batch | None = None
    entry_page_size: int = 1

    def on_host(self, queries: Queries) -> AnyMetadata:
        _refuse_trees(queries.batch._branches is not None)
        indexable = lo, hi = queries.visible_keys(window=self.window)
        visible = (lo * 0, hi * 0) if self._sees_only_entries else indexable
        metadata, of_entries = host.paged_metadata(queries, visible, self.page_size, self.mode), None
        if self.ratio is not None:
            entries = self.entries
            entries = fetched_keys(entries._device_tensors) if isinstance(entries, DeviceBatch) else entries
            indexable = queries.visible_keys(ratio=self.ratio, source=entries or Batch([]))
            of_entries = self._entries_on_host(queries, indexable, entries)
        metadata.last_entry_page = -1 if of_entries is None else of_entries.last
        metadata.index_ranges = torch.from_numpy(np.stack([queries.by_row(x) for x in indexable])[..., None])
        return self._joined(metadata, None if of_entries is None else of_entries.plan)

    def _entries_on_host(
        self, queries: Queries, visible: Ranges, entries: Batch | None
    ) -> Metadata[Plan] | None:
        needed = np.maximum.reduceat(visible[1], queries.starts)
        held = entries._kv_lens[queries.seq_ids] if entries else np.zeros_like(needed)
        if (held < needed).any():
            i = (held < needed).argmax()
            has = f"the compressed batch's kv_len is {held[i]}" if entries else "compressed is None"
            raise InputError(f"sequence {queries.seq_ids[i]} sees {needed[i]} compressed entries, but {has}")
        if entries is None:
            return None
        return host.paged_metadata(queries, visible, self.entry_page_size, Mode.READ, source=entries)

    def recipe(self, given: DeviceTensors, rows: tuple[int, int]) -> Recipe:
        _refuse_trees(given.parents is not None)
        table = device.own_table(given, self.mode)
        own = KeyRule(table, self.page_size, window=self.window, is_hidden=self._sees_only_entries)
        if self.ratio is None or not isinstance(self.entries, DeviceBatch):
            return Recipe(given, rows, self.mode, (own,), self.ratio)
        entries, size = self.entries._device_tensors, self.entry_page_size
        entries.check()
        most = min(entries.max_kv_len, device.table_capacity(entries, size), MAX_LENGTH)
        rules = own, KeyRule(entries.page_table, size, self.ratio)
        return Recipe(given, rows, self.mode, rules, self.ratio, entries.kv_lens, most)

    def on_device(self, recipe: Recipe) -> AnyMetadata:
        queries, (own, *entries) = device.DeviceQueries(recipe), recipe.rules
        return self._joined(queries.metadata(own), queries.plan(entries[0]) if entries else None)

    @property
    def _sees_only_entries(self) -> bool:
        return self.ratio is not None and self.window is None

    def _joined(self, of_tokens: Metadata[Plan], of_entries: Plan | None) -> AnyMetadata:
        """Indices choose among the entries if the spec has a ratio, and otherwise among the tokens."""
        chooses_tokens = self.has_indices and self.ratio is None
        plan = SparsePlan(None, of_tokens.plan) if chooses_tokens else SparsePlan(of_tokens.plan, of_entries)
        return replace(cast("AnyMetadata", of_tokens), plan=plan)


class StateBuilder(NamedTuple):
    """Plans the linear family, in which each sequence advances a state."""

    def on_host(self, queries: Queries) -> AnyMetadata:
        return states.on_host(queries)

    def recipe(self, given: DeviceTensors, rows: tuple[int, int]) -> Recipe:
        return Recipe(given, rows, Mode.WRITE)

    def on_device(self, recipe: Recipe) -> AnyMetadata:
        return states.on_device(recipe)
