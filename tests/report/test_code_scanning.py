"""What GitHub's code scanning needs of the SARIF file and of the documented workflow."""

import json
import os
import re
from dataclasses import replace
from pathlib import Path

import jsonschema
import pytest
import yaml

import holdback
from holdback.decide.assessment import Requirement
from holdback.decide.ci_files import sarif_of


@pytest.fixture(scope="module")
def sarif(tiny_folder):
    result = holdback.check(tiny_folder(), deployment="whole")
    unsure = Requirement(name="finetune", verdict="inconclusive", reason="the budget was too small")
    assessment = replace(result.assessment, requirements=(*result.assessment.requirements, unsure))
    return sarif_of(result, assessment, None)


def test_each_finding_has_a_described_rule_and_a_leak_ranks_above_a_doubt(sarif):
    (run,) = sarif["runs"]
    rules = {rule["id"]: rule for rule in run["tool"]["driver"]["rules"]}
    severities = {}
    for finding in run["results"]:
        rule = rules[finding["ruleId"]]
        assert all(0 < len(rule[field]["text"]) <= 1024 for field in ("shortDescription", "fullDescription", "help"))
        assert "security" in rule["properties"]["tags"]
        severities[finding["level"]] = rule["properties"]["security-severity"]
    # GitHub wants a string, and calls 7.0 to 8.9 high and 4.0 to 6.9 medium.
    assert severities == {"error": "8.0", "warning": "5.0"}


@pytest.mark.needs("sarif-schema")
def test_the_rules_fit_the_schema(sarif):
    jsonschema.validate(sarif, json.loads(Path(os.environ["HOLDBACK_SARIF_SCHEMA"]).read_text()))


def test_the_workflow_may_upload_from_a_private_repository():
    page = (Path(__file__).parents[2] / "docs" / "check.md").read_text()
    workflow = yaml.safe_load(re.search(r"```yaml\n(.*?)```", page, re.DOTALL)[1])
    assert workflow["permissions"] == {"actions": "read", "contents": "read", "security-events": "write"}
