"""From a plan's measurements to the outlook of each deployment."""

from holdback.core.words import name_layers
from holdback.decide import policy
from holdback.decide.assessment import Assessment, Deployment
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
        DeploymentOutlook(
            name="api",
            verdict=_assess(plan, "api").verdict,
            reason="No weight is published. What the server gives away is for `check --deployment api` to find.",
            who="A customer who trains on its answers, or probes its last layer",
            cost="Queries; how many depends on the server",
            measured=False,
        ),
    )


def cheapest_leak(plan: PlanResult, deployment: Deployment) -> PlanAttack | None:
    """Of the policy's leaks, the best. One that anyone can run comes first, and then one that makes no query."""
    assessment = _assess(plan, deployment)
    names = [each.name for each in assessment.requirements if each.verdict == "leaks"]
    layers = set(assessment.private_layers)
    leaks = [each for each in plan.all_attacks if each.verdict == "leaks" and each.name in names]
    return max(
        (each for each in leaks if layers <= set(each.layers)),
        key=lambda each: (plan.anyone_can_run(each), not each.query_tokens, each.recovery or 0),
        default=None,
    )


def _assess(plan: PlanResult, deployment: Deployment) -> Assessment:
    # Where the score chooses nothing, the best case is that every layer is private.
    layers = plan.deployed_layers or tuple(range(plan.model.depth))
    threat = policy.ThreatModel(deployment=deployment, fingerprint=plan.model.fingerprint, private_layers=layers)
    return policy.assess(threat, [plan])


def _partly_published(plan: PlanResult, deployment: Deployment) -> DeploymentOutlook:
    assessment = _assess(plan, deployment)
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
    elif verdict == "holds":
        verdict, who = "inconclusive", "Only a customer who trains on its answers"
        cost = "Queries, as with api: the published layers give 0%"
        reason = (
            f"With {name_layers(assessment.private_layers)} private, all that is published is the public base, "
            "value for value. `check --deployment hosted` will pass it on that ground."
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
