"""What the problems of all families share."""

import abc
import itertools
import random
from collections.abc import Sequence
from typing import Any, Generic, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray

from attnmux.attention import Attention
from attnmux.batch import Batch
from attnmux.cache.base import Cache
from attnmux.specs import Spec
from attnmux.testing.comparing import TOLERANCE, Mismatch, agrees, compare, compare_bits
from attnmux.testing.margins import add_margins
from attnmux.testing.scenarios import Scenario
from attnmux.testing.trees import random_parents

CacheT = TypeVar("CacheT", bound=Cache)
SpecT = TypeVar("SpecT", bound=Spec)
Ints = NDArray[np.int64]
FAR_OUTSIDE = (1 << 31) - 1
"""A page or slot that no cache has."""
_SAMPLE_STEP = 31  # It is prime, so that the sample meets every place in a kernel's tiles.


class Problem(abc.ABC, Generic[SpecT]):
    """One layer's random inputs for a scenario, with the check of a backend's results on them.

    The inputs do not depend on a layout or a page size. As in a model, the layers of a scenario share one
    batch, and each has other inputs. An even layer's call is a model's usual one, so that a backend which
    compiles is tested on the very kernels that will serve. An odd layer's inputs have gaps in every axis, and
    it takes the other side of each option: the LSE, int64 metadata, no bias.

    `attn` and `cache` have the types of the spec's family, which is why their annotation is `Any` here.

    Attributes:
        tokens: The number of queries in the batch.
        positions: Each query's position in its sequence. It is negative where queries outnumber keys.
        parents: The batch's argument of that name.
        checked_rows: The rows of the result that are compared with the reference's. In a long scenario they
            are a sample, which has each sequence's first and last.
    """

    def __init__(self, spec: SpecT, device: torch.device, scenario: Scenario, layer: int = 0) -> None:
        self.spec, self.device, self.scenario, self.is_strided = spec, device, scenario, layer % 2 == 1
        self.dtype: torch.dtype = getattr(torch, spec.dtype)
        self.tolerance = TOLERANCE[spec.dtype]
        self.query_lens, self.kv_lens = [m for m, _ in scenario.lens], [n for _, n in scenario.lens]
        self.past_lens = [keys - queries for queries, keys in scenario.lens]
        self.tokens = sum(self.query_lens)
        self.positions: Ints = np.concatenate(list(map(np.arange, self.past_lens, self.kv_lens)))
        self.parents = random_parents(scenario.lens) if scenario.trees else None
        step = _SAMPLE_STEP if scenario.long else 1
        bounds = itertools.pairwise([0, *itertools.accumulate(self.query_lens)])
        self.checked_rows = [
            row for start, end in bounds if start < end for row in (*range(start, end - 1, step), end - 1)
        ]
        self.generator = torch.Generator().manual_seed(layer)
        self.make_inputs()

    @abc.abstractmethod
    def make_inputs(self) -> None: ...

    @abc.abstractmethod
    def batch(self, page_size: int) -> Batch: ...

    @abc.abstractmethod
    def cache(self, reference: Any) -> Any:
        """A new cache that holds the sequences' past, written by this attention. None if there is none."""

    @abc.abstractmethod
    def stored(self, cache: Any) -> list[torch.Tensor]:
        """The cache's tensors, with pages or slots as their first axis."""

    @abc.abstractmethod
    def call(self, attn: Any, batch: Batch, cache: Any, **options: Any) -> Any:
        """Calls the attention on this problem's inputs."""

    @abc.abstractmethod
    def out_shape(self) -> tuple[int, ...]: ...

    @abc.abstractmethod
    def check(self, attn: Attention[Any], reference: Attention[Any], batch: Batch) -> torch.Tensor:
        """Gives the output of `attn`, or raises Mismatch unless both give the same results.

        The two must have one layout and page size.
        """

    def check_second_run(
        self,
        first: torch.Tensor,
        attn: Attention[Any],
        reference: Attention[Any],
        batch: Batch,
        exactly: bool,
    ) -> None:
        """Raises Mismatch unless the same call gives the output `first` again. This is how a race shows."""
        second = self.call(attn, batch, self.cache(reference), out=self.unwritten())
        try:
            if exactly:
                compare_bits("the output", second, first)
            else:
                self.compare(second, first)
        except Mismatch as mismatch:
            raise Mismatch(f"two runs of one call differ: {mismatch}") from None

    def compare(self, result: torch.Tensor, expected: torch.Tensor) -> None:
        """Raises Mismatch unless a call's result is as good as the reference's."""
        compare("the output", result, expected, self.tolerance)

    def agrees(self, out: torch.Tensor, other: torch.Tensor, rows: list[int]) -> bool:
        return agrees(out[rows], other[rows], self.tolerance)

    def rows_of_wrong_phases(self, out: torch.Tensor, expected: torch.Tensor) -> list[int]:
        """The reference may have served one phase, whose rows then show no fault."""
        is_decode = np.repeat(self.query_lens, self.query_lens) <= self.scenario.max_decode_len
        phases = ([row for row in self.checked_rows if is_decode[row] == x] for x in (True, False))
        wrong = [row for rows in phases if not self.agrees(out, expected, rows) for row in rows]
        return wrong or self.checked_rows

    def normal(self, *shape: int, scale: float = 1, dtype: torch.dtype | None = None) -> torch.Tensor:
        return self.as_input(torch.randn(shape, generator=self.generator).mul_(scale), dtype)

    def unwritten(self) -> torch.Tensor:
        """A tensor for `out`. It holds NaN, so that a row which the backend leaves alone shows."""
        return self.as_input(torch.full(self.out_shape(), torch.nan, dtype=self.dtype, device=self.device))

    def guarded(self, cache: CacheT) -> CacheT:
        """The cache, with margins for `check_margins` unless it is for timing."""
        if not self.scenario.ordinary:
            add_margins(cache)
        return cache

    def as_input(self, values: torch.Tensor, dtype: torch.dtype | None = None) -> torch.Tensor:
        """The values on the device, with this layer's strides, and by default in the spec's dtype."""
        values = values.to(self.device, dtype or self.dtype)
        return torch.stack([values, torch.full_like(values, 7)], -1)[..., 0] if self.is_strided else values

    def on_device(self, batch: Batch) -> Batch:
        """The batch as a `Batch.on_device`, without its last sequence, whose rows become padding."""

        def tensor(values: Any) -> torch.Tensor:
            return self.as_input(torch.tensor(values), torch.int64 if self.is_strided else torch.int32)

        table, slots, parents = None, batch._slots, batch._parents
        if (rows := batch._page_table) is not None:
            table = np.full((len(rows.lens), rows.lens.max(initial=1)), -1)
            table[np.arange(table.shape[1]) < rows.lens[:, None]] = rows.values
        snapshots = None
        if self.scenario.checkpoints:  # The rows of padding name slot 0, which must stay as it is.
            by_row = [x for row, n in zip(batch._snapshots, self.query_lens) for x in row or [-1] * n]
            snapshots = tensor(np.where(self.positions < 0, 0, by_row))
        return Batch.on_device(
            tensor(np.cumsum([0, *batch._query_lens[:-1]])),
            tensor(batch._kv_lens[:-1]),
            None if table is None else tensor(np.where(table < 0, FAR_OUTSIDE, table)[:-1]),
            max_query_len=max(1, *batch.query_lens[:-1]),
            max_kv_len=max(batch.kv_lens) + self.scenario.spare_keys,
            slots=None if slots is None else tensor(slots[:-1]),
            snapshots=snapshots,
            parents=None if parents is None else tensor(np.where(self.positions < 0, 9, parents)),
        )


class Pages:
    """A shuffled page table for sequences of these lengths, with two pages to spare.

    `prefixes` is as in `Scenario`.

    Attributes:
        count: The number of pages that the cache needs.
        locations: Where each token of each sequence lies, in order.
        everywhere: Every location of the cache.
    """

    def __init__(self, lens: Sequence[int], page_size: int, prefixes: Sequence[int] = ()) -> None:
        counts = [-(-length // page_size) for length in lens]
        self.count = sum(counts) + 2
        order = iter(random.Random(0).sample(range(self.count), self.count))
        self.table = [list(itertools.islice(order, count)) for count in counts]
        for row, shared in zip(self.table, prefixes):
            row[: shared // page_size] = self.table[0][: shared // page_size]
        self.everywhere = torch.arange(self.count * page_size)
        by_page = self.everywhere.view(self.count, page_size)
        self.locations = torch.cat([by_page[row].flatten()[:length] for row, length in zip(self.table, lens)])
