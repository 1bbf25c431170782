"""Testing for the text mark: which tokens does a suspect write more often than the owner's model would?

As for the other marks, the evidence is one vector, worked out before any customer's pattern is drawn. Its product with
a pattern that the suspect never saw is standard normal, so no choice made here can name an innocent customer.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from holdback.guarding.text_mark import pattern_key, pattern_values
from holdback.model.batches import Row
from holdback.model.opening import Model
from holdback.model.weights import Weights
from holdback.trace.marks.evidence import corrected
from holdback.trace.marks.patterns import Secret
from holdback.trace.marks.text_tokens import Answers, Counts, expected_counts, markable_tokens, most_varied
from holdback.trace.match.result import FOUND_BELOW, MarkFinding, MarkSource

_UNCUT_SHARE = 0.95
"""A suspect's own habits move a few tokens far more than a mark does, so the largest values are cut."""
_FITS = 4


@dataclass(frozen=True)
class TextEvidence:
    source: MarkSource
    texts: tuple[str, ...]
    values: torch.Tensor
    """One for each token in `texts`. Their length is 1, or 0 if the suspect does not differ from the owner's model."""

    def z(self, secret: Secret, customer: str) -> float:
        pattern = pattern_values(pattern_key(secret.value, customer), self.texts)
        return float(self.values @ torch.tensor(pattern, dtype=torch.float64))

    def finding(self, secret: Secret, customer: str, comparisons: int) -> MarkFinding:
        """`comparisons` counts all customers, times all tests that could have been run."""
        z = self.z(secret, customer)
        p_value = corrected(z, comparisons)
        return MarkFinding(
            customer=customer, p_value=p_value, found=p_value < FOUND_BELOW, z=z, source=self.source, in_text=True
        )


class Expectation:
    """What the owner's model and its bases would write in some answers. Any suspect is measured against this."""

    def __init__(self, owner: Model, answers: Answers, bases: Sequence[Weights] = ()) -> None:
        self._owner, self._answers = owner, answers
        self._own = expected_counts(owner.weights, owner.parts, answers)
        self._bases = [expected_counts(base, owner.parts, answers) for base in bases]
        self._tokens = most_varied(markable_tokens(owner.tokenizer), self._own.variance)

    def against_text(self) -> TextEvidence:
        """The answers are the suspect's own."""
        written = torch.bincount(torch.tensor(self._answers.tokens, dtype=torch.long)).double()
        return self._evidence("text", written)

    def against_weights(self, suspect: Weights) -> TextEvidence:
        """The suspect has the owner's tokens, so what it would write is known with no sampling."""
        return self._evidence("outputs", expected_counts(suspect, self._owner.parts, self._answers).expected)

    def _evidence(self, source: MarkSource, counts: torch.Tensor) -> TextEvidence:
        own, tokens = self._own, list(self._tokens)
        counts = torch.nn.functional.pad(counts.nan_to_num(0, 0, 0), (0, len(own.expected) - len(counts)))
        deviation = own.variance[tokens].sqrt()
        excess = (counts - own.expected)[tokens] / deviation
        explained = torch.stack([each[tokens] / deviation for each in _other_causes(own, self._bases)], 1)
        values = unexplained(excess, explained.nan_to_num(0, 0, 0)) if tokens else excess
        return TextEvidence(source, tuple(self._tokens.values()), torch.nn.functional.normalize(values, dim=0))


def evidence_in_text(
    owner: Model, rows: Sequence[Row], starts: Sequence[int], bases: Sequence[Weights] = ()
) -> TextEvidence:
    """`rows` are in the owner's tokens, whichever model wrote them, and its text begins at `starts`."""
    return Expectation(owner, Answers(rows, starts), bases).against_text()


def _other_causes(own: Counts, bases: Sequence[Counts]) -> list[torch.Tensor]:
    """How counts move if a suspect is wordier, avoids rare words, is sharper, cuts its sampler or is partly a base."""
    causes = [own.variance, own.variance * own.variance.log(), own.sharper, *(own.cut - own.expected)]
    for base in bases:
        causes += [base.expected - own.expected, own.variance * (base.expected / own.expected).log()]
    return causes


def unexplained(excess: torch.Tensor, causes: torch.Tensor) -> torch.Tensor:
    """What is left after a robust fit of the causes, with outliers cut."""
    weights = torch.ones_like(excess)
    for _ in range(_FITS):
        fit = torch.linalg.lstsq(causes * weights[:, None], (excess * weights)[:, None], driver="gelsd").solution
        rest: torch.Tensor = excess - (causes @ fit)[:, 0]
        limit = rest.abs().quantile(_UNCUT_SHARE)
        weights = (limit / rest.abs().clamp(min=1e-30)).clamp(max=1).sqrt()
    return rest.clamp(-limit, limit)
