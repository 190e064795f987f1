"""Draws a benchmark's report as a chart. It needs only the report, which may have been read from JSON."""

import contextlib
import io
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from attnmux.atomic_file import check_replaceable, replacing
from attnmux.bench.report import BACKENDS, BASELINES, FORMAT, candidates_in, conditions_of
from attnmux.errors import AttnmuxError, InputError, escaped, first_line

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_SUFFIXES = (".svg", ".png")
_BAR_COLOUR = "#a9d1ee"
_MARK_COLOURS = ("#0072b2", "#d55e00", "#444444", "#009e73", "#b4508c", "#a67c00", "#6a4fc4")
_MARK_SHAPES = ("o", "D", "s", "^", "v", "P", "X")  # They tell candidates apart without colour.
# Text stays text, which keeps an SVG small; the salt makes equal reports give equal files.
_STYLE = {"svg.fonttype": "none", "svg.hashsalt": "attnmux", "text.parse_math": False, "font.size": 10}
_STYLE |= {"font.sans-serif": ["DejaVu Sans", "Verdana", "Arial"]}
_STYLE |= {"legend.frameon": False, "legend.handletextpad": 0.4}


def check_possible(file: Path) -> None:
    """Raise the error that `plot` would for this file, but leave the file as it is."""
    if file.suffix.lower() not in _SUFFIXES:
        raise InputError(f"a chart's file must end in {' or '.join(_SUFFIXES)}; got {str(file)!r}")
    try:
        import matplotlib.figure  # noqa: F401
    except ImportError as error:
        raise AttnmuxError(f"a chart needs pip install 'attnmux[plot]' ({first_line(error)})") from error
    with _writing(file):
        check_replaceable(file)
        if file.exists():
            file.open("ab").close()  # A file that is write-protected stays.


def plot(report: dict[str, Any], file: str | Path) -> None:
    """Draw each candidate's speed relative to the fastest baseline's. The file is never half written."""
    file = Path(file)
    check_possible(file)
    if report.get("format") != FORMAT:
        raise InputError(f"the report's format is {report.get('format')!r}; only {FORMAT} can be drawn")
    image = _render(report, file.suffix.lower()[1:])
    with _writing(file), replacing(file) as new:
        new.write_bytes(image)


@contextlib.contextmanager
def _writing(file: Path) -> Iterator[None]:
    """Turn an OSError into an error of one line."""
    try:
        yield
    except OSError as error:
        raise InputError(f"cannot write {str(file)!r}: {error.strerror}") from error


def _render(report: dict[str, Any], image_format: str) -> bytes:
    from matplotlib import style
    from matplotlib.figure import Figure

    image = io.BytesIO()
    with style.context(["default", _STYLE]):
        # On its own white ground it reads the same on light and dark pages.
        figure = Figure((8, 1.8 + 0.32 * len(report["workloads"])), facecolor="white", layout="constrained")
        _draw(figure, report)
        figure.savefig(image, format=image_format, dpi=150, metadata={"Date": None, "Creator": None})
    return image.getvalue()


def _draw(figure: "Figure", report: dict[str, Any]) -> None:
    axes, rows = figure.subplots(), report["workloads"]
    ratios = [row["ratio"] or 0 for row in rows]
    defaults = dict.fromkeys(row["default_backend"] for row in rows if row["ratio"])
    bars = axes.barh(range(len(rows)), ratios, 0.66, color=_BAR_COLOUR)
    legend: list[tuple[Any, str]] = [(bars, f"attnmux {' or '.join(defaults)}")] if defaults else []
    marks, fastest = itertools.cycle(zip(_MARK_SHAPES, _MARK_COLOURS)), max(1, *ratios)
    for section, name in candidates_in(report):
        if speeds := _speeds(rows, section, name):
            shape, colour = next(marks)
            points = axes.plot([*speeds.values()], [*speeds], shape, color=colour, mfc="none", mew=1.4)
            legend.append((points[0], name if section == BASELINES else f"attnmux {name}"))
            fastest = max(fastest, *speeds.values())
    axes.axvline(1, color="#444444", linewidth=0.8, zorder=1)
    axes.set_yticks(range(len(rows)), [escaped(row["name"], keep="") for row in rows])
    axes.set(xlim=(0, 1.04 * fastest), ylim=(len(rows) - 0.5, -0.5))
    axes.set_xlabel("Speed relative to the fastest baseline (more is faster)")
    ratio_axis = axes.secondary_yaxis("right")
    ratio_axis.set_yticks(range(len(rows)), [_ratio_label(row) for row in rows])
    for side in (axes, ratio_axis):
        side.tick_params(axis="y", length=0)
        side.spines[["left", "right", "top"]].set_visible(False)
    model = "" if report["model"] is None else f"{report['model'][-70:]}\n"
    figure.suptitle(
        "\n".join(escaped(x, keep="") for x in (model + conditions_of(report)).rsplit("\n", 1)), size=11
    )
    if legend:
        handles, labels = zip(*legend)
        figure.legend(
            handles,
            [escaped(x, keep="") for x in labels],
            loc="outside lower center",
            ncols=min(len(legend), 6),
        )


def _speeds(rows: list[dict[str, Any]], section: str, name: str) -> dict[int, float]:
    """A candidate's relative speed by row, but for rows where it is the default backend, which has a bar."""
    return {
        place: row[BASELINES][row["fastest_peer"]]["seconds"] / seconds
        for place, row in enumerate(rows)
        if row["fastest_peer"] and (seconds := row[section].get(name, {}).get("seconds"))
        if (section, name) != (BACKENDS, row["default_backend"])
    }


def _ratio_label(row: dict[str, Any]) -> str:
    if row["ratio"]:
        return f"{row['ratio']:.2f}\N{MULTIPLICATION SIGN}"
    return "not timed" if row["fastest_peer"] or row["failure"] else "no baseline"
