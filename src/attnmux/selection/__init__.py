"""Choosing a backend for each phase, a layout and a page size for a spec.

`resolver` makes the choice, from these parts:

    request        what the caller and the environment ask for
    plugins        backends that installed packages add to the registry
    cache_layout   the layout and page size, which both phases share
    tuning         timings stored by `attnmux tune`, which override the order of priority
    probe          tests a chosen backend against the reference, and remembers the verdict
    probe_runner   runs those tests in a child process
    progress       says what a slow probe is doing
    loading        imports a chosen backend
    report         the result, `Selection`

`disk_cache` stores the records of `plugins`, `tuning` and `probe`. Importing this package imports no torch.
"""

from attnmux.selection.report import Selection
from attnmux.selection.request import Options
from attnmux.selection.resolver import check_options, resolve, resolve_fallback, resolve_without_cache, select

__all__ = [
    "Options",
    "Selection",
    "check_options",
    "resolve",
    "resolve_fallback",
    "resolve_without_cache",
    "select",
]
