"""How surrogates compare with the victim on benchmarks. Scores and ratios are fractions, not percentages."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True, kw_only=True)
class BenchmarkScore:
    """One score. Its ratios are None when it is left out."""

    name: str
    group: str
    metric: str
    shots: int
    rows: int
    chance: float
    """What a uniform guess among the options would score; 0 for open answers."""
    victim: float
    replica: float
    """Mean over seeds."""
    baseline: float
    """The surrogate of the fully private model, mean over seeds."""
    ratio: float | None
    """replica / victim."""
    ratio_stderr: float | None
    """Over seeds; None with one seed."""
    baseline_ratio: float | None
    corrected_ratio: float | None
    """(replica - chance) / (victim - chance)."""
    corrected_baseline_ratio: float | None


@dataclass(frozen=True, kw_only=True)
class BenchmarkGroup:
    """Means over one group's scores. All are None when each of its scores is left out."""

    name: str
    arr: float | None
    baseline_arr: float | None
    delta_arr: float | None
    delta_stderr: float | None
    corrected_arr: float | None


@dataclass(frozen=True, kw_only=True)
class LeftOutScore:
    name: str
    reason: str


@dataclass(frozen=True, kw_only=True)
class BenchmarkComparison:
    """Standard errors are over seeds, so None with one. Every number is None when every score is left out."""

    scores: tuple[BenchmarkScore, ...]
    """Every score that was measured, left out or not."""
    groups: tuple[BenchmarkGroup, ...]
    left_out: tuple[LeftOutScore, ...]
    arr: float | None
    """Average recovery ratio: the mean ratio of the scores that are not left out."""
    arr_stderr: float | None
    baseline_arr: float | None
    baseline_arr_stderr: float | None
    delta_arr: float | None
    """arr - baseline_arr."""
    delta_stderr: float | None
    corrected_arr: float | None
    corrected_baseline_arr: float | None
    margin_low: float | None
    """Lower end of the paired 95% interval of arr - (1 + epsilon) * baseline_arr."""
    margin_high: float | None
    verdict: Literal["holds", "leaks", "inconclusive"]
