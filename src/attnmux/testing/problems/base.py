"""What the problems of all families share."""

import abc
import itertools
import random
from typing import Any, Generic, TypeVar

import numpy as np
import torch

from attnmux.batch import Batch, with_key_ranges
from attnmux.specs import Spec
from attnmux.testing.comparing import TOLERANCE, compare
from attnmux.testing.scenarios import Scenario

SpecT = TypeVar("SpecT", bound=Spec)
FAR_OUTSIDE = (1 << 31) - 1  # As a page or slot.


class Problem(abc.ABC, Generic[SpecT]):
    """One layer's random inputs for a scenario. They do not depend on a layout or page size.

    Layers share the batch. Odd layers have inputs with gaps in every axis, and ask for no LSE.
    """

    def __init__(self, spec: SpecT, device: torch.device, scenario: Scenario, layer: int = 0) -> None:
        self.spec, self.device, self.scenario, self.is_odd = spec, device, scenario, layer % 2 == 1
        self.dtype: torch.dtype = getattr(torch, spec.dtype)
        self.tolerance = TOLERANCE[spec.dtype]
        self.query_lens, self.kv_lens = [m for m, _ in scenario.lens], [n for _, n in scenario.lens]
        self.tokens = sum(self.query_lens)
        self.positions = np.concatenate([np.arange(n - m, n) for m, n in scenario.lens])
        self.generator = torch.Generator().manual_seed(layer)
        self.make_inputs()

    @abc.abstractmethod
    def make_inputs(self) -> None: ...

    @abc.abstractmethod
    def batch(self, page_size: int) -> Batch: ...

    @abc.abstractmethod
    def cache(self, reference: Any) -> Any:
        """With the sequences' past in it, written by the reference."""

    @abc.abstractmethod
    def stored(self, cache: Any) -> list[torch.Tensor]:
        """The cache's tensors, with pages or slots as their first axis."""

    @abc.abstractmethod
    def call(self, attn: Any, batch: Batch, cache: Any, **options: Any) -> Any: ...

    @abc.abstractmethod
    def check(self, attn: Any, reference: Any, batch: Batch) -> None:
        """Raises Mismatch. The two attentions have one layout and page size."""

    def compare(self, result: torch.Tensor, expected: torch.Tensor) -> None:
        """A call's result with the reference's. Raises Mismatch."""
        compare("the output", result, expected, self.tolerance)

    def normal(self, *shape: int, scale: float = 1, dtype: torch.dtype | None = None) -> torch.Tensor:
        return self.as_input(scale * torch.randn(shape, generator=self.generator), dtype)

    def as_input(self, values: torch.Tensor, dtype: torch.dtype | None = None) -> torch.Tensor:
        values = values.to(self.device, dtype or self.dtype)
        return torch.stack([values, torch.full_like(values, 7)], -1)[..., 0] if self.is_odd else values

    def unwritten(self, *shape: int) -> torch.Tensor:
        return self.as_input(torch.full(shape, torch.nan))

    def on_device(self, batch: Batch) -> Batch:
        """The same in tensors of an engine, without its last sequence."""

        def held(values: Any) -> torch.Tensor:
            return self.as_input(torch.tensor(values), torch.int64 if self.is_odd else torch.int32)

        table, slots = batch._page_table, batch._slots
        return Batch.on_device(
            held(np.cumsum([0, *batch._query_lens[:-1]])),
            held(batch._kv_lens[:-1]),
            None if table is None else held(np.where(table < 0, FAR_OUTSIDE, table)[:-1]),
            max_query_len=max(1, *batch.query_lens[:-1]),
            max_kv_len=max(batch.kv_lens) + 1000,
            slots=None if slots is None else held(slots[:-1]),
        )

    def with_ranges(self, batch: Batch, ends: Any) -> Batch:
        """In a scenario of key ranges, a random part of the keys before each query's end, or none."""
        if not self.scenario.key_ranges:
            return batch
        return with_key_ranges(batch, *self.ranges(ends))

    def ranges(self, ends: Any) -> tuple[Any, Any]:
        lo, hi = np.sort(np.random.default_rng(0).integers(0, ends + 1, (2, len(ends))), axis=0)
        return lo * (lo < hi), hi * (lo < hi)


class Pages:
    """Shuffled pages for sequences of these lengths, with two to spare."""

    def __init__(self, lens: list[int], page_size: int) -> None:
        counts = [-(-n // page_size) for n in lens]
        self.count = sum(counts) + 2
        order = iter(random.Random(0).sample(range(self.count), self.count))
        self.table = [list(itertools.islice(order, count)) for count in counts]
        self.locations = torch.cat(
            [
                (
                    torch.tensor(row, dtype=torch.long)[:, None] * page_size + torch.arange(page_size)
                ).flatten()[:n]
                for row, n in zip(self.table, lens)
            ]
        )
        self.everywhere = torch.arange(self.count * page_size)
