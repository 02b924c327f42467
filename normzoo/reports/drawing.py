"""Panels, axes and legends, in colours that colour-blind readers can tell apart."""

import io
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm, Normalize, SymLogNorm
from matplotlib.figure import Figure
from matplotlib.ticker import LogFormatterSciNotation, LogLocator

from .verdicts import Estimate

Intervals = dict[str, dict[float, Estimate]]  # by arm, and by place on the x axis
Styles = dict[str, dict[str, Any]]  # by arm

# Okabe and Ito's palette, without its yellow. Line styles tell the runs apart as well.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
_LINE_STYLES = ("-", "--", "-.", ":")
_COLUMNS = 3
_LOG_ABOVE_RANGE = 30  # an axis whose values span more than this factor is logarithmic


def png(figure: Figure) -> bytes:
    stream = io.BytesIO()
    figure.savefig(stream, format="png")
    return stream.getvalue()


def pdf(figure: Figure) -> bytes:
    """Returns the same bytes each time, with TrueType fonts, since many publishers refuse Type 3."""
    stream = io.BytesIO()
    with matplotlib.rc_context({"pdf.fonttype": 42}):
        figure.savefig(stream, format="pdf", metadata={"CreationDate": None})
    return stream.getvalue()


class _NotebookFigure(Figure):
    """Displays in a notebook that has never used pyplot."""

    _repr_png_ = png


def styles() -> Iterator[dict[str, Any]]:
    pairs = zip(itertools.cycle(COLOURS), itertools.cycle(_LINE_STYLES))
    return ({"color": colour, "linestyle": style, "linewidth": 1.4} for colour, style in pairs)


def styles_for(names: Iterable[str]) -> Styles:
    return dict(zip(dict.fromkeys(names), styles(), strict=False))


def create_panels(count: int, height: float = 2.7, width: float = 4.2) -> tuple[Figure, list[Axes]]:
    columns = 2 if count == 4 else min(count, _COLUMNS)
    rows = math.ceil(count / columns)
    figure = _NotebookFigure(figsize=(width * columns, height * rows + 0.4), dpi=110, layout="constrained")
    return figure, [figure.add_subplot(rows, columns, index + 1) for index in range(count)]


def fix_margins(figure: Figure) -> None:
    """Sets fixed margins, for panels with short labels and no legend. Fitting them takes longer than the drawing."""
    width, height = figure.get_size_inches()
    figure.set_layout_engine(None)
    figure.subplots_adjust(0.6 / width, 0.5 / height, 1 - 0.5 / width, 1 - 0.3 / height, wspace=0.33, hspace=0.55)


def spans_decades(values: np.ndarray) -> bool:
    finite = values[np.isfinite(values)]
    positive = finite[finite > 0]
    return bool(len(positive) and finite.min() >= 0 and positive.max() > _LOG_ABOVE_RANGE * positive.min())


def colour_scale(values: np.ndarray) -> Normalize:
    """Returns a logarithmic scale where the values span decades, with a linear part if some are 0 or below."""
    finite = values[np.isfinite(values)]
    if not spans_decades(np.abs(finite)):
        return Normalize()
    return LogNorm() if finite.min() > 0 else SymLogNorm(np.abs(finite[finite != 0]).min())


def label_axes(axes: Axes, x: str, y: str, may_be_log: bool = True) -> None:
    axes.set(xlabel=x, ylabel=y)
    axes.grid(alpha=0.25)
    if may_be_log and spans_decades(np.concatenate([np.asarray(line.get_ydata(), dtype=float) for line in axes.lines])):
        axes.set_yscale("log")


def set_log_x(axes: Axes) -> None:
    """Labels a short axis at 1, 2 and 5, where matplotlib's own labels would run into each other."""
    axes.set_xscale("log")
    axes.xaxis.set_minor_locator(LogLocator(subs=(2, 5)))
    axes.xaxis.set_minor_formatter(LogFormatterSciNotation(minor_thresholds=(1, math.inf)))


def draw_intervals(axes: Axes, arms: Intervals, style_of: Styles) -> dict[str, Any]:
    """Draws a line with error bars for each arm, on a logarithmic axis if it can be, and returns the lines."""
    ticks, lines = sorted({x for found in arms.values() for x in found}), {}
    for place, (name, found) in enumerate(arms.items()):
        xs, apart = np.array(sorted(found)), 0.02 * (place - (len(arms) - 1) / 2)  # so that no bar hides another
        means, margins = [found[x].mean for x in xs], [found[x].margin or 0 for x in xs]
        xs = xs * (1 + apart) if ticks[0] > 0 else xs + apart * np.ptp(ticks) / 2
        lines[name] = axes.errorbar(xs, means, margins, marker="o", markersize=4, capsize=2, **style_of[name])
    axes.set_xscale("log" if ticks[0] > 0 else "linear")
    axes.set_xticks(ticks, [f"{tick:.10g}" for tick in ticks])
    axes.minorticks_off()
    return lines


def add_legend(figure: Figure, names: Sequence[str], lines: Sequence[Any]) -> None:
    fitting = int(figure.get_figwidth() / (0.7 + 0.085 * max(map(len, names))))
    labels = [f" {name}" for name in names]  # matplotlib hides a label that starts with _
    legend = figure.legend(lines, labels, loc="outside upper center", ncols=max(1, fitting), frameon=False)
    for text in legend.get_texts():
        text.set_parse_math(False)  # a $ in a run's name is text
