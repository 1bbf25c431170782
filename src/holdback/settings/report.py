"""The flags of `report`."""

from dataclasses import dataclass

from holdback.settings.check import DEPLOYMENTS
from holdback.settings.flags import Flags, argument, option


@dataclass(frozen=True, kw_only=True)
class ReportSettings(Flags):
    runs: tuple[str, ...] = argument("Run folders, or their result.json files.")
    deployment: str | None = option(
        None, "Decide for this deployment. Default: those that the runs are about.", choices=DEPLOYMENTS
    )
    exit_code: bool = option(False, "Exit as the decision says: 0 holds, 1 leaks, 3 inconclusive.")
    json: bool = option(False, "Print the decision as JSON, and nothing else, on stdout.")
    out: str | None = option(None, "The page. Default: report.html beside one result, or release.html.")
