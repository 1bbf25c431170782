"""Reading a token's logit from how much bias it takes to move the reply."""

import math
import statistics
from collections import deque
from collections.abc import Iterator, Sequence

from holdback.servers.caller import Caller, is_plain_text
from holdback.servers.dialects import biasing
from holdback.servers.listings import Listing
from holdback.servers.readers import Reader, SteeredReader, Values, passing
from holdback.servers.replies import Entry, Reply

_USUAL_GAP, _USUAL_SPREAD = 12, 4.0
"""First guesses of how far a token's logit lies below the largest."""
_WANTED_ERROR, _MOST_TRIES = 3e-3, 5
_TOLERANCE = 0.02


class TopOneReader(SteeredReader):
    """One value a reply. A bias b on a token of probability p scales the softmax's sum by 1 + p·(eᵇ − 1)."""

    def __init__(self, listing: Listing, limit: float, step: float) -> None:
        super().__init__(listing, biasing(limit))
        self._limit, self._step = limit, step
        self._gaps: dict[int, int] = {}

    def read(self, index: int, tokens: Sequence[int]) -> Values:
        (token,), prompt, count = tokens, self._prompt(index), min(self._listing.cap, 1)
        top = _likeliest(self._listing.ask(prompt, count))
        if top is None or top.logprob is None:
            return {}
        if self.vocabulary.is_token(top, token):
            return {token: top.logprob}
        bias, found = min(self._gaps.get(token, _USUAL_GAP), self._limit), {}
        for _ in range(_MOST_TRIES):
            now = _likeliest(self._listing.ask(prompt, count, biasing(bias).spell(tokens)))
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
    entries = [entry for step in reply.steps[:1] for entry in (step.own, *step.listed) if entry.logprob is not None]
    return max(entries, key=lambda entry: entry.logprob or 0, default=None)


class SearchReader(Reader):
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
        return self.caller.ask(prompt, biasing(bias).spell([token])).text
