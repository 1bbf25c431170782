"""Drawing a page's charts takes longer than most runs on a tiny model. Only tests/report looks at the drawings."""

import math

from markupsafe import Markup

from holdback.core import charts

_draw = charts._svg
_drawn_kinds = set()


def words_alone(chart, *layout, **options):
    """The first chart of each kind is still drawn, to see that matplotlib takes it."""
    if (kind := _kind_of(chart)) not in _drawn_kinds:
        _draw(chart, *layout, **options)
        _drawn_kinds.add(kind)
    words = [chart.x_label, chart.y_label, *chart.categories, *(each.label for each in (*chart.series, *chart.marks))]
    return Markup("<svg><text>{}</text></svg>").format(" ".join(words))


def _kind_of(chart):
    """Its title and scales, and the sorts of value in each style of series."""
    series = frozenset(
        (each.style, min(len(each.x), 2), bool(each.point_labels), *map(_sorts, (each.x, each.y, each.errors)))
        for each in chart.series
    )
    return chart.title, chart.log_x, chart.log_y, series, _sorts(each.at for each in chart.marks)


def _sorts(values):
    return frozenset(map(_sort, values))


def _sort(value):
    if value is None or value == 0 or not math.isfinite(value):
        return str(value)
    return "positive" if value > 0 else "negative"
