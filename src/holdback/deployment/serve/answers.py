"""Writing an order's choices, piece by piece."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from holdback.deployment.serve.decoding import decode, end_tokens
from holdback.deployment.serve.orders import Order
from holdback.model.internals import Network
from holdback.web.asgi import Json

_CONTEXT_TOKENS = 4
"""Whether a token starts with a space can depend on those before it."""
_LEAST_LOGPROB = -9999.0


@dataclass(frozen=True)
class Piece:
    choice: int
    text: str
    token: Json | None = None
    """The token that was drawn, in the chat route's shape, with log-probabilities if they were asked for."""
    finish_reason: str | None = None


@dataclass(frozen=True)
class Writer:
    network: Network
    tokenizer: Any
    max_length: int

    def write(self, order: Order, may_go_on: Callable[[], bool]) -> Iterator[Piece]:
        """`may_go_on` is asked before each token. Each choice ends with a piece that has a reason."""
        random = torch.Generator()
        random.manual_seed(random.seed() if order.seed is None else order.seed)
        prompts = (prompt for prompt in order.prompts for _ in range(order.choices))
        for choice, prompt in enumerate(prompts):
            yield from self._choice(choice, prompt, order, random, may_go_on)

    def _choice(
        self, choice: int, prompt: Sequence[int], order: Order, random: torch.Generator, may_go_on: Callable[[], bool]
    ) -> Iterator[Piece]:
        room = self.max_length - len(prompt)
        ends, text = end_tokens(self.network, self.tokenizer), _Text(self.tokenizer, prompt, order.stops)
        tokens = decode(self.network, prompt, order.sampling, random)
        for _ in range(room if order.max_tokens is None else min(room, order.max_tokens)):
            if not may_go_on():
                break
            token, logprobs = next(tokens)
            described = self._described(token, logprobs, order.logprobs)
            yield Piece(choice, "" if token in ends else text.add(token), described)
            if token in ends or text.stopped:
                yield Piece(choice, text.rest(), finish_reason="stop")
                return
        yield Piece(choice, text.rest(), finish_reason="length")

    def _described(self, token: int, logprobs: torch.Tensor, count: int | None) -> Json:
        def entry(index: int) -> Json:
            return {**self._named(index), "logprob": max(float(logprobs[index]), _LEAST_LOGPROB)}

        if count is None:
            return {}
        likeliest = logprobs.topk(min(count, len(logprobs))).indices.tolist()
        return {**entry(token), "top_logprobs": [entry(index) for index in likeliest]}

    def _named(self, token: int) -> Json:
        """Part of a character has no text of its own, so it goes by its id, as in vLLM."""
        # Some tokenizers drop the space before a text's first token.
        before = self.tokenizer.decode([self._plain_token])
        text = self.tokenizer.decode([self._plain_token, token], clean_up_tokenization_spaces=False)[len(before) :]
        if not text or "\ufffd" in text:
            return {"token": f"token_id:{token}", "bytes": None}
        return {"token": text, "bytes": list(text.encode())}

    @functools.cached_property
    def _plain_token(self) -> int:
        return int(self.tokenizer.encode("a", add_special_tokens=False)[-1])


class _Text:
    """Gives out text as soon as it is certain: not half of a character, nor the start of a stop string."""

    def __init__(self, tokenizer: Any, prompt: Sequence[int], stops: Sequence[str]) -> None:
        self._tokenizer, self._stops = tokenizer, stops
        self._tokens = list(prompt[-_CONTEXT_TOKENS:])
        self._start = len(self._decoded())
        self._text, self._given = "", 0
        self.stopped = False

    def add(self, token: int) -> str:
        self._tokens.append(token)
        self._text = self._decoded()[self._start :]
        if places := [place for stop in self._stops if (place := self._text.find(stop, self._given)) >= 0]:
            self._text, self.stopped = self._text[: min(places)], True
            return self.rest()
        certain = self._text.rstrip("\ufffd")
        starts = range(self._given, max(self._given, len(certain)) + 1)
        return self._give(next(at for at in starts if self._may_stop(certain[at:])))

    def rest(self) -> str:
        return self._give(len(self._text))

    def _may_stop(self, tail: str) -> bool:
        return not tail or any(stop.startswith(tail) for stop in self._stops)

    def _give(self, end: int) -> str:
        given, self._given = self._given, end
        return self._text[given:end]

    def _decoded(self) -> str:
        text: str = self._tokenizer.decode(self._tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False)
        return text
