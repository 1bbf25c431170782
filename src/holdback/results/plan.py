"""The result of `plan`."""

from dataclasses import dataclass
from typing import Literal

from holdback.results.common import ModelSummary, Result
from holdback.results.reading import DataSummary
from holdback.settings.plan import PlanSettings

Decision = Literal["clear", "too close", "uninformative"]


@dataclass(frozen=True, kw_only=True)
class Score:
    """The resilience score: the loss with these layers drawn at random."""

    layers: tuple[int, ...]
    mean: float
    stderr: float | None
    """Over rows and seeds together."""
    by_seed: tuple[float, ...]
    rows: int

    @property
    def is_prefix(self) -> bool:
        return self.layers[0] == 0


@dataclass(frozen=True, kw_only=True)
class Choice:
    """What the rule picks at one ε."""

    epsilon: float
    private_layers: tuple[int, ...] | None
    clear: bool


@dataclass(frozen=True, kw_only=True)
class FreeCopier:
    """A copier who makes no query and trains nothing."""

    name: str
    recovery: float | None
    """None where the copier's start already matches the victim."""
    stderr: float | None
    start: str
    """What the copier would have with nothing published."""
    loss: float
    start_loss: float
    victim_loss: float
    rows: int


@dataclass(frozen=True, kw_only=True)
class PlanResult(Result):
    kind: Literal["plan"] = "plan"
    model: ModelSummary
    settings: PlanSettings
    private_layers: tuple[int, ...] | None
    """The smallest prefix whose score reaches the threshold, or None if none does."""
    private_share: float | None
    decision: Decision
    clear_layers: tuple[int, ...] | None
    """The smallest prefix that is above the threshold by more than its error."""
    victim_loss: float
    full_score: float
    full_stderr: float | None
    threshold: float
    scores: tuple[Score, ...]
    choices: tuple[Choice, ...]
    relative: str | None
    copiers: tuple[FreeCopier, ...]
    rows_read: int
    tokens_read: int
    data: tuple[DataSummary, ...]
    streamed: bool
