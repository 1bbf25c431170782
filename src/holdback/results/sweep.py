"""The result of `sweep`."""

from dataclasses import dataclass
from typing import Literal

from holdback.results.attacks import Trial
from holdback.results.verify import EvaluationResult
from holdback.settings.verify import SweepSettings


@dataclass(frozen=True, kw_only=True)
class SweepTrial(Trial):
    score: float
    """The resilience score RS on the scoring rows, over three seeds."""
    score_stderr: float | None
    scheme: str | None = None
    """With `--baselines`: the published scheme that this set stands for."""


@dataclass(frozen=True, kw_only=True)
class Correlation:
    """Of the resilience score with one measure of an attack, over the sets."""

    copier: str
    measure: str
    """Either recovery, ARR, or the name of a group of benchmarks."""
    sets: int
    spearman: float | None
    """None with fewer than three sets, or where one side does not vary."""
    pearson: float | None


@dataclass(frozen=True, kw_only=True)
class SweepResult(EvaluationResult):
    kind: Literal["sweep"] = "sweep"
    settings: SweepSettings
    sets: tuple[SweepTrial, ...]
    correlations: tuple[Correlation, ...]
