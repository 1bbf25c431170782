"""A release as JUnit XML and SARIF 2.1.0. An accepted leak shows in both, and fails neither."""

import json
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from holdback.core.files import write_text
from holdback.core.words import printable
from holdback.decide.ci_files import HIGH_SEVERITY, MEDIUM_SEVERITY, SARIF_SCHEMA, sarif_location, sarif_text
from holdback.decide.release import words
from holdback.decide.release.result import CustomerResult, Obstacle, ReleaseResult

_ACCEPTED = "accepted-leak"
_UNLISTED = "They have a key that works and no table in the file, so they were not judged."
_HELP = "Open report.html in the run's folder for the evidence, and for what to change for this customer."


def write_release_ci_files(result: ReleaseResult, junit: str | None, sarif: str | None, config: str) -> None:
    if junit:
        write_text(Path(junit).expanduser(), release_junit(result))
    if sarif:
        write_text(Path(sarif).expanduser(), json.dumps(release_sarif(result, config), indent=2) + "\n")


def release_junit(result: ReleaseResult) -> str:
    """One test for each customer. A key with no table is a skipped one."""
    tags = [_junit_tag(each) for each in result.customers]
    root = ElementTree.Element("testsuites")
    suite = ElementTree.SubElement(
        root,
        "testsuite",
        name=printable(f"holdback release {result.model.name}"),
        tests=str(len(tags) + len(result.unlisted_keys)),
        failures=str(tags.count("failure")),
        errors=str(tags.count("error")),
        skipped=str(tags.count("skipped") + len(result.unlisted_keys)),
    )
    properties = ElementTree.SubElement(suite, "properties")
    for name, value in {**_properties(result), "command": result.command}.items():
        text = json.dumps(value) if isinstance(value, bool) else str(value)
        ElementTree.SubElement(properties, "property", name=name, value=printable(text))
    for customer, tag in zip(result.customers, tags, strict=True):
        case = ElementTree.SubElement(suite, "testcase", classname=customer.deployment, name=printable(customer.name))
        if tag == "skipped":
            ElementTree.SubElement(case, tag, message=_message(customer))
        elif tag:
            ElementTree.SubElement(case, tag, type=customer.obstacles[0], message=_message(customer))
        ElementTree.SubElement(case, "system-out").text = _message(customer)
    for name in result.unlisted_keys:
        case = ElementTree.SubElement(suite, "testcase", classname="not judged", name=printable(name))
        ElementTree.SubElement(case, "skipped", message=_UNLISTED)
    ElementTree.indent(root)
    return ElementTree.tostring(root, encoding="unicode", xml_declaration=True) + "\n"


def _junit_tag(customer: CustomerResult) -> str | None:
    if customer.passes:
        return "skipped" if customer.is_accepted_leak else None
    return "failure" if customer.verdict == "leaks" else "error"


def _message(customer: CustomerResult) -> str:
    if customer.is_accepted_leak:
        standing = f"leaks, accepted by {words.acceptance(customer)}. Their mark: {words.their_mark(customer).lower()}."
    elif customer.passes:
        standing = "holds."
    else:
        standing = " ".join([f"{customer.verdict}, and does not pass.", *map(words.problem, customer.obstacles)])
    return printable(f"{standing} {customer.assessment.reason}" if customer.assessment else standing)


def release_sarif(result: ReleaseResult, config: str) -> dict[str, Any]:
    rules: dict[str, dict[str, Any]] = {}
    findings = []
    for customer in result.customers:
        if customer.is_accepted_leak:
            rules[_ACCEPTED] = _rule(
                _ACCEPTED, "A customer can copy the model, and that is accepted. What they get is marked."
            )
            finding = _finding(_ACCEPTED, "note", customer.name, _message(customer), config)
            justification = printable(f"Accepted by {words.acceptance(customer)}")
            finding["suppressions"] = [{"kind": "external", "status": "accepted", "justification": justification}]
            findings.append(finding)
        for obstacle in customer.obstacles:
            rules[obstacle] = _obstacle_rule(obstacle)
            level = "warning" if obstacle == "inconclusive" else "error"
            findings.append(_finding(obstacle, level, customer.name, words.problem(obstacle), config))
    for name in result.unlisted_keys:
        rules["unlisted-key"] = _rule("unlisted-key", _UNLISTED)
        findings.append(_finding("unlisted-key", "warning", name, _UNLISTED, config))
    driver = {"name": "holdback", "version": result.versions.holdback, "rules": list(rules.values())}
    run = {
        "tool": {"driver": driver},
        "invocations": [{"commandLine": result.command, "executionSuccessful": True}],
        "results": findings,
        "properties": _properties(result),
    }
    return {"$schema": SARIF_SCHEMA, "version": "2.1.0", "runs": [run]}


def _rule(name: str, description: str) -> dict[str, Any]:
    return {
        "id": f"release/{name}",
        "shortDescription": {"text": description},
        "fullDescription": {
            "text": f"{description} A release passes if each deployment holds, or is marked and has its leak accepted."
        },
        "help": {"text": _HELP},
        "properties": {"tags": ["security"]},
    }


def _obstacle_rule(obstacle: Obstacle) -> dict[str, Any]:
    """Only these have a severity: GitHub fails a pull request by it, whatever is suppressed."""
    rule = _rule(obstacle, words.problem(obstacle))
    rule["properties"]["security-severity"] = MEDIUM_SEVERITY if obstacle == "inconclusive" else HIGH_SEVERITY
    return rule


def _finding(name: str, level: str, customer: str, text: str, config: str) -> dict[str, Any]:
    return {
        "ruleId": f"release/{name}",
        "level": level,
        "message": {"text": sarif_text(printable(f"{customer}: {text}"))},
        "locations": [{"physicalLocation": sarif_location(config)}],
        # All findings have one place, so without this two customers' would count as one.
        "partialFingerprints": {"primaryLocationLineHash": f"{name}:{customer}"},
        "properties": {"customer": customer},
    }


def _properties(result: ReleaseResult) -> dict[str, Any]:
    return {"format_version": result.format_version, "verdict": result.verdict, "passes": result.passes}
