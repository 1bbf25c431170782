"""Progress bars and notes. They go to stderr, so that stdout holds the result alone."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich import progress as bars
from rich.console import Console
from rich.text import Text

Advance = Callable[[float], None]

SECONDS_BETWEEN_LINES = 15.0


class Progress:
    def __init__(self, *, shown: bool) -> None:
        self.shown = shown
        self._console = Console(stderr=True, quiet=not shown, highlight=False, soft_wrap=True)
        self._step = ""

    def note(self, text: str) -> None:
        self._console.print(Text("".join(c if c.isprintable() else " " for c in self._step + text)))

    @contextmanager
    def step(self, number: int, count: int) -> Iterator[None]:
        """Everything that is shown meanwhile says which step of the run it belongs to."""
        outer = self._step
        self._step += f"[{number}/{count}] "
        try:
            yield
        finally:
            self._step = outer

    @contextmanager
    def bar(self, description: str, total: float) -> Iterator[Advance]:
        """A bar that is moved on by calling what this yields. A log file gets a line now and then instead."""
        if not self._console.is_terminal or self._console.quiet:
            yield self._lines(description, total)
            return
        with bars.Progress(
            bars.TextColumn("{task.description}", markup=False),
            bars.BarColumn(),
            bars.TaskProgressColumn(),
            bars.TimeRemainingColumn(elapsed_when_finished=True),
            console=self._console,
        ) as display:
            task = display.add_task(self._step + description, total=total)
            yield lambda amount: display.advance(task, amount)
            display.update(task, completed=total)

    def _lines(self, description: str, total: float) -> Advance:
        self.note(description)
        began = shown = time.monotonic()
        done = 0.0

        def advance(amount: float) -> None:
            nonlocal done, shown
            done += amount
            if (now := time.monotonic()) - shown >= SECONDS_BETWEEN_LINES and 0 < done < total:
                shown = now
                self.note(
                    f"{description}: {done / total:.0%}, about {duration((now - began) * (total / done - 1))} left"
                )

        return advance


def duration(seconds: float) -> str:
    if seconds < 90:
        return f"{max(1, round(seconds))} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:,.0f} hours"


SILENT = Progress(shown=False)
