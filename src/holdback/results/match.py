"""The result of `match`."""

from dataclasses import dataclass
from typing import Literal

from holdback.results.common import ModelSummary, Result, Verdict
from holdback.results.endpoint import Traffic
from holdback.settings.trace import MatchSettings

Relation = Literal["same", "related", "different"]

Origin = Literal["yours", "base", "unrelated"]
MarkSource = Literal["weights", "states", "outputs"]

RELATED_DISTANCE = 0.05
FOUND_BELOW = 1e-6
"""A corrected p-value under this names the customer."""


@dataclass(frozen=True, kw_only=True)
class MarkFinding:
    """One customer's strongest test."""

    customer: str
    p_value: float = 1.0
    """Corrected for the number of customers and of tests. It is 1 if nothing could be tested."""
    found: bool = False
    z: float | None = None
    source: MarkSource | None = None
    """What of the suspect was looked at."""
    layer: int | None = None
    """The layer whose output carried the mark. None is the mark on the weights."""


@dataclass(frozen=True, kw_only=True)
class Slope:
    """How much of the owner's change from the base the suspect has: 1 is all of it, and 0 none."""

    removed: int
    """How many of each matrix's leading directions were left out, of both the owner's change and the suspect's."""
    slope: float
    stderr: float
    residual: float
    """The suspect's distance from the owner's weights, over that of the base."""
    unevenness: float
    """The mean square of the matrices' own slopes about this one, where 1 is what a descendant may have."""


@dataclass(frozen=True, kw_only=True)
class Lineage:
    """The suspect's weights against the owner's."""

    undone: tuple[str, ...]
    """The permutations, scalings and rotations that were found."""
    matrices: int
    similarity: float | None
    """The median cosine of the matrices that could be compared."""
    base: str | None = None
    slopes: tuple[Slope, ...] = ()


@dataclass(frozen=True, kw_only=True)
class TextTest:
    """A server's likeliest next token against one model's, after prompts where that model stands out."""

    model: str
    route: str
    prompts: int
    """Each cost one generated token."""
    agreed: int
    passed: bool | None
    """None if the test ended before it was clear."""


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
    """The owner's. None for a GGUF file."""
    served_model: str | None
    relation: Relation | None
    margin: float | None
    """The factor by which the deciding figure clears the nearest limit of its relation."""
    comparison: Comparison | None
    reasons: tuple[str, ...]
    traffic: Traffic
    origin: Origin | None = None
    origin_reason: str = ""
    marks: tuple[MarkFinding, ...] = ()
    bases: tuple[str, ...] = ()
    lineage: Lineage | None = None
    text_tests: tuple[TextTest, ...] = ()
    mark_tokens: int = 0
    """How many tokens of the suspect's states, outputs or text were tested for marks."""

    @property
    def verdict(self) -> Verdict | None:
        """An origin or a relation is an answer and no leak, so only the lack of both sets the exit code."""
        return None if self.origin or self.relation else "inconclusive"
