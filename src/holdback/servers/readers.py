"""Reading chosen tokens' logits for a prompt, through channels that hand the values over."""

import math
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import ClassVar

from holdback.servers.caller import Caller, is_plain_text
from holdback.servers.client import Fields
from holdback.servers.dialects import Steering
from holdback.servers.failures import Failed
from holdback.servers.listings import SHORT, Listing
from holdback.servers.replies import Reply, Step

Values = dict[int, float]
"""Logits by token, less one number that depends only on the prompt. A token that could not be read is left out."""

_PILOT_PROMPTS, _MOST_MISSES = 16, 16


class Reader(ABC):
    REQUESTS: ClassVar[float] = 1
    """About how many one batch takes."""
    ERROR: ClassVar[float] = 0
    """The RMS error of the method itself, in nats."""

    def __init__(self, caller: Caller) -> None:
        self.caller, self.vocabulary = caller, caller.vocabulary
        self.batch = 1
        """How many tokens one call of `read` takes."""

    @property
    def requests_per_logit(self) -> float:
        return self.REQUESTS / self.batch

    @property
    def is_patchy(self) -> bool:
        """Whether only a few tokens can be read, or each only for some prompts."""
        return False

    def entries(self, tokens: int) -> int:
        """How many entries the server writes to give a batch of this many tokens."""
        return tokens

    def columns(self) -> Iterator[int]:
        """The tokens that can be read, best first. Finding the next may take a request."""
        return self.vocabulary.safe_ids()

    @abstractmethod
    def read(self, index: int, tokens: Sequence[int]) -> Values:
        """For the prompt of this index. Raises `Refused` and `Unanswered`."""

    def _prompt(self, index: int) -> str:
        return self.caller.server.prompt(index)


def passing(tokens: Iterable[int], check: Callable[[int], bool]) -> Iterator[int]:
    """Those that pass a check which costs a request, until many in a row do not."""
    misses = 0
    for token in tokens:
        try:
            misses = 0 if check(token) else misses + 1
        except Failed:
            misses += 1
        if misses == _MOST_MISSES:
            return
        if not misses:
            yield token


class ListReader(Reader):
    """A list so long that every prompt's holds the same tokens."""

    def __init__(self, listing: Listing) -> None:
        super().__init__(listing.caller)
        self._listing, self.batch = listing, listing.cap

    @property
    def is_patchy(self) -> bool:
        return not self._listing.whole

    def entries(self, tokens: int) -> int:
        return self.batch

    def columns(self) -> Iterator[int]:
        if self._listing.whole:
            return iter(self._listing.ranked)
        counts = Counter(self._listing.ranked)
        for index in range(_PILOT_PROMPTS):
            try:
                counts.update(self.read(index, self._listing.ranked).keys())
            except Failed:
                continue
        return (token for token, count in counts.most_common() if count > _PILOT_PROMPTS // 2)

    def read(self, index: int, tokens: Sequence[int]) -> Values:
        steps = self._listing.ask(self._prompt(index), self._listing.asked).steps
        return self.vocabulary.pick(steps[0], tokens) if steps else {}


class ChosenReader(Reader):
    """A field that names the ids whose values are wanted."""

    def __init__(self, caller: Caller, spell: Callable[[Sequence[int]], Fields], temperature: float) -> None:
        super().__init__(caller)
        self._spell, self._temperature = spell, temperature

    def read(self, index: int, tokens: Sequence[int]) -> Values:
        steps = self.caller.ask_for_values(
            self._prompt(index), self._spell(tokens), temperature=self._temperature
        ).steps
        return self.vocabulary.pick(steps[0], tokens) if steps else {}


class InContext(Reader):
    """Reads a token that stands somewhere in a longer text, where all before it must be the same each time."""

    def __init__(self, caller: Caller) -> None:
        super().__init__(caller)
        self._contexts: dict[int, list[tuple[int | None, bytes | None]]] = {}

    def _locate(self, index: int, steps: Sequence[Step], tokens: Iterable[int], *, last: bool = False) -> Step | None:
        wanted = list(tokens)
        places = [at for at, step in enumerate(steps) if any(self.vocabulary.is_token(step.own, t) for t in wanted)]
        if not places:
            return None
        place = places[-1 if last else 0]
        context = [(step.own.id, step.own.name) for step in steps[:place]]
        return steps[place] if self._contexts.setdefault(index, context) == context else None


class EchoReader(InContext):
    """Puts the token at the end of the prompt, and asks for the prompt's own values."""

    def __init__(self, caller: Caller, echo: Fields, *, by_ids: bool) -> None:
        super().__init__(caller)
        self._echo, self._by_ids, self._size = echo, by_ids, caller.vocabulary.safe_size

    @property
    def is_patchy(self) -> bool:
        return not self._by_ids

    def columns(self) -> Iterator[int]:
        return super().columns() if self._by_ids else iter(self.vocabulary.characters())

    def read(self, index: int, tokens: Sequence[int]) -> Values:
        (token,) = tokens
        if self._by_ids:
            prompt = [*self.caller.server.prompt_ids(index, self._size), token]
            steps = echoed(self.caller.ask(prompt, self._echo))
            value = steps[-1].own.logprob if steps else None
        else:
            text = f"{self._prompt(index)}\n{self.vocabulary.text(token)}"
            steps = echoed(self.caller.ask(text, self._echo, self.caller.with_texts))
            step = self._locate(index, steps, tokens, last=True)
            value = step.own.logprob if step else None
        return {} if value is None else {token: value}


def echoed(reply: Reply) -> Sequence[Step]:
    """OpenAI's echo runs the prompt and the one new token together."""
    return reply.prompt_steps or reply.steps[:-1]


class SteeredReader(InContext):
    def __init__(self, listing: Listing, steering: Steering, forcing: Steering | None = None) -> None:
        """`forcing` makes one token certain, if `steering` may not."""
        super().__init__(listing.caller)
        self._listing, self._steering, self._forcing = listing, steering, forcing or steering

    @property
    def is_patchy(self) -> bool:
        return self._steering.by_text

    def columns(self) -> Iterator[int]:
        if self._steering.by_text:
            return iter(self.vocabulary.characters())
        return super().columns() if self._listing.has_ids else passing(super().columns(), self._has_name)

    def _has_name(self, token: int) -> bool:
        """Where replies carry no ids, forcing a token once shows its text."""
        if self.vocabulary.name(token) is None:
            reply = self._listing.ask(self.caller.probe, min(self._listing.cap, 1), self._forcing.spell([token]))
            own = reply.steps[0].own if reply.steps else None
            if own and own.name and is_plain_text(reply.text) and reply.text != self.caller.usual:
                self.vocabulary.learn(token, own.name)
        return self.vocabulary.is_usable(token)

    def _steer(self, index: int, tokens: Sequence[int], count: int) -> Step | None:
        steering = self._steering
        fields = steer(self.caller, steering, tokens)
        steps = self._listing.ask(self._prompt(index), count, fields, length=steering.length).steps
        return self._locate(index, steps, tokens) if steering.length > 1 else next(iter(steps), None)


def steer(caller: Caller, steering: Steering, tokens: Sequence[int]) -> Fields:
    if not steering.by_text:
        return steering.spell(tokens)
    return {**steering.spell([caller.vocabulary.text(token) for token in tokens]), **caller.with_texts}


class ForcedReader(SteeredReader):
    """Forces the token, on a route that reports the sampled token's value from before the forcing."""

    def read(self, index: int, tokens: Sequence[int]) -> Values:
        step = self._steer(index, tokens, min(self._listing.cap, 1))
        return self.vocabulary.pick(step, tokens) if step else {}


class ShortlistReader(SteeredReader):
    """Lifts the tokens and one reference into a list that shows the lift, which their differences do not."""

    def __init__(self, listing: Listing, steering: Steering, forcing: Steering | None = None) -> None:
        super().__init__(listing, steering, forcing)
        self._reference: int | None = None

    def columns(self) -> Iterator[int]:
        for token in super().columns():
            if self._reference is None:
                self._reference = token
            if token != self._reference:
                yield token

    def read(self, index: int, tokens: Sequence[int]) -> Values:
        assert self._reference is not None, "the tokens come from `columns`"
        lifted = [self._reference, *tokens]
        step = self._steer(index, lifted, min(max(len(lifted), SHORT), self._listing.cap))
        values = self.vocabulary.pick(step, lifted) if step else {}
        if self._steering.exclusive and len(lifted) == 2 and len(values) == 1 and (won := max(values.values())) < 0:
            # With only two tokens allowed, one's probability gives the other's.
            values = dict.fromkeys(lifted, math.log(-math.expm1(won))) | values
        if (level := values.pop(self._reference, None)) is None:
            return {}
        return {token: value - level for token, value in values.items()}
