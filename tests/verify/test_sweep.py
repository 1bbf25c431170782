"""`sweep` and `verify --search`."""

import numpy as np
import pytest

import holdback
from holdback.decide.attack_results import Trial
from holdback.decide.engine.evaluation import Evaluation


@pytest.fixture(scope="module")
def sweep(trained):
    quick = {"budget": 1500, "learning_rate": 3e-3, "scoring_rows": 12, "batch_tokens": 256, "precision": "float32"}
    return lambda **options: holdback.sweep(trained.victim, data=trained.data, device="cpu", **{**quick, **options})


def test_each_single_layer_gets_the_figures_of_verify(sweep, verify, tmp_path):
    result = sweep(out=tmp_path)
    assert [trial.layers for trial in result.sets] == [(0,), (1,), (2,), (3,)]
    assert result.sets[2].attacks == verify(private=2, attacks="finetune", budget=1500).attacks

    points = np.array([(trial.score, trial.attacks[0].recovery) for trial in result.sets]).T
    (found,) = result.correlations
    expected = [np.corrcoef(values)[0, 1] for values in (points, points.argsort().argsort())]
    assert [found.pearson, found.spearman] == pytest.approx(expected)
    assert holdback.load_result(tmp_path) == result


@pytest.mark.parametrize(
    ("options", "sets"),
    [({"prefixes": True, "every": 2}, [(0,), (0, 1, 2)]), ({"private": ["last", [0, 2], 3]}, [(3,), (0, 2)])],
)
def test_prefixes_or_given_sets(sweep, options, sets):
    result = sweep(**options, attacks="boundary", budget=200)
    assert [trial.layers for trial in result.sets] == sets
    assert (result.correlations[0].spearman, result.correlations[0].pearson) == (None, None)


@pytest.mark.parametrize(
    ("verdicts", "tried", "answer"),
    [
        ({(0,): "inconclusive", (0, 1): "holds"}, [(0,), (0, 1), (2, 3), (1, 3)], (0, 1)),
        ({(3,): "holds"}, [(0,), (0, 1), (0, 1, 2), (0, 1, 2, 3), (3,), (2,)], (0, 1, 2, 3)),
    ],
)
def test_the_search_stops_at_the_first_prefix_that_holds(verify, monkeypatch, verdicts, tried, answer):
    def trial(_evaluation, release, *_, **__):
        return Trial(layers=release.public.private, verdict=verdicts.get(release.public.private, "leaks"), attacks=())

    monkeypatch.setattr(Evaluation, "trial", trial)
    result = verify(search=True)
    assert ([trial.layers for trial in result.search], result.private_layers) == (tried, answer)
    assert result.method.error_rate == 0.05 / 4


def test_a_search_tries_no_more_attacks_on_a_prefix_that_leaks(verify, tmp_path):
    result = verify(search=True, attacks="boundary,frozen", budget=2500, learning_rate=1e-2, out=tmp_path)
    leaking = [trial for trial in result.search if trial.attacks[0].verdict == "leaks"]
    assert {len(trial.attacks) for trial in leaking} == {1}
    assert {trial.role for trial in result.search} == {"prefix", "last layers", "evenly spaced"}


def test_the_baselines_of_the_follow_up_paper(sweep, trained, tmp_path):
    result = sweep(baselines=True, strength=0.5, budget=300, out=tmp_path)
    prefixes = sweep(prefixes=True, budget=20, attacks="boundary").sets
    planned = next(trial.layers for trial in prefixes if trial.score >= 0.8 * prefixes[-1].score)
    assert [(trial.scheme, trial.layers, trial.defence) for trial in result.sets] == [
        ("EX-Priv", planned, None),
        ("DarkneTZ", (3,), None),
        ("SAP", (1, 2, 3), None),
        ("SAP with noise", (1, 2, 3), "noise at 0.5"),
    ]
    plain, noisy = result.sets[2:]
    assert noisy.defence_cost.divergence > 0.01
    assert noisy.attacks[0].divergence != plain.attacks[0].divergence
    assert "DarkneTZ" in (tmp_path / "report.html").read_text()
