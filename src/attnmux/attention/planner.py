"""Sharing a step out among an attention's backends, and keeping the plans of on-device batches current."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch

from attnmux.attention.dispatch import Dispatch, SomeRows, Writer
from attnmux.backends.protocol import Backend
from attnmux.batch import Batch, DeviceBatch, debug_mode, fetched, is_from_device, with_rows
from attnmux.errors import InputError, SelectionError
from attnmux.options import MAX_LENGTH
from attnmux.plan import Queries
from attnmux.plan.builders import DeviceDraft, Draft, Recipe
from attnmux.plan.queries import Ranges
from attnmux.tensors import is_capturing

Parts = list[tuple[Backend[Any], Any]]  # Each backend that has work, with what it prepared.


class Planned(NamedTuple):
    parts: Parts
    writer: Writer
    locations: torch.Tensor | None  # Of the new tokens.
    last: int = -1  # The highest page or slot, where that is known.
    is_padding: torch.Tensor | None = None  # For each row of `q`.
    last_entry_page: int = -1
    allowed: Ranges | None = None  # What each row's indices may name, where that is known.


class _Buffers(NamedTuple):
    """A plan whose addresses a graph may hold."""

    draft: DeviceDraft
    prepared: Any


@dataclass
class _Kept:
    """What outlasts `plan`. Apart from `_Tracked`, whose batches refer to it, so that there is no cycle."""

    backend: Backend[Any]
    buffers: dict[tuple[int, int, Recipe], _Buffers] = field(default_factory=dict)
    recipes: dict[Recipe, None] = field(default_factory=dict)
    unfilled: bool = False  # Some buffers were made under capture, where nothing runs.


@dataclass
class _Tracked:
    """What one attention has made of one on-device batch."""

    kept: _Kept
    fetched: Batch | None = None  # As at the last `plan`.
    sized: dict[tuple[int, int], Batch] = field(default_factory=dict)  # By the rows of `q` and `k`.


class Planner:
    def __init__(self, dispatch: Dispatch, device: torch.device) -> None:
        self.dispatch, self._device, self.debug = dispatch, device, debug_mode()

    def planned(self, batch: Batch, recipe: Recipe) -> Planned:
        if is_from_device(batch):
            return self._from_sized(batch, recipe)
        backends = self.dispatch.chosen if batch._key_ranges is None else self.dispatch.for_key_ranges()
        return self._from_host(batch, recipe, backends["prefill"], backends["decode"])

    def may_fetch(self) -> bool:
        """Whether values that need not be checked are, all the same."""
        return self.debug and self._device.type != "meta" and not is_capturing(self._device)

    def _from_host(
        self, batch: Batch, recipe: Recipe, prefill: Backend[Any], decode: Backend[Any]
    ) -> Planned:
        queries = Queries(batch)
        draft, decoding = recipe.on_host(queries), queries.lens == 1
        shares = [(prefill, ~decoding), (decode, decoding)]
        if prefill is decode:
            shares = [(prefill, np.ones_like(decoding))]
        parts = [(backend, backend.prepare(draft.plan(chosen))) for backend, chosen in shares if chosen.any()]
        writer: Writer = self.dispatch.chosen["decode"]
        if not draft.per_token and draft.locations is not None:
            writer = SomeRows(writer, slice(len(draft.locations))) if is_from_device(batch) else writer
        elif queries.rows is not None:
            writer = SomeRows(writer, self._sent(queries.rows))
        is_padding, allowed = draft.is_padding, _allowed(queries, draft)
        if queries.rows is not None:
            of_tokens = np.zeros_like(queries.rows, bool) if is_padding is None else is_padding
            is_padding = queries.by_row(of_tokens, True)
        locations = None if draft.locations is None else self._sent(draft.locations)
        padding = None if is_padding is None else self._sent(is_padding)
        return Planned(parts, writer, locations, draft.last, padding, draft.last_entry_page, allowed)

    def _sent(self, array: Any) -> torch.Tensor:
        return torch.from_numpy(array).to(self._device)

    def _tracked(self, batch: DeviceBatch) -> tuple[_Tracked, bool]:
        """And whether its backend needs the batch on the host."""
        given = batch._metadata
        phase = "decode" if given.max_query_len == 1 else "prefill"
        if (tracked := batch._plans.get(self)) is None:
            if (device := given.kv_lens.device) != self._device:
                raise InputError(
                    f"the batch's tensors are on {device} and this attention is on {self._device}"
                )
            tracked = batch._plans[self] = _Tracked(_Kept(self.dispatch.for_device_batch(phase)))
        must_fetch = tracked.kept.backend not in self.dispatch.on_device
        if must_fetch and is_capturing(self._device):
            raise SelectionError(
                f"backend {self.dispatch.names[phase]} does not support on_device: it fetches "
                "the batch's lengths and pages, so a graph would replay those that it was captured with"
            )
        return tracked, must_fetch

    def sized(self, batch: DeviceBatch, tokens: int, keys: int) -> Batch:
        """What a call with so many rows in `q` and `k` works on."""
        tracked, must_fetch = self._tracked(batch)
        if tracked.kept.unfilled and not is_capturing(self._device):
            self._refill(batch, tracked.kept)
        if (sized := tracked.sized.get((tokens, keys))) is None:
            source: Batch = batch
            if must_fetch:
                source = tracked.fetched = tracked.fetched or fetched(batch._metadata)
            sized = tracked.sized[tokens, keys] = with_rows(source, tokens, keys)
            vars(sized)["_kept"] = tracked.kept
        return sized

    def _from_sized(self, sized: Batch, recipe: Recipe) -> Planned:
        kept: _Kept = vars(sized)["_kept"]
        if isinstance(sized, DeviceBatch):
            planned = self._from_device(sized, recipe, kept)
        else:
            planned = self._from_host(sized, recipe, kept.backend, kept.backend)
        kept.recipes[recipe] = None
        return planned

    def _from_device(self, sized: DeviceBatch, recipe: Recipe, kept: _Kept) -> Planned:
        known: dict[str, Any] = {}
        if self.may_fetch():
            queries = Queries(with_rows(fetched(sized._metadata), sized._tokens, sized._keys))
            checked = recipe.on_host(queries)
            known = {"last": checked.last, "last_entry_page": checked.last_entry_page}
            known["allowed"] = _allowed(queries, checked)
        key = (sized._tokens, sized._keys, recipe)
        if key not in kept.buffers:
            with torch.inference_mode():
                draft = recipe.on_device(sized)
            kept.buffers[key] = _Buffers(draft, kept.backend.prepare(draft.plan))
            kept.unfilled |= is_capturing(self._device)
        draft, prepared = kept.buffers[key]
        parts = [(kept.backend, prepared)] if sized._tokens else []
        return Planned(
            parts, self.dispatch.unchecked_writer(), draft.locations, is_padding=draft.is_padding, **known
        )

    def refresh(self, batch: DeviceBatch, usual: Recipe | None) -> None:
        """A batch that is fetched is checked for the calls made so far, or else for the `usual` one."""
        tracked, must_fetch = self._tracked(batch)
        kept = tracked.kept
        if must_fetch or self.debug:  # The next call checks again, and against its cache too.
            tracked.fetched = None
            tracked.sized.clear()
        if must_fetch or self.may_fetch():
            found = fetched(batch._metadata)
            tokens = max((key[0] for key in kept.buffers), default=found._tokens)
            queries = Queries(with_rows(found, tokens, MAX_LENGTH))
            for recipe in kept.recipes or ([] if usual is None else [usual]):
                recipe.on_host(queries)
            tracked.fetched = found
        self._refill(batch, kept)

    @torch.inference_mode()
    def _refill(self, batch: DeviceBatch, kept: _Kept) -> None:
        for (tokens, keys, recipe), (draft, prepared) in kept.buffers.items():
            current = recipe.on_device(with_rows(batch, tokens, keys))
            torch._foreach_copy_(draft.tensors(), current.tensors())
            kept.backend.refresh(prepared, draft.plan)
        kept.unfilled = kept.unfilled and is_capturing(self._device)


def _allowed(queries: Queries, draft: Draft) -> Ranges | None:
    return draft.allowed and (queries.by_row(draft.allowed[0]), queries.by_row(draft.allowed[1]))
