"""The verdict's rule, and the search for a learning rate, on made-up curves."""

import math

import numpy as np
import pytest

from holdback.evaluation.judging import Evidence, judge
from holdback.results.common import worst
from holdback.training.rate_search import MOST_PROBES, search_rate

TOKENS = np.full(40, 100.0)


def evidence(replica, baseline=(8, 2.5, 2), frequency=4.0, spread=0.01, **more):
    """KL per token at the start, halfway and the end. The replica's rows lie `spread` above and below its mean."""
    wobble = 1 + spread * np.resize([1, -1], len(TOKENS))
    sums = [np.array(curve, float)[:, None, None] * TOKENS for curve in (replica, baseline)]
    return Evidence(sums[0] * wobble, sums[1], TOKENS, 1, frequency, **more)


@pytest.mark.parametrize(
    ("case", "verdict", "reason"),
    [
        (evidence((8, 1, 0.5)), "leaks", "above ε"),
        (evidence((8, 1, 0.5), baseline=(8, 7, 6)), "leaks", "above ε"),
        (evidence((8, 1, 0.5), unstable=True), "leaks", "above ε"),
        (evidence((8, 2.3, 1.9)), "holds", "below ε"),
        (evidence((8, 3, 3)), "holds", "below ε"),
        (evidence((8, 5, 4.5), baseline=(8, 7.5, 7)), "inconclusive", "budget is too small"),
        (evidence((8, 7.5, 7), baseline=(8, 7.5, 7)), "inconclusive", "budget is too small"),
        (evidence((0.3, 0.3, 0.3), baseline=(0.2, 0.19, 0.19)), "inconclusive", "hardly moved"),
        (evidence((8, 6, 4.8)), "inconclusive", "still learning"),
        (evidence((8, 2, 1.55), spread=0.3), "inconclusive", "within the interval"),
        (evidence((8, 2, 1.65), spread=0.3), "inconclusive", "within the interval"),
        (evidence((8, 2.5, 1.8)), "inconclusive", "still rising"),
        (evidence((8, 6, 3)), "inconclusive", "still rising"),
        (evidence((8, 2.3, 1.9), unstable=True), "inconclusive", "unstable"),
        (evidence((0, 0, 0), baseline=(0, 0, 0)), "inconclusive", "privacy protects nothing"),
    ],
)
def test_the_rule(case, verdict, reason):
    found = judge(case, 0.2)
    assert found[0] == verdict
    assert reason in found[1]


def test_recovery_is_from_the_start_and_advantage_from_the_baseline():
    case = evidence((9, 1, 0.5))
    assert (case.recovery().mean, case.advantage().mean) == pytest.approx((1 - 0.5 / 8, 1 - 0.5 / 2))
    assert case.still_improving
    assert not evidence((9, 1, 0.99)).still_improving


def test_verdicts_combine_to_the_worst_and_none_is_not_a_pass():
    groups = [["holds"], ["holds", "inconclusive"], ["inconclusive", "leaks", "holds"], []]
    assert [worst(group) for group in groups] == ["holds", "inconclusive", "leaks", "inconclusive"]


@pytest.mark.parametrize("best", [1e-3 / 27, 1e-3 / 3, 1e-3, 9e-3, 27e-3])
def test_the_search_finds_the_best_rate_on_either_side(best):
    tried = []

    def loss_at(rate):
        tried.append(rate)
        return math.nan if rate > 2 * best else abs(math.log(rate / best))

    assert search_rate(1e-3, loss_at) == pytest.approx(best)
    assert len(set(tried)) == len(tried) <= MOST_PROBES
