"""`report` on several runs: only measured checks can make a release hold."""

import shutil
from dataclasses import replace

import pytest

import holdback
from holdback.reporting.release import report_release
from tests.support.refusals import assert_refused
from tests.support.stored import RESULTS, STORED

PLAN, VERIFY = (holdback.load_result(STORED / "format-1" / kind) for kind in ("plan", "verify"))


def audit(verdict, *, server):
    audits = (holdback.load_result(path) for path in RESULTS if "audit" in path.parent.name)
    stored = next(result for result in audits if result.settings.is_server == server)
    return replace(stored, verdict=verdict, model=None if server else PLAN.model)


def verification(verdict, without=()):
    copiers = tuple(replace(copier, verdict=verdict) for copier in VERIFY.copiers if copier.name not in without)
    return replace(VERIFY, verdict=verdict, copiers=copiers, model=PLAN.model)


@pytest.mark.parametrize(
    ("runs", "tone"),
    [
        (lambda: [PLAN, verification("holds"), audit("holds", server=True)], "good"),
        (lambda: [audit("leaks", server=False), audit("holds", server=True), verification("holds")], "good"),
        (lambda: [verification("holds"), audit("leaks", server=False)], "bad"),
        (lambda: [verification("holds"), verification("leaks"), audit("holds", server=True)], "bad"),
        (lambda: [PLAN, verification("holds")], "unsure"),
        (lambda: [PLAN, audit("holds", server=True)], "unsure"),
        (lambda: [verification("holds", without=["boundary"]), audit("holds", server=True)], "unsure"),
        (lambda: [verification("holds"), audit("inconclusive", server=True)], "unsure"),
    ],
)
def test_the_decision(runs, tone):
    assert report_release(runs()).tone == tone


def test_runs_of_different_weights_are_not_joined():
    with pytest.raises(holdback.InputError, match="different weights"):
        report_release([PLAN, replace(VERIFY, model=replace(PLAN.model, fingerprint="other"))])


def test_the_command_writes_pages_and_overwrites_nothing_else(command, tmp_path):
    for kind in ("plan", "verify", "sweep"):
        shutil.copytree(STORED / "format-1" / kind, tmp_path / kind)
    assert (command("report plan").code, command("report plan verify").code) == (0, 0)
    assert "The decision" in (tmp_path / "plan" / "report.html").read_text()
    assert "Audit (not run)" in (tmp_path / "release.html").read_text()
    assert_refused(command("report plan sweep"), "sweep result has no part")
    assert_refused(command("report plan --out verify/result.json"), "would be overwritten")
