"""Keeping the contents of transformers' `DynamicCache` in attnmux's pages.

`hooks` gives the cache's layers the classes of `layers`, whose storage is in `pages`. That is a `table` and a
pool, which forks have in common through `sharing`. `entries` pages what a sparse model caches beside its
keys, and `cross` lets beams share the keys of cross-attention.
"""
