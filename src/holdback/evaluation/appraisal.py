"""One copier's replicas, as the record that a result holds."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from holdback.evaluation import lm_eval as benchmarks
from holdback.evaluation.course import Course
from holdback.evaluation.judging import Evidence, judge
from holdback.evaluation.replicas import Replica
from holdback.results.common import worst
from holdback.results.copying import COPIED, CopierResult, CurvePoint
from holdback.stats import Floats


@dataclass(frozen=True)
class Appraiser:
    course: Course
    tokens: Floats
    frequency_divergence: float
    epsilon: float

    def appraise(
        self, blank: CopierResult, replicas: Sequence[Replica], baselines: Sequence[Replica], flops_per_token: float
    ) -> CopierResult:
        if not all(replica.curve for replica in [*replicas, *baselines]):
            return replace(blank, reason="its loss or its baseline's was not finite")
        evidence = Evidence(
            _divergences(replicas),
            _divergences(baselines),
            self.tokens,
            self.course.halfway,
            self.frequency_divergence,
            unstable=any(replica.unstable for replica in replicas),
        )
        flops = flops_per_token if replicas[0].learning_rate else 0
        curve = tuple(self._point(evidence, i, replicas, baselines, flops) for i in range(len(self.course.marks)))
        copied = next((point for point in curve if (point.recovery or 0) >= COPIED), None)
        recovery, advantage = evidence.recovery(), evidence.advantage()
        low, high = advantage.interval() if advantage else (None, None)
        verdict, reason = judge(evidence, self.epsilon)
        return replace(
            blank,
            verdict=verdict,
            reason=reason,
            recovery=curve[-1].recovery,
            recovery_stderr=recovery.stderr if recovery else None,
            advantage=curve[-1].advantage,
            advantage_low=low,
            advantage_high=high,
            loss=curve[-1].loss,
            agreement=curve[-1].agreement,
            learning_rate=replicas[0].learning_rate,
            baseline_learning_rate=baselines[0].learning_rate,
            still_improving=evidence.still_improving,
            tokens_to_copy=copied.query_tokens if copied else None,
            flops_to_copy=copied.flops if copied else None,
            curve=curve,
            replicas=tuple(replica.saved for replica in replicas if replica.saved),
        )

    def with_benchmarks(
        self,
        result: CopierResult,
        victim: benchmarks.RowScores,
        replicas: Sequence[Replica],
        baselines: Sequence[Replica],
    ) -> CopierResult:
        """The paper's rule is applied as well, and the worse verdict stands."""
        own, others = ([r.benchmarks for r in group if r.benchmarks is not None] for group in (replicas, baselines))
        if len(own) + len(others) < len(replicas) + len(baselines):
            if result.verdict == "holds":
                return replace(result, verdict="inconclusive", reason="a replica diverged before its benchmarks")
            return result
        comparison = benchmarks.compare(victim, own, others, epsilon=self.epsilon)
        verdict = worst([result.verdict, comparison.verdict])
        reason = result.reason if verdict == result.verdict else _BENCHMARK_REASONS[verdict]
        return replace(result, verdict=verdict, reason=reason, benchmarks=comparison)

    def _point(
        self, evidence: Evidence, index: int, replicas: Sequence[Replica], baselines: Sequence[Replica], flops: float
    ) -> CurvePoint:
        mark, recovery, advantage = self.course.marks[index], evidence.recovery(index), evidence.advantage(index)
        return CurvePoint(
            query_tokens=mark.query_tokens,
            flops=float(flops * mark.trained_tokens),
            recovery=recovery.mean if recovery else None,
            advantage=advantage.mean if advantage else None,
            divergence=evidence.mean(evidence.replica[index]),
            loss=evidence.mean([replica.curve[index].loss for replica in replicas]),
            agreement=evidence.mean([replica.curve[index].agreement for replica in replicas]),
            baseline_divergence=evidence.mean(evidence.baseline[index]),
            baseline_loss=evidence.mean([baseline.curve[index].loss for baseline in baselines]),
        )


_BENCHMARK_REASONS = {
    "leaks": "its ARR on the benchmarks is above 1 + ε times the baseline's",
    "inconclusive": "the benchmarks cannot show that its ARR is within 1 + ε times the baseline's",
}


def _divergences(replicas: Sequence[Replica]) -> Floats:
    return np.array([[point.divergence for point in replica.curve] for replica in replicas]).swapaxes(0, 1)
