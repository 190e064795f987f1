"""Where each query of a batch stands, and which keys it sees."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from attnmux.batch import Batch, Integers
from attnmux.errors import InputError
from attnmux.plan.masks import clipped, visible_range

Ranges = tuple[Integers, Integers]


class Queries:
    """Of the sequences that have any. `owners` and `positions` have an entry for each query token."""

    def __init__(self, batch: Batch) -> None:
        self.batch = batch
        self.numbers = np.flatnonzero(batch._query_lens)  # As the caller counts the sequences.
        self.lens, self.kv_lens = batch._query_lens[self.numbers], batch._kv_lens[self.numbers]
        self.starts = self.lens.cumsum() - self.lens
        self.owners = np.repeat(np.arange(len(self.numbers)), self.lens)
        tokens = np.arange(len(self.owners))
        self.positions = tokens + (self.kv_lens - self.lens - self.starts)[self.owners]
        self.first_rows = self.starts
        self.rows: Integers | None = None  # Each token's in `q`, where that has padding.
        if batch._first_rows is not None and len(tokens) < batch._tokens:
            self.first_rows = batch._first_rows[self.numbers]
            self.rows = tokens + (self.first_rows - self.starts)[self.owners]

    def by_row(self, values: NDArray[Any], padding: int = 0) -> NDArray[Any]:
        """From a value for each token, one for each row of `q`."""
        if self.rows is None:
            return values
        spread = np.full(self.batch._tokens, padding, values.dtype)
        spread[self.rows] = values
        return spread

    def refuse_short_sequences(self) -> None:
        short = self.kv_lens < self.lens
        if short.any():
            i = short.argmax()
            raise InputError(
                f"sequence {self.numbers[i]} has kv_len {self.kv_lens[i]} but {self.lens[i]} new "
                "tokens; kv_lens counts the new tokens too"
            )

    def keys_seen(
        self, causal: bool = True, window: int | None = None, chunk: int | None = None, spans: bool = False
    ) -> Ranges:
        kv_lens = self.kv_lens[self.owners]
        if self.batch._key_ranges is not None:
            return clipped(*self.batch._key_ranges, 0, kv_lens)
        lo, hi = visible_range(self.positions, kv_lens, causal, window, chunk)
        if spans:
            self._open_spans(hi)
            if chunk:
                hi = np.minimum(hi, np.maximum(self.positions // chunk + 1, 0) * chunk)
        return lo, hi

    def _open_spans(self, hi: Integers) -> None:
        """Lets the queries inside a span see up to its end."""
        firsts = self.kv_lens - self.lens
        for i, number in enumerate(self.numbers if self.batch._spans else ()):
            rows = hi[self.starts[i] : self.starts[i] + self.lens[i]]
            for start, end in self.batch._spans[number]:
                rows[max(start - firsts[i], 0) : max(end - firsts[i], 0)] = end

    def entries_seen(self, ratio: int, source: Batch) -> Ranges:
        """An entry stands for `ratio` tokens, and is visible from the last of them on."""
        ends = np.maximum(self.positions + 1, 0) // ratio
        if source._key_ranges is not None:
            return clipped(*source._key_ranges, 0, self.kv_lens[self.owners] // ratio)
        return np.zeros_like(ends), ends
