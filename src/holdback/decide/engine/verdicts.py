"""From surrogates and baselines to one attack's figures and verdict. `docs/verify.md` explains each check."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from holdback.attacks.measures import MATCHES_VICTIM, gap_closed, loss_gain_closed
from holdback.core.results import Verdict, worst
from holdback.core.stats import Estimate, Floats
from holdback.decide import lm_eval
from holdback.decide.attack_results import COPIED, AttackResult, CurvePoint, is_leak
from holdback.decide.engine.queries import Milestone
from holdback.decide.engine.surrogates import AGREEMENT, DIVERGENCE, LOSS, Surrogate

_NOTICEABLE_RISE = 0.02
_NOTICEABLE_GAIN = 0.05
_MIN_PROGRESS = 0.25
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


def flagged(result: AttackResult, check: str, detail: str = "") -> AttackResult:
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
        return float(sums.mean(0).sum() / self.tokens.sum())

    @property
    def still_improving(self) -> bool:
        earlier = self.mean(self.surrogate[self.halfway])
        return earlier > MATCHES_VICTIM and self.mean(self.surrogate[-1]) < (1 - _NOTICEABLE_GAIN) * earlier


def judge(curves: Curves, epsilon: float, error_rate: float = 0.05) -> tuple[Verdict, str | None]:
    """The verdict and, if it is inconclusive, the check that made it so."""
    if (advantage := curves.advantage()) is None:
        return "inconclusive", "nothing-to-protect"
    low, high = advantage.interval(error_rate)
    frequency = curves.frequency_divergence
    (begin, end), (baseline_begin, baseline_end) = (
        (curves.mean(each[0]), curves.mean(each[-1])) for each in (curves.surrogate, curves.baseline)
    )
    if is_leak(advantage_low=low, epsilon=epsilon, is_useful=end < frequency):
        return "leaks", None
    earlier, trained = curves.advantage(curves.halfway), len(curves.surrogate) > 1
    rise = advantage.mean - earlier.mean if earlier else 0
    failed = {
        "weak-baseline": trained and baseline_end >= frequency,
        # A base beats token frequencies with no training at all, and so does a fresh model on some victims.
        "idle-baseline": trained and baseline_end > (1 - _MIN_PROGRESS) * baseline_begin,
        "did-not-learn": trained and end > (1 - _MIN_PROGRESS) * begin,
        # An advantage above ε gets this far only if the surrogate is no better than token frequencies.
        "learnt-only-frequencies": low > epsilon
        or (trained and end > frequency - _MIN_PROGRESS * (frequency - baseline_end)),
        "behind-baseline": trained and curves.from_base and advantage.mean < OUT_OF_REACH,
        "wide-interval": high >= epsilon,
        "unstable": curves.unstable,
        "still-rising": (rise > _NOTICEABLE_RISE and advantage.mean > OUT_OF_REACH) or high + rise >= epsilon,
    }
    check = next((name for name, fails in failed.items() if fails), None)
    return "inconclusive" if check else "holds", check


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
        return sum(sum(surrogate.curve[-1][DIVERGENCE]) for surrogate in self.surrogates)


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
        blank: AttackResult,
        surrogates: Sequence[Surrogate],
        starts: Sequence[Surrogate],
        ways: Sequence[Baseline],
    ) -> AttackResult:
        """At each milestone the baseline is the best of `ways`."""
        ways = [way for way in ways if way.is_finite]
        if not (ways and all(each.curve for each in [*surrogates, *starts])):
            return flagged(blank, "not-finite")
        own, start, every_way = _scores(surrogates), _scores(starts)[0], np.array([_scores(w.surrogates) for w in ways])
        baseline = every_way[every_way[:, :, DIVERGENCE].sum((2, 3)).argmin(0), range(len(own))]
        best = min(ways, key=lambda way: way.divergence)
        curves = Curves(
            own[:, DIVERGENCE],
            baseline[:, DIVERGENCE],
            start[DIVERGENCE],
            self.tokens,
            min(self.halfway, len(own) - 1),
            self.frequency_divergence,
            any(surrogate.unstable for surrogate in surrogates),
            blank.base is not None,
        )
        gains = [loss_gain_closed(losses, start[LOSS], self.victim_losses) for losses in own[:, LOSS]]
        curve = tuple(
            CurvePoint(
                query_tokens=self.milestones[at].query_tokens,
                flops=float(np.mean([surrogate.flops[at] for surrogate in surrogates])),
                recovery=_mean(curves.recovery(at)),
                advantage=_mean(curves.advantage(at)),
                divergence=curves.mean(own[at, DIVERGENCE]),
                loss=curves.mean(own[at, LOSS]),
                agreement=curves.mean(own[at, AGREEMENT]),
                baseline_divergence=curves.mean(baseline[at, DIVERGENCE]),
                baseline_loss=curves.mean(baseline[at, LOSS]),
                loss_recovery=_mean(gains[at]),
            )
            for at in range(len(own))
        )
        copied = next((point for point in curve if (point.recovery or 0) >= COPIED), None)
        recovery, advantage = curves.recovery(), curves.advantage()
        low, high = advantage.interval(self.error_rate) if advantage else (None, None)
        verdict, check = judge(curves, self.epsilon, self.error_rate)
        result = replace(
            blank,
            verdict=verdict,
            reason=CHECKS[check] if check else _REASONS[verdict],
            check=check,
            recovery=curve[-1].recovery,
            recovery_stderr=recovery.stderr if recovery else None,
            loss_recovery=curve[-1].loss_recovery,
            loss_recovery_stderr=gains[-1].stderr if gains[-1] else None,
            advantage=curve[-1].advantage,
            advantage_low=low,
            advantage_high=high,
            loss=curve[-1].loss,
            agreement=curve[-1].agreement,
            learning_rate=surrogates[0].learning_rate,
            baseline=best.description,
            baseline_learning_rate=best.surrogates[0].learning_rate,
            still_improving=curves.still_improving,
            tokens_to_copy=copied.query_tokens if copied else None,
            flops_to_copy=copied.flops if copied else None,
            curve=curve,
            notes=(*blank.notes, *surrogates[0].notes),
            replicas=tuple(each.inspection.saved for each in surrogates if each.inspection.saved),
            traces=tuple(record for each in surrogates for record in each.inspection.traces),
        )
        return result if self.victim_benchmarks is None else self._with_benchmarks(result, surrogates, best.surrogates)

    def _with_benchmarks(
        self, result: AttackResult, surrogates: Sequence[Surrogate], baselines: Sequence[Surrogate]
    ) -> AttackResult:
        """The paper's rule is applied as well, and the worse verdict stands."""
        own, others = (
            [scores for each in group if (scores := each.inspection.benchmarks) is not None]
            for group in (surrogates, baselines)
        )
        if len(own) + len(others) < len(surrogates) + len(baselines):
            return flagged(result, "benchmarks-missing") if result.verdict == "holds" else result
        comparison = lm_eval.compare(self.victim_benchmarks or {}, own, others, epsilon=self.epsilon)
        result = replace(result, benchmarks=comparison)
        if worst([result.verdict, comparison.verdict]) == result.verdict:
            return result
        if comparison.verdict == "inconclusive":
            return flagged(result, "benchmarks-unclear")
        reason = "its ARR on the benchmarks is above 1 + ε times the baseline's"
        return replace(result, verdict="leaks", reason=reason, check=None)


_REASONS = {
    "leaks": "its advantage is above ε, interval included",
    "holds": "its advantage is below ε, interval included, and is not rising towards it",
}


def _scores(surrogates: Sequence[Surrogate]) -> Floats:
    """[milestone, measure, seed, row]"""
    return np.array([surrogate.curve for surrogate in surrogates]).transpose(1, 2, 0, 3)


def _mean(estimate: Estimate | None) -> float | None:
    return estimate.mean if estimate else None
