"""An audit, in words."""

from holdback.reporting.model_audit import report_model_audit
from holdback.reporting.report import Report
from holdback.reporting.server_audit import report_server_audit
from holdback.results.audit import AuditResult


def report_audit(result: AuditResult) -> Report:
    if result.server_findings:
        return report_server_audit(result, result.server_findings)
    assert result.model_findings, "a result has one or the other"
    return report_model_audit(result, result.model_findings)
