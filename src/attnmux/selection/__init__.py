"""Choosing backends, a layout and a page size for a spec."""

from attnmux.selection.report import Selection
from attnmux.selection.request import Options
from attnmux.selection.resolver import check_options, resolve, resolve_fallback, select

__all__ = ["Options", "Selection", "check_options", "resolve", "resolve_fallback", "select"]
