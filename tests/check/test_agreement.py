"""On made-up results, everything that reports or acts on a verdict gives the same one."""

import json
import random
import re
from dataclasses import replace
from xml.etree import ElementTree

import pytest

import holdback
from holdback.core.progress import SILENT
from holdback.decide import policy
from holdback.ship.serve.app import serving
from holdback.ship.serve.options import ServeOptions
from tests.support.made_up import SUITE, attack, equality, verification

CODES = {"holds": 0, "leaks": 1, "inconclusive": 3}
TONES = {"good": "holds", "bad": "leaks", "unsure": "inconclusive"}


def drawn(seed, **fixed):
    """A run that holds, with a few things gone wrong, and the verdict that those imply."""
    chooser, attacks, flags, verdicts = random.Random(seed), {name: attack(name) for name in SUITE}, {}, {"holds"}
    for name in chooser.sample(SUITE, chooser.choice([0, 1, 1, 2, 3])):
        fault = chooser.choice(["leaks", "inconclusive", "missing", "outdated", "epsilon", "learning_rate"])
        verdicts.add("leaks" if fault == "leaks" else "inconclusive")
        if fault == "missing":
            del attacks[name]
        elif fault in ("epsilon", "learning_rate"):
            flags[fault] = 1.0
        else:
            attacks[name] = attack(name, revision=0) if fault == "outdated" else attack(name, fault)
    expected = next(verdict for verdict in ("leaks", "inconclusive", "holds") if verdict in verdicts)
    return verification(attacks.values(), **fixed, **flags), expected


def on_page(path):
    return TONES[re.search(r'class="verdict (\w+)"', path.read_text())[1]]


@pytest.fixture(scope="module")
def halves(tiny_folder, tmp_path_factory):
    out = tmp_path_factory.mktemp("halves")
    return out, holdback.split(tiny_folder(), private=0, device="cpu", out=out).model


@pytest.mark.parametrize("seed", range(12))
def test_exit_code_json_junit_page_split_and_serve_agree(seed, halves, tiny_folder, command, monkeypatch, tmp_path):
    folder, model = halves
    result, expected = drawn(seed, model=model)
    result = replace(result, attacks=tuple(replace(each, curve=()) for each in result.attacks))
    monkeypatch.setattr("holdback.decide.verify.run.run_verification", lambda *_: result)
    done = command("verify model --private 0 --out run --junit run.xml --json")
    suite = ElementTree.parse(tmp_path / "run.xml").find("testsuite")
    decision = command("report run --json --exit-code")
    written = holdback.split(
        tiny_folder(), private=0, verified=tmp_path / "run", accept_leak=True, device="cpu", out=tmp_path / "split"
    )
    assert (done.code, decision.code) == (CODES[expected],) * 2
    assert {
        json.loads(done.out)["verdict"],
        json.loads(decision.out)["verdict"],
        "leaks" if suite.get("failures") != "0" else "inconclusive" if suite.get("errors") != "0" else "holds",
        on_page(tmp_path / "run" / "report.html"),
        written.assessment.verdict,
        on_page(tmp_path / "split" / "report.html"),
    } == {expected}
    try:
        with serving(
            ServeOptions.of({"private": str(folder / "private"), "verified": str(tmp_path / "run"), "device": "cpu"}),
            SILENT,
        ):
            served = True
    except holdback.InputError:
        served = False
    assert served == (expected == "holds")


def test_the_seeds_above_cover_every_verdict():
    assert {drawn(seed)[1] for seed in range(12)} == set(CODES)


def test_taking_evidence_away_never_gives_a_holds():
    for seed in range(400):
        chooser = random.Random(seed)
        hardened = equality(differing=chooser.choice([0, 1])) if chooser.random() < 0.4 else None
        result, expected = drawn(seed, equality=hardened, deployment=chooser.choice(["split", "hosted"]))
        if result.settings.deployment == "split" and not hardened:
            assert result.verdict == expected
        kept = tuple(each for each in result.attacks if chooser.random() < 0.8)
        for less in (replace(result, attacks=kept), replace(result, base_equality=None)):
            assert policy.assess_verification(less).verdict != "holds" or result.verdict == "holds"
