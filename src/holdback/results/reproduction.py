"""The result of `reproduce`: a paper's claims beside what was measured, with its tables and figures."""

from dataclasses import dataclass
from typing import Literal

from holdback.results.chart import Chart
from holdback.results.common import ModelSummary, Result
from holdback.settings.reproduce import ReproductionSettings

Agreement = Literal["agrees", "disagrees", "not tested"]


@dataclass(frozen=True, kw_only=True)
class Claim:
    name: str
    """A key for scripts, unique in the result."""
    statement: str
    paper: str
    """The paper's value, as it gives it."""
    measured: str | None = None
    value: float | None = None
    """The measured value, where it is one number."""
    agreement: Agreement = "not tested"
    note: str = ""


@dataclass(frozen=True, kw_only=True)
class DataTable:
    title: str
    header: tuple[str, ...]
    rows: tuple[tuple[str, ...], ...]
    note: str = ""


@dataclass(frozen=True, kw_only=True)
class ReproductionResult(Result):
    kind: str = "reproduce"
    settings: ReproductionSettings
    paper: str
    """Its title."""
    scope: str
    """What was run, and so how far the result reaches."""
    claims: tuple[Claim, ...]
    tables: tuple[DataTable, ...]
    figures: tuple[Chart, ...]
    models: tuple[ModelSummary, ...]


def agreement(holds: bool) -> Agreement:
    return "agrees" if holds else "disagrees"
