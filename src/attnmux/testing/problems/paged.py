"""What the problems of the families with paged caches share."""

import abc
import contextlib
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from attnmux.batch import Batch
from attnmux.errors import InputError
from attnmux.testing.attentions import reference_for
from attnmux.testing.comparing import STORED_TOLERANCE, Mismatch, agrees, compare_lse, compare_stored
from attnmux.testing.problems.base import Pages, Problem, SpecT

_FEATURES_OFF = {"window": None, "chunk": None, "softcap": None, "alibi": False, "sinks": False}


class PagedProblem(Problem[SpecT]):
    rows: tuple[torch.Tensor, ...]  # What a cache stores, for all the keys of all the sequences.
    ratio = 1

    def set_rows(self, *shapes: tuple[int, ...]) -> None:
        self.counts = [n // self.ratio for n in self.kv_lens]
        self.rows = tuple(self.normal(sum(self.counts), *shape) for shape in shapes)
        pasts = [(n - m) // self.ratio for m, n in self.scenario.lens]
        self.is_new = torch.cat([torch.arange(count) >= past for count, past in zip(self.counts, pasts)])
        self.new_rows = tuple(self.as_input(x[self.is_new]) for x in self.rows)
        self.written_rows = self.new_rows
        if self.scenario.on_device and self.ratio == 1:  # Padding has rows too.
            real = torch.from_numpy(np.flatnonzero(self.positions >= 0)).to(self.device)
            self.written_rows = tuple(
                self.as_input(x.new_full((self.tokens, *x.shape[1:]), 3).index_copy(0, real, x))
                for x in self.new_rows
            )

    def given_rows(self, cache: Any, write: bool) -> tuple[torch.Tensor | None, ...]:
        return self.rows if cache is None else self.written_rows if write else (None,) * len(self.rows)

    def stored(self, cache: Any) -> list[torch.Tensor]:
        return list(cache._tensors())

    def first_seen(self) -> list[int]:
        """For each sequence, a key before which none of its queries looks."""
        return [0] * len(self.kv_lens)

    def batch(self, page_size: int) -> Batch:
        batch = Batch(self.query_lens, self.kv_lens, Pages(self.counts, page_size).table, spans=self.spans())
        return self.with_ranges(batch, self.range_ends())

    def spans(self) -> list[list[tuple[int, int]]] | None:
        return None

    def range_ends(self) -> Any:
        return np.maximum(self.positions + 1, 0) // self.ratio

    def cache(self, reference: Any) -> Any:
        if not self.scenario.cached:
            return None
        firsts = [0] * len(self.counts) if self.scenario.key_ranges else self.first_seen()
        is_seen = torch.cat([torch.arange(count) >= first for count, first in zip(self.counts, firsts)])
        return self.filled(
            reference, Pages(self.counts, reference.page_size), self.rows, is_seen & ~self.is_new
        )

    def filled(self, reference: Any, pages: Pages, rows: tuple[torch.Tensor, ...], kept: torch.Tensor) -> Any:
        cache = reference.new_cache(pages.count, **self.cache_options())
        stale = (x.new_full((len(pages.everywhere), *x.shape[1:]), self.scenario.stale) for x in rows)
        cache.write(*stale, pages.everywhere)
        cache.write(*(x[kept] for x in rows), pages.locations[kept])
        return cache

    def cache_options(self) -> dict[str, Any]:
        return {}

    def check_writes(self, cache: Any, reference: Any) -> None:
        """That the new tokens are stored, and nothing else has changed."""
        if not self.scenario.cached:
            return
        pages, wanted = Pages(self.counts, reference.page_size), PagedProblem.cache(self, reference)
        wanted.write(*self.new_rows, pages.locations[self.is_new])
        found, expected = (x._gather(pages.everywhere.to(self.device)) for x in (cache, wanted))
        for pair in zip(found, expected) if len(self.rows) > 1 else [(found, expected)]:
            compare_stored("the cache after the write", *pair, STORED_TOLERANCE[self.spec.kv_dtype])


class SoftmaxProblem(PagedProblem[SpecT]):
    @abc.abstractmethod
    def out_shape(self) -> tuple[int, int, int]: ...

    def queries(self, heads: int, dim: int, scale: float, spread: float = 2) -> torch.Tensor:
        """Whose scores have that spread. Nearly even weights would hide a wrong mask."""
        return self.normal(self.tokens, heads, dim, scale=min(max(spread / (scale * dim**0.5), 1e-3), 1e3))

    def check(self, attn: Any, reference: Any, batch: Batch) -> None:
        cache, out = self.cache(reference), self.unwritten(*self.out_shape())
        result = self.call(attn, batch, cache, out=out, return_lse=not self.is_odd)
        self.check_writes(cache, reference)
        # The reference reads what the backend stored, so that two ways of rounding are not compared.
        expected, lse = self.call(reference, batch, cache, write=False, return_lse=True)
        try:
            self.compare(out, expected)
        except Mismatch as mismatch:
            for mistake, mistaken, its_batch in (
                () if self.scenario.on_device else self.mistakes(reference, batch)
            ):
                with contextlib.suppress(InputError):
                    if agrees(out, self.call(mistaken, its_batch, cache, write=False), self.tolerance):
                        raise Mismatch(f"it {mistake}: {mismatch}") from None
            raise
        if not self.is_odd:
            compare_lse(result[1], lse, self.tolerance)

    def mistakes(self, reference: Any, batch: Batch) -> Iterator[tuple[str, Any, Batch]]:
        """Known ways of being wrong, each with an attention and a batch that would give its result."""
        for name, off in _FEATURES_OFF.items():
            if getattr(self.spec, name, None):
                yield f"ignores the spec's {name}", self.changed(reference, **{name: off}), batch

    def changed(self, reference: Any, **fields: Any) -> Any:
        spec = replace(self.spec, **fields)  # type: ignore[type-var]
        return reference_for(spec, self.device, reference.layout, reference.page_size)
