"""What a result says, in words, tables and charts, before it is drawn on a terminal or a page.

In any sentence, text between backticks is shown as code.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from holdback.results.chart import Chart
from holdback.results.common import ModelSummary, Verdict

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
