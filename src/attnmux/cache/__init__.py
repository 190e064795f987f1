"""Storage for keys and values."""

from attnmux.cache.paged import PagedCache

__all__ = ["PagedCache"]
