"""Where each query of a batch on the host stands, and which keys it sees."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from attnmux.batch import Batch, Integers
from attnmux.errors import InputError
from attnmux.plan.masks import clipped, visible_range
from attnmux.plan.trees import Trees

Ranges = tuple[Integers, Integers]


class Queries:
    """The query tokens of a batch on the host. Sequences without a query are left out.

    Args:
        batch: An ordinary batch, or one that was fetched from the device.
        rows: For a fetched batch, the number of rows that the call has in `q` and in `k`, padding included.

    Attributes:
        seq_ids: Each sequence's index in the caller's batch.
        starts: The index of each sequence's first token, counting no padding.
        first_rows: Each sequence's first row in `q`.
        seq_of_token: For each token, the index of its sequence in the arrays above.
        positions: Each token's position in its sequence.
        token_rows: Each token's row in `q`, or None if `q` has no padding.
    """

    def __init__(self, batch: Batch, rows: tuple[int, int] | None = None) -> None:
        self.batch, self.rows = batch, rows
        self.seq_ids = np.flatnonzero(batch._query_lens)
        self.lens, self.kv_lens = batch._query_lens[self.seq_ids], batch._kv_lens[self.seq_ids]
        self.first_rows = self.starts = self.lens.cumsum() - self.lens
        self.seq_of_token = np.repeat(np.arange(len(self.seq_ids)), self.lens)
        tokens = np.arange(len(self.seq_of_token))
        self.positions = tokens + (self.kv_lens - self.lens - self.starts)[self.seq_of_token]
        self.token_rows: Integers | None = None
        if rows is not None and batch._tokens > rows[0]:
            raise InputError(f"query_starts reaches row {batch._tokens}, but the call has {rows[0]} tokens")
        if rows is not None and batch._first_rows is not None and len(tokens) < rows[0]:
            self.first_rows = batch._first_rows[self.seq_ids]
            self.token_rows = tokens + (self.first_rows - self.starts)[self.seq_of_token]

    def by_row(self, values: NDArray[Any], padding: int = 0) -> NDArray[Any]:
        """Turn a value for each token into one for each row of `q`."""
        if self.token_rows is None or self.rows is None:
            return values
        spread = np.full(self.rows[0], padding, values.dtype)
        spread[self.token_rows] = values
        return spread

    def refuse_short_sequences(self) -> None:
        short = self.kv_lens < self.lens
        if short.any():
            i = short.argmax()
            raise InputError(
                f"sequence {self.seq_ids[i]} has kv_len {self.kv_lens[i]} but {self.lens[i]} new "
                "tokens; kv_lens counts the new tokens too"
            )

    def visible_keys(
        self,
        causal: bool = True,
        window: int | None = None,
        chunk: int | None = None,
        spans: bool = False,
        ratio: int = 1,
        source: Batch | None = None,
    ) -> Ranges:
        """Each token's range of keys, by the mask rule unless the batch of the keys has ranges of its own.

        That batch is `source` for compressed entries, and otherwise the batch of the queries.
        """
        kv_lens = self.kv_lens[self.seq_of_token]
        if (given := (source or self.batch)._key_ranges) is not None:
            if len(given[0]) != len(kv_lens):
                raise InputError(f"key_ranges has {len(given[0])} entries, for {len(kv_lens)} query tokens")
            return clipped(*given, 0, kv_lens // ratio)
        lo, hi = visible_range(self.positions, kv_lens, causal, window, chunk, ratio)
        if spans:
            self._open_spans(hi)
            if chunk:
                hi = np.minimum(hi, np.maximum(self.positions // chunk + 1, 0) * chunk)
        return lo, hi

    def in_trees(self, visible: Ranges, window: int | None, chunk: int | None) -> tuple[Ranges, torch.Tensor]:
        """The ranges of a batch with parents, in stored order, and its `Plan.tree`."""
        batch, sequences = self.batch, self.seq_ids[self.seq_of_token]
        assert batch._parents is not None and batch._has_parents is not None
        has_parent = batch._has_parents[sequences]
        branches = np.zeros_like(has_parent) if batch._branches is None else batch._branches[sequences]
        indices = np.arange(len(sequences)) - self.starts[self.seq_of_token]
        parents, longest = (
            np.where(has_parent, batch._parents, -1),
            int(batch._query_lens[batch._has_parents].max()),
        )
        trees = Trees(torch.from_numpy(parents), torch.from_numpy(indices), longest)
        lo, hi = visible
        if batch._key_ranges is None:
            first = trees.first_keys(torch.from_numpy(self.positions), window, chunk).numpy()
            lo, hi = np.where(has_parent, first, lo), np.where(has_parent, self.positions + 1, hi)
        narrowed = clipped(lo, hi, 0, np.where(has_parent, self.positions + 1, hi))
        return narrowed, trees.numbers(torch.from_numpy(~branches))

    def _open_spans(self, hi: Integers) -> None:
        """Let the queries inside a span see up to its end."""
        firsts = self.kv_lens - self.lens
        for i, seq_id in enumerate(self.seq_ids if self.batch._spans else ()):
            rows = hi[self.starts[i] : self.starts[i] + self.lens[i]]
            for start, end in self.batch._spans[seq_id]:
                rows[max(start - firsts[i], 0) : max(end - firsts[i], 0)] = end
