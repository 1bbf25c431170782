"""Which deployments some stored runs are about, so that `report` can put each to the policy."""

from collections.abc import Sequence
from dataclasses import replace

from holdback.auditing.result import AuditResult
from holdback.core.errors import InputError
from holdback.core.results import ModelSummary, Result
from holdback.decide.assessment import Assessment, Deployment, deployment_named
from holdback.decide.check.result import CheckResult
from holdback.decide.plan.result import PlanResult
from holdback.decide.policy import ThreatModel, assess
from holdback.decide.verify.result import VerifyResult

_DECIDING = (CheckResult, PlanResult, VerifyResult, AuditResult)


def assess_run(result: Result) -> list[Assessment]:
    """What one result decides, if anything."""
    if isinstance(result, VerifyResult | CheckResult):
        return [assess(ThreatModel.of(result), [result])]
    if isinstance(result, PlanResult | AuditResult):
        return assess_release([result])
    return []


def assess_release(results: Sequence[Result], deployment: str | None = None) -> list[Assessment]:
    """Each deployment that the runs are about, or the one that is named, on the evidence of them all."""
    for result in results:
        if not isinstance(result, _DECIDING):
            cause = f"A {result.kind} result has no part in a release decision"
            raise InputError(cause, "Give check, plan, verify and audit runs.")
    model = model_of(results)
    fingerprint = model.fingerprint if model else None
    threats = _threats_in(results, fingerprint)
    if deployment:
        threats = _threats_to(deployment_named(deployment), threats, results, fingerprint)
    return list(dict.fromkeys(assess(threat, results) for threat in threats))


def model_of(results: Sequence[Result]) -> ModelSummary | None:
    """The one model that these results are about."""
    models = list({model.fingerprint: model for run in results if (model := getattr(run, "model", None))}.values())
    if len(models) > 1:
        raise InputError(f"{models[0].name} and {models[1].name} have different weights", "Join one model's runs only.")
    return models[0] if models else None


def _threats_in(results: Sequence[Result], fingerprint: str | None) -> list[ThreatModel]:
    tried = [ThreatModel.of(run) for run in results if isinstance(run, VerifyResult | CheckResult)]
    audits = [run for run in results if isinstance(run, AuditResult)]
    # The control stands for no deployment.
    threats = [threat for threat in tried if threat.private_layers is not None]
    is_only_about_a_server = not tried and any(audit.server_findings for audit in audits)
    if not threats and not is_only_about_a_server:
        threats = _planned_splits(results)
    if audits or not threats:
        threats.append(ThreatModel(deployment="api", fingerprint=fingerprint))
    return threats


def _planned_splits(results: Sequence[Result]) -> list[ThreatModel]:
    plans = [run for run in results if isinstance(run, PlanResult) and run.deployed_layers]
    return [
        ThreatModel(deployment="split", fingerprint=plan.model.fingerprint, private_layers=plan.deployed_layers)
        for plan in plans
    ]


def _threats_to(
    deployment: Deployment, threats: Sequence[ThreatModel], results: Sequence[Result], fingerprint: str | None
) -> list[ThreatModel]:
    """Where no run is about `deployment`, it takes the private layers of those that name any."""
    if matching := [each for each in threats if each.deployment == deployment]:
        return matching
    if deployment in ("whole", "api"):
        return [ThreatModel(deployment=deployment, fingerprint=fingerprint)]
    with_layers = [each for each in threats if each.deployment in ("split", "hosted")] or _planned_splits(results)
    if not with_layers:
        raise InputError(f"None of these runs names private layers, which {deployment} needs", "Add a plan or a check.")
    return [replace(each, deployment=deployment, outputs="logits") for each in with_layers]
