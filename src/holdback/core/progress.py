"""Progress bars and notes. They go to stderr, so that stdout holds the result alone."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Protocol

from rich import progress as bars
from rich.console import Console
from rich.text import Text

Advance = Callable[[float], None]

_LEAST_SECONDS_BETWEEN_LINES = 15.0
_MOST_SECONDS_BETWEEN_LINES = 300.0
"""Some CI services stop a job that prints nothing for ten minutes."""
_STORED_SECONDS = 0.1
"""Work that is done so soon after its bar appears was stored by an earlier run, and says nothing of the pace."""
_LEAST_TIMED_SECONDS = 2.0
"""The first steps of any work are slow, so its pace counts only after this long."""


@dataclass
class Pace:
    """How much of some work is done, and how long the part took that this run did."""

    done: float = 0.0
    timed: float = 0.0
    seconds: float = 0.0

    def add(self, amount: float, seconds: float | None) -> None:
        """`seconds` is None for work that was stored."""
        self.done += amount
        if seconds is not None:
            self.timed += amount
            self.seconds += seconds

    def seconds_left(self, total: float) -> float | None:
        """None until enough has run to tell."""
        if self.seconds < _LEAST_TIMED_SECONDS or not self.timed:
            return None
        return max(0.0, total - self.done) * self.seconds / self.timed


class Listener(Protocol):
    def __call__(self, amount: float, *, stored: bool) -> None: ...


class Progress:
    def __init__(self, *, shown: bool, clock: Callable[[], float] = time.monotonic) -> None:
        self.shown = shown
        self.clock = clock
        self._console = Console(stderr=True, quiet=not shown, highlight=False, soft_wrap=True)
        self._step = ""
        self._listener: Listener | None = None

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
    def reporting_to(self, listener: Listener) -> Iterator[None]:
        """Meanwhile, the listener hears of each move of any bar."""
        outer = self._listener
        self._listener = listener
        try:
            yield
        finally:
            self._listener = outer

    @contextmanager
    def bar(self, description: str, total: float) -> Iterator[Advance]:
        """A bar that is moved on by calling what this yields. A log file gets a line now and then instead."""
        pace = Pace()
        display = self._drawn if self._console.is_terminal and not self._console.quiet else self._lines
        with display(description, total, pace) as show:
            began = last = self.clock()

            def advance(amount: float) -> None:
                nonlocal last
                now = self.clock()
                stored = now - began < _STORED_SECONDS
                pace.add(amount, None if stored else now - last)
                last = now
                show()
                if self._listener:
                    self._listener(amount, stored=stored)

            yield advance

    @contextmanager
    def _drawn(self, description: str, total: float, pace: Pace) -> Iterator[Callable[[], None]]:
        with bars.Progress(
            bars.TextColumn("{task.description}", markup=False),
            bars.BarColumn(),
            bars.TaskProgressColumn(),
            bars.TextColumn("{task.fields[time]}"),
            console=self._console,
        ) as display:
            task = display.add_task(self._step + description, total=total, time="")
            began = self.clock()

            def show() -> None:
                left = pace.seconds_left(total)
                display.update(task, completed=pace.done, time="" if left is None else f"{duration(left)} left")

            yield show
            display.update(task, completed=total, time=duration(self.clock() - began))

    @contextmanager
    def _lines(self, description: str, total: float, pace: Pace) -> Iterator[Callable[[], None]]:
        self.note(description)
        began = shown = self.clock()

        def show() -> None:
            nonlocal shown
            now = self.clock()
            if now - shown >= seconds_between_lines(shown - began) and (left := pace.seconds_left(total)):
                shown = now
                self.note(f"{description}: {pace.done / total:.0%}, about {duration(left)} left")

        yield show


def seconds_between_lines(seconds_so_far: float) -> float:
    """The longer that work has run, the less often a log says how it stands."""
    return min(_MOST_SECONDS_BETWEEN_LINES, max(_LEAST_SECONDS_BETWEEN_LINES, seconds_so_far / 2))


def duration(seconds: float) -> str:
    if seconds < 90:
        return f"{max(1, round(seconds))} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:,.0f} hours"


SILENT = Progress(shown=False)
