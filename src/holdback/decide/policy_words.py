"""The sentences that go with the policy's answers. Nothing here decides anything."""

from collections.abc import Sequence

from holdback.auditing.result import ServerFindings
from holdback.core.ancestry import Ancestry, Ground, unconfirmed
from holdback.core.results import Verdict
from holdback.core.words import name_layers, percent, printable
from holdback.decide.assessment import AllowedTokens, Assessment, Requirement
from holdback.decide.attack_results import LOOSEST_EPSILON, AttackOutcome, AttackResult
from holdback.decide.distillation.result import CHECKS, Distillation, PricePoint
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
OUTDATED_AUDIT = "the server was audited by an earlier version, which probed fewer channels"
HEAD_WITHOUT_BASE = "the audit took the last layer for a public one, but had no public base to compare it with"
KEYS_NOT_COUNTED = "a copy from the answers was not ruled out. `holdback check --keys` counts what the keys allow"
NOT_PRICED = "what a copy from the answers costs was not measured"
NO_TOKENS = "the keys allow no token, so nobody gets an answer to learn from"
UNTESTED_ADAPTER = (
    "the keys allow too few tokens to copy the model as it is, but a customer has an adapter of their own, which may "
    "make a copy cheaper. Name that customer in holdback.toml, so that `check` judges them with it"
)
UNCONFIRMED_KEYS = (
    "the keys allow too few tokens for a copy, but the server was not seen to keep to that file of keys. Start the "
    "guard with the same --keys, and set HOLDBACK_API_KEY to one of them"
)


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
    advantage = f"an advantage of {percent(attack.advantage)} over having nothing published"
    return f"a copy {_recovers(attack)} with {cost}, {advantage}"


def leak_in_plan(attack: PlanAttack, private_layers: tuple[int, ...] | None) -> str:
    cost = f"{attack.query_tokens:,} query tokens" if attack.query_tokens else "no query and no training"
    reason = f"a copy {_recovers(attack)} for {cost}"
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
        "short-of-budget": f"it had {attack.query_tokens:,} query tokens, and customers can get {budget:,}",
    }
    return reasons[check]


def bought(distillation: Distillation, point: PricePoint) -> str:
    what = "the fine-tune" if distillation.student_is_base else f"what the model has over {distillation.student}"
    return f"{point.tokens:,} tokens of answers gave a copy with {percent(max(0, point.recovery))} of {what}"


def copied_from_answers(distillation: Distillation, copy: PricePoint, allowance: AllowedTokens | None) -> str:
    reason = bought(distillation, copy)
    if allowance and allowance.tokens is not None and allowance.tokens < copy.tokens:
        reason += f", so half takes about {distillation.tokens_to_50:,}"
    if not distillation.student_is_public:
        reason += f" (starting from {distillation.student}, which is not known to be public)"
    return f"{reason}, and {_allowed(allowance)}"


def unlimited_answers(allowance: AllowedTokens, distillations: Sequence[Distillation]) -> str:
    reason = f"another model can be trained on the answers, and {_allowed(allowance)}"
    measured = [each for each in distillations if each.curve]
    if not measured:
        return f"{reason}. What such a copy costs was not measured"
    best = max(measured, key=lambda each: each.curve[-1].recovery)
    return f"{reason}. {bought(best, best.curve[-1])}"


def no_copy_from_answers(distillation: Distillation, point: PricePoint, allowed: int) -> str:
    return f"the keys allow {allowed:,} tokens together, and {bought(distillation, point)}, which is under half"


def _allowed(allowance: AllowedTokens | None) -> str:
    if allowance is None or allowance.ground == "no-keys":
        return "no keys were given that limit how many tokens customers get"
    if allowance.ground == "no-quota":
        return f"the key of {printable(allowance.key or '')} has no total quota"
    if allowance.ground == "open-server":
        return "the server answers without a key"
    return f"the keys allow {allowance.tokens:,} tokens together"


def unfair_to_student(
    check: str, distillation: Distillation, point: PricePoint | None, allowed: int, logprobs: int
) -> str:
    if check == distillation.check:
        return CHECKS[distillation.check]
    if point is None:
        return CHECKS["nothing-to-copy"]
    student = distillation.student
    reasons = {
        "quick-run": "only the short distillation attack was run, which can show a copy and cannot rule one out",
        "outdated-attack": "the distillation attack was run by an earlier, weaker version",
        "unconfirmed-base": f"the student {student} is not known to be public. Name a public base with --base",
        "unknown-base": "nothing says whether this model has a public base, which would be a better student than "
        f"{student}. Name it with --base, or state --no-base",
        "weaker-student": f"the student was {student}, and a thief would start from the model's own base",
        "fewer-logprobs": f"the student had {distillation.top_logprobs} log-probabilities at each token, and "
        f"customers get {logprobs} or more",
        "near-the-price": f"{bought(distillation, point)}, so half cannot be ruled out with the {allowed:,} tokens "
        "that the keys allow",
        "short-of-budget": f"{bought(distillation, point)}, and the keys allow {allowed:,} tokens together",
        "paid-prompts": f"the student had {point.answer_tokens:,} tokens of answers, and a thief who asks for many "
        f"answers to each prompt gets nearly {allowed:,}",
        "few-greedy-answers": f"each prompt has one greedy answer, and the data has too few for the {allowed:,} tokens "
        "that the keys allow. Give more --data",
        "fixed-learning-rate": f"the best way to train a student on {point.tokens:,} tokens was not searched for",
    }
    return reasons[check]


def audit_outcome(verdict: Verdict, server: ServerFindings) -> str:
    if verdict == "holds":
        return "the audit of the server found no shortcut to the model's last layer"
    if verdict == "inconclusive":
        cause = f". {server.reasons[0].rstrip('.')}" if server.reasons else ""
        return f"the audit of the server could not decide{cause}"
    leaks = dict.fromkeys(f"{each.channel} on {each.route}" for each in server.findings if each.verdict == "leaks")
    return f"the server gives away the model's last layer through {', '.join(list(leaks)[:3]) or 'its replies'}"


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
        return "shipping the weights"
    if assessment.deployment == "api":
        return "serving answers"
    if is_control:
        return "the control, with everything private,"
    release = "a split" if assessment.deployment == "split" else "a hosted release"
    subject = f"{release} with {name_layers(assessment.private_layers)} private"
    return f"{subject} and the defence {defence}" if defence else subject


def _predicate(assessment: Assessment) -> str:
    deciding = [each for each in assessment.requirements if each.verdict == assessment.verdict]
    if leak := assessment.cheapest_leak:
        return f"leaks: {_with_name(leak)}"
    if assessment.verdict == "inconclusive":
        tried = [each for each in deciding if each.check not in ("missing-attack", "missing-audit")]
        if tried:
            return f"is inconclusive: {_with_name(tried[0])}"
        return f"is inconclusive: it was not tried against {', '.join(each.name for each in deciding)}"
    attacks = [each for each in deciding if each.kind == "attack"]
    prices = [each.reason for each in deciding if each.kind == "answers"]
    if prices:
        return f"holds: {prices[0]}"
    if not attacks:
        return f"holds: {deciding[0].reason}"
    budget = min((each.query_tokens for each in attacks if each.query_tokens), default=0)
    return f"holds at {budget:,} query tokens against {', '.join(each.name for each in attacks)}"


def _with_name(requirement: Requirement) -> str:
    if requirement.kind == "attack":
        return f"in the attack {requirement.name}, {requirement.reason}"
    return requirement.reason
