"""What the problems of the families with paged caches share."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np
import torch

from attnmux.attention import Attention
from attnmux.batch import Batch, with_key_ranges
from attnmux.cache import LatentCache, PagedCache
from attnmux.errors import InputError
from attnmux.specs import MLASpec, SparseSpec
from attnmux.specs.softmax import GroupedSpec
from attnmux.testing.attentions import reference_for
from attnmux.testing.comparing import (
    STORED_TOLERANCE,
    Mismatch,
    agrees,
    check_finite,
    compare,
    compare_lse,
    compare_stored,
)
from attnmux.testing.margins import check_margins
from attnmux.testing.modifiers import MODIFIERS, Layer, modifiers_of
from attnmux.testing.problems.base import Ints, Pages, Problem, SpecT

SoftmaxSpecT = TypeVar("SoftmaxSpecT", bound=GroupedSpec | MLASpec | SparseSpec)
Rows = tuple[torch.Tensor, ...]
"""What a cache stores for each key: (k, v) in the dense families, and one tensor in the others."""
Fault = tuple[str, Attention[Any], Batch]
"""A way of being wrong: words for it, and an attention and a batch on which the reference shares it."""


class PagedProblem(Problem[SpecT]):
    """A problem whose keys lie in pages. A subclass's `make_inputs` calls `make_rows`.

    Attributes:
        ratio: How many tokens make one key. Only an indexer has more than one.
        counts: The number of keys of each sequence.
        rows: Those of all the keys of all the sequences.
        is_new: For each key, whether this step adds it.
        new_rows: The rows of those keys.
        written_rows: What a call with a cache is given: `new_rows`, and any padding between them.
    """

    ratio = 1

    def make_rows(self, *shapes: tuple[int, ...]) -> None:
        self.counts = [length // self.ratio for length in self.kv_lens]
        self.rows: Rows = tuple(self.normal(sum(self.counts), *shape) for shape in shapes)
        for start, shared in zip(np.cumsum(self.counts).tolist(), self.scenario.prefixes[1:]):
            for x in self.rows:
                x[start : start + shared] = x[:shared]
        self.is_new = self._keys_from([past // self.ratio for past in self.past_lens])
        self.written_rows = self.new_rows = tuple(self.as_input(x[self.is_new]) for x in self.rows)
        if self.scenario.on_device and self.ratio == 1:
            real = torch.from_numpy(np.flatnonzero(self.positions >= 0)).to(self.device)
            self.written_rows = tuple(
                self.as_input(x.new_full((self.tokens, *x.shape[1:]), 3).index_copy(0, real, x))
                for x in self.new_rows
            )

    def _keys_from(self, firsts: list[int]) -> torch.Tensor:
        """A mask over all keys, which is true in each sequence from its entry of `firsts` on."""
        return torch.cat([torch.arange(count) >= first for count, first in zip(self.counts, firsts)])

    def given_rows(self, cache: object, write: bool) -> tuple[torch.Tensor | None, ...]:
        """The keys and values that a call takes: all without a cache, else the new ones, or None to read."""
        return self.rows if cache is None else self.written_rows if write else (None,) * len(self.rows)

    def pages(self, page_size: int) -> Pages:
        return Pages(self.counts, page_size, self.scenario.prefixes)

    def batch(self, page_size: int) -> Batch:
        table = self.pages(page_size).table
        batch = Batch(self.query_lens, self.kv_lens, table, spans=self.spans(), parents=self.parents)
        return with_key_ranges(batch, *self.key_ranges()) if self.scenario.key_ranges else batch

    def spans(self) -> list[list[tuple[int, int]]] | None:
        return None

    def range_ends(self) -> Ints:
        """For each query, the end of the keys that a key range may give it."""
        return np.floor_divide(np.maximum(self.positions + 1, 0), self.ratio)

    def key_ranges(self) -> tuple[Ints, Ints]:
        """Each query's keys as [lo, hi): all before its end, or in a scenario of key ranges a random part."""
        ends = self.range_ends()
        if not self.scenario.key_ranges:
            return np.zeros_like(ends), ends
        lo, hi = np.sort(np.random.default_rng(0).integers(0, ends + 1, (2, len(ends))), axis=0)
        if self.scenario.prefixes:  # Only pages that lie within a sequence's ranges can be shared.
            lo, hi = lo // 3, ends - (ends - hi) // 3
        return lo * (lo < hi), hi * (lo < hi)

    def first_visible(self) -> list[int]:
        """For each sequence, a key before which none of its queries looks. Earlier keys are left stale."""
        return [0] * len(self.counts)

    def cache(self, reference: Any) -> Any:
        if not self.scenario.cached:
            return None
        seen = self._keys_in_ranges() if self.scenario.key_ranges else self._keys_from(self.first_visible())
        pages, kept = self.pages(reference.page_size), (seen & ~self.is_new).nonzero()[:, 0]
        _, once = np.unique(pages.locations[kept], return_index=True)  # Shared keys are written only once.
        return self.filled_cache(reference, pages, self.rows, kept[once])

    def _keys_in_ranges(self) -> torch.Tensor:
        """A mask over all keys, which is true for those in any query's range."""
        seen = torch.zeros(sum(self.counts), dtype=torch.bool)
        starts = np.repeat(np.cumsum([0, *self.counts[:-1]]), self.query_lens)
        for start, lo, hi in zip(starts, *self.key_ranges()):
            seen[start + lo : start + hi] = True
        return seen

    def filled_cache(self, reference: Any, pages: Pages, rows: Rows, kept: torch.Tensor | slice) -> Any:
        """A new cache that holds `rows[kept]`, and the scenario's stale value everywhere else."""
        cache = self.guarded(reference.new_cache(pages.count, **self.cache_options()))
        stale = (x.new_full((len(pages.everywhere), *x.shape[1:]), self.scenario.stale) for x in rows)
        cache.write(*stale, pages.everywhere)
        cache.write(*(x[kept] for x in rows), pages.locations[kept])
        return cache

    def cache_options(self) -> dict[str, Any]:
        """The keyword arguments of `new_cache`."""
        return {}

    def stored(self, cache: PagedCache | LatentCache) -> list[torch.Tensor]:
        return list(cache._tensors())

    def check_writes(self, cache: Any, reference: Attention[Any]) -> None:
        """Raises Mismatch unless the new tokens are stored, and nothing else in the cache has changed."""
        if not self.scenario.cached:
            return
        check_margins(cache)
        pages, wanted = self.pages(reference.page_size), PagedProblem.cache(self, reference)
        wanted.write(*self.new_rows, pages.locations[self.is_new])
        if all(map(torch.equal, self.stored(cache), self.stored(wanted))):
            return
        found, expected = (x._gather(pages.everywhere.to(self.device)) for x in (cache, wanted))
        for pair in zip(found, expected) if len(self.rows) > 1 else [(found, expected)]:
            compare_stored("the cache after the write", *pair, STORED_TOLERANCE[self.spec.kv_dtype])


class SoftmaxProblem(PagedProblem[SoftmaxSpecT]):
    """A problem whose results are an output and an LSE. A subclass's `make_inputs` calls `make_queries`.

    Among thousands of keys a few take nearly all the weight, and a block that is lost elsewhere would drown
    in the tolerance. So in a long scenario every other head has queries near zero, and weighs all keys
    alike. Losing b of n keys then changes its output by sqrt(b / n), which is 6% for 32 of 8,200. These heads
    are compared apart from the others, whose outputs are far larger.
    """

    def make_queries(self, dim: int, spread: float = 2) -> None:
        """Sets `q` so that scores have this standard deviation. Even weights would hide a wrong mask."""
        scale = min(max(spread / (self.spec.scale * dim**0.5), 1e-3), 1e3)
        self.q = self.normal(self.tokens, self.spec.heads, dim, scale=scale)
        if self.scenario.long:
            self.q[:, int(self.is_strided) :: 2] /= 32

    def make_modifier_tensors(self) -> None:
        layer = Layer(self.spec.heads, self.scenario, self.is_strided, self.generator)
        self._modifier_tensors = {
            name: {key: self._as_modifier(x) for key, x in MODIFIERS[name].tensors(layer).items()}
            for name in modifiers_of(self.spec)
        }

    def _as_modifier(self, values: torch.Tensor) -> torch.Tensor:
        """A float bias has the spec's dtype in a usual layer. The other tensors keep theirs."""
        is_usual_bias = values.dim() > 1 and values.is_floating_point() and not self.is_strided
        return self.as_input(values, None if is_usual_bias else values.dtype)

    def modifier_arguments(self, spec: SoftmaxSpecT) -> dict[str, torch.Tensor]:
        """The keyword arguments for the modifiers of `spec`, which may have fewer than this problem's."""
        return {key: x for name in modifiers_of(spec) for key, x in self._modifier_tensors[name].items()}

    def out_shape(self) -> tuple[int, int, int]:
        return self.tokens, self.spec.heads, self.spec.value_dim

    def check(self, attn: Attention[Any], reference: Attention[Any], batch: Batch) -> torch.Tensor:
        cache, out, rows = self.cache(reference), self.unwritten(), self.checked_rows
        result = self.call(attn, batch, cache, out=out, return_lse=self.is_strided)
        self.check_writes(cache, reference)
        check_finite("the output", out)
        reference = self.sampled(reference) if self.scenario.long else reference
        # The reference reads what the backend stored, so that two ways of rounding are not compared.
        expected, lse = self.call(reference, batch, cache, write=False, return_lse=True)
        try:
            self._compare_rows(out[rows], expected[rows], rows)
        except Mismatch as mismatch:
            faults = () if self.scenario.on_device else self.known_faults(reference, batch)
            rows = self.rows_of_wrong_phases(out, expected)
            for words, faulty, faulty_batch in faults:
                with contextlib.suppress(InputError):
                    if self.agrees(out, self.call(faulty, faulty_batch, cache, write=False), rows):
                        raise Mismatch(f"it {words}: {mismatch}") from None
            raise
        if self.is_strided:
            compare_lse(result[1][rows], lse[rows], self.tolerance, rows)
        return out

    def agrees(self, out: torch.Tensor, other: torch.Tensor, rows: list[int]) -> bool:
        return all(agrees(out[rows, x], other[rows, x], self.tolerance) for x in self._head_sets())

    def compare(self, result: torch.Tensor, expected: torch.Tensor) -> None:
        self._compare_rows(result, expected, None)

    def _compare_rows(self, result: torch.Tensor, expected: torch.Tensor, rows: list[int] | None) -> None:
        for heads in self._head_sets():
            compare("the output", result[:, heads], expected[:, heads], self.tolerance, rows)

    def _head_sets(self) -> list[slice]:
        return [slice(0, None, 2), slice(1, None, 2)] if self.scenario.long else [slice(None)]

    def known_faults(self, reference: Attention[Any], batch: Batch) -> Iterator[Fault]:
        """Common faults of backends. If a wrong output matches one of them, the failure names it."""
        for name in modifiers_of(self.spec):
            yield f"ignores the spec's {name}", self.sampled(reference, **{name: MODIFIERS[name].off}), batch

    def sampled(self, reference: Attention[Any], **fields: object) -> Any:
        """A reference that computes only the checked rows, for this problem's spec with these fields."""
        sample = torch.zeros(self.tokens, dtype=torch.bool)
        sample[self.checked_rows] = True
        spec = replace(reference.spec, **fields)
        return reference_for(spec, self.device, reference.layout, reference.page_size, sample)
