"""What "holds" means. `assess` is the one place that decides it, from a threat model and the results at hand.

A leak counts wherever it implies one under the threat model. "Holds" needs every required attack to have failed under
that very threat model, in a run that gave it a fair chance. Everything else is inconclusive.

Every deployment that gives answers can be copied from them, so it also requires the distillation attack, at all the
tokens that its keys allow together.

The rules here give verdicts, codes and numbers. `policy_words.py` has the sentences, and no rule reads one.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from holdback.auditing.result import REVISION as AUDIT_REVISION
from holdback.auditing.result import AuditResult, ServerFindings
from holdback.core.ancestry import Ancestry, BaseStatus
from holdback.core.results import Result, Verdict, worst
from holdback.decide import policy_words as words
from holdback.decide.assessment import AllowedTokens, Assessment, Deployment, Requirement
from holdback.decide.attack_results import LOOSEST_EPSILON, AttackOutcome, AttackResult, Conditions, Trial
from holdback.decide.check.result import CheckResult
from holdback.decide.distillation.result import HALF, Distillation, PricePoint
from holdback.decide.distillation.result import NAME as DISTIL
from holdback.decide.distillation.result import REVISION as DISTIL_REVISION
from holdback.decide.plan.result import PlanResult
from holdback.decide.verify.result import EvaluationResult, VerifyResult
from holdback.defences.records import BaseEquality

LEAST_REVISION = 1
"""Of an attack. Earlier ones passed what is now known to leak."""
LATER_LEAST_REVISIONS = {
    "boundary": 2,
    "boundary-relative": 3,
    "boundary-distil": 2,
    "frozen": 2,
    "finetune": 3,
    "adaptive": 2,
}
"""Before these, the attacks had neither Muon nor least squares, and needed several times the queries."""
GUARD_LOGPROBS = 5
"""What the guard gives at each token by default."""
MOST_LOGPROBS = 64
"""A student's stand-in for the whole distribution."""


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
    allowance: AllowedTokens | None = None
    """None where nobody has said which keys there are."""
    beyond_answers: bool = False
    """The question of `verify` and `audit`: is anything given away that the answers themselves do not give?"""

    @classmethod
    def of(cls, result: VerifyResult | CheckResult) -> "ThreatModel":
        """The one that this run was asked about."""
        if isinstance(result, CheckResult):
            return cls(
                deployment=result.deployment,
                fingerprint=result.model.fingerprint if result.model else None,
                private_layers=result.private_layers,
                outputs=result.outputs,
                base=result.assessment.base,
                allowance=result.allowance,
            )
        return cls(
            deployment=result.conditions.deployment,
            fingerprint=result.model.fingerprint,
            private_layers=None if result.conditions.is_control else result.private_layers,
            outputs=result.conditions.outputs,
            base=result.base_status,
            defence=result.defence,
            beyond_answers=True,
        )

    @property
    def required_attacks(self) -> tuple[str, ...]:
        """Against the published layers, where they are not a public base's own."""
        if self.deployment in ("whole", "api"):
            return ()
        if self.private_layers is None:
            return ("finetune",)
        names = []
        if self.deployment == "split":
            names += ["boundary", "boundary-distil"]
        if self.deployment == "split" and self.base == "named":
            names += ["boundary-relative"]
        if self.base == "named":
            names += ["align", "relative", "relative-lora", "relative-full"]
        names += ["skip", "frozen", "finetune", "adaptive"]
        return tuple(names)


REQUIRED_OF_HARDENED_SPLIT = ("boundary", "boundary-distil", "boundary-relative", "adaptive")
"""All that such a split publishes is a public base's, so only its hidden states are left to attack."""


def assess(
    threat: ThreatModel,
    results: Iterable[Result],
    equalities: Iterable[BaseEquality] = (),
    distillations: Iterable[Distillation] = (),
) -> Assessment:
    """`equalities` and `distillations` are of this model, and count besides those that the results hold."""
    runs = [run for run in unpacked(results) if _is_about(run, threat.fingerprint)]
    equalities = [*equalities, *equalities_in(runs)]
    threat = replace(threat, base=_most_demanding_base(threat, runs, equalities))
    if any(isinstance(run, CheckResult) for run in runs):
        threat = replace(threat, is_gate=True)
    if threat.allowance and threat.allowance.tokens is not None:
        threat = replace(threat, budget=max(threat.budget, threat.allowance.tokens))

    if threat.deployment == "whole":
        requirements = [Requirement(name="weights", kind="weights", verdict="leaks", reason=words.WHOLE_MODEL)]
    elif threat.deployment == "api":
        requirements = _server_requirements(runs)
    else:
        requirements = _publishing_requirements(threat, _attacks_in(threat, runs), equalities)
        # The strongest attacks start from a public base, and nobody has said whether there is one.
        if threat.is_gate and threat.base == "unknown" and _verdict_of(requirements) == "holds":
            requirements.append(_base_in_doubt("unknown-base", words.UNKNOWN_BASE))
    if threat.deployment != "whole" and not threat.beyond_answers:
        distillations = [*distillations, *distillations_in(runs)]
        requirements.append(_price_requirement(threat, distillations, logprobs_given(threat, runs)))
    return _conclude(threat, requirements)


def assess_verification(result: VerifyResult) -> Assessment:
    return assess(ThreatModel.of(result), [result])


def assess_check(result: CheckResult) -> Assessment:
    return assess(ThreatModel.of(result), [result])


def assess_attacks(
    threat: ThreatModel,
    attacks: Sequence[AttackResult],
    conditions: Conditions,
    equality: BaseEquality | None,
    ancestry: Ancestry,
) -> Assessment:
    """The same for one set of layers in a search or a sweep, whose attacks are not in a result yet."""
    evidence = [_weigh_attack(threat, attack, conditions, ancestry) for attack in attacks]
    return _conclude(threat, _publishing_requirements(threat, evidence, [equality] if equality else []))


def trial_verdict(result: EvaluationResult, trial: Trial) -> Verdict:
    """Of one set of layers in a stored search or sweep."""
    if trial.verdict != "holds":
        return trial.verdict
    if result.method.revision < LEAST_REVISION or _has_only_doubtful_bases(result.ancestry):
        return "inconclusive"
    return "inconclusive" if any(map(_is_outdated, trial.attacks)) else "holds"


def _is_outdated(attack: AttackResult) -> bool:
    return attack.revision < LATER_LEAST_REVISIONS.get(attack.name, LEAST_REVISION)


def objection_to_publishing(hosted: Assessment, split: Assessment) -> Assessment | None:
    """The assessment that speaks against writing a public bundle, if one does.

    A public base's own tensors give nothing away, whatever the hidden states do; `serve` asks about those. Only a
    model with no known base may be published on no evidence, and not once a run has failed to clear it.
    """
    if any(each.kind == "base" and each.verdict == "holds" for each in hosted.requirements):
        return None
    if hosted.verdict == "leaks":
        return hosted
    if split.verdict == "leaks":
        return split
    if hosted.verdict != "holds" and hosted.base in ("named", "unasked"):
        return hosted
    was_tried = any(each.check != "missing-attack" for each in hosted.requirements)
    if hosted.verdict != "holds" and hosted.base == "none" and was_tried:
        return hosted
    return None


def _conclude(threat: ThreatModel, requirements: Sequence[Requirement]) -> Assessment:
    assessment = Assessment(
        deployment=threat.deployment,
        private_layers=threat.private_layers or (),
        base=threat.base,
        verdict=_verdict_of(requirements),
        reason="",
        requirements=tuple(requirements),
    )
    reason = words.conclusion(assessment, is_control=threat.private_layers is None, defence=threat.defence)
    return replace(assessment, reason=reason)


def _verdict_of(requirements: Iterable[Requirement]) -> Verdict:
    return worst(each.verdict for each in requirements)


# Which runs are evidence


def unpacked(results: Iterable[Result]) -> Iterator[Result]:
    """Each result, and after a `check` the runs that it holds."""
    for result in results:
        yield result
        if isinstance(result, CheckResult):
            yield from result.runs


def equalities_in(results: Iterable[Result]) -> list[BaseEquality]:
    runs = [run for run in unpacked(results) if isinstance(run, PlanResult | VerifyResult | CheckResult)]
    return [run.base_equality for run in runs if run.base_equality]


def distillations_in(results: Iterable[Result]) -> list[Distillation]:
    runs = [run for run in unpacked(results) if isinstance(run, PlanResult | CheckResult)]
    return [run.distillation for run in runs if run.distillation]


def _is_about(run: Result, fingerprint: str | None) -> bool:
    """The audit of a server may name no model."""
    model = getattr(run, "model", None)
    return fingerprint is None or model is None or model.fingerprint == fingerprint


def _most_demanding_base(threat: ThreatModel, runs: Sequence[Result], equalities: Sequence[BaseEquality]) -> BaseStatus:
    """If any run knew of a base, the model has one."""
    statuses = [threat.base]
    statuses += [run.base_status for run in runs if isinstance(run, PlanResult | VerifyResult)]
    if equalities or "named" in statuses:
        return "named"
    if "unasked" in statuses:
        return "unasked"
    if "none" in statuses:
        return "none"
    return "unknown"


# Published layers: hosted and split


def _publishing_requirements(
    threat: ThreatModel, evidence: Sequence[Requirement], equalities: Sequence[BaseEquality]
) -> list[Requirement]:
    """What is known of the base, and then one requirement for each attack that is required or was run."""
    is_split = threat.deployment == "split"
    equality = _already_public(threat, equalities)
    if equality is None:
        of_base = _doubts_about_base(threat, equalities)
        required = threat.required_attacks
    else:
        # What is public already cannot leak.
        of_base = [Requirement(name="base-equality", kind="base", verdict="holds", reason=words.equal_to(equality))]
        required = REQUIRED_OF_HARDENED_SPLIT if is_split else ()
        evidence = [each for each in evidence if is_split and each.needs_boundary]

    by_name: dict[str, list[Requirement]] = {name: [] for name in required}
    for each in evidence:
        # A hosted release gives no hidden states. An attack that failed even with them has failed without them.
        failed_with_more = each.verdict == "holds" and each.name in required
        if is_split or not each.needs_boundary or failed_with_more:
            by_name.setdefault(each.name, []).append(each)
    return of_base + [_most_successful(name, attempts) for name, attempts in by_name.items()]


def _most_successful(name: str, attempts: Sequence[Requirement]) -> Requirement:
    """Of several runs of one attack, the worst verdict stands, and of several leaks the cheapest."""
    if not attempts:
        return _missing(name)
    verdict = _verdict_of(attempts)
    alike = [each for each in attempts if each.verdict == verdict]
    if verdict == "leaks":
        return min(alike, key=lambda each: each.query_tokens or 0)
    return alike[0]


def _missing(name: str) -> Requirement:
    return Requirement(name=name, verdict="inconclusive", reason=words.NOT_RUN, check="missing-attack")


def _attacks_in(threat: ThreatModel, runs: Sequence[Result]) -> list[Requirement]:
    evidence: list[Requirement] = []
    for run in runs:
        if isinstance(run, VerifyResult):
            evidence += _attacks_in_verification(threat, run)
        elif isinstance(run, PlanResult):
            evidence += _attacks_in_plan(threat, run)
    return evidence


def _attacks_in_verification(threat: ThreatModel, run: VerifyResult) -> list[Requirement]:
    """All count from a run of this very release. From a run that gave the attacker no more, the leaks count."""
    tried = ThreatModel.of(run)
    is_same_release = (
        tried.private_layers == threat.private_layers
        and tried.outputs == threat.outputs
        and tried.defence == threat.defence
    )
    gave_no_more = tried.outputs in ("text", threat.outputs) and threat.defence in (None, tried.defence)

    evidence = []
    for attack in run.attacks:
        if attack.verdict == "holds" and _lacked_base_or_states(threat, attack, run):
            continue
        leaks_here_too = (
            attack.verdict == "leaks" and gave_no_more and _carries_over(threat, attack, tried.private_layers)
        )
        if is_same_release or leaks_here_too:
            evidence.append(_weigh_attack(threat, attack, run.conditions, run.ancestry))
    if is_same_release:
        ran = [attack.name for attack in run.attacks]
        evidence += [_missing(name) for name in run.conditions.chosen_attacks if name not in ran]
    return evidence


def _attacks_in_plan(threat: ThreatModel, plan: PlanResult) -> list[Requirement]:
    """A plan has no baseline, so it can show a leak, or the suspicion of one, and nothing else."""
    if threat.defence is not None:
        return []
    evidence = []
    for attack in plan.all_attacks:
        is_suspect = attack.verdict == "leaks" or attack.check == "few-rows"
        if is_suspect and _carries_over(threat, attack, attack.layers):
            evidence.append(Requirement.of(attack, words.leak_in_plan(attack, threat.private_layers)))
    return evidence


def _lacked_base_or_states(threat: ThreatModel, attack: AttackResult, run: VerifyResult) -> bool:
    """A failed adaptive attack counts only if its run had the base and the hidden states."""
    if attack.base_use == "optional" and threat.base == "named" and not run.base:
        return True
    return attack.adapts_to_boundary and threat.deployment == "split" and run.conditions.deployment != "split"


def _carries_over(threat: ThreatModel, attack: AttackOutcome, layers: tuple[int, ...] | None) -> bool:
    """Whether a leak with `layers` private is a leak under `threat`. What leaks with more private leaks with fewer."""
    if layers is None or threat.private_layers is None:
        return False
    if not set(threat.private_layers) <= set(layers):
        return False
    if layers == threat.private_layers or not attack.needs_boundary:
        return True
    # A customer can compute the hidden states at a later boundary only from those behind a prefix.
    return _is_prefix(layers) and _is_prefix(threat.private_layers)


def _is_prefix(layers: tuple[int, ...]) -> bool:
    return layers == tuple(range(len(layers)))


def _weigh_attack(threat: ThreatModel, attack: AttackResult, conditions: Conditions, ancestry: Ancestry) -> Requirement:
    """The attack's own verdict, unless it failed without a fair chance."""
    reason = words.outcome(attack, conditions.epsilon)
    requirement = replace(Requirement.of(attack, reason), advantage=attack.advantage)
    if attack.verdict != "holds":
        return requirement
    check = _unfairness(threat, attack, conditions, ancestry)
    if check is None:
        return requirement
    reason = words.unfair(check, attack, conditions.epsilon, threat.budget, ancestry)
    return replace(requirement, verdict="inconclusive", check=check, reason=reason)


def _unfairness(threat: ThreatModel, attack: AttackResult, conditions: Conditions, ancestry: Ancestry) -> str | None:
    # The control publishes nothing, so neither another base nor another learning rate could find more in it.
    is_control = threat.private_layers is None
    if _is_outdated(attack):
        return "outdated-attack"
    if _has_only_doubtful_bases(ancestry) and not is_control:
        return "unconfirmed-base"
    if conditions.epsilon > LOOSEST_EPSILON:
        return "loose-tolerance"
    if attack.learning_rate is not None and not conditions.rates_searched and not is_control:
        return "fixed-learning-rate"
    if 0 < attack.query_tokens < threat.budget:
        return "short-of-budget"
    return None


# The base


def _has_only_doubtful_bases(ancestry: Ancestry) -> bool:
    """Then the baselines started from what may be the owner's own work, and so hid the loss of that work."""
    return bool(ancestry.ancestors) and not ancestry.has_public


def _already_public(threat: ThreatModel, equalities: Sequence[BaseEquality]) -> BaseEquality | None:
    """The comparison that shows all published tensors to be a public base's, if there is one."""
    if threat.private_layers is None:
        return None
    for claim in equalities:
        is_the_model_itself = claim.base_fingerprint == threat.fingerprint
        covers_all_published = set(claim.private_layers) <= set(threat.private_layers)
        if claim.public != "yes" or is_the_model_itself:
            continue
        if covers_all_published and not _is_refuted(claim, equalities):
            return claim
    return None


def _is_refuted(claim: BaseEquality, equalities: Sequence[BaseEquality]) -> bool:
    """By its own comparison or by another. The config is no part of the fingerprint, and may have been edited since."""
    for other in equalities:
        is_same_base = other.base_fingerprint == claim.base_fingerprint
        if is_same_base and not other.equal and set(claim.private_layers) <= set(other.private_layers):
            return True
    return False


def _doubts_about_base(threat: ThreatModel, equalities: Sequence[BaseEquality]) -> list[Requirement]:
    """What is not known about the base, and no attack can settle."""
    if threat.private_layers is None:
        return []
    if threat.base == "unasked":
        return [_base_in_doubt("hub-not-asked", words.HUB_NOT_ASKED)]
    confirmed = [each.base_fingerprint for each in equalities if each.public == "yes"]
    for each in equalities:
        if each.base_fingerprint in confirmed:
            continue
        if each.equal or not confirmed:
            return [_base_in_doubt("unconfirmed-base", words.unconfirmed_base(each.base, each.ground))]
    return []


def _base_in_doubt(check: str, reason: str) -> Requirement:
    return Requirement(name="public-base", kind="base", verdict="inconclusive", check=check, reason=reason)


# The answers: api, hosted and split


def logprobs_given(threat: ThreatModel, runs: Sequence[Result]) -> int:
    """How many log-probabilities a student may learn from at each token."""
    if threat.deployment != "api":
        return 0 if threat.outputs == "text" else MOST_LOGPROBS
    servers = [run.server_findings for run in runs if isinstance(run, AuditResult) and run.server_findings]
    seen = [route.top_k or 0 for server in servers for route in server.routes]
    return min(max(seen), MOST_LOGPROBS) if seen else GUARD_LOGPROBS


def _price_requirement(threat: ThreatModel, distillations: Sequence[Distillation], logprobs: int) -> Requirement:
    allowance = threat.allowance
    allowed = allowance.tokens if allowance else None
    # A student that had more than this deployment gives shows no leak of it.
    fair = [each for each in distillations if each.top_logprobs <= logprobs]
    copies = [each for each in fair if _is_copied_within(each, allowed)]

    if copies:
        cheapest = min(copies, key=lambda each: each.tokens_to_50 or 0)
        copy = first_copy(cheapest)
        return _of_answers("leaks", words.copied_from_answers(cheapest, copy, allowance), point=copy)
    if allowance is None:
        return _of_answers("inconclusive", words.KEYS_NOT_COUNTED, check="missing-keys")
    if allowed is None:
        return _of_answers("leaks", words.unlimited_answers(allowance, fair))

    if allowed == 0:
        attempts = [_of_answers("holds", words.NO_TOKENS)]
    else:
        attempts = [_weigh_student(threat, each, allowed, logprobs) for each in distillations]
    if not attempts:
        return _of_answers("inconclusive", words.NOT_PRICED, check="missing-student")
    holding = [each for each in attempts if each.verdict == "holds"]
    if not holding:
        return attempts[0]
    # A thief keeps the best student, so one that may be a copy within the limit outweighs one that is none.
    for attempt in (_weigh_student(threat, each, allowed, logprobs) for each in fair):
        if attempt.check == "near-the-price" and attempt.query_tokens and attempt.query_tokens <= allowed:
            return attempt
    if allowance.ground == "unconfirmed":
        return replace(holding[0], verdict="inconclusive", check="unconfirmed-keys", reason=words.UNCONFIRMED_KEYS)
    if allowance.has_adapters and allowed > 0:
        return replace(holding[0], verdict="inconclusive", check="untested-adapter", reason=words.UNTESTED_ADAPTER)
    return holding[0]


def _is_copied_within(distillation: Distillation, allowed: int | None) -> bool:
    """No limit, or none that is known, means any number."""
    if distillation.tokens_to_50 is None:
        return False
    return allowed is None or distillation.tokens_to_50 <= allowed


def first_copy(distillation: Distillation) -> PricePoint:
    """Of a run in which `tokens_to_50` is known."""
    copies = [point for point in (*distillation.curve, *distillation.greedy_curve) if point.recovery >= HALF]
    return min(copies, key=lambda point: point.tokens)


def _weigh_student(threat: ThreatModel, distillation: Distillation, allowed: int, logprobs: int) -> Requirement:
    """A student that made no copy within the allowed tokens holds, unless it had no fair chance."""
    point = _sampled_point_at(distillation.curve, allowed)
    check = _unfair_to_student(threat, distillation, allowed, logprobs)
    if check is None and point is not None:
        return _of_answers("holds", words.no_copy_from_answers(distillation, point, allowed), point=point)
    check = check or "nothing-to-copy"
    reason = words.unfair_to_student(check, distillation, point, allowed, logprobs)
    return _of_answers("inconclusive", reason, check=check, point=point)


def _unfair_to_student(threat: ThreatModel, distillation: Distillation, allowed: int, logprobs: int) -> str | None:
    point = _sampled_point_at(distillation.curve, allowed)
    greedy_point = _point_at(distillation.greedy_curve, allowed)
    if point is None:
        return "nothing-to-copy"
    if distillation.quick:
        return "quick-run"
    if distillation.revision < DISTIL_REVISION:
        return "outdated-attack"
    if distillation.check:
        return distillation.check
    if not distillation.student_is_public:
        return "unconfirmed-base"
    if not distillation.student_is_base and threat.base == "unknown":
        return "unknown-base"
    if not distillation.student_is_base and threat.base != "none":
        return "weaker-student"
    if distillation.same_tokenizer and distillation.top_logprobs < logprobs:
        return "fewer-logprobs"
    if not _is_clearly_no_copy(point) or (greedy_point and not _is_clearly_no_copy(greedy_point)):
        return "near-the-price"
    if point.tokens < allowed:
        return "short-of-budget"
    if point.answer_tokens < allowed:
        return "paid-prompts"
    if greedy_point and greedy_point.tokens < allowed:
        return "few-greedy-answers"
    if not point.searched:
        return "fixed-learning-rate"
    return None


def _point_at(curve: Sequence[PricePoint], tokens: int) -> PricePoint | None:
    """The first with at least so many tokens whose student was searched for, or else the last."""
    for point in curve:
        if point.tokens >= tokens and point.searched:
            return point
    return curve[-1] if curve else None


def _sampled_point_at(curve: Sequence[PricePoint], tokens: int) -> PricePoint | None:
    """A prompt is paid for once, however many answers it gets, so a thief can spend nearly all tokens on answers."""
    return _point_at([point for point in curve if point.answer_tokens >= tokens] or curve, tokens)


def _is_clearly_no_copy(point: PricePoint) -> bool:
    return point.high is not None and point.high < HALF


def _of_answers(
    verdict: Verdict, reason: str, *, check: str | None = None, point: PricePoint | None = None
) -> Requirement:
    return Requirement(
        name=DISTIL,
        kind="answers",
        verdict=verdict,
        reason=reason,
        check=check,
        query_tokens=point.tokens if point else None,
        recovery=point.recovery if point else None,
    )


# The server: api


def _server_requirements(runs: Sequence[Result]) -> list[Requirement]:
    """Every audit of a server. Until there is one, a leak in the audit of the model counts."""
    audits = [run for run in runs if isinstance(run, AuditResult)]
    of_servers = [_weigh_audit(audit, audit.server_findings) for audit in audits if audit.server_findings]
    if of_servers:
        return of_servers
    if any(audit.verdict == "leaks" for audit in audits):
        return [Requirement(name="model-audit", kind="audit", verdict="leaks", reason=words.MODEL_AUDIT_LEAKS)]
    return [_audit_in_doubt("missing-audit", words.NOT_RUN)]


def _weigh_audit(audit: AuditResult, server: ServerFindings) -> Requirement:
    if audit.verdict == "holds" and server.revision < AUDIT_REVISION:
        return _audit_in_doubt("outdated-audit", words.OUTDATED_AUDIT)
    if audit.verdict == "holds" and server.head_is_public and audit.public_base is None:
        return _audit_in_doubt("unconfirmed-base", words.HEAD_WITHOUT_BASE)
    reason = words.audit_outcome(audit.verdict, server)
    return Requirement(name="server-audit", kind="audit", verdict=audit.verdict, reason=reason)


def _audit_in_doubt(check: str, reason: str) -> Requirement:
    return Requirement(name="server-audit", kind="audit", verdict="inconclusive", check=check, reason=reason)
