"""Matplotlib figures as inline SVG, drawn once for wide screens and once for narrow ones."""

import io

import matplotlib
from markupsafe import Markup
from matplotlib.figure import Figure
from matplotlib.ticker import LogFormatter

from holdback.reporting.report import INK, MUTED, Chart

_STYLE = {
    "axes.edgecolor": MUTED,
    "axes.labelcolor": INK,
    "axes.spines.right": False,
    "axes.spines.top": False,
    "font.family": "sans-serif",
    "font.size": 10,
    "svg.fonttype": "none",
    "text.parse_math": False,
    "xtick.color": MUTED,
    "ytick.color": MUTED,
}


def wide_svg(chart: Chart) -> Markup:
    return _svg(chart, (7.6, 3.7), legend_columns=3)


def narrow_svg(chart: Chart) -> Markup:
    return _svg(chart, (3.9, 4.0), legend_columns=2)


def _svg(chart: Chart, size: tuple[float, float], legend_columns: int) -> Markup:
    # A fixed salt makes the page the same bytes each time, and keeps the charts' element ids apart.
    with matplotlib.rc_context({**_STYLE, "svg.hashsalt": f"{chart.title} {size}"}):  # type: ignore[dict-item]
        figure = Figure(figsize=size, layout="constrained")
        chart.draw(axes := figure.subplots())
        axes.grid(axis="y", color="#e4e7eb")
        axes.set_axisbelow(True)
        for axis, scale in ((axes.xaxis, axes.get_xscale()), (axes.yaxis, axes.get_yscale())):
            # Users' names must not be read as formulas, so powers of ten cannot be formulas either.
            if scale == "log" and isinstance(axis.get_major_formatter(), LogFormatter):
                axis.set_major_formatter(lambda value, _: f"{value:.0e}".replace("+", "").replace("e0", "e"))
                axis.set_minor_formatter(LogFormatter(minor_thresholds=(0.9, 0.4)))
        if axes.get_legend_handles_labels()[0]:
            figure.legend(loc="outside lower center", ncols=legend_columns, frameon=False, fontsize=9)
        text = io.StringIO()
        figure.savefig(text, format="svg", metadata=dict.fromkeys(["Creator", "Date", "Format", "Type"]))
    return Markup(text.getvalue()[text.getvalue().index("<svg") :])
