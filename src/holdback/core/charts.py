"""A chart as inline SVG, drawn once for wide screens and once for narrow ones."""

import io
import itertools
import math
from typing import Any

import matplotlib
from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogFormatter, MaxNLocator, PercentFormatter

from holdback.core.report import Chart, Series

_INK, _MUTED = "#1f2933", "#616e7c"
_COLOURS = ("#1f5fa8", "#b3261e", "#1e7145", "#a15c00", "#6b46a8", "#0e8a9a", "#c2408f")
_MARKERS = "oDs^vPX<>"
"""Seven colours and nine markers, so 63 series look different, also without colour."""
_LINES: dict[str, dict[str, Any]] = {
    "line": {"marker": ""},
    "marked": {},
    "dashed": {"marker": "", "linestyle": "--", "zorder": 3},
    "points": {"markersize": 7, "fillstyle": "none", "linestyle": "none"},
}
_STYLE = {
    "axes.edgecolor": _MUTED,
    "axes.labelcolor": _INK,
    "axes.spines.right": False,
    "axes.spines.top": False,
    "font.family": "sans-serif",
    "font.size": 10,
    "svg.fonttype": "none",
    "text.parse_math": False,
    "xtick.color": _MUTED,
    "ytick.color": _MUTED,
}


def wide_svg(chart: Chart) -> Markup:
    return _svg(chart, (7.6, 3.7), legend_columns=3, ticks=8)


def narrow_svg(chart: Chart) -> Markup:
    return _svg(chart, (3.9, 4.0), legend_columns=2, ticks=4)


def _svg(chart: Chart, size: tuple[float, float], legend_columns: int, ticks: int) -> Markup:
    legend_rows = math.ceil((len(chart.series) + len(chart.marks)) / legend_columns)
    # A fixed salt makes the page the same bytes each time, and keeps the charts' element ids apart.
    with matplotlib.rc_context({**_STYLE, "svg.hashsalt": f"{chart.title} {size}"}):  # type: ignore[dict-item]
        figure = Figure(figsize=(size[0], size[1] + 0.2 * max(0, legend_rows - 2)), layout="constrained")
        axes = figure.subplots()
        for place, series in enumerate(chart.series):
            _plot(axes, chart, series, place if series.look is None else series.look)
        for line, dashes in zip(chart.marks, itertools.cycle(["--", ":", "-."])):
            across = axes.axvline if line.axis == "x" else axes.axhline
            across(line.at, color=_INK, linestyle=dashes, linewidth=1, label=line.label)
        _lay_out(axes, chart, ticks)
        if axes.get_legend_handles_labels()[0]:
            figure.legend(loc="outside lower center", ncols=legend_columns, frameon=False, fontsize=9)
        text = io.StringIO()
        figure.savefig(text, format="svg", metadata=dict.fromkeys(["Creator", "Date", "Format", "Type"]))
    return Markup(text.getvalue()[text.getvalue().index("<svg") :])


def _plot(axes: Axes, chart: Chart, series: Series, look: int) -> None:
    y, errors = [math.nan if value is None else value for value in series.y], series.errors or None
    colour = _COLOURS[look % len(_COLOURS)]
    if series.style == "bars":
        bars = [each for each in chart.series if each.style == "bars"]
        width = 0.8 / len(bars)
        x = [x + (bars.index(series) + 0.5) * width - 0.4 for x in series.x]
        axes.bar(x, y, width, yerr=errors, color=colour, label=series.label)
        return
    style = {"marker": _MARKERS[look % len(_MARKERS)], "markersize": 4, **_LINES[series.style]}
    axes.errorbar(series.x, y, errors, color=colour, label=series.label, capsize=2, **style)
    for label, *spot in zip(series.point_labels, series.x, y, strict=False):
        offset = (0, -12 if look % 2 else 6)
        axes.annotate(label, (spot[0], spot[1]), offset, textcoords="offset points", ha="center", color=colour, size=8)
        axes.margins(0.08, 0.12)


def _lay_out(axes: Axes, chart: Chart, ticks: int) -> None:
    axes.set(xlabel=chart.x_label, ylabel=chart.y_label, axisbelow=True)
    axes.grid(axis="y", color="#e4e7eb")
    for axis, scale, log in ((axes.xaxis, axes.set_xscale, chart.log_x), (axes.yaxis, axes.set_yscale, chart.log_y)):
        if log:
            scale("log")
            # Users' names must not be read as formulas, so powers of ten cannot be formulas either.
            axis.set_major_formatter(lambda value, _: f"{value:.0e}".replace("+", "").replace("e0", "e"))
            axis.set_minor_formatter(LogFormatter(minor_thresholds=(0.9, 0.4)))
    if chart.categories:
        shown = range(0, len(chart.categories), 1 + len(chart.categories) // (2 * ticks + 1))
        long = len(shown) > 3 and max(map(len, chart.categories)) > 3
        slanted: dict[str, Any] = {"rotation": 30, "ha": "right"} if long else {}
        axes.set_xticks(shown, [chart.categories[index] for index in shown], **slanted)
    elif not chart.log_x and all(float(x).is_integer() for series in chart.series for x in series.x):
        axes.xaxis.set_major_locator(MaxNLocator(ticks, integer=True))
        axes.xaxis.set_major_formatter("{x:,.0f}")
    if chart.percent:
        low, high = axes.get_ylim()
        axes.set_ylim(max(-1, min(-0.02, low)), min(2, max(1.02, high)))
        axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
