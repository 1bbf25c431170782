"""The result of `reproduce`: a paper's claims beside what was measured, with its tables and figures."""

from dataclasses import dataclass, fields
from typing import Literal

from holdback.core.report import Chart
from holdback.core.results import ModelSummary, Result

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


@dataclass(frozen=True, kw_only=True)
class ExperimentOutcome:
    claims: tuple[Claim, ...] = ()
    tables: tuple[DataTable, ...] = ()
    figures: tuple[Chart, ...] = ()
    models: tuple[ModelSummary, ...] = ()
    not_tried: tuple[str, ...] = ()

    def __add__(self, other: "ExperimentOutcome") -> "ExperimentOutcome":
        return ExperimentOutcome(
            **{part.name: getattr(self, part.name) + getattr(other, part.name) for part in fields(self)}
        )


def measured(name: str, statement: str, paper: str, value: float, style: str, holds: bool, note: str = "") -> Claim:
    """A claim about one number, which is shown in the format `style`."""
    return Claim(
        name=name,
        statement=statement,
        paper=paper,
        measured=format(value, style),
        value=float(value),
        agreement=agreement(holds),
        note=note,
    )
