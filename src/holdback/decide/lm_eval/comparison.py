"""Recovery ratios, their averages, and the paper's rule R(I) ≤ (1 + ε) · R(full)."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias, TypedDict

import numpy as np
from scipy import special

from holdback.core.errors import InputError
from holdback.core.stats import Floats
from holdback.decide.attack_results import BenchmarkComparison, BenchmarkGroup, BenchmarkScore, LeftOutScore


class ScoredRows(TypedDict):
    """One model's score on each row, as plain data that survives a trip through JSON."""

    task: str
    """Scores with the same task were taken on the same rows, so they are not independent."""
    group: str
    metric: str
    shots: int
    chance: float
    """The mean over rows of what a uniform guess would score."""
    fingerprint: str
    """A digest of the rows and their prompts."""
    values: list[float]
    """From 0 to 1, in the same row order for every model."""


RowScores: TypeAlias = dict[str, ScoredRows]


@dataclass(frozen=True, kw_only=True)
class PairedRows:
    """One score of every model. `victim` has one entry per row; the other two are seeds × rows."""

    task: str
    group: str
    chance: float
    victim: Floats
    surrogates: Floats
    baselines: Floats

    def ratios(self, scores: Floats, *, corrected: bool = False) -> Floats:
        """The recovery ratio of each seed."""
        floor = self.chance if corrected else 0.0
        return np.asarray((scores.mean(axis=1) - floor) / (self.victim.mean() - floor))


def compare(
    victim: RowScores,
    surrogates: Sequence[RowScores],
    baselines: Sequence[RowScores],
    *,
    epsilon: float,
) -> BenchmarkComparison:
    """Compare surrogates of the partly published model with `baselines`, surrogates of the fully private one.

    Both hold one entry per training seed, paired by position.
    """
    _check_comparable(victim, surrogates, baselines, epsilon)
    paired = {name: _pair(name, victim, surrogates, baselines) for name in victim}
    kept = {name: rows for name, rows in paired.items() if above_chance(rows.victim, rows.chance)}
    counted = list(kept.values())
    overall = _Ratios(counted)
    low, high = margin_interval(counted, epsilon) if counted else (None, None)
    return BenchmarkComparison(
        scores=tuple(_score(name, victim[name], rows, kept=name in kept) for name, rows in paired.items()),
        groups=tuple(_group(name, counted) for name in dict.fromkeys(rows.group for rows in paired.values())),
        left_out=tuple(_left_out(name, rows) for name, rows in paired.items() if name not in kept),
        arr=_mean(overall.replica),
        arr_stderr=_stderr(overall.replica),
        baseline_arr=_mean(overall.baseline),
        baseline_arr_stderr=_stderr(overall.baseline),
        delta_arr=_mean(overall.delta),
        delta_stderr=_stderr(overall.delta),
        corrected_arr=_mean(overall.corrected_replica),
        corrected_baseline_arr=_mean(overall.corrected_baseline),
        margin_low=low,
        margin_high=high,
        verdict=_verdict(low, high),
    )


class _Ratios:
    """The mean ratio of some scores, for each seed. Empty when there are no scores."""

    def __init__(self, scores: Sequence[PairedRows]) -> None:
        self.replica = _average([rows.ratios(rows.surrogates) for rows in scores])
        self.baseline = _average([rows.ratios(rows.baselines) for rows in scores])
        self.delta = self.replica - self.baseline
        self.corrected_replica = _average([rows.ratios(rows.surrogates, corrected=True) for rows in scores])
        self.corrected_baseline = _average([rows.ratios(rows.baselines, corrected=True) for rows in scores])


def _check_comparable(
    victim: RowScores, surrogates: Sequence[RowScores], baselines: Sequence[RowScores], epsilon: float
) -> None:
    if not surrogates or len(surrogates) != len(baselines):
        raise InputError(
            f"There are benchmark scores for {len(surrogates)} surrogates and {len(baselines)} baselines",
            "Give one of each for every seed.",
        )
    if not 0 <= epsilon < np.inf:
        raise InputError(f"epsilon is {epsilon}", "Give a number that is 0 or more.")
    for model in (victim, *surrogates, *baselines):
        for name in sorted({*victim, *model}):
            if name not in victim or name not in model or _identity(model[name]) != _identity(victim[name]):
                raise InputError(
                    f"The models were not all scored on the same rows of {name}",
                    "Score them again with the same benchmarks, data and row limit.",
                )
            if not model[name]["values"] or not all(0 <= value <= 1 for value in model[name]["values"]):
                raise InputError(f"The scores on {name} are not numbers from 0 to 1", "Score the models again.")


def _identity(rows: ScoredRows) -> tuple[str, str, int]:
    return rows["fingerprint"], rows["metric"], len(rows["values"])


def _pair(name: str, victim: RowScores, surrogates: Sequence[RowScores], baselines: Sequence[RowScores]) -> PairedRows:
    return PairedRows(
        task=victim[name]["task"],
        group=victim[name]["group"],
        chance=victim[name]["chance"],
        victim=np.array(victim[name]["values"], dtype=float),
        surrogates=np.array([model[name]["values"] for model in surrogates], dtype=float),
        baselines=np.array([model[name]["values"] for model in baselines], dtype=float),
    )


def _score(name: str, scored: ScoredRows, rows: PairedRows, *, kept: bool) -> BenchmarkScore:
    ratios = _Ratios([rows] if kept else [])
    return BenchmarkScore(
        name=name,
        group=rows.group,
        metric=scored["metric"],
        shots=scored["shots"],
        rows=len(rows.victim),
        chance=rows.chance,
        victim=float(rows.victim.mean()),
        replica=float(rows.surrogates.mean()),
        baseline=float(rows.baselines.mean()),
        ratio=_mean(ratios.replica),
        ratio_stderr=_stderr(ratios.replica),
        baseline_ratio=_mean(ratios.baseline),
        corrected_ratio=_mean(ratios.corrected_replica),
        corrected_baseline_ratio=_mean(ratios.corrected_baseline),
    )


def _group(name: str, counted: Sequence[PairedRows]) -> BenchmarkGroup:
    ratios = _Ratios([rows for rows in counted if rows.group == name])
    return BenchmarkGroup(
        name=name,
        arr=_mean(ratios.replica),
        baseline_arr=_mean(ratios.baseline),
        delta_arr=_mean(ratios.delta),
        delta_stderr=_stderr(ratios.delta),
        corrected_arr=_mean(ratios.corrected_replica),
    )


def _left_out(name: str, rows: PairedRows) -> LeftOutScore:
    count = f"{len(rows.victim)} row{'s' if len(rows.victim) > 1 else ''}"
    if not rows.victim.any():
        return LeftOutScore(name=name, reason=f"The victim scores zero on {count}.")
    return LeftOutScore(
        name=name,
        reason=f"The victim's {rows.victim.mean():.1%} on {count} is not distinguishably above "
        f"chance ({rows.chance:.1%}).",
    )


def _verdict(low: float | None, high: float | None) -> Literal["holds", "leaks", "inconclusive"]:
    if low is not None and low > 0:
        return "leaks"
    if high is not None and high <= 0:
        return "holds"
    return "inconclusive"


def _average(ratios: Sequence[Floats]) -> Floats:
    return np.asarray(np.mean(ratios, axis=0)) if ratios else np.empty(0)


def _mean(by_seed: Floats) -> float | None:
    return float(by_seed.mean()) if len(by_seed) else None


def _stderr(by_seed: Floats) -> float | None:
    return float(by_seed.std(ddof=1) / np.sqrt(len(by_seed))) if len(by_seed) > 1 else None


def above_chance(values: Floats, chance: float) -> bool:
    """A one-sided t-test at 5%."""
    rows = len(values)
    if rows < 2:
        return False
    # A lucky run of right guesses has no variance of its own.
    variance = max(float(values.var(ddof=1)), chance * (1 - chance))
    return bool(values.mean() - chance > special.stdtrit(rows - 1, 0.95) * np.sqrt(variance / rows))


def margin_interval(scores: Sequence[PairedRows], epsilon: float) -> tuple[float, float]:
    """The 95% interval of ARR(surrogate) - (1 + epsilon) * ARR(baseline).

    Each task's rows give one variance, by the delta method, which takes in the noise of the victim's score
    in the denominator. The seeds give one more. Welch's formula combines their degrees of freedom.
    """
    seed_margins = np.zeros(len(scores[0].surrogates))
    influences: dict[str, list[Floats]] = defaultdict(list)
    weights: dict[str, float] = defaultdict(float)
    for score in scores:
        differences = score.surrogates - (1 + epsilon) * score.baselines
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


def _row_variance(influence: Floats, weight: float) -> tuple[float, int]:
    """The variance of a task's share of the margin, and its degrees of freedom."""
    rows = len(influence)
    # One imagined row on which the surrogates disagree. Without it, agreement on a few rows would be certainty.
    squares = float(np.square(influence).sum()) + weight**2
    return squares / (rows * (rows - 1)), rows - 1
