"""A verification as JUnit XML. Inconclusive is an error, since CI shows a skipped test as green."""

from pathlib import Path
from xml.etree import ElementTree

from holdback.reporting.formats import percent, printable
from holdback.results.layers import name_layers
from holdback.results.verify import VerifyResult
from holdback.run.files import refuse_foreign, write_text

_TAGS = {"leaks": "failure", "inconclusive": "error"}


def check_junit_path(path: Path) -> None:
    refuse_foreign(path, b"<testsuite", "a JUnit file", "--junit")


def write_junit(result: VerifyResult, path: Path) -> None:
    verdicts = [copier.verdict for copier in result.copiers]
    root = ElementTree.Element("testsuites")
    suite = ElementTree.SubElement(
        root,
        "testsuite",
        name=printable(f"holdback verify {result.model.name}"),
        tests=str(len(verdicts)),
        failures=str(verdicts.count("leaks")),
        errors=str(verdicts.count("inconclusive")),
    )
    properties = ElementTree.SubElement(suite, "properties")
    for name, value in {"format_version": result.format_version, "command": result.command}.items():
        ElementTree.SubElement(properties, "property", name=name, value=printable(str(value)))
    for copier in result.copiers:
        case = ElementTree.SubElement(
            suite, "testcase", classname=f"{name_layers(result.private_layers)} private", name=copier.name
        )
        message = printable(
            f"{copier.verdict} at {copier.query_tokens:,} query tokens: {copier.reason}. "
            f"Recovery {percent(copier.recovery)}, advantage {percent(copier.advantage)}."
        )
        if copier.verdict in _TAGS:
            ElementTree.SubElement(case, _TAGS[copier.verdict], type=copier.verdict, message=message)
        ElementTree.SubElement(case, "system-out").text = message
    ElementTree.indent(root)
    write_text(path, ElementTree.tostring(root, encoding="unicode", xml_declaration=True) + "\n")
