"""What "holds" takes of the layers and the server, on made-up results. `test_price.py` has the answers."""

from dataclasses import replace

import pytest

import holdback
from holdback.decide.policy import ThreatModel, assess, assess_check
from holdback.decide.verify.report import report_verify
from holdback.decide.verify.sweep_report import report_sweep
from tests.support.made_up import MODEL, PLAN, SUITE, VERIFY, attack, audit, equality, verification
from tests.support.stored import STORED
from tests.support.students import write_keys

SPLIT = ThreatModel(deployment="split", fingerprint=MODEL.fingerprint, private_layers=(0,), beyond_answers=True)
HOSTED, API, WHOLE = (replace(SPLIT, deployment=name) for name in ("hosted", "api", "whole"))
NO_BASE = ThreatModel(deployment="split").required_attacks


def checks(assessment):
    return {each.check for each in assessment.requirements} - {None}


def test_the_whole_suite_holds():
    assessment = assess(SPLIT, [verification()])
    assert (assessment.verdict, checks(assessment)) == ("holds", set())
    assert f"{VERIFY.attacks[0].query_tokens:,} query tokens" in assessment.reason


@pytest.mark.parametrize("name", SUITE)
def test_each_attack_is_required_and_the_others_keep_their_verdicts(name):
    assessment = assess(SPLIT, [verification([attack(other) for other in SUITE if other != name])])
    assert (assessment.verdict, checks(assessment)) == ("inconclusive", {"missing-attack"})
    assert [each.name for each in assessment.requirements if each.verdict != "holds"] == [name]
    assert name in assessment.reason


@pytest.mark.parametrize(
    ("run", "check"),
    [
        (lambda: verification(epsilon=1), "loose-tolerance"),
        (lambda: verification(learning_rate=1e-3), "fixed-learning-rate"),
        (lambda: verification(preset="paper"), "fixed-learning-rate"),
        (lambda: verification([attack(name, revision=0) for name in SUITE]), "outdated-attack"),
        (lambda: verification([attack(name, revision=1) for name in SUITE]), "outdated-attack"),
        (lambda: verification(layers=(0, 1)), "missing-attack"),
        (lambda: verification(private="everything"), "missing-attack"),
        (lambda: verification(model=replace(MODEL, fingerprint="other")), "missing-attack"),
        (lambda: verification(deployment="hosted", outputs="text"), "missing-attack"),
        (lambda: replace(verification(), defence="noise 0.5"), "missing-attack"),
    ],
)
def test_an_unfair_or_another_run_is_no_evidence(run, check):
    assessment = assess(SPLIT, [run()])
    assert (assessment.verdict, checks(assessment)) == ("inconclusive", {check})


def test_a_run_with_less_than_the_threat_models_budget():
    assert checks(assess(replace(SPLIT, budget=10**9), [verification()])) == {"short-of-budget"}


def test_a_plans_leak_stands_beside_a_run_that_ignored_the_base():
    without_base = verification(map(attack, NO_BASE), base="none")
    assert assess(SPLIT, [without_base]).verdict == "holds"
    assert assess(SPLIT, [without_base, PLAN]).verdict == "leaks"
    assert assess(SPLIT, [without_base, replace(PLAN, attacks=())]).verdict == "inconclusive"


def test_an_unknown_base_is_named_first():
    assert assess(SPLIT, [verification(map(attack, NO_BASE), base="unknown")]).reason.startswith(
        "Assuming that no public base"
    )
    assert "base" not in assess(SPLIT, [verification(map(attack, NO_BASE), base="none")]).reason


def test_a_check_does_not_pass_on_the_assumption_that_no_base_exists(tiny_folder, monkeypatch, tmp_path):
    model = holdback.check(tiny_folder(), deployment="whole").model

    def all_attacks_fail(settings, _run):
        base = "none" if settings.base.none else "unknown"
        return verification(map(attack, NO_BASE), model=model, base=base)

    monkeypatch.setattr("holdback.decide.check.run.run_verification", all_attacks_fail)
    flags = {"deployment": "split", "private": 0, "keys": write_keys(tmp_path)}
    unsaid, stated = (holdback.check(tiny_folder(), **flags, no_base=no) for no in (False, True))

    assert (unsaid.verdict, checks(unsaid.assessment), stated.verdict) == ("inconclusive", {"unknown-base"}, "holds")
    assert assess_check(unsaid) == unsaid.assessment


def test_a_leak_carries_over_to_fewer_private_layers_and_not_to_more():
    leak = verification([attack("boundary", "leaks")], layers=(0, 1))
    assert assess(SPLIT, [verification(), leak]).verdict == "leaks"
    assert assess(replace(SPLIT, private_layers=(0, 1, 2)), [leak]).verdict == "inconclusive"
    assert assess(HOSTED, [verification(), leak]).verdict == "holds"


@pytest.mark.parametrize(
    ("found", "verdict"),
    [
        (equality(), "holds"),
        (equality(differing=1), "inconclusive"),
        (equality(layers=(0, 1)), "inconclusive"),
        (equality(base_fingerprint=MODEL.fingerprint), "inconclusive"),
        (replace(equality(), tensors=0), "inconclusive"),
    ],
)
def test_equality_with_the_base_passes_hosted_and_never_a_split(found, verdict):
    assert assess(HOSTED, [], [found]).verdict == verdict
    assert assess(SPLIT, [], [found]).verdict == "inconclusive"


def test_a_customer_of_a_hardened_split_still_copies_it():
    assert verification([attack("boundary-relative", "leaks")], equality=equality()).verdict == "leaks"


@pytest.mark.parametrize(
    ("runs", "verdict"),
    [
        (lambda: [audit("holds")], "holds"),
        (lambda: [audit("holds"), audit("leaks", server=False), PLAN], "holds"),
        (lambda: [audit("holds", revision=0)], "inconclusive"),
        (lambda: [audit("holds"), audit("leaks", revision=0)], "leaks"),
        (lambda: [audit("leaks", server=False)], "leaks"),
        (lambda: [audit("holds", server=False), verification()], "inconclusive"),
    ],
)
def test_the_shortcuts_of_an_api_are_judged_by_the_audit_of_its_server(runs, verdict):
    assert assess(API, runs()).verdict == verdict


def test_the_whole_model_always_leaks():
    assert assess(WHOLE, [verification(), audit("holds")], [equality()]).verdict == "leaks"


def test_a_hardened_split_needs_every_attack_on_its_hidden_states():
    on_states = ["boundary", "boundary-distil", "boundary-relative", "adaptive"]
    assert verification(map(attack, on_states), equality=equality()).verdict == "holds"
    assert verification(map(attack, on_states[:-1]), equality=equality()).verdict == "inconclusive"
    assert verification([attack("adaptive", "leaks")], equality=equality()).verdict == "leaks"


@pytest.mark.parametrize(
    ("name", "less"),
    [("adaptive", {"deployment": "hosted"}), ("adaptive", {"base": "none"}), ("boundary-distil", {"base": "none"})],
)
def test_a_failure_without_the_base_or_the_states_does_not_stand_for_one_with_them(name, less):
    others = verification([attack(other) for other in SUITE if other != name])
    assert assess(SPLIT, [others, verification([attack(name)])]).verdict == "holds"
    assert checks(assess(SPLIT, [others, verification([attack(name)], **less)])) == {"missing-attack"}


@pytest.mark.parametrize(("verdict", "hosted"), [("holds", "holds"), ("leaks", "inconclusive")])
def test_only_a_failure_with_the_states_carries_over_to_a_hosted_release(verdict, hosted):
    others = [attack(name) for name in SUITE if name != "adaptive"]
    assert assess(HOSTED, [verification([*others, attack("adaptive", verdict, needs_boundary=True)])]).verdict == hosted


def test_a_page_calls_no_model_hardened_for_being_its_own_base():
    for fingerprint, hardened in (("of the base", True), (MODEL.fingerprint, False)):
        report = report_verify(verification(equality=equality(base_fingerprint=fingerprint)))
        assert any("hardened" in line for line in report.details) == hardened


def test_no_set_holds_on_the_page_of_an_earlier_versions_sweep():
    sweep = holdback.load_result(STORED / "format-1" / "sweep")
    sweep = replace(sweep, sets=(replace(sweep.sets[0], verdict="holds"),))
    assert "holds 0," in report_sweep(sweep).headline
    sweep = replace(sweep, method=replace(sweep.method, revision=1))
    for finetune, holding in ((attack("finetune"), 1), (attack("finetune", revision=2), 0)):
        sets = (replace(sweep.sets[0], attacks=(finetune,)),)
        assert f"holds {holding}," in report_sweep(replace(sweep, sets=sets)).headline


def test_an_equality_that_a_later_comparison_refutes_passes_nothing():
    assert assess(HOSTED, [], [equality()]).verdict == "holds"
    assert assess(HOSTED, [], [equality(), equality(differing=1)]).verdict == "inconclusive"
    assert assess(HOSTED, [], [equality(), equality(differing=1, base_fingerprint="of another")]).verdict == "holds"


@pytest.mark.parametrize("differing", [0, 5])
def test_nothing_holds_on_a_base_that_may_be_the_owners_own_work(differing):
    doubtful = replace(equality(differing=differing), public="unknown", ground="folder")
    assert checks(assess(HOSTED, [verification(equality=doubtful)])) == {"unconfirmed-base"}
    assert assess(HOSTED, [verification(equality=equality(differing=differing))], [doubtful]).verdict == "holds"


def test_the_cheapest_leak_is_the_one_quoted():
    leaks = [attack("boundary", "leaks"), attack("align", "leaks", query_tokens=0, recovery=0.998, base="owner/base")]
    assert "align, a copy recovers 99.8% of the fine-tune with no query" in assess(SPLIT, [verification(leaks)]).reason
