"""Problems of the sparse family: attention over chosen rows, and the indexer that chooses them."""

from typing import Any

import numpy as np
import torch

from attnmux.batch import Batch
from attnmux.specs import IndexerSpec, SparseSpec
from attnmux.testing.attentions import reference_for
from attnmux.testing.comparing import Mismatch
from attnmux.testing.problems.base import Pages
from attnmux.testing.problems.paged import PagedProblem, SoftmaxProblem


class SparseProblem(SoftmaxProblem[SparseSpec]):
    def make_inputs(self) -> None:
        spec = self.spec
        self.q = self.queries(spec.heads, spec.head_dim, spec.scale)
        self.set_rows((spec.head_dim,))
        self.sinks = 4 + self.normal(spec.heads, dtype=torch.float32)
        self.entry_counts = [n // spec.ratio if spec.ratio else 0 for n in self.kv_lens]
        self.entries = self.normal(sum(self.entry_counts), spec.head_dim)
        self.compressed: dict[int, tuple[Any, Batch]] = {}  # By page size.
        has_list = self.scenario.indexed and (spec.ratio is not None or spec.window is None)
        self.indices = self._indices().to(self.device, torch.int32) if has_list else None

    def _indices(self) -> torch.Tensor:
        ends, topk = (self.positions + 1) // (self.spec.ratio or 1), self.spec.topk
        if self.scenario.ordinary:  # As an indexer's: as many as there are, each once, ascending.
            rows = (torch.randperm(n, generator=self.generator)[:topk].sort().values for n in ends.tolist())
            return torch.stack([torch.nn.functional.pad(x, (0, topk - len(x)), value=-1) for x in rows])
        has_ranges = self.scenario.key_ranges and self.spec.ratio is None
        lo, hi = (
            torch.from_numpy(x)[:, None] for x in (self.ranges(ends) if has_ranges else (0 * ends, ends))
        )
        # Unordered, with repeats, and with -1 anywhere.
        shape = (self.tokens, topk)
        indices = lo + torch.randint(1 << 30, shape, generator=self.generator) % (hi - lo).clamp(min=1)
        return torch.where(torch.rand(shape, generator=self.generator) < 0.9 * (hi - lo) / topk, indices, -1)

    def out_shape(self) -> tuple[int, int, int]:
        return self.tokens, self.spec.heads, self.spec.value_dim

    def first_seen(self) -> list[int]:
        return [n - m + 1 - (self.spec.window or n) for m, n in self.scenario.lens]

    def cache(self, reference: Any) -> Any:
        if self.spec.ratio is not None:
            pages, kept = (
                Pages(self.entry_counts, reference.page_size),
                torch.ones(len(self.entries), dtype=torch.bool),
            )
            batch = Batch([0] * len(self.kv_lens), self.entry_counts, pages.table)
            if self.scenario.on_device:  # One for the problem's life, so that its plan is refreshed.
                earlier = self.compressed.get(reference.page_size)
                batch = earlier[1] if earlier else self.on_device(batch)
            self.compressed[reference.page_size] = self.filled(reference, pages, (self.entries,), kept), batch
        return super().cache(reference)

    def call(self, attn: Any, batch: Batch, cache: Any, write: bool = True, **options: Any) -> Any:
        options |= {"sinks": self.sinks} if attn.spec.sinks else {}
        options |= {"indices": self.indices, "compressed": self.compressed.get(attn.page_size)}
        return attn(self.q, *self.given_rows(cache, write), batch, cache, **options)


class IndexerProblem(PagedProblem[IndexerSpec]):
    def make_inputs(self) -> None:
        spec = self.spec
        self.ratio = spec.ratio
        self.q = self.normal(self.tokens, spec.heads, spec.head_dim)
        self.weights = self.normal(self.tokens, spec.heads, dtype=torch.float32)
        self.set_rows((spec.head_dim,))

    def call(self, attn: Any, batch: Batch, cache: Any, **options: Any) -> Any:
        return attn(self.q, *self.given_rows(cache, True), self.weights, batch, cache, **options)

    def check(self, attn: Any, reference: Any, batch: Batch) -> None:
        cache, out = (
            self.cache(reference),
            self.as_input(torch.full((self.tokens, self.spec.topk), -2), torch.int32),
        )
        self.call(attn, batch, cache, out=out)
        self.check_writes(cache, reference)
        locations = Pages(self.counts, reference.page_size).locations.to(self.device)
        self._check_choice(out, self.rows[0] if cache is None else cache._gather(locations))

    def compare(self, result: torch.Tensor, expected: torch.Tensor) -> None:
        if not torch.equal(result, expected):
            stored = reference_for(self.spec, self.device, "NHD", 1).new_cache(len(self.rows[0]) + 1)
            locations = torch.arange(len(self.rows[0]), device=self.device)
            stored.write(self.rows[0], locations)
            self._check_choice(result, stored._gather(locations))

    def _check_choice(self, chosen: torch.Tensor, stored: torch.Tensor) -> None:
        """By scores, since rounding may swap keys that nearly tie."""
        chosen, keys = chosen.cpu().long(), stored.cpu().double().split(self.counts)
        ends = self.range_ends()
        lo, hi = self.ranges(ends) if self.scenario.key_ranges else (np.zeros_like(ends), ends)
        q, weights = self.q.cpu().double(), self.weights.cpu().double()
        for row, owner in enumerate(np.repeat(np.arange(len(keys)), self.query_lens)):
            scores = weights[row] @ torch.relu(q[row] @ keys[owner][lo[row] : hi[row]].T)
            self._check_row(row, chosen[row], scores, int(lo[row]))

    def _check_row(self, row: int, chosen: torch.Tensor, scores: torch.Tensor, first: int) -> None:
        count = min(self.spec.topk, len(scores))
        places = chosen[:count] - first
        in_range = bool(((places >= 0) & (places < len(scores))).all())
        if not in_range or (places.diff() <= 0).any() or (chosen[count:] != -1).any():
            raise Mismatch(f"row {row} of the indices must hold {count} visible keys, ascending, and then -1")
        if (
            count
            and scores[places].min() < scores.topk(count).values[-1] - self.tolerance * scores.abs().max()
        ):
            raise Mismatch(f"row {row} of the indices names a key that is not among the best {count}")
