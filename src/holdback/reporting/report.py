"""What a result says, in words, tables and charts, before it is drawn on a terminal or a page."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from holdback.results.common import ModelSummary, Verdict

if TYPE_CHECKING:
    from matplotlib.axes import Axes

Tone = Literal["good", "neutral", "unsure", "bad"]
TONES: dict[Verdict, Tone] = {"holds": "good", "inconclusive": "unsure", "leaks": "bad"}

INK, MUTED = "#1f2933", "#616e7c"
BLUE, RED, GREEN, AMBER, VIOLET, TEAL = COLOURS = ("#1f5fa8", "#b3261e", "#1e7145", "#a15c00", "#6b46a8", "#0e8a9a")


@dataclass(frozen=True, kw_only=True)
class Table:
    title: str
    header: tuple[str, ...]
    rows: Sequence[tuple[str, ...]]
    note: str = ""


@dataclass(frozen=True)
class Chart:
    title: str
    caption: str
    draw: Callable[["Axes"], None]
    """Called only when a page is made, so that Matplotlib is not imported before."""


@dataclass(frozen=True, kw_only=True)
class Finding:
    """One thing to act on. The terminal shows its title and fix, and the page all of it."""

    title: str
    tone: Tone
    evidence: Sequence[str]
    code: str = ""
    fix: str = ""


@dataclass(frozen=True, kw_only=True)
class Report:
    title: str
    subject: str
    """The model or the address."""
    tone: Tone
    headline: str
    details: Sequence[str] = ()
    caveat: str
    model: ModelSummary | None = None
    private_layers: tuple[int, ...] | None = None
    """With `model`, these are drawn as a stack of layers."""
    summary_tables: Sequence[Table] = ()
    """Shown everywhere."""
    findings: Sequence[Finding] = ()
    charts: Sequence[Chart] = ()
    further_tables: Sequence[Table] = ()
    """Shown on the page only."""
    tried: Sequence[str] = ()
    data: Sequence[str] = ()
