"""Tables and progress. Any text may come from a user or a backend, so none is read as markup."""

import contextlib
import itertools
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence

from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Column, Table
from rich.text import Text


def _console(stderr: bool = False) -> Console:
    is_terminal = (sys.stderr if stderr else sys.stdout).isatty()
    return Console(
        stderr=stderr, markup=False, emoji=False, highlight=False, width=None if is_terminal else 120
    )


def _plain(value: object, style: str = "") -> Text:
    return Text("".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in str(value)), style)


def say(text: str = "", style: str = "") -> None:
    """Never wrapped, so that a command in it can be copied."""
    _console().print(_plain(text, style), soft_wrap=True)


def table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    columns = (Column(header, overflow="fold") for header in headers)
    grid = Table(
        *columns, box=box.SIMPLE_HEAD if any(headers) else None, show_header=any(headers), show_edge=False
    )
    for row in rows:
        grid.add_row(*map(_plain, row))
    _console().print(grid)


@contextlib.contextmanager
def progress(total: int) -> Iterator[Callable[[str], None]]:
    """On standard error. Call the result as each step begins. In a log, each new title is a line."""
    console, steps, titles = _console(stderr=True), itertools.count(), set()
    columns = (
        BarColumn(),
        MofNCompleteColumn(),
        TimeElapsedColumn(),
        TextColumn("{task.description}", markup=False),
    )
    # Few refreshes, since they would take the processor from what is being timed.
    bar = Progress(*columns, console=console, transient=True, refresh_per_second=1, redirect_stdout=False)
    task = bar.add_task("", total=total)

    def begin(title: str) -> None:
        done = next(steps)
        bar.update(task, completed=done, description=title, refresh=console.is_terminal)
        if not console.is_terminal and title not in titles:
            titles.add(title)
            console.print(_plain(f"[{done + 1}/{total}] {title}"), soft_wrap=True)

    with bar if console.is_terminal else contextlib.nullcontext():
        yield begin
