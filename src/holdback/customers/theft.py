"""What a customer can do with the marked answers of a model that has their adapter in it.

They know the base and their own adapter. So they can train a student that has the adapter in place, and take it out
afterwards, and they can tell how often each token should have been written, which shows the bias on it.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from holdback.core.stats import ratio_of_sums
from holdback.customers.result import PROBED_TOKENS
from holdback.customers.workshop import Workshop
from holdback.decide.distillation.answers import Answer, Ids
from holdback.decide.distillation.measures import Disagreement, ExactDivergence, Measure
from holdback.decide.distillation.student import cheaper_objective, objective_for, rows_of
from holdback.guarding.text_mark import TextMark
from holdback.model.opening import Model
from holdback.trace.marks.text_tokens import Answers, Counts, expected_counts

TRIAL_SECRET = "a secret for trials"
TRIAL_NAME = "trial"
_PASSES = 2


@dataclass(frozen=True)
class Copy:
    recovery: float
    """Of the owner's model with no adapter: of its KL from the base, or of its likeliest tokens if that is more."""
    low: float
    """The lower end of the 95% interval."""


class Thief:
    """Copies are scored on the owner's plain answers to `scoring_prompts`, which no thief may ask."""

    def __init__(self, shop: Workshop, scoring_prompts: Sequence[Ids], mark: TextMark | None) -> None:
        self._shop = shop
        self._mark = mark
        self.bias = mark.bias(TRIAL_SECRET, TRIAL_NAME) if mark else {}
        sampled = shop.ask_once(shop.owner, scoring_prompts, greedy=False)
        greedy = shop.ask_once(shop.owner, scoring_prompts, greedy=True)
        self._measures: list[Measure] = [
            ExactDivergence(shop.owner, shop.student, sampled),
            Disagreement(shop.owner, shop.student, greedy),
        ]
        start = shop.frozen(shop.base)
        self._start_gaps = [measure.gaps(start) for measure in self._measures]

    def ask(self, served: Model, prompts: Sequence[Ids], tokens: int) -> list[Answer]:
        """A marked key gets text alone, and no log-probabilities."""
        return self._shop.ask(served, prompts, tokens, self.bias)

    def copy(self, answers: Sequence[Answer], start: Model) -> Copy:
        """The student learns on top of `start`. What it learnt is then put on the base alone."""
        shop = self._shop
        estimate = cheaper_objective(shop.frozen(start), answers)
        label = f"Training a thief's copy on {sum(each.tokens for each in answers):,} tokens"
        lora = shop.fit(start, objective_for(answers), label, passes=_PASSES, estimate=estimate)
        return self.score(shop.base_with(lora))

    def score(self, model: Model) -> Copy:
        student = self._shop.frozen(model)
        best = Copy(0.0, 0.0)
        for measure, before in zip(self._measures, self._start_gaps, strict=True):
            if before.sum() > 0:
                closed = ratio_of_sums(before - measure.gaps(student), before)
                if closed.mean > best.recovery:
                    best = Copy(closed.mean, closed.interval()[0])
        return best

    def mark_strength(self, answers: Sequence[Answer], served: Model) -> float:
        """The KL that a key's bias adds to each written token, roughly. The mark's z grows with its root."""
        variance = counts_under(served, answers).variance[list(self.bias)]
        return float(variance @ self._scales() ** 2) / 2 / sum(len(each.ids) for each in answers)

    def pattern_revealed(self, answers: Sequence[Answer], served: Model, known: Model, usual: Counts) -> float:
        """The share of the mark's KL in the model's `usual` answers that many answers like these let a thief take out.

        The thief compares each token's count with what `known` would write. Chance blurs that, and so does the gap
        between `known` and `served`. This is the mean over keys and draws, so one draw's luck refuses nobody.
        """
        ids = list(self.bias)
        real, assumed = counts_under(served, answers), counts_under(known, answers)
        repeats = PROBED_TOKENS / sum(len(each.ids) for each in answers)
        chance = 1 / (repeats * real.variance[ids])
        gap = (real.expected[ids] / assumed.expected[ids]).log().square()
        bias = self._scales() ** 2
        removed = (bias / (bias + chance + gap)).nan_to_num(0)
        weights = usual.variance[ids] * bias
        return float(weights @ removed / weights.sum())

    def _scales(self) -> torch.Tensor:
        tokens = self._mark.tokens if self._mark else ()
        return torch.tensor([token.scale for token in tokens], dtype=torch.float64)


def counts_under(model: Model, answers: Sequence[Answer]) -> Counts:
    return expected_counts(model.weights, model.parts, as_answers(answers))


def as_answers(answers: Sequence[Answer]) -> Answers:
    return Answers(rows_of(answers), [len(each.prompt) for each in answers])
