"""docs/release.md on a real llama.cpp: the gate passes, and fails for each customer who loses something."""

import json
from pathlib import Path
from xml.etree import ElementTree

import pytest

import holdback
from tests.release.guide import NEXT_YEAR, exit_code_of

pytestmark = pytest.mark.needs("llama.cpp", "gguf-converter")


def test_the_guide_ends_in_a_pass_with_three_accepted_leaks(released):
    result = released.result
    assert (result.passes, result.verdict) == (True, "leaks")
    assert [(each.name, each.verdict, each.traceable) for each in result.customers] == [
        (name, "leaks", True) for name in ("acme", "initech", "globex")
    ]
    # Two customers of one server share its audit and its students.
    assert [check.deployment for check in result.checks] == ["whole", "api"]
    assert result.checks[1].distillation.tokens_to_50
    assert all(each.server_evidence.resemblance.is_tested for each in result.customers[1:])

    for wanted in (result.model.fingerprint, "Head of sales", NEXT_YEAR, "Signature"):
        assert wanted in released.files["release/sign-off.html"]
    suite = ElementTree.fromstring(released.files["release.xml"])[0]
    assert [suite.get(name) for name in ("tests", "failures", "errors", "skipped")] == ["3", "0", "0", "3"]
    findings = json.loads(released.files["release.sarif"])["runs"][0]["results"]
    assert [each["suppressions"][0]["status"] for each in findings] == ["accepted"] * 3


def edit(old, new):
    """The last place in holdback.toml that has `old`."""
    before, found, after = Path("holdback.toml").read_text().rpartition(old)
    assert found
    Path("holdback.toml").write_text(before + new + after)


@pytest.mark.parametrize(
    ("take_away", "name", "obstacle"),
    [
        pytest.param(lambda _: edit("for-acme/model", "merged"), "acme", "untraced", id="mark"),
        pytest.param(lambda ports: edit(ports["8081"], ports["8080"]), "globex", "refused", id="guard"),
        pytest.param(lambda _: holdback.customer_set("initech", no_quota=True), "initech", "no-limit", id="quota"),
        pytest.param(lambda _: edit("accept =", "# accept ="), "globex", "unaccepted", id="acceptance"),
    ],
)
def test_taking_one_thing_away_fails_that_customer_alone(vendor, take_away, name, obstacle, monkeypatch):
    # The guard is still the one that the guide's check audited.
    monkeypatch.setattr("holdback.decide.check.run.audit_server", lambda *_: vendor.result.checks[1].audit)
    take_away(vendor.ports)
    assert exit_code_of(["holdback", "check", "--out", "release", "--rate", "1000"]) in (1, 3)
    result = holdback.load_result("release")
    assert {each.name: each.obstacles[0] for each in result.customers if not each.passes} == {name: obstacle}
    assert "Signature" not in Path("release/sign-off.html").read_text()
