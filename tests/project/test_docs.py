"""The manual's links and flags exist, and the README's examples run."""

import re
from pathlib import Path

import pytest
import typer.main

from holdback.cli import app

CHECKOUT = Path(__file__).parents[2]
PAGES = [CHECKOUT / "README.md", *sorted(CHECKOUT.glob("docs/*.md"))]
COMMANDS = typer.main.get_command(app).commands
EXAMPLES = re.findall(r"^scripts/holdback ([^#\n]*)", PAGES[0].read_text(), re.MULTILINE)
# What makes each example quick, and its exit code then.
SHORTENED = {
    "plan": ("--samples 1 --seeds 1 --max-tokens 16 --no-base --fit-tokens 0", 0),
    "check": ("--scoring-rows 16", 1),
    "audit": ("", 1),
}


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere_and_commands_have_their_flags(page):
    text = page.read_text()
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), (path, anchor)
    for name, rest in re.findall(rf"holdback ({'|'.join(COMMANDS)}) ([^`#\n]*)", text.replace("\\\n", "")):
        known = {"--help", *(flag for parameter in COMMANDS[name].params for flag in parameter.opts)}
        assert set(re.findall(r"--[\w-]+", rest)) <= known, (name, rest)


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in PAGES[0].read_text()] == []


@pytest.mark.parametrize("example", EXAMPLES)
def test_a_readme_example(command, tmp_path, example):
    flags, code = SHORTENED[example.split()[0]]
    done = command(f"{example} {flags}")
    assert done.code == code, done.err
    assert {path.name for path in tmp_path.rglob("*")} >= {"result.json", "report.html"}
