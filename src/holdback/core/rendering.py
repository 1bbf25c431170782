"""A report drawn on a terminal, or as one HTML page that has no script and fetches nothing."""

import functools
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING

from markupsafe import Markup
from rich import box
from rich.console import Console, JustifyMethod
from rich.table import Table as RichTable
from rich.text import Text

from holdback.core.report import Report, Table
from holdback.core.results import Result
from holdback.core.words import name_layers, percent, printable

if TYPE_CHECKING:
    import jinja2

_COLOURS = {"good": "green", "neutral": "blue", "unsure": "yellow", "bad": "red"}
_LONGEST_NAME = 24


def print_report(report: Report, result: Result) -> None:
    console = Console(highlight=False)

    def say(text: str, style: str = "") -> None:
        console.print(Text(printable(text), style=style), soft_wrap=True)

    def draw(table: Table, *, lines: bool = False) -> None:
        drawn = RichTable(box=box.HORIZONTALS if lines else box.SIMPLE_HEAD, show_edge=False, show_lines=lines)
        for position, name in enumerate(table.header):
            justify: JustifyMethod = "right" if position and not table.prose else "left"
            # A name such as boundary-relative stays in one piece.
            is_names = position == 0 and all(len(row[0]) <= _LONGEST_NAME and " " not in row[0] for row in table.rows)
            drawn.add_column(Text(name), justify=justify, overflow="fold", no_wrap=is_names)
        for row in table.rows:
            drawn.add_row(*(Text(printable(cell)) for cell in row))
        console.print("", drawn)
        if table.note:
            say(table.note, "dim")

    say(report.headline, f"bold {_COLOURS[report.tone]}")
    for detail in report.details:
        say(detail)
    for command in filter(None, [report.command, *report.then]):
        say(f"  {command}", "bold")
    for note in report.model.notes if report.model else ():
        say(note)
    if report.lead_table:
        draw(report.lead_table, lines=True)
    for steps in report.steps:
        console.print()
        say(steps.title, "bold")
        for sentence in steps.before:
            say(sentence)
        for command in steps.commands:
            say(f"  {command}", "bold")
    for table in report.summary_tables:
        draw(table)
    console.print()
    for finding in report.findings:
        say(finding.title, _COLOURS[finding.tone])
        if finding.fix:
            say(f"  Fix: {finding.fix}")
    for line in report.data:
        say(f"Data: {line}", "dim")
    if result.not_tried:
        say("Not tried:", "bold")
    for item in result.not_tried:
        say(f"- {item}")
    say(report.caveat)


def page_of(report: Report, results: Sequence[Result]) -> str:
    """The page of `report`, which is drawn from `results`."""
    # Drawing charts needs matplotlib, which `--help` should not wait for.
    from holdback.core.charts import narrow_svg, wide_svg

    not_tried = [f"{r.kind}, {line}" if len(results) > 1 else line for r in results for line in r.not_tried]
    environment = templates_of("holdback.core")
    environment.filters.update(
        name_layers=name_layers, percent=percent, wide_svg=wide_svg, narrow_svg=narrow_svg, prose=_prose
    )
    date = max((result.date for result in results if result.date), default=None)
    return environment.get_template("page.html").render(results=results, report=report, not_tried=not_tried, date=date)


@functools.cache
def templates_of(package: str) -> "jinja2.Environment":
    """Every page is drawn through this, so that users' text is escaped on all of them."""
    import jinja2

    return jinja2.Environment(
        loader=jinja2.PackageLoader(package),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )


def _prose(text: str) -> Markup:
    """Escaped, with what stands between backticks as code."""
    pieces = re.split(r"`([^`]+)`", text)
    return Markup("").join(Markup("<code>{}</code>").format(p) if at % 2 else p for at, p in enumerate(pieces))
