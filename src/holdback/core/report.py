"""What a result says, in words, tables and charts, before it is drawn on a terminal or a page.

In any sentence, text between backticks is shown as code.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from holdback.core.results import ModelSummary, Verdict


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


Tone = Literal["good", "neutral", "unsure", "bad"]
TONES: dict[Verdict, Tone] = {"holds": "good", "inconclusive": "unsure", "leaks": "bad"}


@dataclass(frozen=True, kw_only=True)
class Table:
    title: str
    header: tuple[str, ...]
    rows: Sequence[tuple[str, ...]]
    note: str = ""
    prose: bool = False
    """Whether the cells are sentences, which wrap and stand to the left."""


@dataclass(frozen=True, kw_only=True)
class Finding:
    """One thing to act on. The terminal shows its title and fix, and the page all of it."""

    title: str
    tone: Tone
    evidence: Sequence[str]
    code: str = ""
    fix: str = ""


@dataclass(frozen=True, kw_only=True)
class Steps:
    """Commands to run in order, for one purpose."""

    title: str
    before: Sequence[str]
    """What to know or to have first."""
    commands: Sequence[str]


@dataclass(frozen=True, kw_only=True)
class Report:
    title: str
    subject: str
    """The model or the address."""
    tone: Tone
    headline: str
    details: Sequence[str] = ()
    command: str = ""
    """What to run next. It stands under the headline and its details."""
    then: Sequence[str] = ()
    """The commands after that one."""
    lead_table: Table | None = None
    """It stands right under the headline."""
    steps: Sequence[Steps] = ()
    """In place of `command`, where the reader has a choice."""
    caveat: str
    model: ModelSummary | None = None
    private_layers: tuple[int, ...] | None = None
    """With `model`, these are drawn as a stack of layers."""
    summary_tables: Sequence[Table] = ()
    """Shown everywhere."""
    findings: Sequence[Finding] = ()
    charts: Sequence[Chart] = ()
    """One with a single point is not drawn."""
    further_tables: Sequence[Table] = ()
    """Shown on the page only."""
    tried: Sequence[str] = ()
    data: Sequence[str] = ()
