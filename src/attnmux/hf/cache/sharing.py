"""One pool of pages for a cache layer and all its forks, which are what `copy.deepcopy` makes of it.

Each of them has a `Claim` on the pool. Nobody writes to a page that another claim names: a partly filled one
is copied first. A page that no living claim names is free, so a fork gives its pages back by dying.
"""

import threading
import weakref
from typing import Any

import torch

from attnmux.hf.cache.table import PageTable, pages_of


class SharedPool:
    """A pool that grows. Growing copies it and would lose a write under way, so writers hold the lock.

    A reader needs no lock, because a pool that has been replaced keeps what was written to it.

    Attributes:
        pool: A `PagedCache` or a `LatentCache`. While `capacity` is 0 it is only a template for the real one.
        claims: Weak references to all the claims, from the first fork on.
    """

    __slots__ = ("capacity", "claims", "lock", "pool")

    def __init__(self, template: Any) -> None:
        self.pool, self.capacity, self.lock = template, 0, threading.Lock()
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

    def lengthen(self, table: PageTable, count: int, device: torch.device) -> tuple[PageTable, torch.Tensor]:
        """The table with room for `count` more tokens, and their locations. The caller holds the lock."""
        longer = table.within_last_pages(count) if table.length == self.own_length else None
        if longer is None:
            longer = self._allocate(table, count, device)
        self.table, self.own_length = longer[0], longer[0].length
        return longer

    def _allocate(self, table: PageTable, count: int, device: torch.device) -> tuple[PageTable, torch.Tensor]:
        shared = self.shared
        others = [claim.table for ref in shared.claims if (claim := ref()) is not None and claim is not self]
        longer, locations, capacity, sources, targets = table.appended(
            count, shared.capacity, pages_of(frozenset(others))
        )
        # Forks may run on several streams of a GPU, which the lock does not put in order.
        if waits := bool(shared.claims) and device.type != "cpu":
            torch.accelerator.synchronize(device)
        if not shared.capacity:
            shared.pool, shared.capacity = shared.pool._like(max(capacity, 1)), max(capacity, 1)
        elif capacity > shared.capacity:
            shared.pool, shared.capacity = shared.pool._grown(capacity), capacity
        if sources:
            shared.pool._copy_pages(targets=targets, sources=sources)
        if waits:
            torch.accelerator.synchronize(device)
        return longer, locations
