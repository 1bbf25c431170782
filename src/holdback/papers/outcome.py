"""What an experiment, or one part of it, hands back."""

from dataclasses import dataclass, fields

from holdback.results.chart import Chart
from holdback.results.common import ModelSummary
from holdback.results.reproduction import Claim, DataTable, agreement


@dataclass(frozen=True, kw_only=True)
class Outcome:
    claims: tuple[Claim, ...] = ()
    tables: tuple[DataTable, ...] = ()
    figures: tuple[Chart, ...] = ()
    models: tuple[ModelSummary, ...] = ()
    not_tried: tuple[str, ...] = ()

    def __add__(self, other: "Outcome") -> "Outcome":
        return Outcome(**{part.name: getattr(self, part.name) + getattr(other, part.name) for part in fields(self)})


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
