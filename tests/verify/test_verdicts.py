"""The verdict's rule, and the search for a learning rate, on made-up curves."""

import math
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import holdback
from holdback.attacks.attack import ATTACKS
from holdback.attacks.measures import loss_gain_closed
from holdback.core.results import worst
from holdback.decide.engine.verdicts import CHECKS, Curves, judge
from holdback.training.trainer import MOST_PROBES, Probe, search_rate
from tests.support.stored import RESULTS

TOKENS = np.full(40, 100.0)


def curves(surrogate, baseline=(8, 2.5, 2), frequency=4.0, spread=0.01, **more):
    """KL per token at the start, halfway and the end. The surrogate's rows lie `spread` above and below its mean."""
    wobble = 1 + spread * np.resize([1, -1], len(TOKENS))
    sums = [np.array(curve, float)[:, None, None] * TOKENS for curve in (surrogate, baseline)]
    return Curves(sums[0] * wobble, sums[1], sums[1][0], TOKENS, 1, frequency, **more)


@pytest.mark.parametrize(
    ("case", "outcome"),
    [
        (curves((8, 1, 0.5)), "leaks"),
        (curves((8, 1, 0.5), baseline=(8, 7, 6)), "leaks"),
        (curves((8, 1, 0.5), unstable=True), "leaks"),
        (curves((8, 2.3, 1.9)), "holds"),
        (curves((8, 3, 3)), "holds"),
        (curves((8, 2.5, 2), baseline=(0.3, 0.11, 0.1)), "holds"),
        (curves((8, 5, 4.5), baseline=(8, 7.5, 7)), "weak-baseline"),
        (curves((8, 7.5, 7), baseline=(8, 7.5, 7)), "weak-baseline"),
        (curves((0.3, 0.3, 0.3), baseline=(0.2, 0.19, 0.19)), "idle-baseline"),
        (curves((8, 8, 8)), "did-not-learn"),
        (curves((2.1, 2.1, 2)), "did-not-learn"),
        (curves((8, 6, 4.8)), "learnt-only-frequencies"),
        (curves((8, 3.9, 3.9)), "learnt-only-frequencies"),
        (curves((0.4, 0.26, 0.25), baseline=(0.3, 0.11, 0.1), from_base=True), "behind-baseline"),
        (curves((8, 2, 1.55), spread=0.3), "wide-interval"),
        (curves((8, 2, 1.65), spread=0.3), "wide-interval"),
        (curves((8, 2.5, 1.8)), "still-rising"),
        (curves((8, 6, 3)), "still-rising"),
        (curves((8, 2, 0.5), baseline=(0.3, 0.11, 0.1)), "still-rising"),
        (curves((8, 2.3, 1.9), unstable=True), "unstable"),
        (curves((0, 0, 0), baseline=(0, 0, 0)), "nothing-to-protect"),
    ],
)
def test_the_rule(case, outcome):
    assert judge(case, 0.2) == (("inconclusive", outcome) if outcome in CHECKS else (outcome, None))


def test_the_docs_explain_every_check():
    page = (Path(__file__).parents[2] / "docs/verify.md").read_text()
    assert [check for check in CHECKS if f"| `{check}` |" not in page] == []


def test_a_smaller_error_rate_asks_for_more_evidence():
    case = curves((8, 2.05, 1.64), spread=0.07)
    assert (judge(case, 0.2), judge(case, 0.2, 0.05 / 30)) == (("holds", None), ("inconclusive", "wide-interval"))


def test_the_share_of_the_gain_in_loss_needs_a_gain():
    victim, noise = np.full(40, 200.0), np.resize([30, -30], 40)
    assert loss_gain_closed((victim + 25)[None], (victim + 100 + noise)[None], victim).mean == pytest.approx(0.75)
    assert loss_gain_closed((victim + 25)[None], (victim + 1 + noise)[None], victim) is None


def test_recovery_is_from_the_start_and_advantage_from_the_baseline():
    case = curves((9, 1, 0.5))
    assert (case.recovery().mean, case.advantage().mean) == pytest.approx((1 - 0.5 / 8, 1 - 0.5 / 2))
    assert case.still_improving
    assert not curves((9, 1, 0.99)).still_improving
    assert not curves((-1e-8,) * 3).still_improving


def test_an_untrained_copy_that_beats_only_a_worse_baseline_is_not_put_down_to_its_interval():
    assert judge(replace(curves((5,), baseline=(8,)), halfway=0), 0.2) == ("inconclusive", "learnt-only-frequencies")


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


@pytest.mark.parametrize(("halfway", "steps", "final"), [(3.4, 10, 1.0), (3.6, 5, math.inf)])
def test_a_hopeless_rate_is_dropped_halfway(halfway, steps, final):
    stops, losses = [], iter([halfway, 1.0])
    trainer = SimpleNamespace(run_to=lambda stop, _: stops.append(stop))
    assert (Probe.of(trainer, 10, losses.__next__, Probe(3, 2.5), None).final, stops[-1]) == (final, steps)


def test_a_stored_attack_has_the_traits_of_its_class():
    results = [holdback.load_result(path) for path in RESULTS]
    runs = [run for result in results for run in (result, *getattr(result, "runs", ())) if run.kind == "verify"]
    attacks = [attack for run in runs for attack in run.attacks]
    assert any(attack.needs_boundary for attack in attacks)
    for attack in attacks:
        kind = ATTACKS[attack.name]
        assert (attack.base_use, attack.adapts_to_boundary) == (kind.base, kind.adapts_to_boundary)
        assert attack.needs_boundary or not kind.needs_boundary
