"""Storage for keys, values and linear state."""

from attnmux.cache.latent import LatentCache
from attnmux.cache.paged import PagedCache
from attnmux.cache.state import StateCache

__all__ = ["LatentCache", "PagedCache", "StateCache"]
