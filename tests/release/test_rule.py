"""When a customer passes, and what the sign-off may then claim."""

import datetime
import itertools
from typing import get_args

import pytest

from holdback.core.codec import to_json
from holdback.decide.release import rule
from holdback.decide.release.controls import controls_of
from holdback.decide.release.options import Acceptance
from holdback.decide.release.result import Access, AdapterEvidence, CopyEvidence, Limit
from holdback.reports import report_of
from tests.release.made_up import ACCEPTED, TODAY, assessment, release, served, with_weights

EXPIRED = Acceptance(by="Security", until="2027-01-14")
VERDICTS = ("holds", "inconclusive", "leaks")
PARTLY = "partly tested"
HOLDS = assessment("api", server_audit="holds", distil="holds")


@pytest.mark.parametrize(
    "customer", [with_weights(), served(), served(deployment="hosted"), served(deployment="split")]
)
def test_a_traceable_and_accepted_leak_passes_and_is_still_a_leak(customer):
    result = release(customer)
    assert (result.passes, result.exit_code, result.verdict) == (True, 0, "leaks")
    assert (result.customers[0].verdict, result.customers[0].traceable) == ("leaks", True)


def test_what_holds_needs_neither_a_mark_nor_an_acceptance():
    (judged,) = release(served(assessment=HOLDS, found=[], accept=None)).customers
    assert (judged.passes, judged.verdict, judged.traceable) == (True, "holds", False)


@pytest.mark.parametrize(
    ("customer", "obstacles", "code"),
    [
        (with_weights(accept=None), ("unaccepted",), 1),
        (with_weights(accept=EXPIRED), ("expired",), 1),
        (with_weights(found=[]), ("untraced",), 1),
        (with_weights(copy_evidence=None), ("untraced",), 1),
        (with_weights(found=["acme", "globex"]), ("other-mark",), 1),
        (with_weights(found=["globex"]), ("other-mark", "untraced"), 1),
        (with_weights(likeness="other"), ("other-model",), 1),
        (with_weights(other_weights=("original.gguf",)), ("other-weights",), 1),
        (served(adapter=AdapterEvidence(name="own", standing="as-is")), ("as-is-adapter",), 1),
        (served(adapter=AdapterEvidence(name="own", standing="as-is"), assessment=HOLDS), ("as-is-adapter",), 3),
        (served(adapter=AdapterEvidence(name="own", standing="unjudged")), ("unjudged-adapter",), 1),
        (served(limit="none"), ("no-limit",), 1),
        (served(access="open"), ("open",), 1),
        (served(assessment=assessment("api", server_audit="leaks", distil="leaks")), ("shortcut",), 1),
        (served(assessment=assessment("api", server_audit="inconclusive", distil="leaks")), ("inconclusive",), 1),
        (served(assessment=assessment("api", distil="leaks")), ("inconclusive",), 1),
        (served(assessment=assessment("api", server_audit="holds", distil="inconclusive")), ("inconclusive",), 3),
        (served(assessment=None, access="unreachable"), ("unreachable", "inconclusive"), 3),
        (served(assessment=HOLDS, limit="above-file"), ("above-file",), 3),
        (served(assessment=HOLDS, found=["globex"]), ("other-mark",), 3),
        (served("a", "hosted", assessment=assessment("hosted", relative="leaks")), ("published-layers",), 1),
        (served("a", "split", published=assessment("hosted", relative="leaks")), ("published-layers",), 1),
        (served("a", "split", published=None), ("inconclusive",), 1),
    ],
)
def test_each_obstacle_fails_the_release_for_that_customer_alone(customer, obstacles, code):
    result = release(with_weights("first"), customer, served("last"))
    assert [each.obstacles for each in result.customers] == [(), obstacles, ()]
    assert (result.passes, result.exit_code) == (False, code)


def test_only_a_keyed_counted_server_with_no_shortcut_can_pass():
    passing = set()
    for case in itertools.product(
        VERDICTS, VERDICTS, get_args(Access), get_args(Limit), (True, False), (None, EXPIRED, ACCEPTED)
    ):
        audit, distil, access, limit, marked, accept = case
        customer = served(
            assessment=assessment("api", server_audit=audit, distil=distil),
            access=access,
            limit=limit,
            found=None if marked else [],
            accept=accept,
        )
        if rule.judge(customer, TODAY).passes:
            passing.add(case)
    holding = itertools.product(["holds"], ["holds"], ["keyed"], ["counted"], (True, False), (None, EXPIRED, ACCEPTED))
    assert passing == {*holding, ("holds", "leaks", "keyed", "counted", True, ACCEPTED)}


def test_an_acceptance_counts_on_its_last_day_and_a_stored_pass_then_ends():
    result = release(with_weights(accept=Acceptance(by="Security", until=TODAY.isoformat())))
    assert result.passes
    assert rule.as_of(result, TODAY) == result
    later = rule.as_of(result, TODAY + datetime.timedelta(days=1))
    assert (later.passes, later.exit_code, later.customers[0].obstacles) == (False, 1, ("expired",))


def test_a_customer_whose_own_weights_run_is_never_traceable():
    assert not release(served(adapter=AdapterEvidence(name="own", standing="as-is"))).customers[0].traceable


def test_a_release_with_no_customer_does_not_pass():
    assert (release().passes, release().exit_code) == (False, 3)


@pytest.mark.parametrize(
    ("customers", "limits", "raw_outputs", "marks"),
    [
        ([with_weights()], "not tested", "not tested", "met"),
        ([with_weights(), served()], "not met", "met", PARTLY),
        ([served(assessment=HOLDS, found=[])], "met", "met", "not met"),
        ([served(assessment=HOLDS, limit="uncounted")], "not met", "met", PARTLY),
        ([served(assessment=assessment("api", server_audit="leaks", distil="holds"))], "not tested", "not met", PARTLY),
        ([served(assessment=None, access="unreachable", server_evidence=None)], *["not tested"] * 3),
        ([served(), served("b", "hosted")], "not met", "not tested", PARTLY),
        ([served(), served("b", "split")], "not met", "not met", PARTLY),
    ],
)
def test_a_control_is_met_only_where_it_was_tested(customers, limits, raw_outputs, marks):
    standings = {each.number: each.standing for each in controls_of(release(*customers).customers)}
    assert standings == {
        "11.2.2": limits,
        "11.3.1": "not tested",
        "11.3.2": raw_outputs,
        "11.3.3": marks,
        "11.3.4": "not tested",
    }


def test_report_says_whose_acceptance_has_expired_since(command, tmp_path):
    lapsed = with_weights(accept=Acceptance(by="Security", until="2020-06-30"))
    stored = release(lapsed, served(), today=datetime.date(2020, 1, 1))
    assert stored.passes
    (tmp_path / "result.json").write_text(to_json(stored))
    done = command("report result.json --exit-code")
    assert done.code == 1
    assert done.out.splitlines()[:2] == [
        "Do not release: 1 of 2 customers does not pass.",
        "acme: The acceptance has expired.",
    ]


def test_a_copy_that_was_not_read_is_not_said_to_lack_its_mark():
    unread = CopyEvidence(likeness="unreadable", problem="There is nothing at for-acme")
    (finding,) = report_of(release(with_weights(copy_evidence=unread))).findings
    assert "nothing at for-acme" in finding.fix
