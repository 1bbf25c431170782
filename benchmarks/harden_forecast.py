"""`harden`'s first estimate of its time, against the time that it then takes. Arguments are those of `holdback harden`.

Both are in processor seconds, so that other work on the machine does not count. Run it on one thread.
"""

import sys
import time

from holdback import cli
from holdback.core.countdown import Countdown
from holdback.ship.harden import run as hardener


class TimedCountdown(Countdown):
    def __init__(self, work, progress, *, at_most):
        super().__init__(work, progress, at_most=at_most, clock=time.process_time)
        self.began, self.first_estimate = time.process_time(), self.seconds_left()
        COUNTDOWNS.append(self)

    def show(self):
        for kind, work in self.work.items():
            print(f"{kind}: forecast {work.seconds:.1f} s, its steps took {self.tallies[kind].timed_seconds:.1f} s")
        print(f"In all: forecast {self.first_estimate:.1f} s, took {time.process_time() - self.began:.1f} s")


COUNTDOWNS = []

if __name__ == "__main__":
    time.perf_counter = time.process_time
    hardener.Countdown = TimedCountdown
    sys.argv = ["holdback", "harden", *sys.argv[1:]]
    try:
        cli.main()
    finally:
        for countdown in COUNTDOWNS:
            countdown.show()
