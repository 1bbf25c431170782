"""The result of `match`."""

from dataclasses import dataclass
from typing import Literal

from holdback.results.common import ModelSummary, Result, Verdict
from holdback.results.endpoint import Traffic
from holdback.settings.trace import MatchSettings

Relation = Literal["same", "related", "different"]

RELATED_DISTANCE = 0.05


@dataclass(frozen=True, kw_only=True)
class Placement:
    """Where one output vector lies."""

    tokens: int
    spread: float
    """The standard deviation of its values, in nats."""
    distance: float
    """The RMS of what lies outside the model's subspace, over `spread`."""
    radius: float | None
    """1 on the model's ellipsoid. None where the model has no final norm."""
    radius_stderr: float | None


@dataclass(frozen=True, kw_only=True)
class Comparison:
    channel: str
    route: str
    placements: tuple[Placement, ...]
    distance: float
    radius: float | None
    """With `distance`, the median of the placements'."""
    on_ellipsoid: bool | None
    same_distance: float
    """Up to this, a distance is explained by how exactly the values could be read."""
    related_distance: float


@dataclass(frozen=True, kw_only=True)
class MatchResult(Result):
    kind: str = "match"
    settings: MatchSettings
    model: ModelSummary | None
    """None for a GGUF file."""
    served_model: str | None
    relation: Relation | None
    margin: float | None
    """The factor by which the deciding figure clears the nearest limit of its relation."""
    comparison: Comparison | None
    reasons: tuple[str, ...]
    traffic: Traffic

    @property
    def verdict(self) -> Verdict | None:
        """A relation is an answer and no leak, so only the lack of one sets the exit code."""
        return None if self.relation else "inconclusive"
