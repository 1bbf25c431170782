"""The result of `audit`, of a model or of a server."""

from dataclasses import dataclass

from holdback.results.common import ModelSummary, Result, Verdict
from holdback.results.model_audit import ModelFindings
from holdback.results.recovery import Condition, Norm, Rotation, Span
from holdback.results.server_audit import ServerFindings
from holdback.settings.audit import AuditSettings


@dataclass(frozen=True, kw_only=True)
class Channel:
    """One way to get log-probabilities."""

    name: str
    route: str
    open: bool | None
    """None where the probe was not answered."""
    requests: int | None = None
    """The fewest that yield the whole layer up to a linear map."""
    evidence: str = ""


@dataclass(frozen=True, kw_only=True)
class AuditResult(Result):
    kind: str = "audit"
    settings: AuditSettings
    model: ModelSummary | None
    verdict: Verdict
    hidden_size: int | None
    norm: Norm | None
    linear_error: float | None
    """The relative error of the recovered layer after the best linear map. None without the true weights."""
    rotation_error: float | None
    """The same after the best rotation and scale."""
    channels: tuple[Channel, ...]
    span: Span | None
    regularity: tuple[Condition, ...]
    rotation: Rotation | None = None
    model_findings: ModelFindings | None = None
    server_findings: ServerFindings | None = None
    public_base: str | None = None
    """The public base with which a server's last layer was compared."""

    def __post_init__(self) -> None:
        if (self.model_findings is None) == (self.server_findings is None):
            raise ValueError("it must have either model_findings or server_findings")
