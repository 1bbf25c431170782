"""The result of `mark`."""

from dataclasses import dataclass
from typing import Literal

from holdback.results.common import ModelSummary, Result
from holdback.results.reading import DataSummary
from holdback.settings.trace import MarkSettings


@dataclass(frozen=True, kw_only=True)
class MarkResult(Result):
    kind: Literal["mark"] = "mark"
    settings: MarkSettings
    model: ModelSummary
    """The unmarked model, which `match` needs."""
    customer: str
    folder: str
    """Below the run folder."""
    mark_version: int
    strength: float
    """The mark's RMS as a share of each matrix's."""
    divergence: float
    """KL(unmarked ‖ marked) in nats a token, in the saved precision."""
    scored_tokens: int
    data: tuple[DataSummary, ...]
    marked_parameters: int
    z: float
    """Of `match`'s test, on the files as they were written."""
