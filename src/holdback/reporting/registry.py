"""Which report each kind of result gets."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from holdback import policy
from holdback.reporting.audit import report_audit
from holdback.reporting.decision import report_check
from holdback.reporting.deployment import report_join, report_split, report_tune
from holdback.reporting.harden import report_harden
from holdback.reporting.mark import report_mark
from holdback.reporting.match import report_match
from holdback.reporting.plan import report_plan
from holdback.reporting.report import TONES, Report
from holdback.reporting.reproduction import report_reproduce
from holdback.reporting.sweep import report_sweep
from holdback.reporting.verify import report_verify
from holdback.results.audit import AuditResult
from holdback.results.common import Result

_REPORTERS: dict[str, Callable[[Any], Report]] = {
    "plan": report_plan,
    "check": lambda result: report_check(result, report_of),
    "verify": report_verify,
    "sweep": report_sweep,
    "audit": report_audit,
    "match": report_match,
    "reproduce": report_reproduce,
    "split": report_split,
    "join": report_join,
    "tune": report_tune,
    "harden": report_harden,
    "mark": report_mark,
}


def report_of(result: Result) -> Report:
    report = _REPORTERS[result.kind](result)
    if isinstance(result, AuditResult) and result.server_findings:
        # An earlier version may have passed what the policy no longer does.
        (assessment,) = policy.assess_run(result)
        if assessment.verdict != result.verdict:
            return replace(report, tone=TONES[assessment.verdict], headline=assessment.reason, details=())
    return report
