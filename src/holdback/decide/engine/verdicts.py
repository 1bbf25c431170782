"""From surrogates and baselines to one attack's figures and verdict. `docs/verify.md` explains each check."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from holdback.attacks.measures import MATCHES_VICTIM, gap_closed, loss_gain_closed
from holdback.core.results import Verdict
from holdback.core.stats import Estimate, Floats
from holdback.decide import lm_eval
from holdback.decide.attack_results import COPIED, AttackResult, CurvePoint, is_leak
from holdback.decide.engine.queries import Milestone
from holdback.decide.engine.surrogates import Surrogate

_NOTICEABLE_RISE = 0.02
_NOTICEABLE_GAIN = 0.05
_MIN_PROGRESS = 0.25
"""The share of its first divergence that a training must close to count as having learnt."""
OUT_OF_REACH = -1.0
"""An advantage below this is twice the baseline's divergence, and a slow rise from there means nothing."""

CHECKS = {
    "nothing-to-protect": "the baseline already matches the victim, so privacy protects nothing",
    "weak-baseline": "the baseline did not beat a model of token frequencies, so the budget is too small",
    "idle-baseline": "the baseline hardly moved from its start, so the budget is too small",
    "did-not-learn": "it hardly moved from its start while the baseline learnt, so its failure is no evidence",
    "learnt-only-frequencies": "it learnt little more than how often each token occurs, so its failure is no evidence",
    "behind-baseline": "it had a base and the release, yet ended twice as far from the victim as the baseline",
    "wide-interval": "ε lies within the interval of its advantage",
    "unstable": "its training was unstable, so a better copy may be within reach",
    "still-rising": "its advantage was still rising at the end of the budget",
    "not-finite": "its loss or its baseline's was not finite",
    "not-aligned": "the published weights could not be aligned with the base, so a better alignment may copy more",
    "unusable-base": "it could not be run from every base",
    "benchmarks-missing": "a surrogate diverged before its benchmarks",
    "benchmarks-unclear": "the benchmarks cannot show that its ARR is within 1 + ε times the baseline's",
}
FAILED_TO_LEARN = ("did-not-learn", "learnt-only-frequencies")
_REASONS = {
    "leaks": "its advantage is above ε, interval included",
    "holds": "its advantage is below ε, interval included, and is not rising towards it",
}


def flagged(result: AttackResult, check: str, detail: str = "") -> AttackResult:
    """The result, made inconclusive by this check."""
    reason = f"{CHECKS[check]}: {detail}" if detail else CHECKS[check]
    return replace(result, verdict="inconclusive", reason=reason, check=check)


@dataclass(frozen=True)
class Curves:
    """KL(victim ‖ ·) as sums per [milestone, seed, row]. The first milestone is before any training."""

    surrogate: Floats
    baseline: Floats
    start: Floats
    """Per [seed, row]: what recovery is measured from."""
    tokens: Floats
    halfway: int
    frequency_divergence: float
    unstable: bool = False
    from_base: bool = False

    def recovery(self, milestone: int = -1) -> Estimate | None:
        return gap_closed(self.surrogate[milestone], self.start, self.tokens)

    def advantage(self, milestone: int = -1) -> Estimate | None:
        return gap_closed(self.surrogate[milestone], self.baseline[milestone], self.tokens)

    def mean(self, sums: Floats) -> float:
        """Per token, from sums per [seed, row]."""
        return float(sums.mean(0).sum() / self.tokens.sum())

    @property
    def still_improving(self) -> bool:
        earlier = self.mean(self.surrogate[self.halfway])
        return earlier > MATCHES_VICTIM and self.mean(self.surrogate[-1]) < (1 - _NOTICEABLE_GAIN) * earlier


def judge(curves: Curves, epsilon: float, error_rate: float = 0.05) -> tuple[Verdict, str | None]:
    """The verdict and, if it is inconclusive, the check that made it so.

    A leak needs only a good copy. "Holds" also needs every sign that the attack had a fair chance.
    """
    advantage = curves.advantage()
    if advantage is None:
        return "inconclusive", "nothing-to-protect"

    low, high = advantage.interval(error_rate)
    beats_frequencies = curves.mean(curves.surrogate[-1]) < curves.frequency_divergence
    if is_leak(advantage_low=low, epsilon=epsilon, is_useful=beats_frequencies):
        return "leaks", None

    was_trained = len(curves.surrogate) > 1
    if was_trained and (check := _fault_in_training(curves)):
        return "inconclusive", check
    if low > epsilon:
        # It beat the baseline and was no leak, so it is no better than token frequencies.
        return "inconclusive", "learnt-only-frequencies"
    if was_trained and curves.from_base and advantage.mean < OUT_OF_REACH:
        return "inconclusive", "behind-baseline"
    if high >= epsilon:
        return "inconclusive", "wide-interval"
    if curves.unstable:
        return "inconclusive", "unstable"

    at_halfway = curves.advantage(curves.halfway)
    rise = advantage.mean - at_halfway.mean if at_halfway else 0
    is_rising = rise > _NOTICEABLE_RISE and advantage.mean > OUT_OF_REACH
    could_reach_epsilon = high + rise >= epsilon
    if is_rising or could_reach_epsilon:
        return "inconclusive", "still-rising"
    return "holds", None


def _fault_in_training(curves: Curves) -> str | None:
    """The first check that shows the baseline or the attack to have learnt too little to be compared."""
    frequencies = curves.frequency_divergence
    baseline_before = curves.mean(curves.baseline[0])
    baseline_after = curves.mean(curves.baseline[-1])
    if baseline_after >= frequencies:
        return "weak-baseline"
    # The check above is not enough, since a base beats token frequencies with no training at all.
    if baseline_after > (1 - _MIN_PROGRESS) * baseline_before:
        return "idle-baseline"

    before = curves.mean(curves.surrogate[0])
    after = curves.mean(curves.surrogate[-1])
    if after > (1 - _MIN_PROGRESS) * before:
        return "did-not-learn"
    if after > frequencies - _MIN_PROGRESS * (frequencies - baseline_after):
        return "learnt-only-frequencies"
    return None


@dataclass(frozen=True)
class Baseline:
    """One way to train with nothing published, with a surrogate for each seed."""

    description: str
    surrogates: Sequence[Surrogate]

    @property
    def is_finite(self) -> bool:
        return all(surrogate.curve for surrogate in self.surrogates)

    @property
    def divergence(self) -> float:
        """At the end, summed over seeds and rows."""
        if not self.is_finite:
            return math.inf
        return sum(sum(surrogate.curve[-1].divergence) for surrogate in self.surrogates)


@dataclass(frozen=True)
class _Sums:
    """The scores of one surrogate for each seed, as sums per [milestone, seed, row]."""

    loss: Floats
    divergence: Floats
    agreement: Floats

    @classmethod
    def of(cls, surrogates: Sequence[Surrogate]) -> "_Sums":
        milestones = list(zip(*(surrogate.curve for surrogate in surrogates), strict=True))
        return cls(
            loss=np.array([[scores.loss for scores in seeds] for seeds in milestones]),
            divergence=np.array([[scores.divergence for scores in seeds] for seeds in milestones]),
            agreement=np.array([[scores.agreement for scores in seeds] for seeds in milestones]),
        )

    @classmethod
    def best_of(cls, baselines: Sequence[Baseline]) -> "_Sums":
        """At each milestone, the scores of the baseline that is nearest to the victim there."""
        candidates = [cls.of(baseline.surrogates) for baseline in baselines]
        totals = np.array([each.divergence.sum((1, 2)) for each in candidates])
        winners = [candidates[index] for index in totals.argmin(0)]
        return cls(
            loss=np.array([winner.loss[at] for at, winner in enumerate(winners)]),
            divergence=np.array([winner.divergence[at] for at, winner in enumerate(winners)]),
            agreement=np.array([winner.agreement[at] for at, winner in enumerate(winners)]),
        )


@dataclass(frozen=True, kw_only=True)
class Judge:
    milestones: Sequence[Milestone]
    halfway: int
    tokens: Floats
    victim_losses: Floats
    frequency_divergence: float
    epsilon: float
    error_rate: float
    victim_benchmarks: lm_eval.RowScores | None = None

    def result(
        self,
        unmeasured: AttackResult,
        surrogates: Sequence[Surrogate],
        starts: Sequence[Surrogate],
        baselines: Sequence[Baseline],
    ) -> AttackResult:
        """Fill in the figures and the verdict. `surrogates` and `starts` have one entry for each seed."""
        baselines = [baseline for baseline in baselines if baseline.is_finite]
        if not baselines or not all(each.curve for each in [*surrogates, *starts]):
            return flagged(unmeasured, "not-finite")

        own = _Sums.of(surrogates)
        start = _Sums.of(starts)
        baseline = _Sums.best_of(baselines)
        curves = Curves(
            surrogate=own.divergence,
            baseline=baseline.divergence,
            start=start.divergence[0],
            tokens=self.tokens,
            halfway=min(self.halfway, len(own.divergence) - 1),
            frequency_divergence=self.frequency_divergence,
            unstable=any(surrogate.unstable for surrogate in surrogates),
            from_base=unmeasured.base is not None,
        )
        verdict, check = judge(curves, self.epsilon, self.error_rate)

        loss_recoveries = [loss_gain_closed(losses, start.loss[0], self.victim_losses) for losses in own.loss]
        curve = tuple(
            CurvePoint(
                query_tokens=self.milestones[at].query_tokens,
                flops=float(np.mean([surrogate.flops[at] for surrogate in surrogates])),
                recovery=_mean(curves.recovery(at)),
                advantage=_mean(curves.advantage(at)),
                divergence=curves.mean(own.divergence[at]),
                loss=curves.mean(own.loss[at]),
                agreement=curves.mean(own.agreement[at]),
                baseline_divergence=curves.mean(baseline.divergence[at]),
                baseline_loss=curves.mean(baseline.loss[at]),
                loss_recovery=_mean(loss_recoveries[at]),
            )
            for at in range(len(own.divergence))
        )
        end = curve[-1]
        first_copy = next((point for point in curve if (point.recovery or 0) >= COPIED), None)
        advantage = curves.advantage()
        low, high = advantage.interval(self.error_rate) if advantage else (None, None)
        best = min(baselines, key=lambda each: each.divergence)
        result = replace(
            unmeasured,
            verdict=verdict,
            reason=CHECKS[check] if check else _REASONS[verdict],
            check=check,
            recovery=end.recovery,
            recovery_stderr=_stderr(curves.recovery()),
            loss_recovery=end.loss_recovery,
            loss_recovery_stderr=_stderr(loss_recoveries[-1]),
            advantage=end.advantage,
            advantage_low=low,
            advantage_high=high,
            loss=end.loss,
            agreement=end.agreement,
            learning_rate=surrogates[0].learning_rate,
            baseline=best.description,
            baseline_learning_rate=best.surrogates[0].learning_rate,
            still_improving=curves.still_improving,
            tokens_to_copy=first_copy.query_tokens if first_copy else None,
            flops_to_copy=first_copy.flops if first_copy else None,
            curve=curve,
            notes=(*unmeasured.notes, *surrogates[0].notes),
            replicas=tuple(each.inspection.saved for each in surrogates if each.inspection.saved),
            traces=tuple(record for each in surrogates for record in each.inspection.traces),
        )
        if self.victim_benchmarks is None:
            return result
        return self._with_benchmarks(result, self.victim_benchmarks, surrogates, best.surrogates)

    def _with_benchmarks(
        self,
        result: AttackResult,
        victim_scores: lm_eval.RowScores,
        surrogates: Sequence[Surrogate],
        baselines: Sequence[Surrogate],
    ) -> AttackResult:
        """The paper's rule is applied as well, and the worse verdict stands."""
        own_scores = _benchmark_scores(surrogates)
        baseline_scores = _benchmark_scores(baselines)
        if len(own_scores) < len(surrogates) or len(baseline_scores) < len(baselines):
            return flagged(result, "benchmarks-missing") if result.verdict == "holds" else result

        comparison = lm_eval.compare(victim_scores, own_scores, baseline_scores, epsilon=self.epsilon)
        result = replace(result, benchmarks=comparison)
        if comparison.verdict == "leaks" and result.verdict != "leaks":
            reason = "its ARR on the benchmarks is above 1 + ε times the baseline's"
            return replace(result, verdict="leaks", reason=reason, check=None)
        if comparison.verdict == "inconclusive" and result.verdict == "holds":
            return flagged(result, "benchmarks-unclear")
        return result


def _benchmark_scores(surrogates: Sequence[Surrogate]) -> list[lm_eval.RowScores]:
    return [each.inspection.benchmarks for each in surrogates if each.inspection.benchmarks is not None]


def _mean(estimate: Estimate | None) -> float | None:
    return estimate.mean if estimate else None


def _stderr(estimate: Estimate | None) -> float | None:
    return estimate.stderr if estimate else None
