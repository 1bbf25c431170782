"""Whether the victim is above chance on a score, and how sure the margin between two replicas is."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray
from scipy import special

Array: TypeAlias = NDArray[np.float64]


@dataclass(frozen=True, kw_only=True)
class PairedRows:
    """One score of every model. `victim` has one entry per row; the other two are seeds × rows."""

    task: str
    group: str
    chance: float
    victim: Array
    replicas: Array
    baselines: Array

    def ratios(self, scores: Array, *, corrected: bool = False) -> Array:
        """The recovery ratio of each seed."""
        floor = self.chance if corrected else 0.0
        return np.asarray((scores.mean(axis=1) - floor) / (self.victim.mean() - floor))


def above_chance(values: Array, chance: float) -> bool:
    """A one-sided t-test at 5%."""
    rows = len(values)
    if rows < 2:
        return False
    # A lucky run of right guesses has no variance of its own.
    variance = max(float(values.var(ddof=1)), chance * (1 - chance))
    return bool(values.mean() - chance > special.stdtrit(rows - 1, 0.95) * np.sqrt(variance / rows))


def margin_interval(scores: Sequence[PairedRows], epsilon: float) -> tuple[float, float]:
    """The 95% interval of ARR(replica) - (1 + epsilon) * ARR(baseline).

    Each task's rows give one variance, by the delta method, which takes in the noise of the victim's score
    in the denominator. The seeds give one more. Welch's formula combines their degrees of freedom.
    """
    seed_margins = np.zeros(len(scores[0].replicas))
    influences: dict[str, list[Array]] = defaultdict(list)
    weights: dict[str, float] = defaultdict(float)
    for score in scores:
        differences = score.replicas - (1 + epsilon) * score.baselines
        margins = score.ratios(differences)
        seed_margins += margins / len(scores)
        weight = 1 / (len(scores) * float(score.victim.mean()))
        influences[score.task].append(weight * (differences.mean(axis=0) - margins.mean() * score.victim))
        weights[score.task] += weight

    parts = [_row_variance(np.sum(influences[task], axis=0), weights[task]) for task in influences]
    if (seeds := len(seed_margins)) > 1:
        parts.append((float(seed_margins.var(ddof=1)) / seeds, seeds - 1))
    variance = sum(part for part, _ in parts)
    freedom = variance**2 / sum(part**2 / degrees for part, degrees in parts)
    half_width = special.stdtrit(freedom, 0.975) * np.sqrt(variance)
    return float(seed_margins.mean() - half_width), float(seed_margins.mean() + half_width)


def _row_variance(influence: Array, weight: float) -> tuple[float, int]:
    """The variance of a task's share of the margin, and its degrees of freedom."""
    rows = len(influence)
    # One imagined row on which the replicas disagree. Without it, agreement on a few rows would be certainty.
    squares = float(np.square(influence).sum()) + weight**2
    return squares / (rows * (rows - 1)), rows - 1
