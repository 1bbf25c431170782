"""Results with chosen verdicts, made from the stored ones."""

import functools
from dataclasses import replace

import holdback
from holdback.attacks.attack import ATTACKS
from holdback.auditing.result import REVISION
from holdback.core.ancestry import Ancestor, Ancestry
from holdback.core.codec import Settings
from holdback.decide import policy
from holdback.decide.assessment import AllowedTokens
from holdback.decide.attack_results import Conditions
from holdback.decide.distillation.result import Distillation, PricePoint, tokens_to
from holdback.defences.records import BaseEquality
from tests.support.stored import STORED

SPLIT, PLAN, VERIFY = (holdback.load_result(STORED / "format-1" / kind) for kind in ("split", "plan", "verify"))
MODEL = PLAN.model
PUBLIC = Ancestor.of("owner/base", "card", "hub-public")
SUITE = policy.ThreatModel(deployment="split", base="named").required_attacks
KINDS = {kind.name: kind for kind in ATTACKS}


def attack(name, verdict="holds", **changes):
    figures = {"recovery": 0.95, "advantage": 0.9} if verdict == "leaks" else {"recovery": 0.4, "advantage": 0.0}
    kind = KINDS[name]
    traits = {
        "needs_boundary": kind.needs_boundary,
        "adapts_to_boundary": kind.adapts_to_boundary,
        "base_use": kind.base,
    }
    made_up = {"name": name, "verdict": verdict, "reason": "so it was made up", "revision": kind.revision}
    made_up |= traits | figures | changes
    return replace(VERIFY.attacks[0], **made_up)


def verification(attacks=None, *, model=MODEL, layers=(0,), base="named", equality=None, query_tokens=None, **flags):
    """By default the whole suite holds."""
    settings = Settings(**{**vars(VERIFY.settings), "attacks": (), "learning_rate": None, "epsilon": 0.2, **flags})
    conditions = Conditions(
        deployment=settings.deployment,
        outputs=settings.outputs,
        epsilon=settings.epsilon,
        rates_searched=settings.learning_rate is None and settings.preset != "paper",
        is_control=settings.private == "everything",
        chosen_attacks=settings.attacks,
    )
    attacks = [
        replace(each, needs_boundary=True) if each.adapts_to_boundary and settings.deployment == "split" else each
        for each in (map(attack, SUITE) if attacks is None else attacks)
    ]
    if query_tokens:
        attacks = [replace(each, query_tokens=query_tokens) for each in attacks]
    result = replace(
        VERIFY,
        model=model,
        settings=settings,
        conditions=conditions,
        private_layers=layers,
        attacks=tuple(attacks),
        base_status=base,
        base_equality=equality,
        ancestry=Ancestry(ancestors=(PUBLIC,) if base == "named" else ()),
        base="owner/base" if base == "named" else None,
    )
    assessment = policy.assess_verification(result)
    return replace(result, verdict=assessment.verdict, assessment=assessment)


@functools.cache
def audit(verdict, *, server=True, revision=REVISION, top_k=5):
    stored = holdback.load_result(STORED / "format-1" / ("audit-server" if server else "audit-model"))
    if not server:
        return replace(stored, verdict=verdict, model=MODEL)
    routes = tuple(replace(route, top_k=top_k) for route in stored.server_findings.routes)
    findings = replace(stored.server_findings, revision=revision, routes=routes)
    return replace(stored, verdict=verdict, model=None, server_findings=findings)


def quotas(tokens):
    return AllowedTokens(tokens=tokens, ground="quotas")


def distillation(recoveries, *, greedy=None, searched=True, **changes):
    """`recoveries` maps tokens to what they recovered, give or take 0.05."""

    def curve(shares):
        return tuple(
            PricePoint(tokens=n, recovery=x, stderr=0.02, low=x - 0.05, high=x + 0.05, recipe=None, searched=searched)
            for n, x in shares.items()
        )

    curves = (curve(recoveries), curve(greedy or {}))
    made_up = Distillation(
        student="owner/base",
        student_is_public=True,
        student_is_base=True,
        same_tokenizer=True,
        top_logprobs=5,
        curve=curves[0],
        greedy_curve=curves[1],
        tokens_to_50=min(filter(None, (tokens_to(0.5, each) for each in curves)), default=None),
        tokens_to_75=None,
        check=None,
        start_divergence=0.5,
        prompts=1000,
        scoring_rows=48,
        scoring_tokens=4000,
        quick=False,
    )
    return replace(made_up, **changes)


def equality(layers=(0,), differing=0, base_fingerprint="of the base"):
    return BaseEquality(
        base="owner/base",
        base_fingerprint=base_fingerprint,
        private_layers=layers,
        tensors=9,
        differing=differing,
        public="yes",
        ground="hub-public",
    )
