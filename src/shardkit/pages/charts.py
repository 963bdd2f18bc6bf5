"""Charts as inline SVG, drawn at phone width so that they only ever scale up.

Labels are text elements: the browser supplies the font, so any script shows, and nothing in a
label is read as markup or mathematics. `title` is for screen readers; the page gives the heading.
"""

from __future__ import annotations

import io
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import matplotlib.style
from markupsafe import Markup, escape
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure

from shardkit.pages.numbers import compact, number
from shardkit.text import printable

Format = Callable[[float], str]
Points = tuple[Sequence[float], Sequence[float]]

# People with the common kinds of colour blindness can tell these apart.
COLOURS = ("#2563c9", "#d9822b", "#1b9e77", "#8a5cc2", "#6b7686", "#c9436f")

_WIDTH_INCHES = 4.5
_LABEL_CHARACTERS = 24
_INK, _RULE = "#3b4554", "#e3e7ed"
_STYLE: dict[str, Any] = {
    "axes.axisbelow": True,
    "axes.edgecolor": "#b6bec9",
    "axes.labelcolor": _INK,
    "axes.spines.right": False,
    "axes.spines.top": False,
    "font.size": 10,
    "grid.color": _RULE,
    "legend.frameon": False,
    "svg.fonttype": "none",
    "svg.hashsalt": "shardkit",
    "text.color": _INK,
    "text.parse_math": False,
    "xtick.color": _INK,
    "ytick.color": _INK,
}
_STYLE_LOCK = threading.Lock()  # matplotlib's settings belong to the whole process


def bars(
    labels: Sequence[str],
    values: Sequence[float],
    *,
    title: str,
    x_label: str = "",
    show: Format = number,
) -> Markup:
    """Draw a horizontal bar for each label, first at the top, with its value beside it."""
    return grouped_bars(labels, {"": values}, title=title, x_label=x_label, show=show)


def grouped_bars(
    labels: Sequence[str],
    series: Mapping[str, Sequence[float]],
    *,
    title: str,
    x_label: str = "",
    show: Format = number,
    ranges: Mapping[str, Sequence[tuple[float, float]]] | None = None,
    width: float = _WIDTH_INCHES,
) -> Markup:
    """Draw a horizontal bar for each label and series, with whiskers for (low, high) `ranges`."""
    thickness = 0.78 / max(len(series), 1)
    height = 0.85 + len(labels) * (0.08 + 0.19 * len(series)) + 0.3 * (len(series) > 1)
    with _axes(height, x_label, "", width) as axes:
        handles, longest = [], 0.0
        for place, (name, values) in enumerate(series.items()):
            rows = [row + (place - (len(series) - 1) / 2) * thickness for row in range(len(labels))]
            handles.append(axes.barh(rows, values, thickness * 0.92, color=_colour(place)))
            spans = ranges[name] if ranges else [(value, value) for value in values]
            for row, value, (low, high) in zip(rows, values, spans, strict=True):
                if high > low:
                    axes.hlines(row, low, high, color="#1c2430", linewidth=1)
                axes.annotate(
                    show(value), (high, row), (4, 0), textcoords="offset points", va="center"
                )
                longest = max(longest, high)
        axes.set_yticks(range(len(labels)), [_label(label) for label in labels])
        axes.set(xlim=(0, longest * 1.25 or 1), ylim=(max(len(labels), 1) - 0.5, -0.5))
        axes.tick_params(axis="y", length=0)
        _ticks(axes.xaxis, compact if show is number else show, count=3)
        axes.grid(axis="x")
        return _finish(axes, title, handles, list(series))


def lines(
    series: Mapping[str, Points],
    *,
    title: str,
    x_label: str = "",
    y_label: str = "",
    log_x: bool = False,
    show_x: Format = compact,
    show_y: Format = compact,
) -> Markup:
    """Draw a line through each series' (xs, ys), on a scale that starts at zero."""
    with _axes(3.0, x_label, y_label) as axes:
        handles = [
            axes.plot(xs, ys, color=_colour(place), marker="o" if len(xs) <= 30 else "", ms=4)[0]
            for place, (xs, ys) in enumerate(series.values())
        ]
        if log_x:
            axes.set_xscale("log", base=2)
        top = max((max(ys, default=0) for _, ys in series.values()), default=0)
        axes.set_ylim(0, top * 1.1 or 1)
        _ticks(axes.xaxis, show_x, log=log_x)
        _ticks(axes.yaxis, show_y)
        axes.grid(axis="y")
        return _finish(axes, title, handles, list(series))


def histogram(
    edges: Sequence[float],
    counts: Sequence[float],
    *,
    title: str,
    x_label: str = "",
    y_label: str = "",
    log_x: bool = False,
    show_x: Format = compact,
) -> Markup:
    """Draw counts that are binned already, as `numpy.histogram` gives them."""
    with _axes(2.7, x_label, y_label) as axes:
        axes.stairs(counts, edges, fill=True, color=COLOURS[0])
        if log_x:
            axes.set_xscale("log")
        _ticks(axes.xaxis, show_x, log=log_x, count=4)
        _ticks(axes.yaxis, compact)
        axes.grid(axis="y")
        return _finish(axes, title)


def scatter(
    series: Mapping[str, Points], *, title: str, x_label: str = "", y_label: str = ""
) -> Markup:
    """Draw each series' (xs, ys) as dots. A dot costs 100 bytes, so pass a sample."""
    with _axes(3.2, x_label, y_label) as axes:
        handles = [
            axes.scatter(xs, ys, s=14, color=_colour(place), alpha=0.45, linewidths=0)
            for place, (xs, ys) in enumerate(series.values())
        ]
        axes.update_datalim([(0, 0)])
        axes.set_xlim(left=0)
        axes.set_ylim(bottom=0)
        _ticks(axes.xaxis, compact)
        _ticks(axes.yaxis, compact)
        axes.grid()
        return _finish(axes, title, handles, list(series))


@contextmanager
def _axes(
    height: float, x_label: str, y_label: str, width: float = _WIDTH_INCHES
) -> Iterator[Axes]:
    with _STYLE_LOCK, matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", r"Glyph \d+|Matplotlib currently does not support")
        axes = Figure((width, height), layout="constrained").add_subplot()
        axes.set(xlabel=printable(x_label), ylabel=printable(y_label))
        yield axes


def _colour(place: int) -> str:
    return COLOURS[place % len(COLOURS)]


def _label(text: str) -> str:
    """Shorten from the middle: paths and class names differ at either end."""
    text, half = printable(text), _LABEL_CHARACTERS // 2
    return text if len(text) <= _LABEL_CHARACTERS else f"{text[: half - 1]}…{text[-half:]}"


def _ticks(axis: Axis, show: Format, *, log: bool = False, count: int = 5) -> None:
    if not log:
        whole = axis.get_view_interval()[1] >= count
        axis.set_major_locator(ticker.MaxNLocator(count, steps=[1, 2, 5, 10], integer=whole))
    axis.set_major_formatter(ticker.FuncFormatter(lambda value, _: show(value)))
    axis.set_minor_formatter(ticker.NullFormatter())


def _finish(
    axes: Axes, title: str, handles: Sequence[Any] = (), names: Sequence[str] = ()
) -> Markup:
    figure = axes.figure
    assert isinstance(figure, Figure)
    if len(names) > 1:
        labels = [_label(name) for name in names]
        columns = max(1, 44 // (max(map(len, labels)) + 6))
        legend = figure.legend(
            handles,
            ["-"] * len(labels),
            loc="outside upper center",
            ncols=columns,
            handlelength=1.2,
        )
        # Set afterwards, since matplotlib before 3.10 leaves out a label that begins with "_".
        for text, label in zip(legend.get_texts(), labels, strict=True):
            text.set_text(label)
    buffer = io.StringIO()
    blank = dict.fromkeys(("Creator", "Date", "Format", "Type"))
    figure.savefig(buffer, format="svg", metadata=blank)
    body = buffer.getvalue().partition("<svg ")[2]
    return Markup(f'<svg class="chart" role="img" aria-label="{escape(printable(title))}" {body}')
