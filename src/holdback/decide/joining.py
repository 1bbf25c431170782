"""Which deployments some stored runs are about, so that `report` can put each to the policy."""

import math
from collections.abc import Sequence
from dataclasses import replace

from holdback.auditing.result import AuditResult
from holdback.core.errors import InputError
from holdback.core.results import ModelSummary, Result, worst
from holdback.decide.assessment import AllowedTokens, Assessment, Deployment, deployment_named
from holdback.decide.check.result import CheckResult
from holdback.decide.plan.result import PlanResult
from holdback.decide.policy import ThreatModel, assess
from holdback.decide.verify.result import VerifyResult

_DECIDING = (CheckResult, PlanResult, VerifyResult, AuditResult)


def assess_run(result: Result) -> list[Assessment]:
    """What one result decides, if anything. `verify` and `audit` keep their own questions."""
    if isinstance(result, VerifyResult | CheckResult):
        return [assess(ThreatModel.of(result), [result])]
    if isinstance(result, AuditResult):
        return [assess(ThreatModel(deployment="api", beyond_answers=True), [result])]
    if isinstance(result, PlanResult):
        return assess_release([result])
    return []


def assess_release(results: Sequence[Result], deployment: str | None = None) -> list[Assessment]:
    """Each deployment that the runs are about, or the one that is named, on the evidence of them all.

    Other runs, such as `mark`, are shown beside the decision and have no part in it.
    """
    deciding = [result for result in results if isinstance(result, _DECIDING)]
    if not deciding:
        cause = f"A {results[0].kind} result decides nothing about a release"
        raise InputError(cause, "Add a check, plan, verify or audit run.")
    model = model_of(results)
    fingerprint = model.fingerprint if model else None
    threats = _threats_in(deciding, fingerprint)
    if deployment:
        threats = _threats_to(deployment_named(deployment), threats, deciding, fingerprint)

    # A release can be copied from its answers, whatever question its runs asked.
    allowances = [run.allowance for run in deciding if isinstance(run, CheckResult) and run.allowance]
    threats = [replace(each, beyond_answers=False, allowance=_allowance_of(each, allowances)) for each in threats]
    by_release: dict[object, Assessment] = {}
    for threat in threats:
        assessment = assess(threat, deciding)
        release = (threat.deployment, threat.private_layers, threat.defence)
        other = by_release.get(release)
        if other is None or worst([other.verdict, assessment.verdict]) != other.verdict:
            by_release[release] = assessment
    return list(by_release.values())


def _allowance_of(threat: ThreatModel, allowances: Sequence[AllowedTokens]) -> AllowedTokens | None:
    """A run that counted no keys takes the most that any check found."""
    if threat.allowance:
        return threat.allowance
    return max(allowances, key=lambda each: math.inf if each.tokens is None else each.tokens, default=None)


def model_of(results: Sequence[Result]) -> ModelSummary | None:
    """The one model that the deciding results are about."""
    deciding = [run for run in results if isinstance(run, _DECIDING)]
    models = list({run.model.fingerprint: run.model for run in deciding if run.model}.values())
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
    if (audits and all(threat.deployment != "api" for threat in threats)) or not threats:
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
