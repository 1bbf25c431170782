"""A release as JUnit and SARIF."""

import json
import os
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

import pytest

from holdback.decide.release.ci_files import release_junit, release_sarif
from tests.release.made_up import assessment, release, served, with_weights

ODD = 'A&B <"x"> [{0}]'
RESULT = replace(
    release(
        with_weights(ODD),
        served("holding", assessment=assessment("api", server_audit="holds", distil="holds")),
        served("leaking", accept=None, limit="none"),
        served("down", assessment=None, access="unreachable"),
    ),
    unlisted_keys=("forgotten",),
)


def test_junit_has_a_test_for_each_customer():
    suite = ElementTree.fromstring(release_junit(RESULT))[0]
    outcomes = {case.get("name"): case[0].tag for case in suite.iter("testcase")}
    assert outcomes == {
        ODD: "skipped",
        "holding": "system-out",
        "leaking": "failure",
        "down": "error",
        "forgotten": "skipped",
    }
    assert [suite.get(name) for name in ("tests", "failures", "errors", "skipped")] == ["5", "1", "1", "2"]
    assert suite.find("testcase/skipped").get("message").startswith("leaks, accepted by Security, until 2999-06-30")


@pytest.mark.needs("sarif-schema")
def test_sarif_suppresses_an_accepted_leak_and_nothing_else():
    sarif = release_sarif(RESULT, "holdback.toml")
    schema = json.loads(Path(os.environ["HOLDBACK_SARIF_SCHEMA"]).read_text())
    pytest.importorskip("jsonschema").validate(sarif, schema)
    findings = [(each["ruleId"], each["level"], "suppressions" in each) for each in sarif["runs"][0]["results"]]
    assert findings == [
        ("release/accepted-leak", "note", True),
        ("release/no-limit", "error", False),
        ("release/unaccepted", "error", False),
        ("release/unreachable", "error", False),
        ("release/inconclusive", "warning", False),
        ("release/unlisted-key", "warning", False),
    ]
