"""Context parallel's plan: which tokens a rank stores, and which of its keys each query sees.

Tokens are striped, that is dealt out in turn: of n ranks, rank r holds each sequence's tokens r, r + n,
r + 2n and so on. The ranks' shares then differ by at most one token, and a range of a sequence's keys is also
a range of a rank's keys.

A rank's backend knows nothing of this, and takes a sequence's queries for its last keys. So the mask reaches
it in one or both of two ways:

- Key ranges give each query its range of the rank's keys outright. They express any mask, but not every
  backend takes them.
- Regrouping makes every nth query a sequence of its own. Each of those queries sees one more of the rank's
  keys than the one before, so the backend's own causal mask is right. ALiBi needs this too: its distances are
  then right but for a factor of n and a constant for each query.
"""

from dataclasses import dataclass

import numpy as np
import torch

from attnmux.attention import DenseAttention, MLAAttention
from attnmux.batch import Batch, Integers, with_key_ranges
from attnmux.errors import SelectionError
from attnmux.plan import Mode, Queries
from attnmux.specs import DenseSpec, MLASpec
from attnmux.upload import Upload, to_device


@dataclass(frozen=True)
class RankPlan:
    """What one rank does for a batch.

    Attributes:
        batch: The batch for the rank's local attention, over the keys that the rank holds.
        order: The rows of `q` in that batch's order, or None if the queries are not regrouped.
        alibi_offsets: int64 [tokens, 1], the distance from each query back to the last token that the rank
            holds. It is the constant that the local attention leaves out of ALiBi's distances.
        stored_rows: The rows of the new tokens that the rank stores.
        locations: Where those go in the rank's cache.
        last_page: The highest page that the batch uses, or -1.
        upload: The copy that took the tensors to the device, which a call on another stream must join.
    """

    batch: Batch
    order: torch.Tensor | None
    alibi_offsets: torch.Tensor
    stored_rows: torch.Tensor
    locations: torch.Tensor
    last_page: int
    upload: Upload


class Striping:
    """Plans batches for one rank, on which the `local` attention computes a part of the whole `spec`."""

    def __init__(
        self, spec: DenseSpec | MLASpec, local: DenseAttention | MLAAttention, rank: int, ranks: int
    ) -> None:
        self._rank, self._ranks, self._device = rank, ranks, local._device
        builder = local._builder(Mode.READ)._replace(page_size=local.page_size * ranks)
        if isinstance(spec, DenseSpec):
            builder = builder._replace(window=spec.window, chunk=spec.chunk)
        masks = [name for name in ("window", "chunk", "spans") if getattr(builder, name)]
        if masks and local._without_key_ranges:
            raise SelectionError(
                f"context parallel with {masks[0]} needs key_ranges, which backend "
                f"{local._without_key_ranges[0]} does not support; name another"
            )
        self._builder = builder  # It plans the whole batch, as one process would.
        self._regroups = builder.causal and bool(getattr(spec, "alibi", False) or local._without_key_ranges)
        self._uses_key_ranges = bool(masks) or (builder.causal and not self._regroups)

    def plan(self, batch: Batch, mode: Mode) -> RankPlan:
        """Check the whole batch, so that every rank refuses alike, and then find this rank's part of it."""
        queries, ranks, device = Queries(batch), self._ranks, self._device
        whole = self._builder._replace(mode=mode).on_host(queries)
        locations = np.empty(0, np.int64) if whole.locations is None else whole.locations.numpy()
        stored_rows = np.flatnonzero(locations % ranks == self._rank)

        order, seq_ids, query_lens, kv_lens = None, queries.seq_ids, queries.lens, queries.kv_lens
        if self._regroups and (query_lens > 1).any():
            index_in_sequence = np.arange(len(queries.seq_of_token)) - queries.starts[queries.seq_of_token]
            groups = queries.seq_of_token * ranks + index_in_sequence % ranks
            order = np.argsort(groups, kind="stable")
            groups, query_lens = np.unique(groups, return_counts=True)
            seq_ids, kv_lens = seq_ids[groups // ranks], queries.positions[order][query_lens.cumsum() - 1] + 1
        assert batch._page_table is not None
        local = Batch(query_lens, self._held_before(kv_lens), batch._page_table.rows(), table_rows=seq_ids)
        if self._uses_key_ranges:
            rows, bounds = slice(None) if order is None else order, (whole.plan.key_lo, whole.plan.key_hi)
            local = with_key_ranges(local, *(self._held_before(x.long().numpy()[rows]) for x in bounds))

        def sent(array: Integers) -> torch.Tensor:
            return to_device(torch.from_numpy(array), device)

        # Each of the four arrays has at most one int64 for a token, and some padding.
        with Upload(device, reserve=4 * (8 * batch._tokens + 256)) as upload:
            return RankPlan(
                local,
                None if order is None else sent(order),
                sent((queries.positions[:, None] - self._rank) % ranks),
                sent(stored_rows),
                sent(locations[stored_rows] // ranks),
                whole.last,
                upload,
            )

    def _held_before(self, positions: Integers) -> Integers:
        """How many of a sequence's tokens this rank holds before each position."""
        return np.maximum(positions - self._rank + self._ranks - 1, 0) // self._ranks
