"""One model's plan, verification and audit, joined for a release decision."""

from collections.abc import Sequence
from dataclasses import dataclass

from holdback.errors import InputError
from holdback.reporting.copier_words import unrun_copiers
from holdback.reporting.registry import report_of
from holdback.reporting.report import TONES, Finding, Report, Table
from holdback.results.audit import AuditResult
from holdback.results.common import Verdict, worst
from holdback.results.layers import name_layers
from holdback.results.plan import PlanResult
from holdback.results.storage import AnyResult
from holdback.results.verify import VerifyResult
from holdback.settings.verify import EVERYTHING

_ADVICE = "advice only"
_HEADLINES: dict[Verdict, str] = {
    "leaks": "Do not release it like this: a leak was found.",
    "inconclusive": "These runs do not show that it is safe to release.",
    "holds": "Every check holds, within its budget.",
}


@dataclass(frozen=True)
class _Check:
    name: str
    verdict: Verdict | None
    """None for a run that informs and does not decide."""
    remarks: Sequence[str]
    report: Report | None = None


def report_release(results: Sequence[AnyResult]) -> Report:
    runs = sorted(map(_joinable, results), key=lambda run: ("plan", "verify", "audit").index(run.kind))
    models = list({run.model.fingerprint: run.model for run in runs if run.model}.values())
    if len(models) > 1:
        raise InputError(f"{models[0].name} and {models[1].name} have different weights", "Join one model's runs only.")
    checks = [*(_check(run, runs) for run in runs), *_missing(runs)]
    verdict = worst(check.verdict for check in checks if check.verdict)
    reports = [check.report for check in checks if check.report]
    verified = {
        run.private_layers for run in runs if isinstance(run, VerifyResult) and run.settings.private != EVERYTHING
    }
    return Report(
        title="Release decision",
        subject=models[0].name if models else reports[0].subject,
        tone=TONES[verdict],
        headline=_HEADLINES[verdict],
        caveat="The worst verdict stands, and a check that was not run is inconclusive. No verdict is a proof.",
        model=models[0] if models else None,
        private_layers=verified.pop() if len(verified) == 1 else None,
        summary_tables=[
            Table(
                title="The checks", header=("Check", "Verdict"), rows=[(c.name, c.verdict or _ADVICE) for c in checks]
            )
        ],
        findings=[_finding(check) for check in checks],
        charts=[chart for report in reports for chart in report.charts[:1]],
        further_tables=[table for report in reports for table in report.summary_tables],
        tried=list(dict.fromkeys(line for report in reports for line in report.tried)),
        data=list(dict.fromkeys(line for report in reports for line in report.data)),
    )


def _joinable(result: AnyResult) -> PlanResult | VerifyResult | AuditResult:
    if not isinstance(result, PlanResult | VerifyResult | AuditResult):
        raise InputError(
            f"A {result.kind} result has no part in a release decision", "Give plan, verify and audit runs."
        )
    return result


def _check(run: PlanResult | VerifyResult | AuditResult, runs: Sequence[AnyResult]) -> _Check:
    report = report_of(run)
    if isinstance(run, PlanResult):
        verified = any(isinstance(other, VerifyResult) and other.private_layers == run.private_layers for other in runs)
        return _Check("Plan", None, [] if verified else ["The layers that it picks were not verified."], report)
    if isinstance(run, VerifyResult):
        private = EVERYTHING if run.settings.private == EVERYTHING else name_layers(run.private_layers)
        verdict = worst([run.verdict, "inconclusive"]) if unrun_copiers(run) else run.verdict
        return _Check(f"Verification of {private} private, {run.settings.deployment}", verdict, [], report)
    if run.settings.is_server:
        remark = "An audit of a server does not check which model it serves; `holdback match` does."
        return _Check("Audit of the server", run.verdict, [remark], report)
    if any(isinstance(other, AuditResult) and other.settings.is_server for other in runs):
        remark = "This is what whole outputs would give away. The audit of the server says what is given out."
        return _Check("Audit of the model", None, [remark], report)
    return _Check("Audit of the model", run.verdict, [], report)


def _missing(runs: Sequence[AnyResult]) -> list[_Check]:
    wanted = {"verify": "Verification", "audit": "Audit"}
    return [
        _Check(f"{name} (not run)", "inconclusive", [f"Run `holdback {kind}`, and add its folder."])
        for kind, name in wanted.items()
        if all(run.kind != kind for run in runs)
    ]


def _finding(check: _Check) -> Finding:
    report = check.report
    fixes = [finding.fix for finding in report.findings if finding.fix] if report else []
    return Finding(
        title=f"{check.name}: {check.verdict or _ADVICE}",
        tone=TONES[check.verdict] if check.verdict else "neutral",
        evidence=[*([report.headline, *report.details, report.caveat] if report else []), *check.remarks],
        fix=fixes[0] if fixes else "",
    )
