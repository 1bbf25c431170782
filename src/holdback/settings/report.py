"""The flags of `report`."""

from dataclasses import dataclass

from holdback.settings.flags import Flags, argument, option


@dataclass(frozen=True, kw_only=True)
class ReportSettings(Flags):
    runs: tuple[str, ...] = argument("Run folders, or their result.json files.")
    out: str | None = option(None, "The page. Default: report.html beside one result, or release.html.")
