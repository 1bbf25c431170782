"""A chart as data. Every page's charts are these, and `reproduce` stores its figures as these."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True, kw_only=True)
class Series:
    label: str
    x: tuple[float, ...]
    y: tuple[float | None, ...]
    errors: tuple[float, ...] = ()
    style: Literal["line", "marked", "dashed", "points", "bars"] = "marked"
    look: int | None = None
    """Series of the same look have the same colour and marker in every chart. Default: the place in this chart."""
    point_labels: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True)
class ReferenceLine:
    """A line across the chart, at one value of an axis."""

    label: str
    at: float
    axis: Literal["x", "y"] = "x"


@dataclass(frozen=True, kw_only=True)
class Chart:
    title: str
    caption: str
    x_label: str
    y_label: str
    series: tuple[Series, ...]
    marks: tuple[ReferenceLine, ...] = ()
    categories: tuple[str, ...] = ()
    """If given, the names of x = 0, 1, 2 and so on."""
    log_x: bool = False
    log_y: bool = False
    percent: bool = False
    """Whether y is a share. It is then shown from 0, or as low as −100%, to 100%."""

    @property
    def shows_a_trend(self) -> bool:
        """One point is a number, and belongs in a table."""
        return sum(value is not None for series in self.series for value in series.y) > 1 and (
            bool(self.categories) or len({x for series in self.series for x in series.x}) > 1
        )
