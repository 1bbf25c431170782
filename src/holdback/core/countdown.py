"""The time that a run has left: its forecast, corrected by the pace of the steps that have run."""

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass

from holdback.core.progress import SECONDS_BETWEEN_LINES, Advance, Progress, duration

_LEAST_TIMED_SECONDS = 2.0
"""The first steps of any work are slow, so its pace counts only after this long."""
_WORTH_SAYING = 1.25
"""The factor by which the time left must differ from what was last said."""


@dataclass(frozen=True)
class Work:
    """All of a run's work of one kind, such as sampling or training."""

    tokens: float
    seconds: float


@dataclass
class Tally:
    done_tokens: float = 0.0
    timed_tokens: float = 0.0
    timed_seconds: float = 0.0


class Countdown:
    """`at_most` is for a run that may stop before all of its work is done."""

    def __init__(
        self,
        work: Mapping[str, Work],
        progress: Progress,
        *,
        at_most: bool,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.work, self._progress, self._at_most, self._clock = work, progress, at_most, clock
        self.tallies = {kind: Tally() for kind in work}
        self._said_at = clock()
        self._said_seconds = self.seconds_left()

    def seconds_left(self) -> float:
        total = 0.0
        for kind, work in self.work.items():
            tally = self.tallies[kind]
            tokens_left = work.tokens - tally.done_tokens
            if tokens_left <= 0:
                continue
            if tally.timed_seconds >= _LEAST_TIMED_SECONDS and tally.timed_tokens:
                total += tokens_left * tally.timed_seconds / tally.timed_tokens
            else:
                total += tokens_left * work.seconds / work.tokens
        return total

    def skip(self, kind: str, tokens: float) -> None:
        """For work that an earlier run has done. It says nothing of the pace."""
        self.tallies[kind].done_tokens += tokens

    def finish(self, kind: str) -> None:
        """No more work of this kind will come."""
        self.skip(kind, self.work[kind].tokens)

    @contextmanager
    def timing(self, kind: str) -> Iterator[Advance]:
        """Yields a function to call after each step, with the step's tokens."""
        tally, last = self.tallies[kind], self._clock()

        def advance(tokens: float) -> None:
            nonlocal last
            now = self._clock()
            tally.done_tokens += tokens
            tally.timed_tokens += tokens
            tally.timed_seconds += now - last
            last = now
            self._correct(now)

        yield advance

    def _correct(self, now: float) -> None:
        passed = now - self._said_at
        promised, left = self._said_seconds - passed, self.seconds_left()
        if passed < SECONDS_BETWEEN_LINES or promised / _WORTH_SAYING <= left <= promised * _WORTH_SAYING:
            return
        self._said_at, self._said_seconds = now, left
        self._progress.note(
            f"Estimate, from the steps so far: {'up to' if self._at_most else 'about'} {duration(left)} left in all"
        )
