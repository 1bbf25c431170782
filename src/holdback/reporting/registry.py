"""Which report each kind of result gets."""

from collections.abc import Callable
from typing import Any

from holdback.reporting.audit import report_audit
from holdback.reporting.deployment import report_join, report_split, report_tune
from holdback.reporting.harden import report_harden
from holdback.reporting.mark import report_mark
from holdback.reporting.match import report_match
from holdback.reporting.plan import report_plan
from holdback.reporting.report import Report
from holdback.reporting.reproduction import report_reproduce
from holdback.reporting.sweep import report_sweep
from holdback.reporting.verify import report_verify
from holdback.results.storage import AnyResult

_REPORTERS: dict[str, Callable[[Any], Report]] = {
    "plan": report_plan,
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


def report_of(result: AnyResult) -> Report:
    return _REPORTERS[result.kind](result)
