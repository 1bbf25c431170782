"""The lists of likeliest tokens that a route gives: how long they get, and how exact their values are."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from holdback.auditing.server.session import Caller
from holdback.dialects.base import HARMLESS_CAP, ListField
from holdback.dialects.client import Fields, Request
from holdback.dialects.replies import Failed, Position, Refused, Reply, Unanswered, is_plain_text

SHORT = 5
MODEST_STEPS, LONG_STEPS = (20, 100, 1000), tuple(4000 * 4**power for power in range(5))
_MOST_BISECTIONS = 5
_UNMERGED = 0.7
_SAME_NATS = 0.02
_FLOAT32_STEP = 1e-6
"""About the spacing of float32 at the size of a logit."""
_PROMPTS_TRIED = 6


@dataclass
class TopKProbe:
    """One way to ask a route for a list."""

    caller: Caller
    way: ListField
    temperature: float = 0
    asked: int = 0
    """The count that gave the longest list."""
    longest: Position | None = None
    length: int = 0
    request: Request | None = None
    request_tokens: int | None = None
    bounded: bool = False
    """Whether the list is known to get no longer."""
    exhausted: bool = False
    """Whether a longer one might ask for more tokens than there are."""
    whole: bool = False
    """Whether it holds nearly every token."""
    post_sampling: bool = False
    ranked: list[int] = field(default_factory=list)
    _names: set[bytes] = field(default_factory=set)

    @property
    def cap(self) -> int:
        """Where entries can merge, a list that is nearly as long as was asked counts in full."""
        merges = self.longest and self.longest.keyed_by_text and not self.has_ids
        return self.asked if self.length >= (_UNMERGED if merges else 1) * self.asked else self.length

    @property
    def has_ids(self) -> bool:
        return self.longest is not None and self.longest.own.id is not None

    def ask(
        self, prompt: str, count: int, *fields: Fields, length: int = 1, repeat: int = 0, risky: bool = False
    ) -> Reply:
        return self.caller.ask_for_values(
            prompt,
            self.way.spell(count),
            *fields,
            temperature=self.temperature,
            length=length,
            repeat=repeat,
            risky=risky,
        )

    def begin(self) -> bool:
        """Whether the route gives any value this way. Some give none, with no error, when asked for too many."""
        silent = False
        for count in (SHORT, 1, 0):
            try:
                reply = self.ask(self.caller.probe, count)
            except Refused:
                continue
            if reply.has_values:
                self._keep(count, reply.positions[0])
                self.post_sampling, self.caller.gave_values = reply.post_sampling, True
                return True
            silent = silent or not is_plain_text(reply.text)
        if silent and not self.caller.gave_values:
            raise Unanswered("the replies hold neither values nor text, so values may just be missing for this token")
        return False

    def choose_temperature(self) -> bool:
        """Read at 1 unless 0 gives the same values, as it samples no odd tokens. Says whether they differ."""
        if not (self.longest and self.length):
            return False
        try:
            warm = self.caller.ask_for_values(self.caller.probe, self.way.spell(self.asked), temperature=1)
        except Refused:
            return False
        if not warm.has_values:
            return False
        moved = shift(self.caller, self.longest, warm.positions[0])
        if differs := moved is None or moved > _SAME_NATS or _length(warm.positions[0]) > self.length + 1:
            self.temperature = 1
            self._keep(self.asked, warm.positions[0])
        return differs

    def lengthen(self, steps: tuple[int, ...]) -> None:
        """Ask for longer and longer lists, until one is refused or no longer than the last."""
        server = self.caller.server
        self.exhausted = False
        # What the server has borne on another route needs no steps.
        for count in [step for step in steps if step >= server.borne_list or steps == MODEST_STEPS]:
            if server.failed_list and count >= server.failed_list:
                return
            while not (self.bounded or self.exhausted) and count > self.asked:
                if (allowed := min(count, self._safe_count(count))) > self.asked + self.asked // 1000:
                    self._try(allowed)
                else:
                    self.exhausted = True
        self.bounded |= self.asked >= (server.vocabulary.stated_size or LONG_STEPS[-1])

    def check_whole(self) -> None:
        """By the vocabulary's size, or else by whether another prompt's list holds the same tokens."""
        vocabulary = self.caller.vocabulary
        self.whole = bool(vocabulary.size and self.cap >= 0.98 * vocabulary.size)
        if self.whole or not (self.bounded or self.exhausted) or self.length < vocabulary.least_size / 2:
            return
        for index in range(-100, -104, -1):
            try:
                other = self.ask(self.caller.server.prompt(index), self.asked)
            except Failed:
                continue
            if other.positions:
                shared = len(vocabulary.listed(other.positions[0]).keys() & self.ranked)
                self.whole = shared >= 0.98 * len(self.ranked) > 0
                if self.whole and not vocabulary.size:
                    vocabulary.listed_size = self.cap
                return

    def _safe_count(self, wanted: int) -> int:
        """A list longer than the vocabulary can stop a server. Other prompts' lists show more tokens to exist."""
        server, vocabulary = self.caller.server, self.caller.vocabulary
        if vocabulary.stated_size:
            return vocabulary.stated_size
        own = {entry.name for entry in self.longest.listed if entry.name} if self.longest else set()
        self._names |= own

        def known() -> int:
            return max(vocabulary.safe_size, server.borne_list, len(self._names) + max(0, self.cap - len(own)))

        idle = 0
        for index in range(-400, -400 - _PROMPTS_TRIED, -1):
            if (before := known()) >= min(wanted, 1.5 * self.asked) or idle == 2:
                break
            with suppress(Failed):
                for position in self.ask(server.prompt(index), self.asked).positions[:1]:
                    self._names.update(entry.name for entry in position.listed if entry.name)
            idle += known() == before
        return known()

    def _try(self, count: int) -> None:
        before = self.length
        if not self._grants(count):
            low, high = self.asked, count
            # Caps are round numbers, which the steps mostly hit.
            middle = low + 1
            for _ in range(_MOST_BISECTIONS + 1):
                if middle >= high:
                    break
                low, high = (middle, high) if self._grants(middle) else (low, middle)
                middle = (low + high + 1) // 2
            self.bounded = True
        elif self.length <= before or self.cap < count:
            self.bounded = True

    def _grants(self, count: int) -> bool:
        server, risky = self.caller.server, count > MODEST_STEPS[-1]
        try:
            reply = self.ask(self.caller.probe, count, risky=risky)
        except Refused:
            return False
        except Unanswered:
            server.failed_list = count
            raise
        if reply.has_values and _length(reply.positions[0]) > self.length:
            self._keep(count, reply.positions[0])
            server.borne_list = max(server.borne_list, self.cap)
        return reply.has_values

    def _keep(self, count: int, position: Position) -> None:
        vocabulary = self.caller.vocabulary
        if self.longest and count != self.asked:
            vocabulary.notice_overwrites(self.longest, position)
        self.asked, self.longest, self.request = count, position, self.caller.last
        self.length, self.request_tokens = _length(position), self.caller.last_tokens
        values = vocabulary.listed(position)
        self.ranked = sorted(values, key=values.__getitem__, reverse=True)


def shift(caller: Caller, first: Position, second: Position) -> float | None:
    """The most that a token's value moved between two replies, or None if they share no token."""
    before, after = (
        caller.vocabulary.listed(Position(position.own, [*position.listed, position.own]))
        for position in (first, second)
    )
    return max((abs(after[token] - value) for token, value in before.items() if token in after), default=None)


def _length(position: Position) -> int:
    """Without repeats. vLLM lists the sampled token twice."""
    return len({entry if entry.id is not None or entry.name else index for index, entry in enumerate(position.listed)})


@dataclass(frozen=True)
class Noise:
    """All in nats."""

    step: float = _FLOAT32_STEP
    """The grid that values lie on."""
    jitter: float | None = None
    """The most that a value moved when asked for again."""
    cold_shift: float | None = None
    """The same between the first reply to a prompt and the second."""

    @property
    def error(self) -> float:
        """The RMS error of one value."""
        return math.hypot(self.step / 12**0.5, (self.jitter or 0) / 2)

    @property
    def needs_warming(self) -> bool:
        return (self.cold_shift or 0) > 3 * (self.jitter or 0) + 10 * _FLOAT32_STEP


def measure_noise(top_k: TopKProbe, first_prompt: int) -> Noise:
    """Asks three times for a prompt that the server has not seen."""
    caller, count = top_k.caller, min(top_k.asked, HARMLESS_CAP)
    known = [top_k.longest] if top_k.longest else []
    for index in range(first_prompt, first_prompt - _PROMPTS_TRIED, -1):
        prompt = caller.server.prompt(index)
        try:
            if not (first := top_k.ask(prompt, count)).has_values:
                continue
            replies = [first, *(top_k.ask(prompt, count, repeat=repeat) for repeat in (1, 2))]
        except Failed:
            continue
        if all(reply.has_values for reply in replies):
            cold, warm, again = (reply.positions[0] for reply in replies)
            return Noise(_grid([*known, warm]), shift(caller, warm, again), shift(caller, cold, warm))
    return Noise(_grid(known))


def _grid(positions: Sequence[Position]) -> float:
    """Rounding puts values on a decimal grid. Half-precision logits put their differences on a binary one."""
    lists = [
        [entry.logprob for entry in (position.own, *position.listed[:HARMLESS_CAP]) if entry.logprob is not None]
        for position in positions
    ]
    values = {value for listed in lists for value in listed}
    for decimals in range(6):
        if values and all(round(value, decimals) == value for value in values):
            return 10.0**-decimals
    differences = {value - listed[0] for listed in lists for value in listed} - {0}
    for power in range(10):
        step = 2.0**-power
        if len(differences) >= 3 and all(abs(math.remainder(gap, step)) < 1e-5 for gap in differences):
            return step
    return _FLOAT32_STEP
