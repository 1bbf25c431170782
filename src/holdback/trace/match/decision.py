"""Where a suspect comes from, decided from measurements. Nothing here reads a model or a sentence.

Three rules hold throughout:

- "yours" needs a mark, or evidence that no known ancestor of the owner's model explains.
- "base" and "unrelated" need nearly all of the owner's matrices to have been compared.
- Anything else is no origin, with a code that says why.

The limits were chosen on the pairs of models in docs/figures.md, and give no p-value.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from holdback.trace.match.result import MarkFinding, Origin, OriginCode, Slope

RELATED = 0.7
"""The median cosine from which two models' matrices are versions of each other."""
UNRELATED = 0.35
"""Models that share only their random start stay below this cosine."""
ENOUGH_COMPARED = 0.9
"""The share of the owner's weights that an origin other than "yours" must rest on."""
RESIZED_EMBEDDING = 0.6
"""From this fit on, the suspect's embedding may be the owner's, rotated, narrowed or widened."""

LEAST_SLOPE_OF_A_COPIED_MATRIX = 0.7

_LARGEST_STDERR = 0.08
_LARGEST_FIRST_STDERR = 0.048
_LARGEST_SLOPE_OF_A_BASE = 0.3
_LEAST_SLOPE_OF_A_MERGE = 0.03
_KEPT_BY_A_MERGE = 0.8
"""Of its slope, as the leading directions are left out."""
_LEAST_SLOPE_OF_A_COPY = 0.95
_LARGEST_FALL = 0.08
"""Of the slope, as the leading directions are left out. Whatever its rate, a sibling's falls by about twice that."""
_LORA_RESIDUAL = 0.6
ROUNDING = 1e-3

Ancestry = Literal["known", "none", "not_named", "unusable"]
"""Of the owner's model: every ancestor could be opened; the owner states that there is none; nobody said; or one
exists that could not be opened."""


@dataclass(frozen=True, kw_only=True)
class Control:
    """The suspect, measured against the owner's change from one ancestor."""

    name: str
    public: bool
    similarity: float
    """The median cosine of the owner's matrices with the ancestor's."""
    slopes: tuple[Slope, ...]
    """With more and more leading directions left out. Empty if the owner changed none of the compared matrices."""
    copied: int = 0
    """How many single matrices hold most of the owner's change."""


@dataclass(frozen=True, kw_only=True)
class WeightEvidence:
    similarity: float | None
    """The median cosine of the owner's matrices with the suspect's. None if no two could be paired."""
    highest_similarity: float | None
    share_compared: float
    """Of the weights in the owner's layers, those that were paired or looked for."""
    share_found: float
    """Those of which the suspect has a version."""
    has_more_matrices: bool
    """The suspect has more layers than the owner's model, or more in a layer."""
    same_width: bool
    embedding_is_unrelated: bool
    """False also if the embeddings could not be compared."""
    is_exact_copy: bool
    ancestry: Ancestry
    controls: tuple[Control, ...]
    base_is_assumed: bool
    """The suspect is an adapter, and was applied to the owner's base for lack of its own."""
    has_other_models: bool = False
    """The suspect's folder holds further weights, which were not read."""


@dataclass(frozen=True)
class OriginDecision:
    origin: Origin | None
    code: OriginCode
    control: Control | None = None
    """The one that decided."""


def decide_from_weights(evidence: WeightEvidence) -> OriginDecision:
    decision = _from_what_was_read(evidence)
    if decision.origin in ("base", "unrelated") and evidence.has_other_models:
        return OriginDecision(None, "other_models", decision.control)
    return decision


def _from_what_was_read(evidence: WeightEvidence) -> OriginDecision:
    if evidence.similarity is None or evidence.similarity < RELATED:
        return _when_not_alike(evidence)
    if not evidence.controls:
        return _without_every_control(evidence)

    decision = _against_all(evidence.controls)
    if decision.origin == "base" and evidence.base_is_assumed:
        return OriginDecision(None, "adapter_base_unknown", decision.control)
    # The owner's work may lie in the suspect's other matrices, or in those of the owner that were not found.
    if decision.origin == "base" and evidence.has_more_matrices:
        return OriginDecision(None, "more_matrices", decision.control)
    if decision.code in ("lacks_your_tuning", "nothing_tuned") and evidence.share_found < ENOUGH_COMPARED:
        return OriginDecision(None, "too_little_compared", decision.control)
    # An ancestor that could not be opened might explain what the others do not.
    if decision.origin == "yours" and evidence.ancestry != "known":
        return _without_every_control(evidence)
    return decision


def _when_not_alike(evidence: WeightEvidence) -> OriginDecision:
    if evidence.base_is_assumed:
        return OriginDecision(None, "adapter_base_unknown")
    if not evidence.same_width:
        # No matrix has the same shape, so the embedding is all that can be compared.
        if evidence.embedding_is_unrelated:
            return OriginDecision("unrelated", "other_width_and_embedding")
        return OriginDecision(None, "other_width")
    if evidence.share_compared < ENOUGH_COMPARED:
        return OriginDecision(None, "too_little_compared")
    if not evidence.embedding_is_unrelated:
        return OriginDecision(None, "not_aligned")
    if evidence.similarity is not None and evidence.similarity >= UNRELATED:
        return OriginDecision(None, "not_aligned")
    if evidence.highest_similarity is not None and evidence.highest_similarity >= RELATED:
        return OriginDecision(None, "not_aligned")
    return OriginDecision("unrelated", "other_weights")


def _without_every_control(evidence: WeightEvidence) -> OriginDecision:
    if evidence.is_exact_copy:
        return OriginDecision("yours", "exact_copy")
    if evidence.ancestry == "none":
        return OriginDecision("yours", "close_and_no_base")
    if evidence.ancestry == "unusable":
        return OriginDecision(None, "base_unusable")
    return OriginDecision(None, "base_not_named")


def _against_all(controls: Sequence[Control]) -> OriginDecision:
    """The suspect is the owner's only if it is so against every ancestor."""
    # A model that is far from the owner's is no ancestor of it, whoever named it.
    decisions = [decide_against(control) for control in controls if control.similarity >= RELATED]
    if not decisions:
        return OriginDecision(None, "far_from_base")
    explained = [decision for decision in decisions if decision.origin == "base"]
    for decision in explained:
        if decision.control and decision.control.public:
            return decision
    if explained:
        return explained[0]
    for decision in decisions:
        if decision.origin is None:
            return decision
    return decisions[0]


def decide_against(control: Control) -> OriginDecision:
    """A descendant is the owner's weights plus something else, so it holds the owner's change exactly once.

    Its slope is 1, in every matrix and every direction. A *sibling*, tuned from the same base on the same data, can
    also reach a slope of 1. But what it shares lies mostly in the leading directions, and varies between matrices.
    """
    if not control.slopes:
        return OriginDecision(None, "nothing_tuned", control)
    slopes = exact_slopes(control)
    if not slopes or slopes[0].stderr > _LARGEST_FIRST_STDERR:
        return OriginDecision(None, "changed_too_much", control)
    last = slopes[-1]
    if last.slope + 3 * last.stderr < _LARGEST_SLOPE_OF_A_BASE:
        if control.copied:
            return OriginDecision(None, "some_matrices_yours", control)
        if _may_be_a_merge(slopes):
            return OriginDecision(None, "partly_your_tuning", control)
        return OriginDecision("base", "lacks_your_tuning", control)
    if _holds_it_as_a_descendant(slopes):
        return OriginDecision("yours", "holds_your_tuning", control)
    return OriginDecision(None, "partly_your_tuning", control)


def exact_slopes(control: Control) -> tuple[Slope, ...]:
    """Those that are exact enough to mean something."""
    return tuple(each for each in control.slopes if each.stderr <= _LARGEST_STDERR)


def _may_be_a_merge(slopes: Sequence[Slope]) -> bool:
    """A merge holds the same share of the owner's change in every direction."""
    first, last = slopes[0], slopes[-1]
    if last.slope - 3 * last.stderr < _LEAST_SLOPE_OF_A_MERGE:
        return False
    return last.slope >= _KEPT_BY_A_MERGE * first.slope


def _holds_it_as_a_descendant(slopes: Sequence[Slope]) -> bool:
    last = slopes[-1]
    if last.slope + 3 * last.stderr < _LEAST_SLOPE_OF_A_COPY:
        return False
    if not _is_even(last):
        return False
    if not all(_is_in_a_descendants_range(each) for each in slopes):
        return False
    # A LoRA on top of the owner's model moves the leading directions, and leaves the others nearly as they were.
    strict = [last] if last.residual <= _LORA_RESIDUAL else slopes
    if any(_is_above_one(each) for each in strict):
        return False
    fall = strict[0].slope - last.slope
    return fall <= _LARGEST_FALL + 3 * last.stderr


def _is_even(slope: Slope) -> bool:
    """A descendant's unevenness is a mean of squares of standard normals, one a matrix."""
    stderr = (2 / slope.matrices) ** 0.5
    return bool(slope.unevenness <= max(1.5, 1 + 3 * stderr))


def _is_in_a_descendants_range(slope: Slope) -> bool:
    """A sibling as far from the base as the owner has 1 − residual²/2. One that went the same way further has more."""
    error = 3 * slope.stderr + ROUNDING
    lowest = 1 - min(0.3, slope.residual**2 / 4) - error
    highest = 1 + 0.3 * slope.residual + error
    return lowest <= slope.slope <= highest


def _is_above_one(slope: Slope) -> bool:
    return slope.slope > 1 + min(0.1 * slope.residual, 0.1) + 3 * slope.stderr + ROUNDING


def text_cannot_decide(
    ancestry: Ancestry, similarities: Sequence[float], untuned_from: Control | None
) -> OriginDecision | None:
    """Why a server's text can give no origin, if it cannot. `similarities` are the owner's with each ancestor."""
    if untuned_from:
        return OriginDecision(None, "nothing_tuned", untuned_from)
    if ancestry == "unusable":
        return OriginDecision(None, "base_unusable")
    if ancestry == "not_named":
        return OriginDecision(None, "base_not_named")
    if ancestry == "known" and max(similarities) < RELATED:
        # The true base would differ from these wherever the owner's model does, and pass for it.
        return OriginDecision(None, "far_from_base")
    return None


def decide_from_text(*, like_yours: bool | None, like_a_base: bool) -> OriginDecision:
    """`like_yours` is None if that test ended before it was clear."""
    if like_yours:
        return OriginDecision("yours", "answers_as_yours")
    if like_a_base:
        return OriginDecision("base", "answers_as_base")
    if like_yours is None:
        return OriginDecision(None, "answers_unclear")
    return OriginDecision(None, "answers_as_neither")


def with_marks(decision: OriginDecision, marks: Sequence[MarkFinding]) -> OriginDecision:
    """A mark that is found outweighs all else. One that is not found changes nothing."""
    if any(mark.found for mark in marks):
        return OriginDecision("yours", "mark", decision.control)
    return decision
