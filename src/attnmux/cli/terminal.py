"""Lines, tables and a progress bar. Any text may come from a user or a backend, so none is read as markup."""

import contextlib
import itertools
import logging
import re
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence

from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Column, Table
from rich.text import Text

from attnmux.errors import escaped

_COLOUR = re.compile(r"\x1b\[[\d;]*m")


class _EscapedRecord(logging.LogRecord):
    def getMessage(self) -> str:
        """transformers colours some of its messages, which would be hard to read as escapes."""
        return escaped(_COLOUR.sub("", super().getMessage()))


def escape_library_output() -> None:
    """Other libraries quote configs and files too, in their warnings and logs."""
    warnings.showwarning = lambda message, *_, **__: tell(f"warning: {message}")
    logging.setLogRecordFactory(_EscapedRecord)


def _console(stderr: bool = False) -> Console:
    width = None if (sys.stderr if stderr else sys.stdout).isatty() else 120
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False, width=width)


def _escaped(value: object, style: str = "") -> Text:
    return Text(escaped(str(value), keep="\n"), style)


def say(text: str = "", style: str = "") -> None:
    """Print to standard output. The text is never wrapped, so that a command in it can be copied."""
    _console().print(_escaped(text, style), soft_wrap=True)


def tell(text: str) -> None:
    """Print to standard error."""
    print(escaped(text), file=sys.stderr, flush=True)


def table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print a table. If all the headers are empty, it has no heading."""
    columns = (Column(_escaped(header), overflow="fold") for header in headers)
    rule = box.SIMPLE_HEAD if any(headers) else None
    grid = Table(*columns, box=rule, show_header=any(headers), show_edge=False)
    for row in rows:
        grid.add_row(*map(_escaped, row))
    _console().print(grid)


@contextlib.contextmanager
def progress_bar() -> Iterator[Callable[[str, int], None]]:
    """Give a function to call as each step begins, with the step's title and the number of steps in all.

    It draws a bar on standard error. Where that is not a terminal, it prints a line for each new title.
    """
    console, steps, titles = _console(stderr=True), itertools.count(), set()
    title_column = TextColumn("{task.description}", markup=False)
    columns = BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), title_column
    # Frequent refreshes would take the processor from what is being timed.
    bar = Progress(*columns, console=console, transient=True, refresh_per_second=1, redirect_stdout=False)
    task = bar.add_task("")

    def begin_step(title: str, total: int) -> None:
        done = next(steps)
        if console.is_terminal:
            bar.update(task, completed=done, total=total, description=escaped(title, keep=""), refresh=True)
            bar.start()
        elif title not in titles:
            titles.add(title)
            console.print(_escaped(f"[{done + 1}/{total}] {title}"), soft_wrap=True)

    try:
        yield begin_step
    finally:
        bar.live.stop()
