"""What a release's or a check's page says to run."""

import re
import shlex
from dataclasses import replace
from typing import get_args

import pytest
import typer.main

import holdback
from holdback import cli
from holdback.commands import COMMANDS
from holdback.core.codec import Settings
from holdback.decide.release.result import Obstacle
from holdback.reports import report_of
from tests.release.made_up import release, served, with_weights


def options_of(line):
    """As the command itself would read and check them."""
    words, parser, name = shlex.split(line)[1:], typer.main.get_command(cli.app), []
    while hasattr(parser, "commands"):
        name.append(words.pop(0))
        parser = parser.commands[name[-1]]
    return COMMANDS["_".join(name)].options.of(parser.make_context(name[-1], words).params)


@pytest.mark.parametrize("keys", ["my keys.toml", None])
@pytest.mark.parametrize("customer", [with_weights("Ann & Co"), served("Ann & Co"), served("Ann & Co", "split")])
def test_every_command_for_every_obstacle_is_whole_and_is_accepted(customer, keys):
    settings = Settings(model="./my model", base=("org/base",), data=("rows.jsonl",), keys=keys)
    passing = replace(release(customer), settings=settings, passes=False)
    of_a_copy = ("untraced", "other-model", "other-mark", "other-weights", "unreadable-copy", "unaccepted", "expired")
    lines = set()
    for obstacle in of_a_copy if customer.deployment == "whole" else get_args(Obstacle):
        failing = replace(passing.customers[0], obstacles=(obstacle,), passes=False)
        report = report_of(replace(passing, customers=(failing,)))
        (finding,) = report.findings
        assert not re.search("NAME|MODEL|YYYY", finding.fix)
        for name in re.findall("`([a-z ]+)` command above", finding.fix):
            assert any(line.startswith(f"holdback {name} ") for line in (report.command, *report.then)), obstacle
        lines |= {report.command, *report.then, *re.findall("`(holdback [^`]*)`", finding.fix)} - {""}
    assert lines
    for line in lines:
        flags = options_of(line).flags()
        assert {flags.get("name"), flags.get("customer")} <= {None, "Ann & Co"}
        assert flags.get("model") in (None, "./my model")


@pytest.mark.parametrize("has_the_customer", [False, True])
def test_the_commands_for_unmarked_weights_run(trained, command, monkeypatch, has_the_customer):
    monkeypatch.delenv("HOLDBACK_MARK_KEY", raising=False)
    if has_the_customer:
        assert command("customer add initech").code == 0
    report = report_of(holdback.check(trained.victim, deployment="whole", data=trained.data))
    codes = [command(line.removeprefix("holdback ")).code for line in (report.command, *report.then)]
    assert codes == ([0] if has_the_customer else [0, 0])
