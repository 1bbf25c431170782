"""The result of `mark`."""

from dataclasses import dataclass
from typing import Literal

from holdback.results.common import ModelSummary, Result
from holdback.settings.trace import MarkSettings


@dataclass(frozen=True, kw_only=True)
class MarkResult(Result):
    kind: Literal["mark"] = "mark"
    settings: MarkSettings
    model: ModelSummary
