"""What `harden` did."""

from holdback.reporting.report import Report
from holdback.results.harden import HardenResult


def report_harden(result: HardenResult) -> Report:
    raise NotImplementedError
