"""The result of `mark`."""

from dataclasses import dataclass
from typing import Literal

from holdback.core.results import DataSummary, ModelSummary, Result


@dataclass(frozen=True, kw_only=True)
class MarkResult(Result):
    kind: Literal["mark"] = "mark"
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


@dataclass(frozen=True, kw_only=True)
class TextMarkResult(Result):
    kind: Literal["text-mark"] = "text-mark"
    model: ModelSummary
    file: str
    """In the run folder."""
    mark_version: int
    marked_tokens: int
    cap: float
    """No bias is further from 0."""
    divergence: float
    """KL(unmarked ‖ marked) in nats a token on the model's own answers, as the mean of the keys tried."""
    largest_divergence: float
    tried_keys: int
    scored_tokens: int
    data: tuple[DataSummary, ...]
