"""Reading chosen tokens' logits for a prompt: from values that are handed over, or from how a bias moves the reply."""

import math
import statistics
from abc import ABC, abstractmethod
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import ClassVar

from holdback.auditing.server.session import Caller
from holdback.auditing.server.top_k import SHORT, TopKProbe
from holdback.dialects.base import Prompt, Steering
from holdback.dialects.client import Fields
from holdback.dialects.replies import Entry, Failed, Position, Reply, is_plain_text

Values = dict[int, float]
"""Logits by token, less one number that depends only on the prompt. A token that could not be read is left out."""

_PILOT_PROMPTS, _MOST_MISSES = 16, 16
_USUAL_GAP, _USUAL_SPREAD = 12, 4.0
"""First guesses of how far a token's logit lies below the largest."""
_WANTED_ERROR, _MOST_TRIES = 3e-3, 5
_TOLERANCE = 0.02


class LogitExtractor(ABC):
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


class ListExtractor(LogitExtractor):
    """A list so long that every prompt's holds the same tokens."""

    def __init__(self, top_k: TopKProbe) -> None:
        super().__init__(top_k.caller)
        self._top_k, self.batch = top_k, top_k.cap

    @property
    def is_patchy(self) -> bool:
        return not self._top_k.whole

    def entries(self, tokens: int) -> int:
        return self.batch

    def columns(self) -> Iterator[int]:
        if self._top_k.whole:
            return iter(self._top_k.ranked)
        counts = Counter(self._top_k.ranked)
        for index in range(_PILOT_PROMPTS):
            try:
                counts.update(self.read(index, self._top_k.ranked).keys())
            except Failed:
                continue
        return (token for token, count in counts.most_common() if count > _PILOT_PROMPTS // 2)

    def read(self, index: int, tokens: Sequence[int]) -> Values:
        positions = self._top_k.ask(self._prompt(index), self._top_k.asked).positions
        return self.vocabulary.pick(positions[0], tokens) if positions else {}


class ChosenExtractor(LogitExtractor):
    """A field that names the ids whose values are wanted."""

    def __init__(self, caller: Caller, spell: Callable[[Sequence[int]], Fields], temperature: float) -> None:
        super().__init__(caller)
        self._spell, self._temperature = spell, temperature

    def read(self, index: int, tokens: Sequence[int]) -> Values:
        positions = self.caller.ask_for_values(
            self._prompt(index), self._spell(tokens), temperature=self._temperature
        ).positions
        return self.vocabulary.pick(positions[0], tokens) if positions else {}


class InContextExtractor(LogitExtractor):
    """Reads a token that stands somewhere in a longer text, where all before it must be the same each time."""

    def __init__(self, caller: Caller) -> None:
        super().__init__(caller)
        self._contexts: dict[int, list[tuple[int | None, bytes | None]]] = {}

    def _locate(
        self, index: int, positions: Sequence[Position], tokens: Iterable[int], *, last: bool = False
    ) -> Position | None:
        wanted = list(tokens)
        places = [
            at
            for at, position in enumerate(positions)
            if any(self.vocabulary.is_token(position.own, t) for t in wanted)
        ]
        if not places:
            return None
        place = places[-1 if last else 0]
        context = [(position.own.id, position.own.name) for position in positions[:place]]
        return positions[place] if self._contexts.setdefault(index, context) == context else None


class EchoExtractor(InContextExtractor):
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
            positions = echoed(self.caller, prompt, self._echo)
            value = positions[-1].own.logprob if positions else None
        else:
            text = f"{self._prompt(index)}\n{self.vocabulary.text(token)}"
            positions = echoed(self.caller, text, self._echo, self.caller.with_texts)
            position = self._locate(index, positions, tokens, last=True)
            value = position.own.logprob if position else None
        return {} if value is None else {token: value}


def echoed(caller: Caller, prompt: Prompt, *fields: Fields) -> Sequence[Position]:
    """OpenAI's echo runs the prompt and the new tokens together."""
    reply = caller.ask(prompt, *fields)
    return reply.prompt_positions or reply.positions[: -caller.min_length]


class SteeredExtractor(InContextExtractor):
    def __init__(self, top_k: TopKProbe, steering: Steering, forcing: Steering | None = None) -> None:
        """`forcing` makes one token certain, if `steering` may not."""
        super().__init__(top_k.caller)
        self._top_k, self._steering, self._forcing = top_k, steering, forcing or steering

    @property
    def is_patchy(self) -> bool:
        return self._steering.by_text

    def columns(self) -> Iterator[int]:
        if self._steering.by_text:
            return iter(self.vocabulary.characters())
        return super().columns() if self._top_k.has_ids else passing(super().columns(), self._has_name)

    def _has_name(self, token: int) -> bool:
        """Where replies carry no ids, forcing a token once shows its text."""
        if self.vocabulary.name(token) is None:
            reply = self._top_k.ask(self.caller.probe, min(self._top_k.cap, 1), self._forcing.spell([token]))
            own = reply.positions[0].own if reply.positions else None
            if own and own.name and is_plain_text(reply.text) and reply.text != self.caller.usual:
                self.vocabulary.learn(token, own.name)
        return self.vocabulary.is_usable(token)

    def _steer(self, index: int, tokens: Sequence[int], count: int) -> Position | None:
        steering = self._steering
        fields = steer(self.caller, steering, tokens)
        positions = self._top_k.ask(self._prompt(index), count, fields, length=steering.length).positions
        return self._locate(index, positions, tokens) if steering.length > 1 else next(iter(positions), None)


def steer(caller: Caller, steering: Steering, tokens: Sequence[int]) -> Fields:
    if not steering.by_text:
        return steering.spell(tokens)
    return {**steering.spell([caller.vocabulary.text(token) for token in tokens]), **caller.with_texts}


class ForcedExtractor(SteeredExtractor):
    """Forces the token, on a route that reports the sampled token's value from before the forcing."""

    def read(self, index: int, tokens: Sequence[int]) -> Values:
        position = self._steer(index, tokens, min(self._top_k.cap, 1))
        return self.vocabulary.pick(position, tokens) if position else {}


class ShortlistExtractor(SteeredExtractor):
    """Lifts the tokens and one reference into a list that shows the lift, which their differences do not."""

    def __init__(self, top_k: TopKProbe, steering: Steering, forcing: Steering | None = None) -> None:
        super().__init__(top_k, steering, forcing)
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
        position = self._steer(index, lifted, min(max(len(lifted), SHORT), self._top_k.cap))
        values = self.vocabulary.pick(position, lifted) if position else {}
        if self._steering.exclusive and len(lifted) == 2 and len(values) == 1 and (won := max(values.values())) < 0:
            # With only two tokens allowed, one's probability gives the other's.
            values = dict.fromkeys(lifted, math.log(-math.expm1(won))) | values
        if (level := values.pop(self._reference, None)) is None:
            return {}
        return {token: value - level for token, value in values.items()}


class TopOneExtractor(SteeredExtractor):
    """One value a reply. A bias b on a token of probability p scales the softmax's sum by 1 + p·(eᵇ − 1)."""

    def __init__(self, top_k: TopKProbe, limit: float, step: float) -> None:
        super().__init__(top_k, top_k.caller.spelling.biasing(limit))
        self._limit, self._step = limit, step
        self._gaps: dict[int, int] = {}

    def read(self, index: int, tokens: Sequence[int]) -> Values:
        (token,), prompt, count = tokens, self._prompt(index), min(self._top_k.cap, 1)
        top = _likeliest(self._top_k.ask(prompt, count))
        if top is None or top.logprob is None:
            return {}
        if self.vocabulary.is_token(top, token):
            return {token: top.logprob}
        bias, found = min(self._gaps.get(token, _USUAL_GAP), self._limit), {}
        for _ in range(_MOST_TRIES):
            now = _likeliest(self._top_k.ask(prompt, count, self.caller.spelling.biasing(bias).spell(tokens)))
            if now is None or now.logprob is None:
                break
            won = self.vocabulary.is_token(now, token)
            # `share` is the token's probability under the bias, or nearly.
            share = math.exp(now.logprob) if won else -math.expm1(now.logprob - top.logprob)
            nearest_end = min(share, 1 - share)
            if nearest_end > self._step:
                odds = math.log(share / (1 - share))
                value = -math.log1p(math.exp(bias - odds)) if won else odds - math.log(math.expm1(bias))
                found, better = {token: value}, -value
                self._gaps[token] = max(1, round(better))
                if self._step / nearest_end < _WANTED_ERROR:
                    break
            else:
                better = bias + math.copysign(max(2, -math.log(self._step)), 0.5 - share)
            if bias == (bias := min(max(1, round(better)), self._limit)):
                break
        return found


def _likeliest(reply: Reply) -> Entry | None:
    entries = [
        entry
        for position in reply.positions[:1]
        for entry in (position.own, *position.listed)
        if entry.logprob is not None
    ]
    return max(entries, key=lambda entry: entry.logprob or 0, default=None)


class SearchExtractor(LogitExtractor):
    """No values at all. The least bias that makes a token win is how far its logit lies below the largest."""

    REQUESTS = 10
    ERROR = _TOLERANCE / 12**0.5

    def __init__(self, caller: Caller, limit: float) -> None:
        super().__init__(caller)
        self._limit = limit
        self._texts: dict[int, str] = {}
        self._recent: deque[float] = deque(maxlen=24)
        self._guesses: dict[tuple[int, int], tuple[float, float]] = {}

    def columns(self) -> Iterator[int]:
        return passing(super().columns(), self._has_text)

    def _has_text(self, token: int) -> bool:
        self._texts[token] = text = self._text(self.caller.probe, token, self._limit)
        return is_plain_text(text) and text != self.caller.usual

    def read(self, index: int, tokens: Sequence[int]) -> Values:
        (token,), prompt = tokens, self._prompt(index)
        usual = self.caller.ask(prompt).text
        if usual == self._texts.get(token):
            return {token: 0.0}
        # Halving the odds, and not the interval, saves about three requests.
        centre, spread = self._guesses.setdefault((index, token), self._guess())
        low, high = 0.0, self._limit
        while high - low > _TOLERANCE:
            angle = (math.atan((low - centre) / spread) + math.atan((high - centre) / spread)) / 2
            middle = round(centre + spread * math.tan(angle), 4)
            low, high = (low, middle) if self._text(prompt, token, middle) != usual else (middle, high)
        if high == self._limit:
            return {}
        self._recent.append(high)
        return {token: -(low + high) / 2}

    def _guess(self) -> tuple[float, float]:
        if len(self._recent) < 8:
            return _USUAL_GAP, _USUAL_SPREAD
        lower, centre, upper = statistics.quantiles(self._recent)
        return centre, max(0.5, (upper - lower) / 2)

    def _text(self, prompt: str, token: int, bias: float) -> str:
        return self.caller.ask(prompt, self.caller.spelling.biasing(bias).spell([token])).text
