from dataclasses import replace

import numpy as np
import pytest
from scipy.special import log_softmax, softmax
from scipy.stats import entropy

import holdback
from holdback.auditing.local.output_defences import defend, divergence, recommend
from holdback.reports import print_summary


@pytest.fixture(scope="module")
def audited(tiny_folder):
    return holdback.audit(tiny_folder(), defences=True)


def trials_of(result, defence):
    return {trial.setting: trial for trial in result.model_findings.defences if trial.defence == defence}


def test_noise_stops_a_plain_attacker_and_not_one_who_averages(audited):
    trials = trials_of(audited, "noise")
    assert trials[0.01].attempts[0].linear_error == pytest.approx(10 * trials[0.001].attempts[0].linear_error, rel=0.1)
    plain, *_, patient = trials[1].attempts
    assert (plain.verdict, patient.attack, patient.verdict) == ("inconclusive", "averaging", "leaks")
    assert patient.requests > 10 * plain.requests
    assert {trial.verdict for trial in trials.values()} == {"leaks"}


def test_small_noise_costs_half_its_variance(audited):
    """The guard rounds to steps of σ before it adds noise, which adds a twelfth."""
    assert trials_of(audited, "noise")[0.1].divergence == pytest.approx(0.1**2 * (1 + 1 / 12) / 2, rel=0.05)


def test_rounding_yields_to_more_prompts(audited):
    trials = trials_of(audited, "rounding")
    assert [attempt.attack for attempt in trials[2].attempts] == ["plain"]
    errors = [attempt.linear_error for attempt in trials[0].attempts]
    assert len(errors) > 1
    assert errors == sorted(errors, reverse=True)
    assert "holds" not in {trial.verdict for trial in trials.values()}


def test_top_k_holds_only_below_the_rank_and_without_logit_bias(audited, capsys):
    trials = trials_of(audited, "top-k")
    assert [trials[count].verdict for count in (100, 20, 5, 1)] == ["inconclusive", "holds", "holds", "holds"]
    assert {(trial.attempts[1].verdict, trial.attempts[1].projected) for trial in trials.values()} == {("leaks", True)}
    assert trials[20].leaking_requests == 33 * 13
    assert audited.model_findings.recommended == trials[20]
    print_summary(audited)
    assert "top 20 only, with logit_bias refused" in capsys.readouterr().out


def test_where_nothing_holds_nothing_is_recommended(audited, capsys):
    trials = tuple(trial for trial in audited.model_findings.defences if trial.defence != "top-k")
    findings = replace(audited.model_findings, defences=trials, recommended=recommend(trials))
    print_summary(replace(audited, model_findings=findings))
    assert "No defence that was tried is enough" in capsys.readouterr().out


def test_noise_holds_only_well_past_the_budget(audited, tiny_folder):
    needed = trials_of(audited, "noise")[1].leaking_requests
    for budget, verdict in ((needed, "leaks"), (needed // 2, "inconclusive"), (needed // 11, "holds")):
        result = holdback.audit(tiny_folder(), defences=True, adversary_budget=budget)
        assert trials_of(result, "noise")[1].verdict == verdict


@pytest.mark.parametrize(("defence", "setting"), [("noise", 0.5), ("rounding", 1), ("top-k", 5), ("top-k", 1000)])
def test_the_divergence_is_scipys(defence, setting):
    own = log_softmax(np.random.default_rng(0).normal(0, 2, (20, 50)), axis=1)
    served = defend(own, defence, setting, 1)
    assert np.isfinite(served).sum(1).max() == (5 if setting == 5 else 50)
    assert divergence(served, own) == pytest.approx(
        entropy(softmax(served, axis=1), np.exp(own), axis=1).mean(), abs=1e-12
    )
