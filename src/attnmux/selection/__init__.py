"""Choosing backends, a layout and a page size for a spec."""

from attnmux.selection.report import Selection
from attnmux.selection.resolver import check_options, resolve, select

__all__ = ["Selection", "check_options", "resolve", "select"]
