"""Choosing backends, a layout and a page size for a spec."""

from attnmux.selection.report import Selection
from attnmux.selection.resolver import resolve, select

__all__ = ["Selection", "resolve", "select"]
