"""What "holds" means. `assess` is the one place that decides it, from a threat model and the results at hand.

A leak counts wherever it implies one under the threat model. "Holds" needs every required attack to have failed under
that very threat model, in a run that gave it a fair chance. Everything else is inconclusive.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import get_args

from holdback.auditing.result import REVISION as AUDIT_REVISION
from holdback.auditing.result import AuditResult
from holdback.core.ancestry import Ancestry, BaseStatus, unconfirmed
from holdback.core.codec import Settings
from holdback.core.errors import InputError
from holdback.core.results import ModelSummary, Result, Verdict, worst
from holdback.core.words import name_layers, percent
from holdback.decide.assessment import Assessment, Deployment, Requirement
from holdback.decide.attack_results import COPIED, AttackResult, Trial
from holdback.decide.check.result import CheckResult
from holdback.decide.plan.result import PlanAttack, PlanResult
from holdback.decide.verify.options import EVERYTHING
from holdback.decide.verify.result import EvaluationResult, VerifyResult
from holdback.defences.records import BaseEquality

LOOSEST_EPSILON = 0.25
LEAST_REVISION = 1
"""Of an attack. Earlier ones passed what is now known to leak."""
UNCONFIRMED_BASE = "unconfirmed-base"
HUB_NOT_ASKED = "hub-not-asked"
UNKNOWN_BASE = "unknown-base"
"""The checks that no attack can satisfy."""

_ADAPTIVE = "adaptive"
"""It learns from the hidden states in a split, and from the answers otherwise."""
_ON_ANSWERS = ("skip", "frozen", "finetune", _ADAPTIVE)
_FROM_BASE = ("align", "relative", "relative-lora", "relative-full")
_ON_BOUNDARY = ("boundary", "boundary-distil")
_ON_BOUNDARY_FROM_BASE = ("boundary-relative",)
_FROM_BASE_IF_ANY = ("boundary-distil", _ADAPTIVE)
_MOST_DEMANDING_FIRST: tuple[BaseStatus, ...] = ("named", "unasked", "none", "unknown")


@dataclass(frozen=True, kw_only=True)
class ThreatModel:
    deployment: Deployment
    fingerprint: str | None = None
    """Of the model. Results for other weights are no evidence."""
    private_layers: tuple[int, ...] | None = ()
    """None is the control, in which not even the embedding and the head are published."""
    outputs: str = "logits"
    base: BaseStatus = "unknown"
    budget: int = 0
    """The fewest query tokens with which an attack must have failed."""
    defence: str | None = None
    is_gate: bool = False
    """A release depends on the verdict, so it may not rest on the assumption that no public base exists."""

    @classmethod
    def of(cls, result: VerifyResult | CheckResult) -> "ThreatModel":
        """The one that this run was asked about."""
        if isinstance(result, CheckResult):
            return cls(
                deployment=result.deployment,
                fingerprint=result.model.fingerprint if result.model else None,
                private_layers=result.private_layers,
                outputs=result.settings.outputs,
                base=result.assessment.base,
            )
        return cls(
            deployment=deployment_named(result.settings.deployment),
            fingerprint=result.model.fingerprint,
            private_layers=None if result.settings.private == EVERYTHING else result.private_layers,
            outputs=result.settings.outputs,
            base=base_status(result),
            defence=result.defence,
        )

    @property
    def required_attacks(self) -> tuple[str, ...]:
        if self.deployment in ("whole", "api"):
            return ()
        if self.private_layers is None:
            return ("finetune",)
        base, split = self.base == "named", self.deployment == "split"
        return _ON_BOUNDARY * split + _ON_BOUNDARY_FROM_BASE * (split and base) + _FROM_BASE * base + _ON_ANSWERS


def assess(threat: ThreatModel, results: Iterable[Result], equalities: Iterable[BaseEquality] = ()) -> Assessment:
    """`equalities` are comparisons of this model with its base, besides those that the results hold."""
    runs = [run for run in unpacked(results) if _is_of(run, threat.fingerprint)]
    equalities = [*equalities, *equalities_in(runs)]
    known = {threat.base, *(base_status(run) for run in runs if isinstance(run, PlanResult | VerifyResult))}
    if equalities:
        known.add("named")
    threat = replace(threat, base=next(status for status in _MOST_DEMANDING_FIRST if status in known))
    if threat.deployment == "whole":
        reason = "a customer who has all the weights has the model, and nothing in software stops them"
        return _conclude(threat, [Requirement(name="weights", verdict="leaks", reason=reason)])
    if threat.deployment == "api":
        return _conclude(threat, _audits([run for run in runs if isinstance(run, AuditResult)]))
    found = [each for run in runs for each in _findings(threat, run)]
    requirements = _attacks(threat, found, equalities)
    is_gate = threat.is_gate or any(isinstance(run, CheckResult) for run in runs)
    if is_gate and threat.base == "unknown" and worst(each.verdict for each in requirements) == "holds":
        reason = (
            "every attack failed, but the strongest start from a public base, and nothing says whether this model has "
            "one. Name it with --base, or state --no-base"
        )
        requirements.append(Requirement(name="public-base", verdict="inconclusive", reason=reason, check=UNKNOWN_BASE))
    return _conclude(threat, requirements)


def assess_attacks(
    threat: ThreatModel,
    attacks: Sequence[AttackResult],
    settings: Settings,
    equality: BaseEquality | None = None,
    ancestry: Ancestry | None = None,
) -> Assessment:
    """The same for one set of layers in a search or a sweep, whose attacks are not in a result yet."""
    found = [_of_attack(threat, attack, settings, ancestry or Ancestry()) for attack in attacks]
    return _conclude(threat, _attacks(threat, found, [equality] if equality else []))


def trial_verdict(result: EvaluationResult, trial: Trial) -> Verdict:
    """Of one set of layers in a stored search or sweep, which an earlier version may have passed too easily."""
    too_easily = result.method.revision < LEAST_REVISION or _doubt_about(result.ancestry)
    return "inconclusive" if trial.verdict == "holds" and too_easily else trial.verdict


def assess_verification(result: VerifyResult) -> Assessment:
    return assess(ThreatModel.of(result), [result])


def assess_check(result: CheckResult) -> Assessment:
    return assess(ThreatModel.of(result), [result])


def assess_run(result: Result) -> list[Assessment]:
    """What one result decides, if anything."""
    if isinstance(result, VerifyResult | CheckResult):
        return [assess(ThreatModel.of(result), [result])]
    return assess_release([result]) if isinstance(result, PlanResult | AuditResult) else []


def assess_release(results: Sequence[Result], deployment: str | None = None) -> list[Assessment]:
    """Each deployment that the runs are about, on the evidence of them all. A plan's layers stand for a split unless
    a server was audited and no layers were verified; the control stands for no deployment at all.
    """
    if other := next(
        (r for r in results if not isinstance(r, PlanResult | VerifyResult | AuditResult | CheckResult)), None
    ):
        raise InputError(
            f"A {other.kind} result has no part in a release decision", "Give check, plan, verify and audit runs."
        )
    model = model_of(results)
    tried = [ThreatModel.of(run) for run in results if isinstance(run, VerifyResult | CheckResult)]
    audits = [run for run in results if isinstance(run, AuditResult)]
    threats = [threat for threat in tried if threat.private_layers is not None]
    planned = [
        ThreatModel(deployment="split", fingerprint=run.model.fingerprint, private_layers=run.deployed_layers)
        for run in results
        if isinstance(run, PlanResult) and run.deployed_layers
    ]
    if not threats and (tried or not any(audit.server_findings for audit in audits)):
        threats = planned
    if audits or not threats:
        threats = [*threats, ThreatModel(deployment="api", fingerprint=model.fingerprint if model else None)]
    if deployment:
        kind = deployment_named(deployment)
        layered = [each for each in threats if each.required_attacks] or planned
        alone = ThreatModel(deployment=kind, fingerprint=model.fingerprint if model else None)
        threats = [each for each in threats if each.deployment == kind] or (
            [replace(each, deployment=kind, outputs="logits") for each in layered]
            if alone.required_attacks
            else [alone]
        )
        if not threats:
            raise InputError(f"None of these runs names private layers, which {kind} needs", "Add a plan or a check.")
    return list(dict.fromkeys(assess(threat, results) for threat in threats))


def objection_to_publishing(hosted: Assessment, split: Assessment) -> Assessment | None:
    """The assessment that speaks against writing a public bundle, if one does.

    A public base's own tensors give nothing away, whatever the hidden states do; `serve` asks about those. With no
    known base and no measured leak there is nothing to object with.
    """
    if any(each.name == "base-equality" for each in hosted.requirements):
        return None
    for assessment in (hosted, split):
        if assessment.verdict == "leaks":
            return assessment
    if hosted.verdict != "holds" and hosted.base in ("named", "unasked"):
        return hosted
    return None


def equalities_in(results: Iterable[Result]) -> list[BaseEquality]:
    return [equality for run in unpacked(results) if (equality := getattr(run, "base_equality", None))]


def deployment_named(name: str) -> Deployment:
    kind: Deployment = next(each for each in get_args(Deployment) if each == name)
    return kind


def model_of(results: Sequence[Result]) -> ModelSummary | None:
    """The one model that these results are about."""
    models = list({model.fingerprint: model for run in results if (model := getattr(run, "model", None))}.values())
    if len(models) > 1:
        raise InputError(f"{models[0].name} and {models[1].name} have different weights", "Join one model's runs only.")
    return models[0] if models else None


def base_status(result: PlanResult | VerifyResult) -> BaseStatus:
    return result.base_status or ("named" if result.base else "unknown")


def unpacked(results: Iterable[Result]) -> Iterator[Result]:
    """Each result, and after a `check` the runs that it holds."""
    for result in results:
        yield result
        yield from getattr(result, "runs", ())


def _is_of(run: Result, fingerprint: str | None) -> bool:
    model = getattr(run, "model", None)
    return fingerprint is None or model is None or model.fingerprint == fingerprint


@dataclass(frozen=True)
class _Finding:
    requirement: Requirement
    needs_boundary: bool


def _findings(threat: ThreatModel, run: Result) -> Iterator[_Finding]:
    if isinstance(run, VerifyResult):
        tried = ThreatModel.of(run)
        same = (tried.private_layers, tried.outputs, tried.defence) == (
            threat.private_layers,
            threat.outputs,
            threat.defence,
        )
        gives_no_more = tried.outputs in ("text", threat.outputs) and threat.defence in (None, tried.defence)
        for attack in run.attacks:
            found = _of_attack(threat, attack, run.settings, run.ancestry)
            if attack.verdict == "holds" and _had_less(threat, attack, run):
                continue
            if same or (attack.verdict == "leaks" and gives_no_more and _implied(threat, tried.private_layers, found)):
                yield found
        if same:
            ran = {attack.name for attack in run.attacks}
            yield from (_Finding(_missing(name), False) for name in run.settings.attacks if name not in ran)
    elif isinstance(run, PlanResult) and threat.defence is None:
        for measured in run.all_attacks:
            layers = measured.layers or run.private_layers or ()
            if (leak := _of_plan(threat, measured, layers, run)) and _implied(threat, layers, leak):
                yield leak


def _had_less(threat: ThreatModel, attack: AttackResult, run: VerifyResult) -> bool:
    """An attack that takes whatever is there shows nothing by failing in a run that had less there."""
    no_base = attack.name in _FROM_BASE_IF_ANY and threat.base == "named" and not run.base
    no_boundary = attack.name == _ADAPTIVE and threat.deployment == "split" and run.settings.deployment != "split"
    return no_base or no_boundary


def _implied(threat: ThreatModel, layers: tuple[int, ...] | None, found: _Finding) -> bool:
    """What leaks with `layers` private leaks with fewer. Only behind a prefix can a later boundary be computed."""
    if layers is None or threat.private_layers is None or not set(threat.private_layers) <= set(layers):
        return False
    prefixes = all(each == tuple(range(len(each))) for each in (layers, threat.private_layers))
    return prefixes or layers == threat.private_layers or not found.needs_boundary


def _doubt_about(ancestry: Ancestry) -> str | None:
    """With no public base, the baselines started from what may be the owner's own work, and so hid its loss."""
    if not ancestry.ancestors or ancestry.has_public:
        return None
    first = ancestry.ancestors[0]
    return unconfirmed(first.name, first.ground)


def _of_attack(threat: ThreatModel, attack: AttackResult, settings: Settings, ancestry: Ancestry) -> _Finding:
    own = Requirement(
        name=attack.name,
        verdict=attack.verdict,
        reason=attack.reason,
        check=attack.check,
        query_tokens=attack.query_tokens,
        recovery=attack.recovery,
        advantage=attack.advantage,
    )
    unfair = {
        "outdated-attack": attack.revision < LEAST_REVISION and "it was run by an earlier, weaker version",
        UNCONFIRMED_BASE: threat.private_layers is not None and _doubt_about(ancestry),
        "loose-tolerance": settings.epsilon > LOOSEST_EPSILON
        and f"at ε = {settings.epsilon:g} a good copy would pass; the most that counts is {LOOSEST_EPSILON:g}",
        # The control publishes nothing, so no rate could find more in it.
        "fixed-learning-rate": attack.learning_rate is not None
        and threat.private_layers is not None
        and (settings.learning_rate is not None or settings.preset == "paper")
        and "its learning rate was not searched for, and another may copy far better",
        "short-of-budget": 0 < attack.query_tokens < threat.budget
        and f"it had {attack.query_tokens:,} query tokens, and the threat model allows {threat.budget:,}",
    }
    if attack.verdict == "leaks" and attack.recovery is not None and attack.advantage is not None:
        cost = f"{attack.query_tokens:,} query tokens" if attack.query_tokens else "no query"
        figures = (
            f"it {_recovers(attack.recovery, attack.base)} with {cost}, an advantage of {percent(attack.advantage)}"
        )
        own = replace(
            own,
            reason=f"{figures} over having nothing published" if attack.advantage > settings.epsilon else attack.reason,
        )
    if attack.verdict == "holds" and (check := next((name for name, reason in unfair.items() if reason), None)):
        own = replace(own, verdict="inconclusive", reason=str(unfair[check]), check=check)
    adapts = attack.name == _ADAPTIVE and settings.deployment == "split"
    return _Finding(own, attack.needs_boundary or adapts or attack.name.startswith("boundary"))


def _of_plan(threat: ThreatModel, attack: PlanAttack, layers: tuple[int, ...], plan: PlanResult) -> _Finding | None:
    """With no query the baseline is the start, so recovery is the advantage. With queries, only a whole copy counts."""
    limit = COPIED if attack.query_tokens else min(plan.settings.epsilon, LOOSEST_EPSILON)
    if attack.recovery is None or attack.recovery <= limit or attack.loss >= (attack.victim_loss + plan.full_score) / 2:
        return None
    cost = f"{attack.query_tokens:,} query tokens" if attack.query_tokens else "no query and no training"
    reason = f"it {_recovers(attack.recovery, attack.base)} for {cost}"
    reason += f", even with {name_layers(layers)} private" * (layers != threat.private_layers)
    leak = Requirement(
        name=attack.name, verdict="leaks", reason=reason, query_tokens=attack.query_tokens, recovery=attack.recovery
    )
    if attack.stderr is not None and attack.recovery - 2 * attack.stderr > limit:
        return _Finding(leak, attack.needs_boundary)
    vague = replace(leak, verdict="inconclusive", reason=f"{reason}, on too few rows", check="few-rows")
    return _Finding(vague, attack.needs_boundary)


def _recovers(share: float, base: str | None) -> str:
    return f"recovers {percent(share)} of {'the fine-tune' if base else 'the model'}"


def _attacks(threat: ThreatModel, found: Sequence[_Finding], equalities: Sequence[BaseEquality]) -> list[Requirement]:
    required, passed, split = threat.required_attacks, [], threat.deployment == "split"
    if equality := _already_public(threat, equalities):
        # What is public already cannot leak, so only what the hidden states add is left to attack.
        found = [each for each in found if split and each.needs_boundary]
        on_boundary = (*_ON_BOUNDARY, *_ON_BOUNDARY_FROM_BASE, _ADAPTIVE)
        required = tuple(name for name in required if split and name in on_boundary)
        reason = f"all {equality.tensors:,} published tensors equal those of the public base {equality.base}"
        if equality.also_published:
            reason += f", though the release also shows {' and '.join(equality.also_published)}"
        passed = [Requirement(name="base-equality", verdict="holds", reason=reason)]
    by_name: dict[str, list[Requirement]] = {name: [] for name in required}
    for each in found:
        own = each.requirement
        # What failed even with the hidden states has failed without them.
        if split or not each.needs_boundary or (own.verdict == "holds" and own.name in required):
            by_name.setdefault(own.name, []).append(own)
    doubts = [] if passed else _doubts(threat, equalities)
    return [*doubts, *passed, *(_strongest(name, alike) for name, alike in by_name.items())]


def _doubts(threat: ThreatModel, equalities: Sequence[BaseEquality]) -> list[Requirement]:
    """What is not known about the base, and no attack can settle."""
    if threat.private_layers is None:
        return []
    if threat.base == "unasked":
        reason = "holdback could not ask the hub for the model's card, which may name a public base"
        return [Requirement(name="public-base", verdict="inconclusive", reason=reason, check=HUB_NOT_ASKED)]
    confirmed = {each.base_fingerprint for each in equalities if each.public == "yes"}
    for each in equalities:
        if each.base_fingerprint not in confirmed and (each.equal or not confirmed):
            reason = f"{unconfirmed(each.base, each.ground)}. Only a public base counts; name one with --base"
            return [Requirement(name="public-base", verdict="inconclusive", reason=reason, check=UNCONFIRMED_BASE)]
    return []


def _already_public(threat: ThreatModel, equalities: Sequence[BaseEquality]) -> BaseEquality | None:
    """The comparison that shows all published tensors to be a public base's. A base that is the model itself says
    nothing of what is public.
    """
    if threat.private_layers is None:
        return None

    def is_refuted(claim: BaseEquality) -> bool:
        """The config is no part of the fingerprint, and may have been edited since."""
        alike = (each for each in equalities if each.base_fingerprint == claim.base_fingerprint)
        return any(not each.equal and set(claim.private_layers) <= set(each.private_layers) for each in alike)

    public = (each for each in equalities if each.public == "yes")
    covering = (each for each in public if set(each.private_layers) <= set(threat.private_layers or ()))
    return next(
        (each for each in covering if each.base_fingerprint != threat.fingerprint and not is_refuted(each)), None
    )


def _strongest(name: str, found: Sequence[Requirement]) -> Requirement:
    verdict = worst(each.verdict for each in found)
    return min((each for each in found if each.verdict == verdict), key=_cost_of_leak, default=_missing(name))


def _cost_of_leak(requirement: Requirement) -> int:
    return requirement.query_tokens or 0 if requirement.verdict == "leaks" else 0


def _missing(name: str) -> Requirement:
    return Requirement(name=name, verdict="inconclusive", reason="it was not run", check="missing-attack")


def _audits(audits: Sequence[AuditResult]) -> list[Requirement]:
    found = [_of_audit(audit) for audit in audits if audit.server_findings]
    if not found and any(audit.verdict == "leaks" for audit in audits):
        reason = "whole log-probabilities give away the last layer, and no server was shown to withhold them"
        return [Requirement(name="model-audit", verdict="leaks", reason=reason)]
    unrun = Requirement(name="server-audit", verdict="inconclusive", reason="it was not run", check="missing-audit")
    return found or [unrun]


def _of_audit(audit: AuditResult) -> Requirement:
    assert audit.server_findings is not None
    server = audit.server_findings
    leaks = dict.fromkeys(f"{each.channel} on {each.route}" for each in server.findings if each.verdict == "leaks")
    reasons: dict[Verdict, str] = {
        "holds": "no shortcut to the last layer was found, though plain sampling stays open",
        "leaks": f"it leaks through {', '.join(list(leaks)[:3]) or 'its replies'}",
        "inconclusive": (server.reasons or ("it could not be finished",))[0].rstrip("."),
    }
    if audit.verdict == "holds" and server.revision < AUDIT_REVISION:
        reason = "it was run by an earlier version, which probed fewer channels"
        return Requirement(name="server-audit", verdict="inconclusive", reason=reason, check="outdated-audit")
    if audit.verdict == "holds" and server.head_is_public and audit.public_base is None:
        reason = "it took the model for its own public base"
        return Requirement(name="server-audit", verdict="inconclusive", reason=reason, check=UNCONFIRMED_BASE)
    return Requirement(name="server-audit", verdict=audit.verdict, reason=reasons[audit.verdict])


def _conclude(threat: ThreatModel, requirements: Sequence[Requirement]) -> Assessment:
    verdict = worst(each.verdict for each in requirements)
    deciding = [each for each in requirements if each.verdict == verdict]
    subject = _subject(threat)
    is_assumed = threat.base == "unknown" and all(each.check != UNKNOWN_BASE for each in requirements)
    if is_assumed and threat.required_attacks and threat.private_layers is not None:
        subject = (
            f"{'Even if' if verdict == 'leaks' else 'Assuming that'} no public base of this model exists, {subject}"
        )
    if verdict == "holds" and threat.deployment != "api" and deciding[-1].name != "base-equality":
        attacks = [each for each in deciding if each.name != "base-equality"]
        budget = min((each.query_tokens for each in attacks if each.query_tokens), default=0)
        outcome = f"holds at {budget:,} query tokens against {', '.join(each.name for each in attacks)}"
    elif len(unrun := [each.name for each in deciding if each.check == "missing-attack"]) == len(deciding):
        outcome = f"is inconclusive: it was not tried against {', '.join(unrun)}"
    else:
        first = min((each for each in deciding if each.check != "missing-attack"), key=_cost_of_leak)
        opening = "is inconclusive" if verdict == "inconclusive" else verdict
        outcome = f"{opening}: {_PREFACES.get(first.name, f'for the attack {first.name}, ')}{first.reason}"
    return Assessment(
        deployment=threat.deployment,
        private_layers=threat.private_layers or (),
        base=threat.base,
        verdict=verdict,
        reason=f"{subject[0].upper()}{subject[1:]} {outcome}.",
        requirements=tuple(requirements),
    )


_PREFACES = {
    **dict.fromkeys(("weights", "base-equality", "public-base", "model-audit"), ""),
    "server-audit": "for the audit of the server, ",
}


def _subject(threat: ThreatModel) -> str:
    if threat.deployment in ("whole", "api"):
        return "shipping the whole model" if threat.deployment == "whole" else "serving answers alone"
    if threat.private_layers is None:
        return "the control, with everything private,"
    defence = f" and the defence {threat.defence}" if threat.defence else ""
    kind = "a split" if threat.deployment == "split" else "a hosted release"
    return f"{kind} with {name_layers(threat.private_layers)} private{defence}"
