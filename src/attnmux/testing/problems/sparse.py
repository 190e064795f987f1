"""Problems of the sparse family: attention over chosen rows, and the indexer that chooses them."""

from typing import Any

import numpy as np
import torch

from attnmux.attention import Attention
from attnmux.batch import Batch
from attnmux.cache import LatentCache
from attnmux.specs import IndexerSpec, SparseSpec
from attnmux.testing.attentions import reference_for
from attnmux.testing.comparing import Mismatch, check_finite
from attnmux.testing.problems.base import Pages
from attnmux.testing.problems.paged import PagedProblem, SoftmaxProblem

_UNWRITTEN = -2


class SparseProblem(SoftmaxProblem[SparseSpec]):
    """With a `ratio`, the indices name compressed entries, which have a second cache and batch of their own.

    `cache` makes that pair too, and keeps it in `compressed` by page size, where `call` finds it.
    """

    def make_inputs(self) -> None:
        spec = self.spec
        self.make_queries(spec.head_dim)
        self.make_rows((spec.head_dim,))
        self.make_modifier_tensors()
        self.entry_counts = [length // spec.ratio if spec.ratio else 0 for length in self.kv_lens]
        self.entries = self.normal(sum(self.entry_counts), spec.head_dim)
        self.compressed: dict[int, tuple[LatentCache, Batch]] = {}
        has_indices = self.scenario.indexed and (spec.ratio is not None or spec.window is None)
        self.indices = self._indices().to(self.device, torch.int32) if has_indices else None

    def _indices(self) -> torch.Tensor:
        ends, topk = (self.positions + 1) // (self.spec.ratio or 1), self.spec.topk
        # Like an indexer's, these are as many as possible, distinct and ascending.
        if self.scenario.ordinary:
            rows = (torch.randperm(n, generator=self.generator)[:topk].sort().values for n in ends.tolist())
            return torch.stack([torch.nn.functional.pad(x, (0, topk - len(x)), value=-1) for x in rows])
        has_ranges = self.scenario.key_ranges and self.spec.ratio is None
        lo, hi = (
            torch.from_numpy(x)[:, None] for x in (self.key_ranges() if has_ranges else (0 * ends, ends))
        )
        # These are unordered, and have repeats and -1 anywhere.
        shape = (self.tokens, topk)
        indices = lo + torch.randint(1 << 30, shape, generator=self.generator) % (hi - lo).clamp(min=1)
        return torch.where(torch.rand(shape, generator=self.generator) < 0.9 * (hi - lo) / topk, indices, -1)

    def first_visible(self) -> list[int]:
        return [past + 1 - (self.spec.window or length) for past, length in zip(self.past_lens, self.kv_lens)]

    def cache(self, reference: Any) -> Any:
        if self.spec.ratio is not None:
            size = reference.page_size
            pages = Pages(self.entry_counts, size)
            batch = Batch([0] * len(self.kv_lens), self.entry_counts, pages.table)
            if self.scenario.on_device:  # The problem keeps one such batch, so that its plan is refreshed.
                batch = self.compressed[size][1] if size in self.compressed else self.on_device(batch)
            self.compressed[size] = self.filled_cache(reference, pages, (self.entries,), slice(None)), batch
        return super().cache(reference)

    def call(self, attn: Any, batch: Batch, cache: Any, write: bool = True, **options: Any) -> Any:
        options |= self.modifier_arguments(attn.spec)
        options |= {"indices": self.indices, "compressed": self.compressed.get(attn.page_size)}
        return attn(self.q, *self.given_rows(cache, write), batch, cache, **options)


class IndexerProblem(PagedProblem[IndexerSpec]):
    """The chosen keys are judged by their scores, since rounding may swap keys that nearly tie."""

    def make_inputs(self) -> None:
        spec = self.spec
        self.ratio = spec.ratio
        self.q = self.normal(self.tokens, spec.heads, spec.head_dim)
        self.weights = self.normal(self.tokens, spec.heads, dtype=torch.float32)
        self.make_rows((spec.head_dim,))

    def call(self, attn: Any, batch: Batch, cache: Any, **options: Any) -> Any:
        return attn(self.q, *self.given_rows(cache, write=True), self.weights, batch, cache, **options)

    def out_shape(self) -> tuple[int, int]:
        return self.tokens, self.spec.topk

    def unwritten(self) -> torch.Tensor:
        return self.as_input(torch.full(self.out_shape(), _UNWRITTEN), torch.int32)

    def check(self, attn: Attention[Any], reference: Attention[Any], batch: Batch) -> torch.Tensor:
        cache, out = self.cache(reference), self.unwritten()
        self.call(attn, batch, cache, out=out)
        self.check_writes(cache, reference)
        locations = self.pages(reference.page_size).locations.to(self.device)
        self._check_choice(out, self.rows[0] if cache is None else cache._gather(locations))
        return out

    def compare(self, result: torch.Tensor, expected: torch.Tensor) -> None:
        if not torch.equal(result, expected):
            cache = reference_for(self.spec, self.device, "NHD", 1).new_cache(len(self.rows[0]) + 1)
            locations = torch.arange(len(self.rows[0]), device=self.device)
            cache.write(self.rows[0], locations)
            self._check_choice(result, cache._gather(locations))

    def _check_choice(self, chosen: torch.Tensor, stored_keys: torch.Tensor) -> None:
        """`stored_keys` are those of all sequences, as they come back from the cache."""
        chosen, keys = chosen.cpu().long(), stored_keys.cpu().double().split(self.counts)
        check_finite("the indices", torch.where(chosen == _UNWRITTEN, torch.nan, 0))
        rows, (lo, hi) = self.checked_rows, self.key_ranges()
        sequences = np.repeat(np.arange(len(keys)), self.query_lens)
        for row, q, weights in zip(rows, *(x[rows].cpu().double() for x in (self.q, self.weights))):
            scores = weights @ torch.relu(q @ keys[sequences[row]][lo[row] : hi[row]].T)
            self._check_row(row, chosen[row], scores, int(lo[row]))

    def _check_row(self, row: int, chosen: torch.Tensor, scores: torch.Tensor, first: int) -> None:
        """`scores` are those of the row's visible keys, which start at the key `first`."""
        count = min(self.spec.topk, len(scores))
        picked = chosen[:count] - first
        in_range = bool(((picked >= 0) & (picked < len(scores))).all())
        if not in_range or (picked.diff() <= 0).any() or (chosen[count:] != -1).any():
            raise Mismatch(f"row {row} of the indices must hold {count} visible keys, ascending, and then -1")
        if not count:
            return
        best_left_out = scores.index_fill(0, picked, -torch.inf).max()
        if scores[picked].min() < best_left_out - self.tolerance * scores.abs().max():
            raise Mismatch(f"row {row} of the indices names a key that is not among the best {count}")
