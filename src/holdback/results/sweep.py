"""The result of `sweep`."""

from dataclasses import dataclass
from typing import Literal

from holdback.results.copying import CopyResult, Trial
from holdback.settings.verify import SweepSettings


@dataclass(frozen=True, kw_only=True)
class SweepTrial(Trial):
    score: float
    """The resilience score RS on the scoring rows, over three seeds."""
    score_stderr: float | None


@dataclass(frozen=True, kw_only=True)
class Correlation:
    """Of the resilience score with one measure of a copier, over the sets."""

    copier: str
    measure: str
    """Either recovery, ARR, or the name of a group of benchmarks."""
    sets: int
    spearman: float | None
    """None with fewer than three sets, or where one side does not vary."""
    pearson: float | None


@dataclass(frozen=True, kw_only=True)
class SweepResult(CopyResult):
    kind: Literal["sweep"] = "sweep"
    settings: SweepSettings
    sets: tuple[SweepTrial, ...]
    correlations: tuple[Correlation, ...]
