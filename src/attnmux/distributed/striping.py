"""Context parallel's plan. Of n ranks, rank r holds each sequence's tokens r, r + n, r + 2n and so on.

A range of a sequence's keys is then a range of a rank's keys, and ranks differ by at most one token.
"""

from dataclasses import dataclass

import numpy as np
import torch

from attnmux.batch import Batch, Integers, with_key_ranges
from attnmux.plan import Mode, Queries
from attnmux.plan.host import paged_metadata
from attnmux.plan.queries import Ranges


@dataclass(frozen=True)
class Stripe:
    """What one rank does for a batch."""

    batch: Batch  # Over this rank's keys.
    order: torch.Tensor | None  # The query tokens as that batch lists them, unless they keep their order.
    lag: torch.Tensor  # float32 [tokens, 1]: how far each query is past the last token that this rank holds.
    new_tokens: torch.Tensor  # Those that this rank stores,
    locations: torch.Tensor  # and where.
    last_page: int


@dataclass(frozen=True)
class Striping:
    rank: int
    ranks: int
    page_size: int  # Over all ranks.
    regrouped: bool
    """Every nth query forms a sequence of its own, whose positions among a rank's keys are consecutive.
    That makes a causal mask causal again, and ALiBi's distances right but for a constant in each row."""
    ranged: bool

    def _held_before(self, positions: Integers) -> Integers:
        return np.maximum(positions - self.rank + self.ranks - 1, 0) // self.ranks

    def plan(self, queries: Queries, seen: Ranges, mode: Mode, device: torch.device) -> Stripe:
        step = paged_metadata(queries, seen, self.page_size, mode)  # The same checks on every rank.
        written = np.empty(0, np.int64) if step.locations is None else step.locations.numpy()
        new_tokens = np.flatnonzero(written % self.ranks == self.rank)

        order = None
        owners, lens, ends = np.arange(len(queries.lens)), queries.lens, queries.kv_lens
        if self.regrouped and (lens > 1).any():
            steps = np.arange(len(queries.seq_of_token)) - queries.starts[queries.seq_of_token]
            groups = queries.seq_of_token * self.ranks + steps % self.ranks
            order = np.argsort(groups, kind="stable")
            groups, lens = np.unique(groups, return_counts=True)
            owners, ends = groups // self.ranks, queries.positions[order][lens.cumsum() - 1] + 1
        rows = slice(None) if order is None else order
        assert queries.batch._page_table is not None
        batch = Batch(lens, self._held_before(ends), queries.batch._page_table[queries.seq_ids[owners]])
        if self.ranged:
            batch = with_key_ranges(batch, *(self._held_before(bound[rows]) for bound in seen))

        lag = (queries.positions[:, None] - self.rank) % self.ranks
        return Stripe(
            batch,
            None if order is None else torch.from_numpy(order).to(device),
            torch.from_numpy(lag).to(device, torch.float32),
            torch.from_numpy(new_tokens).to(device),
            torch.from_numpy(written[new_tokens] // self.ranks).to(device),
            step.last,
        )
