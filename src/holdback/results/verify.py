"""The result of `verify`."""

from dataclasses import dataclass
from typing import Literal

from holdback.results.assessment import Assessment
from holdback.results.common import Verdict
from holdback.results.copying import CopierResult, CopyResult, Trial
from holdback.settings.verify import VerifySettings


@dataclass(frozen=True, kw_only=True)
class SearchTrial(Trial):
    role: Literal["prefix", "last layers", "evenly spaced"]


@dataclass(frozen=True, kw_only=True)
class VerifyResult(CopyResult):
    kind: Literal["verify"] = "verify"
    settings: VerifySettings
    verdict: Verdict
    private_layers: tuple[int, ...]
    """After a search: the smallest prefix that holds or, if none does, every layer."""
    copiers: tuple[CopierResult, ...]
    search: tuple[SearchTrial, ...] = ()
    assessment: Assessment | None = None
    """Why `verdict` is what it is."""
