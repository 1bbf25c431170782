"""The result of `match`."""

from dataclasses import dataclass
from typing import Literal

from holdback.auditing.result import Traffic
from holdback.core.results import ModelSummary, Result, Verdict

Relation = Literal["same", "related", "different"]

Origin = Literal["yours", "base", "unrelated"]
OriginCode = Literal[
    # Why it is "yours".
    "mark",
    "exact_copy",
    "close_and_no_base",
    "holds_your_tuning",
    "answers_as_yours",
    # Why it is "base".
    "lacks_your_tuning",
    "answers_as_base",
    # Why it is "unrelated".
    "other_weights",
    "other_width_and_embedding",
    # Why there is no origin.
    "partly_your_tuning",
    "some_matrices_yours",
    "other_models",
    "nothing_tuned",
    "changed_too_much",
    "other_width",
    "not_aligned",
    "too_little_compared",
    "more_matrices",
    "adapter_base_unknown",
    "base_not_named",
    "base_unusable",
    "far_from_base",
    "answers_unclear",
    "answers_as_neither",
    "server_stopped",
    "last_layer_only",
    "text_only",
]
MarkSource = Literal["weights", "states", "outputs", "text"]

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
    """The layer whose output carried the mark. None is the mark on the weights, or the text mark."""
    in_text: bool = False
    """True for the text mark, which the guard puts on a key's answers."""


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
    matrices: int = 0
    """How many it is taken over."""


@dataclass(frozen=True, kw_only=True)
class Lineage:
    """The suspect's weights against the owner's."""

    undone: tuple[str, ...]
    """The permutations, scalings and rotations that were found."""
    matrices: int
    """How many of the owner's were paired with one of the suspect's."""
    similarity: float | None
    """The median cosine of the matrices that could be compared."""
    base: str | None = None
    """The ancestor against which `slopes` were measured."""
    slopes: tuple[Slope, ...] = ()
    share_compared: float | None = None
    """Of the weights in the owner's layers, the share in matrices that were paired, or looked for unit by unit."""
    share_found: float | None = None
    """The share in matrices of which the suspect has a version."""
    not_found: tuple[str, ...] = ()
    """The names, within a layer, of the others."""
    rearranged: int = 0
    """How many matrices the suspect stores fused, cut apart, reordered or under another name."""
    embedding_fit: float | None = None
    """How much of the narrower embedding the other explains. Measured only where the two cannot be aligned."""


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
    origin_code: OriginCode | None = None
    origin_reason: str = ""
    """`origin_code` as a sentence."""
    marks: tuple[MarkFinding, ...] = ()
    bases: tuple[str, ...] = ()
    """The ancestors of the owner's model that were the controls."""
    private_bases: tuple[str, ...] = ()
    """Those of them that are not known to be public."""
    lineage: Lineage | None = None
    text_tests: tuple[TextTest, ...] = ()
    mark_tokens: int = 0
    """How many tokens of the suspect's states, outputs or text were tested for marks."""

    @property
    def verdict(self) -> Verdict | None:
        """An origin or a relation is an answer and no leak, so only the lack of both sets the exit code."""
        return None if self.origin or self.relation else "inconclusive"
