"""What `mark` did."""

from holdback.reporting.report import Report
from holdback.results.mark import MarkResult


def report_mark(result: MarkResult) -> Report:
    raise NotImplementedError
