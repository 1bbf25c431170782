"""A run that gives a verdict first takes away any earlier pass in its outputs.

So if it fails or is killed, CI and `report` find no verdict, and not the green one of another model.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from holdback.core.errors import InputError
from holdback.core.files import has_mark, remove
from holdback.core.results import Result
from holdback.core.run import PAGE_MARK, REPORT_FILE, is_main_process, set_result_aside
from holdback.decide.check.config import outputs_in_file
from holdback.decide.joining import assess_run
from holdback.decide.release.result import SIGN_OFF_FILE, ReleaseResult
from holdback.decide.verify.result import SweepResult
from holdback.reports import load_result
from holdback.ship.split.result import SplitResult

_CI_MARKS = {"junit": b'<testsuite name="holdback ', "sarif": b'"name": "holdback"'}


def withdraw_old_passes(command: str, flags: Mapping[str, Any]) -> None:
    """The flags have not been checked yet. Only holdback's own files go, and a result is kept in `earlier/`."""
    if not is_main_process():
        return
    given = {name: value for name, value in flags.items() if value is not None}
    if command == "check":
        given = {**outputs_in_file(given.get("config")), **given}
    for name, mark in _CI_MARKS.items():
        for path in _paths(given.get(name)):
            if has_mark(path, mark):
                remove(path)
    inputs = [*_paths(given.get("plan")), *_paths(given.get("verified"))]
    for out in _paths(given.get("out")):
        if has_mark(out / SIGN_OFF_FILE, PAGE_MARK):
            remove(out / SIGN_OFF_FILE)
        if out not in inputs and _holds_a_pass(out):
            if has_mark(out / REPORT_FILE, PAGE_MARK):
                remove(out / REPORT_FILE)
            set_result_aside(out)


def _paths(value: Any) -> list[Path]:
    values = value if isinstance(value, list | tuple) else [value]
    return [
        Path(each).expanduser().resolve() for each in values if isinstance(each, str) or hasattr(each, "__fspath__")
    ]


def _holds_a_pass(out: Path) -> bool:
    try:
        return out.is_dir() and _passes(load_result(out))
    except InputError:
        return False


def _passes(result: Result) -> bool:
    if isinstance(result, ReleaseResult):
        return result.passes
    verdicts = [getattr(result, "verdict", None), *(each.verdict for each in assess_run(result))]
    if isinstance(result, SplitResult):
        verdicts += [each.verdict for each in (result.assessment, result.hosted_assessment) if each]
    if isinstance(result, SweepResult):
        verdicts += [each.verdict for each in result.sets]
    return "holds" in verdicts
