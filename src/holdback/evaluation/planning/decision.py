"""From a plan's measurements to the outlook of each deployment, and one recommendation."""

import re
import shlex
from collections.abc import Sequence
from dataclasses import fields

from holdback import policy
from holdback.defences.hardened import changed_tokens
from holdback.evaluation.planning.cheap_attacks import AlignedBase, why_cannot_lend
from holdback.model.batches import Row
from holdback.model.opening import Model
from holdback.results.assessment import Assessment, Deployment
from holdback.results.layers import layer_ranges, name_layers
from holdback.results.plan import DeploymentOutlook, PlanAttack, PlanBase, PlanResult, Recommendation
from holdback.settings.common import DataSettings, LoadSettings, VictimSettings
from holdback.settings.flags import Flags

_SERVER = "http://127.0.0.1:8000/v1"
"""Where `serve` and vLLM listen by default."""
_ENOUGH_ROWS = 64
"""With fewer, `harden` does better on text that it samples from the model."""


def outlooks(plan: PlanResult) -> tuple[DeploymentOutlook, ...]:
    # Where the score chooses nothing, the best case is that every layer is private.
    layers = plan.deployed_layers or tuple(range(plan.model.depth))

    def assess(deployment: Deployment) -> Assessment:
        threat = policy.ThreatModel(deployment=deployment, fingerprint=plan.model.fingerprint, private_layers=layers)
        return policy.assess(threat, [plan])

    whole = assess("whole")
    return (
        DeploymentOutlook(
            name="whole",
            verdict=whole.verdict,
            reason=whole.reason,
            who="Any customer",
            cost="Nothing: they have the weights",
            measured=False,
        ),
        _partly_published(plan, assess("split")),
        _partly_published(plan, assess("hosted")),
        DeploymentOutlook(
            name="api",
            verdict=assess("api").verdict,
            reason="No weight is published. What the server gives away is for `check --deployment api` to find.",
            who="A customer who trains on its answers, or probes its last layer",
            cost="Queries; how many depends on the server",
            measured=False,
        ),
    )


def _partly_published(plan: PlanResult, assessment: Assessment) -> DeploymentOutlook:
    deployment, layers = assessment.deployment, set(assessment.private_layers)
    leaking = {each.name for each in assessment.requirements if each.verdict == "leaks"}
    fit = plan.boundary_fit if deployment == "split" else None
    attacks = [each for each in plan.attacks if each.name in leaking and layers <= set(each.layers)]
    best = max(attacks, key=lambda each: (not each.query_tokens, each.recovery or 0), default=None)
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


def recommend(plan: PlanResult) -> Recommendation:
    if plan.base_equality and (layers := plan.hardened_layers):
        return Recommendation(
            deployment="hosted",
            advice=f"This model is hardened: ship it hosted, with {name_layers(layers)} private.",
            reason=f"All else is the public base {plan.base_equality.base}, so publishing it gives nothing away.",
            command=_command(
                "check", plan.settings, plan.base_equality.base, "--deployment", "hosted", *_private(layers)
            ),
        )
    lenders = [each.base for each in plan.base_curve if each.recovery is not None]
    if lenders and (fitting := [each.name for each in plan.bases if each.obstacle is None]):
        base = next((name for name in fitting if name == lenders[0]), fitting[0])
        name = re.sub(r"[^\w.-]+", "-", plan.settings.model.rstrip("/").split("/")[-1]).strip(".-")
        out = f"holdback-runs/{name or 'model'}-hardened"
        enough = sum(each.rows - each.skipped for each in plan.data) >= _ENOUGH_ROWS
        settings = plan.settings if enough else VictimSettings.of(_flags(plan.settings, LoadSettings))
        hardened = VictimSettings(
            model=f"{out}/model", trust_remote_code=settings.trust_remote_code, allow_pickle=settings.allow_pickle
        )
        return Recommendation(
            deployment="hosted",
            advice="Do not publish these weights as they are: harden the model, then ship it hosted.",
            reason="Hardening moves your work into the private layers, so that all you publish is the public base.",
            command=_command("harden", settings, base, "--out", out),
            then=(_command("check", hardened, base, "--deployment", "hosted"),),
        )
    return Recommendation(
        deployment="api",
        advice="Publish no weights: serve answers alone (api), and check your server, giving its address as --url.",
        reason=_why_not_harden(plan),
        command=_command("check", plan.settings, None, "--deployment", "api", "--url", _SERVER),
    )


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
    return PlanBase(name=aligned.base.name, alignment=alignment.outcome, summary=alignment.summary, obstacle=obstacle)


def _why_not_harden(plan: PlanResult) -> str:
    if plan.base_status == "none":
        return "A model trained from scratch has no public base to hide behind, so every published layer is your own."
    if plan.base_status == "unknown":
        return "Without a public base it cannot be hardened, and every published layer is your own work."
    if not plan.bases:
        return "Its public base was not used, so hardening could not be considered."
    if all(each.obstacle for each in plan.bases):
        return f"It cannot be hardened against {plan.bases[0].name}: {plan.bases[0].obstacle}."
    return "On this data it answers as its base does, so what it adds was not measured; give --data of its own kind."


def _private(layers: tuple[int, ...]) -> tuple[str, str]:
    return "--private", layer_ranges(layers)


def _command(name: str, own: VictimSettings, base: str | None, *words: str) -> str:
    """With the flags by which this plan opened the model and, unless a server is to be checked, read the data."""
    shared = _flags(own, LoadSettings, DataSettings) if base else _flags(own, LoadSettings)
    return f"{VictimSettings.of({**shared, 'base': base or own.base}).command(name)} {shlex.join(words)}"


def _flags(settings: VictimSettings, *groups: type[Flags]) -> dict[str, object]:
    names = ["model", *(each.name for group in groups for each in fields(group))]
    return {name: getattr(settings, name) for name in names}
