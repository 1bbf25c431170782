"""Customers with chosen evidence."""

import datetime

from holdback.core.codec import Settings
from holdback.core.results import worst
from holdback.decide.assessment import Assessment, Requirement
from holdback.decide.release import rule
from holdback.decide.release.options import Acceptance
from holdback.decide.release.result import CopyEvidence, CustomerEvidence, ReleaseResult, ServerEvidence
from holdback.trace.match.result import MarkFinding
from tests.support.made_up import MODEL, PLAN

TODAY = datetime.date(2027, 1, 15)
ACCEPTED = Acceptance(by="Security", until="2999-06-30")


def assessment(deployment, **verdicts):
    requirements = tuple(
        Requirement(
            name=name.replace("_", "-"),
            kind="answers" if name == "distil" else "attack",
            verdict=verdict,
            reason="made up",
            query_tokens=128_000,
            recovery=0.6,
        )
        for name, verdict in verdicts.items()
    )
    return Assessment(
        deployment=deployment,
        private_layers=(0, 1) if deployment in ("split", "hosted") else (),
        base="named",
        verdict=worst(verdicts.values()),
        reason="Made up.",
        requirements=requirements,
    )


def marks(name, *found):
    return tuple(MarkFinding(customer=each, found=each in found) for each in dict.fromkeys([name, *found]))


def with_weights(name="acme", *, found=None, likeness="same", other_weights=(), **changes):
    """By default an accepted leak that passes."""
    copy = CopyEvidence(
        likeness=likeness, marks=marks(name, *([name] if found is None else found)), other_weights=other_weights
    )
    fields = {"assessment": assessment("whole", weights="leaks"), "copy_evidence": copy, "accept": ACCEPTED}
    return CustomerEvidence(name=name, deployment="whole", copy="copy", **{**fields, **changes})


def served(name="initech", deployment="api", *, found=None, access="keyed", limit="counted", **changes):
    """By default an accepted leak that passes."""
    server = ServerEvidence(
        access=access, limit=limit, quota=20_000_000, marks=marks(name, *([name] if found is None else found))
    )
    fields = {"server_evidence": server, "accept": ACCEPTED}
    if deployment == "api":
        fields["assessment"] = assessment("api", server_audit="holds", distil="leaks")
    elif deployment == "hosted":
        fields["assessment"] = assessment("hosted", base_equality="holds", distil="leaks")
    else:
        fields["assessment"] = assessment("split", base_equality="holds", boundary="leaks")
        fields["published"] = assessment("hosted", base_equality="holds", distil="leaks")
    return CustomerEvidence(name=name, deployment=deployment, url="http://127.0.0.1:1/v1", **{**fields, **changes})


def release(*customers, today=TODAY, model=MODEL):
    judged = tuple(rule.judge(each, today) for each in customers)
    return ReleaseResult(
        command="holdback check",
        settings=Settings(model="./adapter", base=[], keys="keys.toml"),
        versions=PLAN.versions,
        not_tried=(),
        date=today.isoformat(),
        model=model,
        verdict=worst(each.verdict for each in judged),
        passes=rule.all_pass(judged),
        judged_on=today.isoformat(),
        customers=judged,
        checks=(),
    )
