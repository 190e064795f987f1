"""A sequence's cache, apart from any pages: to send to another rank, or to keep in a file."""

from attnmux.handoff.exported import Export, export

__all__ = ["Export", "export"]
