"""The sentences that go with the policy's answers. Nothing here decides anything."""

from holdback.auditing.result import ServerFindings
from holdback.core.ancestry import Ancestry, Ground, unconfirmed
from holdback.core.results import Verdict
from holdback.core.words import name_layers, percent
from holdback.decide.assessment import Assessment, Requirement
from holdback.decide.attack_results import LOOSEST_EPSILON, AttackOutcome, AttackResult
from holdback.decide.plan.result import PlanAttack
from holdback.defences.records import BaseEquality

NOT_RUN = "it was not run"
WHOLE_MODEL = "a customer who has all the weights has the model, and nothing in software stops them"
UNKNOWN_BASE = (
    "every attack failed, but the strongest start from a public base, and nothing says whether this model has "
    "one. Name it with --base, or state --no-base"
)
HUB_NOT_ASKED = "holdback could not ask the hub for the model's card, which may name a public base"
MODEL_AUDIT_LEAKS = "whole log-probabilities give away the last layer, and no server was shown to withhold them"
OUTDATED_AUDIT = "it was run by an earlier version, which probed fewer channels"
HEAD_WITHOUT_BASE = "it took the last layer for a public one, but had no public base to compare it with"


def unconfirmed_base(name: str, ground: Ground) -> str:
    return f"{unconfirmed(name, ground)}. Only a public base counts; name one with --base"


def equal_to(equality: BaseEquality) -> str:
    reason = f"all {equality.tensors:,} published tensors equal those of the public base {equality.base}"
    if equality.also_published:
        reason += f", though the release also shows {' and '.join(equality.also_published)}"
    return reason


def outcome(attack: AttackResult, epsilon: float) -> str:
    """A leak is given with its figures, unless only the benchmarks showed it."""
    if attack.verdict != "leaks" or attack.recovery is None or attack.advantage is None or attack.advantage <= epsilon:
        return attack.reason
    cost = f"{attack.query_tokens:,} query tokens" if attack.query_tokens else "no query"
    return (
        f"it {_recovers(attack)} with {cost}, an advantage of {percent(attack.advantage)} over having nothing published"
    )


def leak_in_plan(attack: PlanAttack, private_layers: tuple[int, ...] | None) -> str:
    cost = f"{attack.query_tokens:,} query tokens" if attack.query_tokens else "no query and no training"
    reason = f"it {_recovers(attack)} for {cost}"
    if attack.layers != private_layers:
        reason += f", even with {name_layers(attack.layers)} private"
    if attack.check == "few-rows":
        reason += ", on too few rows"
    return reason


def _recovers(attack: AttackOutcome) -> str:
    return f"recovers {percent(attack.recovery)} of {'the fine-tune' if attack.base else 'the model'}"


def unfair(check: str, attack: AttackResult, epsilon: float, budget: int, ancestry: Ancestry) -> str:
    if check == "unconfirmed-base":
        nearest = ancestry.ancestors[0]
        return unconfirmed(nearest.name, nearest.ground)
    reasons = {
        "outdated-attack": "it was run by an earlier, weaker version",
        "loose-tolerance": f"at ε = {epsilon:g} a good copy would pass; the most that counts is {LOOSEST_EPSILON:g}",
        "fixed-learning-rate": "its learning rate was not searched for, and another may copy far better",
        "short-of-budget": f"it had {attack.query_tokens:,} query tokens, and the threat model allows {budget:,}",
    }
    return reasons[check]


def audit_outcome(verdict: Verdict, server: ServerFindings) -> str:
    if verdict == "holds":
        return "no shortcut to the last layer was found, though plain sampling stays open"
    if verdict == "inconclusive":
        return server.reasons[0].rstrip(".") if server.reasons else "it could not be finished"
    leaks = dict.fromkeys(f"{each.channel} on {each.route}" for each in server.findings if each.verdict == "leaks")
    return f"it leaks through {', '.join(list(leaks)[:3]) or 'its replies'}"


def conclusion(assessment: Assessment, *, is_control: bool, defence: str | None) -> str:
    """One sentence, which names any assumption."""
    subject = _subject(assessment, is_control, defence)
    asks_for_base = any(each.check == "unknown-base" for each in assessment.requirements)
    if assessment.base == "unknown" and assessment.publishes_layers and not is_control and not asks_for_base:
        condition = "Even if" if assessment.verdict == "leaks" else "Assuming that"
        subject = f"{condition} no public base of this model exists, {subject}"
    return f"{subject[0].upper()}{subject[1:]} {_predicate(assessment)}."


def _subject(assessment: Assessment, is_control: bool, defence: str | None) -> str:
    if assessment.deployment == "whole":
        return "shipping the whole model"
    if assessment.deployment == "api":
        return "serving answers alone"
    if is_control:
        return "the control, with everything private,"
    release = "a split" if assessment.deployment == "split" else "a hosted release"
    subject = f"{release} with {name_layers(assessment.private_layers)} private"
    return f"{subject} and the defence {defence}" if defence else subject


def _predicate(assessment: Assessment) -> str:
    deciding = [each for each in assessment.requirements if each.verdict == assessment.verdict]
    if assessment.verdict == "leaks":
        return f"leaks: {_with_name(min(deciding, key=lambda each: each.query_tokens or 0))}"
    if assessment.verdict == "inconclusive":
        tried = [each for each in deciding if each.check != "missing-attack"]
        if tried:
            return f"is inconclusive: {_with_name(tried[0])}"
        return f"is inconclusive: it was not tried against {', '.join(each.name for each in deciding)}"
    attacks = [each for each in deciding if each.kind == "attack"]
    if not attacks:
        return f"holds: {_with_name(deciding[0])}"
    budget = min((each.query_tokens for each in attacks if each.query_tokens), default=0)
    return f"holds at {budget:,} query tokens against {', '.join(each.name for each in attacks)}"


def _with_name(requirement: Requirement) -> str:
    if requirement.kind == "attack":
        return f"for the attack {requirement.name}, {requirement.reason}"
    if requirement.name == "server-audit":
        return f"for the audit of the server, {requirement.reason}"
    return requirement.reason
