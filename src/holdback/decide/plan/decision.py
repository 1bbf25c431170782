"""From a plan's measurements to the outlook of each deployment, and what each base can be used for."""

from collections.abc import Sequence

from holdback.core.words import name_layers
from holdback.decide import policy
from holdback.decide.assessment import Assessment, Deployment
from holdback.decide.plan.cheap_attacks import AlignedBase, why_cannot_lend
from holdback.decide.plan.result import DeploymentOutlook, PlanAttack, PlanBase, PlanResult
from holdback.defences.hardened import changed_tokens
from holdback.model.batches import Row
from holdback.model.opening import Model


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
    """Of the attacks that the policy takes for a leak, the best one that makes no query, or else the best."""
    assessment = _assess(plan, deployment)
    leaking = {each.name for each in assessment.requirements if each.verdict == "leaks"}
    layers = set(assessment.private_layers)
    attacks = [each for each in plan.all_attacks if each.name in leaking and layers <= set(each.layers)]
    return max(attacks, key=lambda each: (not each.query_tokens, each.recovery or 0), default=None)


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
        cost = _cost(best) + (f"; {_cost(fit).lower()}" if fit and fit is not best else "")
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


def describe_base(victim: Model, aligned: AlignedBase, rows: Sequence[Row]) -> PlanBase:
    alignment, base = aligned.alignment, aligned.base.model
    depth, changed = victim.architecture.depth, changed_tokens(victim, base)
    template, ends = (
        str(victim.tokenizer.chat_template or ""),
        {victim.tokenizer.bos_token_id, victim.tokenizer.eos_token_id},
    )
    used = (
        {token for row in rows for token in row} | ends | {index for index, text in changed.items() if text in template}
    )
    obstacles = {
        "they are not in the same basis": alignment.outcome in ("aligned", "failed"),
        alignment.summary: alignment.outcome == "unrelated",
        "their layers differ in number or shape": base.architecture.depth != depth
        or why_cannot_lend(victim, aligned, range(depth)),
        "it has only one layer": depth == 1,
        "their vocabularies differ": changed.keys() - victim.tokenizer.added_tokens_decoder.keys(),
        "it uses added tokens, whose embeddings would have to be published": used & changed.keys()
        and max(changed) >= base.architecture.vocabulary_size,
    }
    obstacle = next((reason for reason, applies in obstacles.items() if applies), None)
    return PlanBase(
        name=aligned.base.name,
        alignment=alignment.outcome,
        summary=alignment.summary,
        obstacle=obstacle,
        public=base.is_public,
        ancestor=base.ancestor,
    )
