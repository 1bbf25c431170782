"""From a plan's measurements to the outlook of each deployment."""

from dataclasses import replace

from holdback.core.words import name_layers
from holdback.decide import policy
from holdback.decide.assessment import Assessment, Deployment
from holdback.decide.distillation.result import PricePoint
from holdback.decide.plan.result import DeploymentOutlook, PlanAttack, PlanResult


def outlooks(plan: PlanResult) -> tuple[DeploymentOutlook, ...]:
    whole = _assess(plan, "whole")
    return (
        DeploymentOutlook(
            name="whole",
            verdict=whole.verdict,
            reason=whole.reason,
            who="Any customer",
            cost="Nothing: they have the weights",
            measured=False,
        ),
        _partly_published(plan, "split"),
        _partly_published(plan, "hosted"),
        _answers_alone(plan),
    )


def best_student(plan: PlanResult) -> PricePoint | None:
    """The first that is a copy, or else the one that got furthest."""
    distillation = plan.distillation
    if distillation is None or not distillation.curve:
        return None
    return distillation.curve[-1] if distillation.tokens_to_50 is None else policy.first_copy(distillation)


def cheapest_leak(plan: PlanResult, deployment: Deployment) -> PlanAttack | None:
    """Of the leaks from the layers, the best. One that anyone can run comes first, and then one that makes no query."""
    assessment = _assess(plan, deployment, beyond_answers=True)
    names = [each.name for each in assessment.requirements if each.verdict == "leaks"]
    layers = set(assessment.private_layers)
    leaks = [each for each in plan.all_attacks if each.verdict == "leaks" and each.name in names]
    return max(
        (each for each in leaks if layers <= set(each.layers)),
        key=lambda each: (plan.anyone_can_run(each), not each.query_tokens, each.recovery or 0),
        default=None,
    )


def _assess(plan: PlanResult, deployment: Deployment, *, beyond_answers: bool = False) -> Assessment:
    # Where the score chooses nothing, the best case is that every layer is private.
    layers = plan.deployed_layers or tuple(range(plan.model.depth))
    threat = policy.ThreatModel(
        deployment=deployment, fingerprint=plan.model.fingerprint, private_layers=layers, beyond_answers=beyond_answers
    )
    return policy.assess(threat, [plan])


def _answers_alone(plan: PlanResult) -> DeploymentOutlook:
    assessment = _assess(plan, "api")
    point = best_student(plan)
    cost = "Queries and training"
    if point:
        cost = f"{point.tokens:,} query tokens, to recover {max(0, point.recovery):.0%}"
    reason = assessment.reason
    if assessment.verdict != "leaks":
        reason = "No weight is published. What the answers give away is for `check --deployment api` to find."
    return DeploymentOutlook(
        name="api",
        verdict=assessment.verdict,
        reason=reason,
        who="A customer who trains on its answers",
        cost=cost,
        measured=point is not None,
    )


def _partly_published(plan: PlanResult, deployment: Deployment) -> DeploymentOutlook:
    assessment = _assess(plan, deployment, beyond_answers=True)
    answers = _answers_alone(plan)
    fit = plan.boundary_fit if deployment == "split" else None
    best = cheapest_leak(plan, deployment)
    verdict, reason, measured = assessment.verdict, assessment.reason, True
    if best:
        who = "A customer, from the hidden states" if best.query_tokens else "Anyone who has the published layers"
        if not plan.anyone_can_run(best):
            who += f", with {best.base}, which is not known to be public"
        cost = _cost(best)
        if fit and fit is not best:
            cost += f"; {_cost(fit).lower()}"
    elif answers.verdict == "leaks":
        return replace(answers, name=deployment, reason=_assess(plan, deployment).reason)
    elif verdict == "holds":
        verdict, who = "inconclusive", "Only a customer who trains on its answers"
        cost = "Queries, as with api: the published layers give 0%"
        reason = (
            f"With {name_layers(assessment.private_layers)} private, all that is published is the public base, "
            "value for value. A copy from the answers is still to be ruled out."
        )
    elif fit:
        who, cost = "Probably a customer, from the hidden states", f"{_cost(fit)}; more queries will get more"
    else:
        who, cost, measured = "Perhaps a customer who trains the missing layers", "Queries and training", False
    return DeploymentOutlook(name=deployment, verdict=verdict, reason=reason, who=who, cost=cost, measured=measured)


def _cost(attack: PlanAttack) -> str:
    share = (
        "an unknown share" if attack.recovery is None else f"{max(0, attack.recovery):.{int(attack.recovery > 0.99)}%}"
    )
    return f"{f'{attack.query_tokens:,} query tokens' if attack.query_tokens else 'No query'}, to recover {share}"
