"""Every kind of result: loading one, its report, and `report`, which joins several into a release decision."""

import datetime
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from holdback.auditing.local.report import report_model_audit
from holdback.auditing.result import AuditResult
from holdback.auditing.server.report import report_server_audit
from holdback.core.errors import InputError
from holdback.core.files import has_mark, refuse_foreign, remove, write_text
from holdback.core.options import Options, PathLike, argument, option
from holdback.core.rendering import page_of, print_report
from holdback.core.report import TONES, Report
from holdback.core.results import EXIT_CODES, Result, read_result, result_path, worst
from holdback.core.run import PAGE_MARK, REPORT_FILE
from holdback.decide.assessment import Assessment
from holdback.decide.check.options import DEPLOYMENTS
from holdback.decide.check.report import report_check, report_release
from holdback.decide.check.result import CheckResult, Decision
from holdback.decide.joining import assess_release, assess_run
from holdback.decide.plan.report import report_plan
from holdback.decide.plan.result import PlanResult
from holdback.decide.release import words
from holdback.decide.release.report import report_customers
from holdback.decide.release.result import ReleaseResult
from holdback.decide.release.rule import as_of
from holdback.decide.release.sign_off import write_sign_off
from holdback.decide.verify.report import report_verify
from holdback.decide.verify.result import SweepResult, VerifyResult
from holdback.decide.verify.sweep_report import report_sweep
from holdback.papers.report import report_reproduce
from holdback.papers.result import ReproductionResult
from holdback.ship.harden.report import report_harden
from holdback.ship.harden.result import HardenResult
from holdback.ship.split.report import report_join, report_split, report_tune
from holdback.ship.split.result import JoinResult, SplitResult, TuneResult
from holdback.trace.marks.report import report_mark, report_text_mark
from holdback.trace.marks.result import MarkResult, TextMarkResult
from holdback.trace.match.report import report_match
from holdback.trace.match.result import MatchResult

RELEASE_FILE = "release.html"


@dataclass(frozen=True, kw_only=True)
class ReportOptions(Options):
    runs: tuple[str, ...] = argument("Run folders, or their result.json files.")
    deployment: str | None = option(
        None, "Decide for this deployment. Default: those that the runs are about.", choices=DEPLOYMENTS
    )
    exit_code: bool = option(False, "Exit as the decision says: 0 holds, 1 leaks, 3 inconclusive.")
    json: bool = option(False, "Print the decision as JSON, and nothing else, on stdout.")
    out: str | None = option(None, "The page. Default: report.html beside one result, or release.html.", takes="PATH")


def _report_audit(result: AuditResult) -> Report:
    if result.server_findings:
        return report_server_audit(result, result.server_findings)
    assert result.model_findings, "a result has one or the other"
    return report_model_audit(result, result.model_findings)


_REPORTERS: dict[type[Result], Callable[[Any], Report]] = {
    PlanResult: report_plan,
    CheckResult: lambda result: report_check(result, report_of),
    ReleaseResult: lambda result: report_customers(result, report_of),
    VerifyResult: report_verify,
    SweepResult: report_sweep,
    AuditResult: _report_audit,
    MatchResult: report_match,
    ReproductionResult: report_reproduce,
    SplitResult: report_split,
    JoinResult: report_join,
    TuneResult: report_tune,
    HardenResult: report_harden,
    MarkResult: report_mark,
    TextMarkResult: report_text_mark,
}


def load_result(run: PathLike) -> Any:
    """The result stored in a run folder or a JSON file, by this or any earlier release."""
    return read_result(Path(run).expanduser(), *_REPORTERS)


def report_of(result: Result) -> Report:
    report = _REPORTERS[type(result)](result)
    if isinstance(result, AuditResult) and result.server_findings:
        # The policy has the last word on a stored audit.
        (assessment,) = assess_run(result)
        if assessment.verdict != result.verdict:
            return replace(report, tone=TONES[assessment.verdict], headline=assessment.reason, details=())
    return report


def print_summary(result: Result) -> None:
    print_report(report_of(result), result)


def render_page(results: Sequence[Result], decision: Sequence[Assessment] = ()) -> str:
    """The page of one result, or the release decision from several."""
    report = report_release(results, decision, report_of) if decision else report_of(results[0])
    return page_of(report, results)


def write_page(results: Sequence[Result], path: Path, decision: Sequence[Assessment] = ()) -> None:
    write_text(path, render_page(results, decision))


def write_report(options: ReportOptions) -> Decision:
    """Writes the page of `report`, and returns what the runs decide."""
    runs = options.runs
    source, joined = result_path(Path(runs[0]).expanduser()), len(runs) > 1 or options.deployment is not None
    beside = source.with_name(REPORT_FILE) if source.stem == "result" else source.with_suffix(".html")
    page = Path(options.out).expanduser() if options.out else Path(RELEASE_FILE) if joined else beside
    if (joined or options.out) and has_mark(page, PAGE_MARK):
        # It is of other runs, and must not pass for this decision if these cannot be read.
        remove(page)
    results = [load_result(run) for run in runs]
    refuse_foreign(page, PAGE_MARK, "a holdback page", "--out")
    for run, result in zip(runs, results, strict=True):
        if isinstance(result, ReleaseResult):
            if joined:
                raise InputError(f"{run} has decided for each customer already", "Give that run alone.")
            return _report_customers(result, page)
    assessments = assess_release(results, options.deployment) if joined else assess_run(results[0])
    write_page(results, page, assessments if joined else ())
    verdict = worst(each.verdict for each in assessments)
    return Decision(
        verdict=verdict if assessments else None,
        date=max((result.date for result in results if result.date), default=None),
        deployments=tuple(assessments),
        page=str(page),
        exit_code=EXIT_CODES[verdict],
    )


def _report_customers(stored: ReleaseResult, page: Path) -> Decision:
    """An acceptance may have expired since the run, so both pages are drawn as of today."""
    result = as_of(stored, datetime.date.today())
    write_page([result], page)
    if page.name == REPORT_FILE:
        write_sign_off(result, page.parent)
    return Decision(
        verdict=result.verdict,
        date=result.date,
        deployments=tuple(dict.fromkeys(each.assessment for each in result.customers if each.assessment)),
        page=str(page),
        exit_code=result.exit_code,
        release=words.summary(result),
    )
