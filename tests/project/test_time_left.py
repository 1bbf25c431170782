"""The time left, on a clock that the test moves."""

import re

import pytest

from holdback.core.countdown import Countdown, Work
from holdback.core.progress import Progress


class Log(Progress):
    """Keeps each line with the time at which it came."""

    def __init__(self):
        super().__init__(shown=False, clock=lambda: self.now)
        self.now = 0.0
        self.lines = []

    def note(self, text):
        self.lines.append((self.now, text))

    def work(self, steps, seconds_each, *, total=None, stored=0):
        with self.bar("Training", total or stored + steps) as advance:
            advance(stored)
            for _ in range(steps):
                self.now += seconds_each
                advance(1)

    def said(self, start):
        """When each such line came, and the time at which it says that the work will end."""
        units = {"s": 1, "min": 60, "hours": 3600}
        found = [(now, re.match(rf"{start}.* (\d+) (s|min|hours) left", text)) for now, text in self.lines]
        return [(now, now + int(match[1]) * units[match[2]]) for now, match in found if match]


def test_a_log_gets_the_true_time_left_now_and_then():
    log = Log()
    log.work(3600, 1)
    times, ends = zip(*log.said("Training"), strict=True)
    assert ends == pytest.approx([3600] * len(ends), abs=30)
    assert times[0] == 15
    assert len(times) < 20
    assert max(later - earlier for earlier, later in zip(times, [*times[1:], 3600], strict=True)) <= 300


def test_stored_work_says_nothing_of_the_pace():
    log = Log()
    countdown = Countdown({"training": Work(1000, 1000)}, log)
    with countdown.timing("training"):
        log.work(60, 1, stored=940)
    assert log.said("Training") == [(15, 60), (30, 60), (45, 60)]
    assert log.said("Estimate") == [(15, 60)]


def test_a_terminal_shows_the_same_time_left(monkeypatch, capsys):
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    now = [0.0]

    def stop_after_ten_steps():
        with Progress(shown=True, clock=lambda: now[0]).bar("Training", 100) as advance:
            advance(50)
            for _ in range(10):
                now[0] += 2
                advance(1)
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        stop_after_ten_steps()
    assert re.search("60%.* 80 s left", capsys.readouterr().err)


def test_a_right_forecast_is_not_repeated():
    log = Log()
    countdown = Countdown({"sampling": Work(100, 100), "training": Work(100, 300)}, log)
    for kind, seconds in (("sampling", 1), ("training", 3)):
        with countdown.timing(kind):
            log.work(100, seconds)
    assert log.said("Estimate") == []


@pytest.mark.parametrize("factor", [4, 1 / 4])
def test_the_first_steps_correct_the_forecast_of_the_work_that_has_not_begun(factor):
    log = Log()
    countdown = Countdown({"first": Work(100, 200), "second": Work(100, 800)}, log)
    for kind, seconds in (("first", 2), ("second", 8)):
        with countdown.timing(kind):
            log.work(100, factor * seconds)
    ((time, end),) = log.said("Estimate")
    assert time <= 16
    assert end == pytest.approx(factor * 1000, abs=30)


def test_each_kind_keeps_its_own_pace_and_the_work_may_change():
    log = Log()
    countdown = Countdown({"first": Work(10, 10), "second": Work(100, 100), "third": Work(50, 50)}, log)
    with countdown.timing("first"):
        log.work(10, 1)
    with countdown.timing("second") as advance:
        log.now += 30
        advance(10)
    countdown.finish("third")
    assert countdown.seconds_left() == pytest.approx(270)
    countdown.add("second", Work(100, 100))
    assert countdown.seconds_left() == pytest.approx(570)
