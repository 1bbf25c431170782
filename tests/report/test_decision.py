"""`report` on several runs: only measured checks can make a release hold."""

import json
import shutil
from dataclasses import replace

import pytest

from holdback.core.codec import to_json
from tests.support.made_up import PLAN, SUITE, attack, audit, verification
from tests.support.refusals import assert_refused
from tests.support.stored import STORED

HARMLESS_PLAN = replace(PLAN, attacks=())
TONES = {0: "good", 1: "bad", 3: "unsure"}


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
        (lambda: [HARMLESS_PLAN, verification(), audit("holds")], "", 0, ["split", "api"]),
        (lambda: [audit("leaks", server=False), audit("holds"), verification()], "", 0, ["split", "api"]),
        (lambda: [PLAN, audit("holds")], "", 0, ["api"]),
        (lambda: [PLAN, verification(), audit("holds")], "--deployment api", 0, ["api"]),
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
    assert report([run], "--deployment hosted --exit-code").code == 0
    header = (tmp_path / "page.html").read_text().partition("</header>")[0]
    assert "<h1>Assuming that no public base of this model exists, nothing that was tried" in header
    assert "borrowing the private layers from it, was not tried" in header
    assert "your server must give none" in header


def test_runs_of_different_weights_are_not_joined(report):
    other = verification(model=replace(PLAN.model, fingerprint="other"))
    assert_refused(report([PLAN, other]), "different weights")


def test_the_command_writes_pages_and_overwrites_nothing_else(command, tmp_path):
    for kind in ("plan", "verify", "sweep"):
        shutil.copytree(STORED / "format-1" / kind, tmp_path / kind)
    assert (command("report plan").code, command("report plan verify").code) == (0, 0)
    assert (tmp_path / "plan" / "report.html").exists()
    assert "Do not release" in (tmp_path / "release.html").read_text()
    assert command("report sweep --exit-code").code == 3
    assert_refused(command("report plan sweep"), "sweep result has no part")
    assert_refused(command("report plan --out verify/result.json"), "would be overwritten")
