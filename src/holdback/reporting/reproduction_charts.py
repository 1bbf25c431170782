"""A stored figure as a chart."""

import itertools
import math
from typing import TYPE_CHECKING, Any

from holdback.reporting.report import COLOURS, MUTED, Chart
from holdback.results.reproduction import Figure

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_LINES: dict[str, dict[str, Any]] = {
    "line": {},
    "marked": {"marker": "o", "markersize": 4},
    "dashed": {"linestyle": "--", "zorder": 3},
    "points": {"marker": "o", "markersize": 7, "fillstyle": "none", "linestyle": "none"},
}


def chart_of(figure: Figure) -> Chart:
    return Chart(figure.title, figure.caption, lambda axes: _draw(axes, figure))


def _draw(axes: "Axes", figure: Figure) -> None:
    bars = [series for series in figure.series if series.style == "bars"]
    for series, colour in zip(figure.series, itertools.cycle(COLOURS)):
        y, errors = [math.nan if value is None else value for value in series.y], series.errors or None
        if series.style == "bars":
            width = 0.8 / len(bars)
            x = [x + (bars.index(series) + 0.5) * width - 0.4 for x in series.x]
            axes.bar(x, y, width, yerr=errors, color=colour, label=series.label)
        else:
            axes.errorbar(series.x, y, errors, color=colour, label=series.label, **_LINES[series.style])
    for mark in figure.marks:
        (axes.axvline if mark.axis == "x" else axes.axhline)(mark.at, color=MUTED, linestyle=":", label=mark.label)
    axes.set(xlabel=figure.x_label, ylabel=figure.y_label)
    axes.set(xscale="log" if figure.log_x else "linear", yscale="log" if figure.log_y else "linear")
    if figure.categories:
        slanted: dict[str, Any] = {"rotation": 30, "ha": "right"} if len(figure.categories) > 3 else {}
        axes.set_xticks(range(len(figure.categories)), figure.categories, **slanted)
