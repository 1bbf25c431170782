"""`report` on several runs: only measured checks can make a release hold."""

import json
import shutil
from dataclasses import replace

import pytest

import holdback
from holdback.core.codec import to_json
from tests.support.made_up import PLAN, SUITE, attack, audit, distillation, quotas, verification
from tests.support.refusals import assert_refused
from tests.support.stored import STORED

HARMLESS_PLAN = replace(PLAN, attacks=())
OLD_CHECK = holdback.load_result(STORED / "format-1" / "check")
TONES = {0: "good", 1: "bad", 3: "unsure"}


def priced(tokens=2000):
    """A check of a server that has no shortcut, whose keys allow so many tokens. A copy takes 4,000."""
    return replace(
        OLD_CHECK,
        deployment="api",
        model=PLAN.model,
        private_layers=(),
        base_equality=None,
        plan=None,
        verification=None,
        audit=audit("holds", top_k=64),
        allowance=quotas(tokens),
        distillation=distillation({2000: 0.3, 8000: 0.7}, top_logprobs=64),
    )


@pytest.fixture
def report(command, tmp_path):
    def run(results, flags=""):
        for number, result in enumerate(results):
            (tmp_path / f"{number}.json").write_text(to_json(result))
        return command(f"report {' '.join(f'{n}.json' for n in range(len(results)))} --out page.html {flags}")

    return run


@pytest.mark.parametrize(
    ("runs", "flags", "code", "deployments"),
    [
        (lambda: [HARMLESS_PLAN, verification(query_tokens=2000), priced()], "", 0, ["split", "api"]),
        (lambda: [audit("leaks", server=False), priced(), audit("holds")], "", 0, ["api"]),
        (lambda: [PLAN, priced()], "", 0, ["api"]),
        (lambda: [PLAN, verification(), priced()], "--deployment api", 0, ["api"]),
        (lambda: [priced(), priced(10**6)], "", 1, ["api"]),
        (lambda: [audit("holds")], "", 0, ["api"]),
        (lambda: [audit("holds")], "--deployment api", 3, ["api"]),
        (lambda: [HARMLESS_PLAN, verification(), audit("holds")], "", 3, ["split", "api"]),
        (lambda: [replace(PLAN, distillation=distillation({2000: 0.6})), audit("holds")], "", 1, ["api"]),
        (lambda: [PLAN, verification(), audit("holds")], "", 1, ["split", "api"]),
        (lambda: [PLAN, verification(private="everything"), audit("holds")], "", 1, ["split", "api"]),
        (lambda: [PLAN, audit("holds")], "--deployment hosted", 1, ["hosted"]),
        (lambda: [verification(), audit("leaks", server=False)], "", 1, ["split", "api"]),
        (lambda: [verification(), verification([attack("skip", "leaks")])], "", 1, ["split"]),
        (lambda: [verification(map(attack, SUITE[1:])), audit("holds")], "", 3, ["split", "api"]),
        (lambda: [verification(), audit("inconclusive")], "", 3, ["split", "api"]),
        (lambda: [audit("holds", revision=0)], "", 3, ["api"]),
    ],
)
def test_the_page_the_json_and_the_exit_code(report, tmp_path, runs, flags, code, deployments):
    done = report(runs(), f"{flags} --json --exit-code")
    assert done.code == code
    assert [each["deployment"] for each in json.loads(done.out)["deployments"]] == deployments
    assert f'class="verdict {TONES[code]}"' in (tmp_path / "page.html").read_text()


def test_what_a_verdict_assumes_heads_the_page(report, tmp_path):
    run = verification(base="unknown", deployment="hosted", outputs="text")
    assert report([run], "--deployment hosted --exit-code").code == 3
    header = (tmp_path / "page.html").read_text().partition("</header>")[0]
    assert "<h1>Assuming that no public base of this model exists, a hosted release" in header
    assert "borrowing the private layers from it, was not tried" in header
    assert "your server must give none" in header


@pytest.mark.parametrize("deployment", ["api", "hosted"])
def test_a_pass_of_the_first_release_never_priced_the_answers_and_is_no_pass_now(report, deployment):
    runs = {"verification": verification(deployment="hosted"), "audit": audit("holds"), "plan": None}
    passed = replace(OLD_CHECK, model=PLAN.model, deployment=deployment, private_layers=(0,), verdict="holds", **runs)
    done = report([replace(passed, base_equality=None)], "--json --exit-code")
    doubts = [each["check"] for each in json.loads(done.out)["deployments"][0]["requirements"] if each["check"]]
    assert (done.code, doubts) == (3, ["missing-keys"])


def test_a_release_has_one_verdict_for_each_deployment_and_takes_a_mark(report, tmp_path):
    plan, mark = (holdback.load_result(STORED / "format-1" / kind) for kind in ("plan-decision", "mark"))
    assert report([replace(plan, model=PLAN.model), priced(), mark], "--exit-code").code == 0
    page = (tmp_path / "page.html").read_text()
    assert ("inconclusive" in page.partition("</style>")[2], mark.customer in page) == (False, True)


def test_runs_of_different_weights_are_not_joined(report):
    other = verification(model=replace(PLAN.model, fingerprint="other"))
    assert_refused(report([PLAN, other]), "different weights")


def test_the_command_writes_pages_and_overwrites_nothing_else(command, tmp_path):
    for kind in ("plan", "verify", "sweep"):
        shutil.copytree(STORED / "format-1" / kind, tmp_path / kind)
    assert (command("report plan").code, command("report plan verify").code) == (0, 0)
    assert (tmp_path / "plan" / "report.html").exists()
    assert "private leaks: " in (tmp_path / "release.html").read_text()
    assert command("report sweep --exit-code").code == 3
    assert_refused(command("report sweep --deployment api"), "sweep result decides nothing")
    assert_refused(command("report plan --out verify/result.json"), "would be overwritten")
