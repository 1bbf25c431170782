"""The manual's links and flags exist. test_guides.py runs the README's commands."""

import re
from pathlib import Path

import pytest
import typer.main

from holdback.cli import app

CHECKOUT = Path(__file__).parents[2]
PAGES = [CHECKOUT / "README.md", *sorted(CHECKOUT.glob("docs/*.md"))]
OTHER_PAGES = [CHECKOUT / "CHANGELOG.md", CHECKOUT / "examples" / "README.md"]
COMMANDS = typer.main.get_command(app).commands


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [*PAGES, *OTHER_PAGES], ids=lambda page: str(page.relative_to(CHECKOUT)))
def test_links_lead_somewhere_and_commands_have_their_flags(page):
    text = page.read_text()
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), (path, anchor)
    for name, rest in re.findall(rf"holdback ({'|'.join(COMMANDS)}) ([^`#\n]*)", text.replace("\\\n", "")):
        command = COMMANDS[name]
        if hasattr(command, "commands"):
            command = command.commands[rest.split()[0]]
        known = {"--help", *(flag for parameter in command.params for flag in parameter.opts)}
        assert set(re.findall(r"--[\w-]+", rest)) <= known, (name, rest)


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in PAGES[0].read_text()] == []


def test_the_pages_that_the_code_names_exist():
    code = "".join(path.read_text() for folder in ("src", "benchmarks") for path in (CHECKOUT / folder).rglob("*.py"))
    named = set(re.findall(r"\bdocs/[\w-]+\.md", code))
    assert named
    assert [page for page in named if not (CHECKOUT / page).exists()] == []
