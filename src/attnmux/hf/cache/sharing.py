"""One pool of pages for a cache layer and all its forks, which are what `copy.deepcopy` makes of it.

Each of them has a `Claim` on the pool. Nobody writes to a page that another claim names: a partly filled one
is copied first. A page that no living claim names is free, so a fork gives its pages back by dying.

A pool never shrinks, because other layers and lazy keys may be reading it. A layer gives room back by moving
to a new pool, and the old one is freed with its last claim.
"""

import threading
import weakref
from typing import Any

import torch

from attnmux.hf.cache.table import PageTable, capacity_for, pages_of


class SharedPool:
    """A pool that grows. Growing copies it and would lose a write under way, so writers hold the lock.

    A reader needs no lock, because a pool that has been replaced keeps what was written to it.

    Attributes:
        pool: A `PagedCache` or a `LatentCache`. While `capacity` is 0 it is only a template for the real one.
        claims: Weak references to all the claims, from the first fork on.
    """

    __slots__ = ("capacity", "claims", "lock", "pool")

    def __init__(self, pool: Any, capacity: int = 0) -> None:
        self.pool, self.capacity, self.lock = pool, capacity, threading.Lock()
        self.claims: list[weakref.ref[Claim]] = []


class Claim:
    """The pages that one layer keeps from the others.

    Attributes:
        table: The table as of the last write. Cropping, a window and beams only drop pages from it, and the
            keys that the write returned may still need those.
        own_length: The length of a table whose last pages no other claim names, or -1 if none is known.
    """

    __slots__ = ("__weakref__", "own_length", "shared", "table")

    def __init__(self, shared: SharedPool, table: PageTable) -> None:
        self.shared, self.table, self.own_length = shared, table, -1

    def forked(self, table: PageTable) -> "Claim":
        """Another claim on the pages of this table, which must be among this claim's."""
        shared, fork = self.shared, Claim(self.shared, table)
        with shared.lock:
            living = [claim for claim in shared.claims if claim() is not None]
            shared.claims = [*(living or [weakref.ref(self)]), weakref.ref(fork)]
            self.own_length = -1
        return fork

    def has_too_much_room(self, table: PageTable) -> bool:
        """Whether the pool is so large that all its claims would do better in pools of their own."""
        surplus = self.shared.capacity - table.largest_capacity
        for ref in self.shared.claims:
            if surplus <= 0:
                break
            if (claim := ref()) is not None and claim is not self:
                surplus -= claim.table.largest_capacity
        return surplus > 0

    def moved(self, table: PageTable, device: torch.device) -> "Claim":
        """The only claim on a new pool, which holds the very bytes of this table's pages."""
        (table, sources), pool = table.compacted(), self.shared.pool
        capacity = capacity_for(len(sources), len(table.pages))
        shared = SharedPool(pool._like(capacity), capacity)
        for target, source in zip(shared.pool._tensors(), pool._tensors()):
            target[: len(sources)] = source[sources]
        self._wait_for_forks(device)  # They may reuse these pages as soon as this claim has died.
        return Claim(shared, table)

    def lengthen(
        self, table: PageTable, count: int, device: torch.device, window: int | None = None
    ) -> tuple[PageTable, torch.Tensor] | None:
        """The table with room for `count` more tokens, and their locations. The caller holds the lock.

        The result is None if the layer has to move first, because idle forks would be left with a pool that
        has grown far beyond their needs. That is so if it adds more tokens than it holds, and if the pool
        would become too large for one `window`.
        """
        longer = table.within_last_pages(count) if table.length == self.own_length else None
        if longer is None and (longer := self._allocate(table, count, device, window)) is None:
            return None
        self.table, self.own_length = longer[0], longer[0].length
        return longer

    def _allocate(
        self, table: PageTable, count: int, device: torch.device, window: int | None
    ) -> tuple[PageTable, torch.Tensor] | None:
        shared = self.shared
        others = [claim.table for ref in shared.claims if (claim := ref()) is not None and claim is not self]
        longer, locations, capacity, sources, targets = table.appended(
            count, shared.capacity, pages_of(frozenset(others))
        )
        if others and capacity > shared.capacity:
            is_too_large = window and capacity > table.largest_capacity_for(-(-window // table.page_size))
            if is_too_large or count > table.length - table.start:
                return None
        self._wait_for_forks(device)
        if not shared.capacity:
            shared.pool, shared.capacity = shared.pool._like(max(capacity, 1)), max(capacity, 1)
        elif capacity > shared.capacity:
            shared.pool, shared.capacity = shared.pool._grown(capacity), capacity
        if sources:
            shared.pool._copy_pages(targets=targets, sources=sources)
        self._wait_for_forks(device)
        return longer, locations

    def _wait_for_forks(self, device: torch.device) -> None:
        """Forks may run on several streams of a GPU, which the lock does not put in order."""
        if self.shared.claims and device.type != "cpu":
            torch.accelerator.synchronize(device)
