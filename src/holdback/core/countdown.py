"""The time that a run has left: its forecast, corrected by the pace of the steps that have run."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass

from holdback.core.progress import Advance, Pace, Progress, duration, seconds_between_lines

_WORTH_SAYING = 1.25
"""The factor by which the time left must differ from what was last said."""


@dataclass(frozen=True)
class Work:
    """All of a run's work of one kind, such as sampling or one attack."""

    amount: float = 0.0
    """In the unit of its bars, such as tokens or steps."""
    seconds: float = 0.0

    def __add__(self, other: "Work") -> "Work":
        return Work(self.amount + other.amount, self.seconds + other.seconds)

    def __mul__(self, times: float) -> "Work":
        return Work(self.amount * times, self.seconds * times)

    def seconds_for(self, amount: float) -> float:
        return self.seconds * amount / self.amount if self.amount else 0.0


class Countdown:
    """Says the time left whenever it is no longer what was last said.

    `at_most` is for a run that may stop before all of its work is done.
    """

    def __init__(self, work: Mapping[str, Work], progress: Progress, *, at_most: bool = False) -> None:
        self.work = dict(work)
        self.paces = {kind: Pace() for kind in work}
        self._progress = progress
        self._at_most = at_most
        self._began = self._said_at = progress.clock()
        self._said_seconds = self.seconds_left()

    def seconds_left(self) -> float:
        """Work that has not run yet is taken to be as far from its forecast as the work that has."""
        so_far = Pace()
        untimed_forecast = 0.0
        seconds = 0.0
        for kind, work in self.work.items():
            pace = self.paces[kind]
            if work.amount and pace.timed:
                so_far.add(work.seconds_for(pace.timed), pace.seconds)
            left = pace.seconds_left(work.amount)
            if left is None:
                untimed_forecast += work.seconds_for(max(0.0, work.amount - pace.done))
            else:
                seconds += left
        corrected = so_far.seconds_left(so_far.done + untimed_forecast)
        return seconds + (untimed_forecast if corrected is None else corrected)

    def add(self, kind: str, work: Work) -> None:
        """For work that was not foreseen."""
        self.work[kind] = self.work.get(kind, Work()) + work
        self.paces.setdefault(kind, Pace())

    def expect(self, kind: str, amount: float) -> None:
        """At least this much of the kind is still to come."""
        work = self.work[kind]
        if (unforeseen := self.paces[kind].done + amount - work.amount) > 0:
            self.add(kind, Work(unforeseen, work.seconds_for(unforeseen)))

    def skip(self, kind: str, amount: float) -> None:
        """For work that is stored or not needed. It says nothing of the pace."""
        self.paces.setdefault(kind, Pace()).add(amount, None)

    def finish(self, kind: str) -> None:
        """No more work of this kind will come."""
        self.skip(kind, self.work.get(kind, Work()).amount)

    @contextmanager
    def timing(self, kind: str) -> Iterator[Advance]:
        """Every bar that is shown meanwhile counts as this kind. Work with no bar calls what this yields."""
        pace = self.paces.setdefault(kind, Pace())
        last = self._progress.clock()

        def advance(amount: float, *, stored: bool = False) -> None:
            nonlocal last
            if stored:
                pace.add(amount, None)
                return
            now = self._progress.clock()
            pace.add(amount, now - last)
            last = now
            self._correct(now)

        with self._progress.reporting_to(advance):
            yield advance

    def _correct(self, now: float) -> None:
        passed = now - self._said_at
        if passed < seconds_between_lines(self._said_at - self._began):
            return
        promised = self._said_seconds - passed
        left = self.seconds_left()
        if left < 1 or promised / _WORTH_SAYING <= left <= promised * _WORTH_SAYING:
            return
        self._said_at = now
        self._said_seconds = left
        self._progress.note(
            f"Estimate, from the steps so far: {'up to' if self._at_most else 'about'} {duration(left)} left in all"
        )
