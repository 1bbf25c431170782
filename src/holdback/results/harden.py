"""The result of `harden`."""

from dataclasses import dataclass
from typing import Literal

from holdback.results.common import ModelSummary, Result
from holdback.settings.harden import HardenSettings


@dataclass(frozen=True, kw_only=True)
class HardenResult(Result):
    kind: Literal["harden"] = "harden"
    settings: HardenSettings
    model: ModelSummary
