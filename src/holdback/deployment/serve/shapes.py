"""Pieces of an answer in the shapes of OpenAI's replies."""

import collections
import itertools
import secrets
import time
from collections.abc import Sequence

from holdback.deployment.serve.answers import Piece
from holdback.deployment.serve.orders import Order
from holdback.web.asgi import Json


class Reply:
    def __init__(self, model: str, order: Order, *, chat: bool) -> None:
        self._order, self._chat = order, chat
        name = f"{'chatcmpl' if chat else 'cmpl'}-{secrets.token_hex(12)}"
        self._head = {"id": name, "created": int(time.time()), "model": model}
        self._characters: collections.Counter[int] = collections.Counter()
        self._tokens = 0

    def whole(self, pieces: Sequence[Piece]) -> Json:
        by_choice = itertools.groupby(pieces, lambda piece: piece.choice)
        choices = [self._choice(list(group), "message") for _, group in by_choice]
        return {**self._wrapped(choices, "chat.completion"), "usage": self._usage()}

    def chunk(self, piece: Piece) -> Json:
        return self._wrapped([self._choice([piece], "delta")], "chat.completion.chunk")

    def usage_chunk(self) -> Json:
        return {**self._wrapped([], "chat.completion.chunk"), "usage": self._usage()}

    def _wrapped(self, choices: list[Json], chat_kind: str) -> Json:
        return {**self._head, "object": chat_kind if self._chat else "text_completion", "choices": choices}

    def _choice(self, pieces: Sequence[Piece], part: str) -> Json:
        index, text = pieces[0].choice, "".join(piece.text for piece in pieces)
        role = {} if index in self._characters else {"role": "assistant"}
        tokens, offsets = [], []
        for piece in pieces:
            if piece.token is not None:
                tokens.append(piece.token)
                offsets.append(self._characters[index])
            self._characters[index] += len(piece.text)
        self._tokens += len(tokens)
        return {
            "index": index,
            **({part: {**role, "content": text}} if self._chat else {"text": text}),
            "logprobs": None if self._order.logprobs is None else self._logprobs(tokens, offsets),
            "finish_reason": pieces[-1].finish_reason,
        }

    def _logprobs(self, tokens: list[Json], offsets: list[int]) -> Json:
        if self._chat:
            return {"content": tokens}
        return {
            "tokens": [token["token"] for token in tokens],
            "token_logprobs": [token["logprob"] for token in tokens],
            # Where two tokens have the same text, the likelier one stays.
            "top_logprobs": [{top["token"]: top["logprob"] for top in token["top_logprobs"][::-1]} for token in tokens],
            "text_offset": offsets,
        }

    def _usage(self) -> Json:
        prompt = sum(map(len, self._order.prompts))
        return {"prompt_tokens": prompt, "completion_tokens": self._tokens, "total_tokens": prompt + self._tokens}
