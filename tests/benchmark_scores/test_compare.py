import json
from collections.abc import Iterable, Sequence
from dataclasses import asdict

import numpy as np
import pytest
from scipy import stats

from holdback.core.errors import InputError
from holdback.decide.attack_results import BenchmarkComparison
from holdback.decide.lm_eval import RowScores, ScoredRows, compare


def scored(values: Iterable[float], task: str = "a", group: str = "math", chance: float = 0) -> ScoredRows:
    return ScoredRows(
        task=task, group=group, metric="acc", shots=0, chance=chance, fingerprint=task, values=list(values)
    )


def right(count: int, of: int = 100) -> list[float]:
    return [1.0] * count + [0.0] * (of - count)


def one_task(count: int, of: int = 100, chance: float = 0) -> RowScores:
    return {"a": scored(right(count, of), chance=chance)}


def run(victim: RowScores, replicas: Sequence[RowScores], baselines: Sequence[RowScores]) -> BenchmarkComparison:
    result = compare(victim, replicas, baselines, epsilon=0.1)
    json.dumps(asdict(result), allow_nan=False)
    return result


def test_ratios_and_averages_match_a_calculation_by_hand() -> None:
    def model(a: int, b: int, c: int, d: int) -> RowScores:
        return {
            "a": scored(right(a), "a", "reasoning", 0.5),
            "b": scored(right(b), "b", "math"),
            "c": scored(right(c), "c", "reasoning", 0.25),
            "d": scored(right(d), "d", "code"),
        }

    result = run(
        model(80, 40, 27, 0),
        [model(72, 20, 90, 5), model(64, 12, 90, 5)],
        [model(48, 4, 25, 0), model(56, 0, 25, 0)],
    )
    a, _, c, _ = result.scores
    assert (a.rows, a.victim, a.replica, a.baseline) == pytest.approx((100, 0.8, 0.68, 0.52))
    assert (a.ratio, a.ratio_stderr, a.baseline_ratio) == pytest.approx((0.85, 0.05, 0.65))
    assert (a.corrected_ratio, a.corrected_baseline_ratio) == pytest.approx((0.6, 0.02 / 0.3))
    assert (c.victim, c.ratio, c.corrected_ratio) == (0.27, None, None)
    # By seed, ARR is 0.7 and 0.55 for the replicas, and 0.35 twice for the baselines.
    assert (result.arr, result.arr_stderr) == pytest.approx((0.625, 0.075))
    assert (result.baseline_arr, result.baseline_arr_stderr) == pytest.approx((0.35, 0))
    assert (result.delta_arr, result.delta_stderr) == pytest.approx((0.275, 0.075))
    assert result.corrected_arr == pytest.approx((0.6 + 0.4) / 2)
    assert result.corrected_baseline_arr == pytest.approx((0.02 / 0.3 + 0.05) / 2)
    assert (result.margin_low + result.margin_high) / 2 == pytest.approx(0.625 - 1.1 * 0.35)
    reasoning, math, code = result.groups
    assert (reasoning.arr, reasoning.delta_arr, reasoning.delta_stderr) == pytest.approx((0.85, 0.2, 0.1))
    assert (math.name, math.baseline_arr, code.arr) == ("math", pytest.approx(0.05), None)
    assert [(score.name, score.reason) for score in result.left_out] == [
        ("c", "The victim's 27.0% on 100 rows is not distinguishably above chance (25.0%)."),
        ("d", "The victim scores zero on 100 rows."),
    ]


def test_the_interval_matches_a_calculation_by_hand() -> None:
    result = run(one_task(100), [one_task(60)], [one_task(40)])
    # The rows' margins are -0.1 forty times, 1 twenty times and 0 forty times, and one row is imagined.
    squares = 40 * 0.26**2 + 20 * 0.84**2 + 40 * 0.16**2 + 1
    half_width = stats.t.ppf(0.975, 99) * (squares / 9900) ** 0.5
    assert (result.margin_low, result.margin_high) == pytest.approx((0.16 - half_width, 0.16 + half_width))
    assert (result.arr_stderr, result.delta_stderr, result.scores[0].ratio_stderr) == (None, None, None)


@pytest.mark.parametrize(("replica", "verdict"), [(70, "leaks"), (56, "inconclusive"), (50, "holds")])
def test_the_verdict_follows_the_interval(replica: int, verdict: str) -> None:
    assert run(one_task(80), [one_task(replica)], [one_task(50)]).verdict == verdict


@pytest.mark.parametrize("baseline", [0, 4])
def test_agreement_on_a_few_rows_does_not_hold(baseline: int) -> None:
    result = run(one_task(5, of=5), [one_task(baseline, of=5)], [one_task(baseline, of=5)])
    assert (result.left_out, result.verdict) == ((), "inconclusive")


def test_seeds_that_disagree_do_not_hold() -> None:
    replicas = [one_task(count, of=1000) for count in (300, 450, 600)]
    assert run(one_task(800, of=1000), replicas, [one_task(500, of=1000)] * 3).verdict == "inconclusive"


def test_two_scores_on_the_same_rows_are_no_more_evidence_than_one() -> None:
    models = [one_task(count) for count in (80, 60, 50)]
    doubled = [{**model, "again": model["a"]} for model in models]
    once, twice = (run(victim, [replica], [baseline]) for victim, replica, baseline in (models, doubled))
    assert (twice.margin_low, twice.margin_high) == pytest.approx((once.margin_low, once.margin_high))


@pytest.mark.parametrize("victim", [{}, one_task(0), one_task(1), one_task(1, of=1), one_task(3, 3, chance=0.5)])
def test_nothing_to_compare_is_inconclusive(victim: RowScores) -> None:
    result = run(victim, [victim], [victim])
    assert (result.verdict, result.arr, result.margin_high) == ("inconclusive", None, None)
    assert len(result.left_out) == len(victim)


@pytest.mark.parametrize(("seeds", "seed_spread"), [(1, 0), (3, 0), (3, 0.05)])
def test_the_interval_covers_the_true_margin(seeds: int, seed_spread: float) -> None:
    generator = np.random.default_rng(0)
    skills = {"a": (0.8, 0.6, 0.5), "b": (0.4, 0.3, 0.15)}
    true_margin = np.mean([(replica - 1.1 * baseline) / victim for victim, replica, baseline in skills.values()])

    def draw(role: int, difficulty: np.ndarray, spread: float) -> RowScores:
        luck = generator.normal(0, spread)
        rows = np.where(generator.random(200) < 0.7, difficulty, generator.random((2, 200)))
        return {
            task: scored((rows[index] < skill[role] + luck).astype(float).tolist(), task)
            for index, (task, skill) in enumerate(skills.items())
        }

    covered = 0
    for _ in range(600):
        difficulty = generator.random((2, 200))
        replicas, baselines = ([draw(role, difficulty, seed_spread) for _ in range(seeds)] for role in (1, 2))
        result = compare(draw(0, difficulty, 0), replicas, baselines, epsilon=0.1)
        covered += result.margin_low <= true_margin <= result.margin_high
    assert 0.93 <= covered / 600 <= 0.995


@pytest.mark.parametrize(
    ("replicas", "message"),
    [
        ([], "0 surrogates and 1 baselines"),
        ([{}], "same rows of a"),
        ([one_task(5, of=50)], "same rows of a"),
        ([{"a": scored(right(5), task="other rows")}], "same rows of a"),
        ([{"a": scored([float("nan")] * 100)}], "not numbers from 0 to 1"),
    ],
)
def test_scores_that_cannot_be_paired_are_refused(replicas: list[RowScores], message: str) -> None:
    with pytest.raises(InputError, match=message):
        run(one_task(80), replicas, [one_task(50)])


@pytest.mark.parametrize("epsilon", [-0.1, float("nan")])
def test_a_bad_epsilon_is_refused(epsilon: float) -> None:
    with pytest.raises(InputError, match="epsilon"):
        compare(one_task(80), [one_task(50)], [one_task(50)], epsilon=epsilon)
