"""When a release passes. It is a pure function of the evidence and the day.

Each customer's deployment must hold, or leak traceably under an acceptance that has not expired. An acceptance covers
only what that customer can take by using what they were given: never a shortcut, and never a leak to outsiders.
"""

import datetime
from collections.abc import Sequence
from dataclasses import fields, replace

from holdback.core.results import worst
from holdback.decide.assessment import Assessment, Requirement
from holdback.decide.release.result import (
    CopyEvidence,
    CustomerEvidence,
    CustomerResult,
    Limit,
    Obstacle,
    ReleaseResult,
    ServerEvidence,
)

_LIMIT_OBSTACLES: dict[Limit, Obstacle] = {
    "none": "no-limit",
    "uncounted": "uncounted",
    "above-file": "above-file",
    "untested": "inconclusive",
}


def judge(customer: CustomerEvidence, today: datetime.date) -> CustomerResult:
    verdict = customer.assessment.verdict if customer.assessment else "inconclusive"
    own_mark = customer.own_mark
    # A customer's own weights can hide a trigger that makes a copy cheaper, or takes the mark off.
    runs_their_weights = customer.adapter is not None and customer.adapter.standing == "as-is"
    traceable = own_mark is not None and own_mark.found and not customer.other_marks and not runs_their_weights

    obstacles: list[Obstacle] = []
    if customer.copy_evidence:
        obstacles += _of_copy(customer.copy_evidence)
    if customer.deployment != "whole":
        obstacles += _of_server(customer.server_evidence)
    if runs_their_weights:
        obstacles.append("as-is-adapter")
    if customer.adapter and customer.adapter.standing == "unjudged":
        obstacles.append("unjudged-adapter")
    obstacles += _beyond_acceptance(customer)
    if customer.other_marks:
        obstacles.append("other-mark")
    if verdict == "inconclusive":
        obstacles.append("inconclusive")
    if verdict == "leaks":
        if own_mark is None or not own_mark.found:
            obstacles.append("untraced")
        if customer.accept is None:
            obstacles.append("unaccepted")
        elif customer.accept.until < today.isoformat():
            obstacles.append("expired")

    return CustomerResult(
        **{each.name: getattr(customer, each.name) for each in fields(CustomerEvidence)},
        verdict=verdict,
        traceable=traceable,
        obstacles=tuple(dict.fromkeys(obstacles)),
        passes=not obstacles,
    )


def all_pass(customers: Sequence[CustomerResult]) -> bool:
    return bool(customers) and all(each.passes for each in customers)


def as_of(result: ReleaseResult, today: datetime.date) -> ReleaseResult:
    """A stored release, judged on a later day. An acceptance may have expired since."""
    customers = tuple(judge(each, today) for each in result.customers)
    return replace(
        result,
        customers=customers,
        verdict=worst(each.verdict for each in customers),
        passes=all_pass(customers),
        judged_on=today.isoformat(),
    )


def must_hold(customer: CustomerEvidence) -> list[Requirement]:
    """The requirements that no acceptance covers: the audit of a server, and all that published layers must meet."""
    if customer.deployment == "whole":
        return []
    assessment: Assessment | None = customer.published if customer.deployment == "split" else customer.assessment
    return [each for each in assessment.requirements if each.kind != "answers"] if assessment else []


def _beyond_acceptance(customer: CustomerEvidence) -> list[Obstacle]:
    if customer.deployment == "whole":
        return []
    # With no requirement at all, nothing was measured, and this is inconclusive.
    verdict = worst(each.verdict for each in must_hold(customer))
    if verdict == "holds":
        return []
    if verdict == "inconclusive":
        return ["inconclusive"]
    return ["shortcut" if customer.deployment == "api" else "published-layers"]


def _of_server(server: ServerEvidence | None) -> list[Obstacle]:
    if server is None:
        return ["inconclusive"]
    if server.access != "keyed":
        return [server.access]
    obstacles = [] if server.limit == "counted" else [_LIMIT_OBSTACLES[server.limit]]
    if server.resemblance and server.resemblance.is_other_model:
        obstacles.append("other-served-model")
    return obstacles


def _of_copy(copy: CopyEvidence) -> list[Obstacle]:
    obstacles: list[Obstacle] = []
    if copy.likeness == "unreadable":
        obstacles.append("unreadable-copy")
    if copy.likeness == "other":
        obstacles.append("other-model")
    if copy.other_weights:
        obstacles.append("other-weights")
    return obstacles
