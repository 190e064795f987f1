"""Choosing backends, a layout and a page size for a spec."""

from attnmux.selection.report import Selection
from attnmux.selection.resolver import resolve, select, unknown_names

__all__ = ["Selection", "resolve", "select", "unknown_names"]
