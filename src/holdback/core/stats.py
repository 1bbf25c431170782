"""Means over tokens, with errors that respect that rows, not tokens, are what was sampled."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.special import stdtrit

Floats = NDArray[np.float64]


@dataclass(frozen=True)
class Estimate:
    mean: float
    stderr: float | None
    """None where there was too little to estimate it from."""
    rows: int
    freedom: float | None = None
    """Degrees of freedom, where a few seeds leave fewer than the rows would."""

    def interval(self, error_rate: float = 0.05) -> tuple[float, float]:
        """The two-sided Student interval. It is unbounded when the error is unknown."""
        if self.stderr is None:
            return -math.inf, math.inf
        reach = float(stdtrit(self.freedom or self.rows - 1, 1 - error_rate / 2)) * self.stderr
        return self.mean - reach, self.mean + reach


def ratio_of_sums(numerators: Floats, denominators: Floats) -> Estimate:
    """Σ numerators / Σ denominators over paired rows, with the delta-method error."""
    rows, total = len(numerators), float(denominators.sum())
    mean = float(numerators.sum()) / total
    if rows < 2:
        return Estimate(mean, None, rows)
    residuals = numerators - mean * denominators
    return Estimate(mean, math.sqrt(rows / (rows - 1) * float(residuals @ residuals)) / total, rows)


def ratio_over_seeds(numerators: Floats, denominators: Floats) -> Estimate:
    """The same for arrays of [seeds, rows]. The error joins that of the rows and that of the seeds."""
    denominators = np.broadcast_to(denominators, numerators.shape)
    over_rows = ratio_of_sums(numerators.mean(0), denominators.mean(0))
    seeds = len(numerators)
    if seeds < 2 or over_rows.stderr is None:
        return over_rows
    by_seed = numerators.sum(1) / denominators.sum(1)
    of_rows, of_seeds = over_rows.stderr**2, float(by_seed.var(ddof=1)) / seeds
    # Welch and Satterthwaite's rule.
    spread = of_rows**2 / (over_rows.rows - 1) + of_seeds**2 / (seeds - 1)
    freedom = (of_rows + of_seeds) ** 2 / spread if spread else None
    return Estimate(over_rows.mean, math.sqrt(of_rows + of_seeds), over_rows.rows, freedom)


def correlations(points: Sequence[tuple[float, float]]) -> tuple[float, float] | None:
    """Spearman's and Pearson's. None with fewer than three points, or where one side does not vary."""
    from scipy import stats  # It takes a second to import, and only sweeps need it.

    if len(points) < 3 or np.ptp(points, axis=0).min() <= 1e-9:
        return None
    first, second = np.array(points).T
    return float(stats.spearmanr(first, second).statistic), float(stats.pearsonr(first, second).statistic)
