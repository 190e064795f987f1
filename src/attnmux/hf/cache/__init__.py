"""Keeping the contents of transformers' `DynamicCache` in attnmux's pages.

`layers` replaces the cache's layers, `pages` manages their storage, and `entries` does the same for what a
sparse model caches beside its keys.
"""
