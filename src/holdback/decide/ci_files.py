"""An assessment as the files that CI systems read: JUnit XML and SARIF 2.1.0."""

import json
from pathlib import Path
from typing import Any
from urllib.parse import quote
from xml.etree import ElementTree

from holdback.core.errors import InputError
from holdback.core.files import refuse_foreign, write_text
from holdback.core.words import name_layers, percent, printable
from holdback.decide.assessment import Assessment, Requirement
from holdback.decide.check.result import CheckResult
from holdback.decide.verify.result import VerifyResult

_JUNIT_TAGS = {"leaks": "failure", "inconclusive": "error"}
"""Inconclusive is an error, since CI shows a skipped test as green."""
_SARIF_LEVELS = {"leaks": "error", "inconclusive": "warning"}
HIGH_SEVERITY, MEDIUM_SEVERITY = "8.0", "5.0"
"""GitHub ranks a security finding by this score, and no longer by its level."""
_SARIF_HELP = (
    "Open report.html in the run's folder for the evidence and the next step. "
    "A leak means that the model can be copied: publish less of it, or mark the copy so that it can be traced. "
    "Inconclusive is no pass: the finding says which evidence is missing."
)
SARIF_SCHEMA = "https://json.schemastore.org/sarif-2.1.0.json"


def standard_for(requirement: Requirement) -> str | None:
    """The control against extraction that an auditor would cite. None covers what is published on purpose."""
    if requirement.kind == "weights":
        return "OWASP AISVS C11.3 (11.3.3, marks that identify a copy)"
    if requirement.kind == "audit" or requirement.needs_boundary:
        return "OWASP AISVS C11.3 (11.3.2, raw outputs)"
    if requirement.kind == "answers":
        return "OWASP AISVS C11.2 (11.2.2, limits sized to extraction)"
    return "OWASP AISVS C11.3" if requirement.query_tokens else None


def check_ci_paths(junit: str | None, sarif: str | None = None) -> None:
    if junit and sarif and Path(junit).expanduser().resolve() == Path(sarif).expanduser().resolve():
        raise InputError("--junit and --sarif name the same file", "Give each its own.")
    if junit:
        refuse_foreign(Path(junit).expanduser(), b"<testsuite", "a JUnit file", "--junit")
    if sarif:
        refuse_foreign(Path(sarif).expanduser(), b"sarif-", "a SARIF file", "--sarif")


def write_ci_files(
    result: VerifyResult | CheckResult,
    assessment: Assessment,
    junit: str | None,
    sarif: str | None = None,
    config: str | None = None,
) -> None:
    if junit:
        write_text(Path(junit).expanduser(), junit_of(result, assessment))
    if sarif:
        write_text(Path(sarif).expanduser(), json.dumps(sarif_of(result, assessment, config), indent=2) + "\n")


def junit_of(result: VerifyResult | CheckResult, assessment: Assessment) -> str:
    moot = _moot(assessment)
    verdicts = [requirement.verdict for requirement in assessment.requirements if requirement not in moot]
    root = ElementTree.Element("testsuites")
    suite = ElementTree.SubElement(
        root,
        "testsuite",
        name=printable(f"holdback {result.kind} {result.model.name if result.model else result.settings.model}"),
        tests=str(len(assessment.requirements)),
        failures=str(verdicts.count("leaks")),
        errors=str(verdicts.count("inconclusive")),
        skipped=str(len(moot)),
    )
    properties = ElementTree.SubElement(suite, "properties")
    stated = {"format_version": result.format_version, "command": result.command, "verdict": assessment.verdict}
    for name, value in {**stated, "reason": assessment.reason}.items():
        ElementTree.SubElement(properties, "property", name=name, value=printable(str(value)))
    group = (
        f"{name_layers(assessment.private_layers)} private" if assessment.publishes_layers else assessment.deployment
    )
    for requirement in assessment.requirements:
        case = ElementTree.SubElement(suite, "testcase", classname=group, name=printable(requirement.name))
        if requirement in moot:
            ElementTree.SubElement(case, "skipped", message="Not run, since the leak decides.")
        elif tag := _JUNIT_TAGS.get(requirement.verdict):
            ElementTree.SubElement(case, tag, type=requirement.verdict, message=_message(requirement))
        ElementTree.SubElement(case, "system-out").text = _message(requirement)
    ElementTree.indent(root)
    return ElementTree.tostring(root, encoding="unicode", xml_declaration=True) + "\n"


def sarif_of(result: VerifyResult | CheckResult, assessment: Assessment, config: str | None) -> dict[str, Any]:
    location = sarif_location(config or result.settings.model)
    rules = {f"{assessment.deployment}/{each.name}": _sarif_rule(assessment, each) for each in assessment.requirements}
    findings = [
        {
            "ruleId": f"{assessment.deployment}/{each.name}",
            "level": _SARIF_LEVELS[each.verdict],
            "message": {"text": sarif_text(f"{each.name}: {_message(each)}")},
            "locations": [{"physicalLocation": location}],
        }
        for each in assessment.requirements
        if each.verdict != "holds" and each not in _moot(assessment)
    ]
    driver = {"name": "holdback", "version": result.versions.holdback}
    run = {
        "tool": {"driver": {**driver, "rules": [{"id": name, **rule} for name, rule in rules.items()]}},
        "invocations": [{"commandLine": result.command, "executionSuccessful": True}],
        "results": findings,
        "properties": {
            "format_version": result.format_version,
            "verdict": assessment.verdict,
            "reason": assessment.reason,
        },
    }
    return {"$schema": SARIF_SCHEMA, "version": "2.1.0", "runs": [run]}


def sarif_location(path: str) -> dict[str, Any]:
    """A finding must have a place in the repository: the file of settings, or else the model's path or name."""
    place = Path(path)
    if place.is_absolute():
        place = place.relative_to(Path.cwd()) if place.is_relative_to(Path.cwd()) else Path(place.name)
    return {"artifactLocation": {"uri": quote(place.as_posix(), errors="replace")}, "region": {"startLine": 1}}


def _sarif_rule(assessment: Assessment, requirement: Requirement) -> dict[str, Any]:
    deployment, name = assessment.deployment, requirement.name
    description = (
        f"The {deployment} deployment must hold against {name}. "
        "This rule reports a leak, or evidence that is too weak to rule one out."
    )
    return {
        "shortDescription": {"text": f"The {deployment} deployment against {name}"},
        "fullDescription": {"text": description},
        "help": {"text": _SARIF_HELP},
        "properties": {
            "tags": ["security", *filter(None, [standard_for(requirement)])],
            "security-severity": MEDIUM_SEVERITY if requirement.verdict == "inconclusive" else HIGH_SEVERITY,
        },
    }


def _moot(assessment: Assessment) -> list[Requirement]:
    """Attacks that a leak made needless. As findings of their own they would bury it."""
    return [
        each for each in assessment.requirements if assessment.verdict == "leaks" and each.check == "missing-attack"
    ]


def sarif_text(text: str) -> str:
    """Brackets would make a link and braces a placeholder."""
    return text.translate({ord("["): "\\[", ord("]"): "\\]", ord("{"): "{{", ord("}"): "}}"})


def _message(requirement: Requirement) -> str:
    spent = "" if requirement.query_tokens is None else f" at {requirement.query_tokens:,} query tokens"
    sentences = [f"{requirement.verdict}{spent}: {requirement.reason}."]
    if requirement.recovery is not None and requirement.kind == "attack":
        sentences.append(f"Recovery {percent(requirement.recovery)}, advantage {percent(requirement.advantage)}.")
    if requirement.verdict != "holds" and (standard := standard_for(requirement)):
        sentences.append(f"See {standard}.")
    return printable(" ".join(sentences))
