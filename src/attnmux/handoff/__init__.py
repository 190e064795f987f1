"""Copying one sequence out of a model's caches and into others, by way of another rank or a file.

`exported` is the public API. `layers` finds the sequence in each layer's cache, as `regions` that read and
write it. `schema` defines the format, and `files` saves and loads it.
"""

from attnmux.handoff.exported import Export, export

__all__ = ["Export", "export"]
