"""From replicas and baselines to a verdict."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from holdback.attacks.measures import gap_closed
from holdback.results.common import Verdict
from holdback.stats import Estimate, Floats

_NOTICEABLE_RISE = 0.02
_NOTICEABLE_GAIN = 0.05
_LEAST_PROGRESS = 0.25


@dataclass(frozen=True)
class Evidence:
    """KL(victim ‖ ·) as sums per [mark, seed, row]. The first mark is before any training."""

    replica: Floats
    baseline: Floats
    tokens: Floats
    halfway: int
    frequency_divergence: float
    unstable: bool = False

    def recovery(self, mark: int = -1) -> Estimate | None:
        return gap_closed(self.replica[mark], self.baseline[0], self.tokens)

    def advantage(self, mark: int = -1) -> Estimate | None:
        return gap_closed(self.replica[mark], self.baseline[mark], self.tokens)

    def mean(self, sums: Floats | Sequence[Floats]) -> float:
        return float(np.mean(sums, axis=0).sum() / self.tokens.sum())

    @property
    def still_improving(self) -> bool:
        return self.mean(self.replica[-1]) < (1 - _NOTICEABLE_GAIN) * self.mean(self.replica[self.halfway])


def judge(evidence: Evidence, epsilon: float) -> tuple[Verdict, str]:
    advantage = evidence.advantage()
    if advantage is None:
        return "inconclusive", "the baseline already matches the victim, so privacy protects nothing"
    low, high = advantage.interval()
    useful = evidence.mean(evidence.replica[-1]) < evidence.frequency_divergence
    if low > epsilon and useful:
        return "leaks", "its advantage is above ε, interval included"
    if evidence.mean(evidence.baseline[-1]) >= evidence.frequency_divergence:
        return "inconclusive", "the baseline did not beat a model of token frequencies, so the budget is too small"
    # A relative beats token frequencies with no training at all, and so does a fresh model on some victims.
    if evidence.mean(evidence.baseline[-1]) > (1 - _LEAST_PROGRESS) * evidence.mean(evidence.baseline[0]):
        return "inconclusive", "the baseline hardly moved from its start, so the budget is too small"
    if evidence.still_improving and not useful:
        return "inconclusive", "it had yet to beat a model of token frequencies, and was still learning"
    if high >= epsilon:
        return "inconclusive", "ε lies within the interval of its advantage"
    if evidence.unstable:
        return "inconclusive", "its training was unstable, so a better copy may be within reach"
    earlier = evidence.advantage(evidence.halfway)
    rise = advantage.mean - earlier.mean if earlier else 0
    if rise > _NOTICEABLE_RISE or high + rise >= epsilon:
        return "inconclusive", "its advantage was still rising at the end of the budget"
    return "holds", "its advantage is below ε, interval included, and is not rising"
