"""The result of `check`, and the decision that `report` draws from several results."""

from dataclasses import dataclass
from typing import Literal

from holdback.auditing.result import AuditResult
from holdback.core.results import FORMAT_VERSION, ModelSummary, Result, Verdict
from holdback.decide.assessment import AllowedTokens, Assessment, Deployment
from holdback.decide.distillation.result import Distillation
from holdback.decide.plan.result import PlanResult
from holdback.decide.verify.result import VerifyResult
from holdback.defences.records import BaseEquality


@dataclass(frozen=True, kw_only=True)
class EarlierCheck:
    model: ModelSummary | None
    date: str | None
    assessment: Assessment


@dataclass(frozen=True, kw_only=True)
class CheckResult(Result):
    kind: Literal["check"] = "check"
    model: ModelSummary | None
    """None where only a server was looked at."""
    deployment: Deployment
    private_layers: tuple[int, ...]
    outputs: str = "logits"
    """What a hosted model answers with."""
    verdict: Verdict
    assessment: Assessment
    base_equality: BaseEquality | None = None
    plan: PlanResult | None = None
    verification: VerifyResult | None = None
    audit: AuditResult | None = None
    allowance: AllowedTokens | None = None
    """None for `whole`, and in a result from before keys were counted."""
    distillation: Distillation | None = None
    """The students that this check trained. Those of a plan are in `plan`."""
    not_priced: str | None = None
    """Why it trained none."""
    is_marked: bool = False
    """For `whole`: whether the model is known to be a copy that `mark` made."""
    marked_for: str | None = None
    """Its customer, if the result of `mark` lies beside it."""
    has_secret: bool = False
    """For an unmarked `whole`: whether the owner has a secret to draw a mark from."""
    previous: EarlierCheck | None = None

    @property
    def runs(self) -> tuple[PlanResult | VerifyResult | AuditResult, ...]:
        return tuple(run for run in (self.plan, self.verification, self.audit) if run)


@dataclass(frozen=True, kw_only=True)
class Decision:
    """What `report --json` prints."""

    format_version: int = FORMAT_VERSION
    kind: Literal["decision"] = "decision"
    verdict: Verdict | None
    """The worst of the deployments'. None for a run that decides nothing, such as `tune`."""
    date: str | None
    deployments: tuple[Assessment, ...]
    page: str
    exit_code: int
    """That of `--exit-code`. A release whose leaks are all accepted has 0."""
    release: tuple[str, ...] = ()
    """For a check with customers: whether it passes today, and what stops each who does not."""
