"""The short summary on stdout."""

from rich import box
from rich.console import Console
from rich.table import Table as RichTable
from rich.text import Text

from holdback.reporting.registry import report_of
from holdback.reporting.report import Table
from holdback.results.formats import printable
from holdback.results.storage import AnyResult

_COLOURS = {"good": "green", "neutral": "blue", "unsure": "yellow", "bad": "red"}


def print_summary(result: AnyResult) -> None:
    console, report = Console(highlight=False), report_of(result)

    def say(text: str, style: str = "") -> None:
        console.print(Text(printable(text), style=style), soft_wrap=True)

    def draw(table: Table, *, lines: bool = False) -> None:
        drawn = RichTable(box=box.HORIZONTALS if lines else box.SIMPLE_HEAD, show_edge=False, show_lines=lines)
        for position, name in enumerate(table.header):
            drawn.add_column(Text(name), justify="right" if position and not table.prose else "left", overflow="fold")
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
