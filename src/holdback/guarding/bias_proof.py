"""Proving that a server applies a `logit_bias` to the mark's tokens, on each route and for each model.

The guard forces a few of those tokens. A server that drops the bias, or has another tokenizer, writes other text.
"""

import asyncio
import contextlib
import enum
import json
import time
from collections.abc import Collection
from typing import Any

from holdback.core.errors import InputError, RunError
from holdback.core.progress import Progress
from holdback.guarding import asgi, counting
from holdback.guarding.asgi import App, Json, Refusal, Scope
from holdback.guarding.replies import UpstreamError
from holdback.guarding.routes import CHAT, MESSAGES, ROUTES
from holdback.guarding.text_mark import MarkedToken, TextMark
from holdback.guarding.trials import Findings, trial_body
from holdback.guarding.upstream import Upstream

_TRIED_ROUTES = (CHAT, "/v1/completions", "/v1/responses")
"""The Messages API is answered from the chat route. Ollama's API has no bias."""
_SETTINGS = ((0, False), (0, True), (1, False), (1, True))
"""The temperature, and whether to stream. Each is tried with a token of its own."""
_REPEATS = 4
"""Under speculative decoding, a server may bias only an answer's first token."""
_FORCING, _SLIGHT = 100.0, 0.01
_NOT_TAKEN = (400, 405, 422, 501)
_ANSWERS = ("choices", "output", "delta")
"""Where each API puts what the model wrote, in a reply or an event."""
_MODELS_TRIED = 4
_CONNECT_SECONDS = 15
_SERVERS_THAT_CAN = "llama.cpp, vLLM without speculative decoding, SGLang, `transformers serve` or `holdback serve`"


class ProofOutcome(enum.Enum):
    APPLIED = enum.auto()
    NOT_APPLIED = enum.auto()
    OTHER_TOKENIZER = enum.auto()


class BiasProof:
    def __init__(self, app: App, mark: TextMark, timeout: float) -> None:
        self._upstream, self._mark, self._timeout = Upstream(app), mark, timeout
        self._findings = Findings(timeout)
        self._forced = _tokens_to_force(mark)
        self._open_route: str | None = None

    async def require(self, scope: Scope, model: str | None, server: object) -> None:
        """Refuses a request unless the bias was lately seen to work on its route and model.

        `server` is from `Upstream.identity`, since another may have been started at the same address.
        """
        route = asgi.route_of(scope)
        outcome = await self._findings.get((route, model, server), lambda: self._try_route(scope, route, model))
        if outcome is ProofOutcome.APPLIED:
            return
        fix = "Check the model's name, or tell the server's owner."
        if self._open_route not in (None, route):
            fix = f"Use {self._open_route}."
        raise Refusal(403, "route_not_marked", f"The server cannot mark this model's answers on this route. {fix}")

    async def at_start(self, address: str, closed: Collection[str], progress: Progress) -> None:
        """Tells the owner which routes are marked, and raises an error if none is."""
        scope = {"type": "http", "path": "/", "headers": []}
        routes = [path for path, route in ROUTES.items() if route.length_fields and path not in closed]
        seen: set[ProofOutcome] = set()
        # A server with one model needs no name, and may list others that it could load.
        for model in [None, *(await self._models_once_ready(scope, address, progress))[:_MODELS_TRIED]]:
            outcomes = {route: await self._try_at_start(scope, route, model, address) for route in _TRIED_ROUTES}
            outcomes[MESSAGES] = outcomes[CHAT]
            seen.update(outcomes.values())
            if marked := [route for route in routes if outcomes.get(route) is ProofOutcome.APPLIED]:
                self._open_route = marked[0]
                progress.note(f"Each key's answers carry its mark on {', '.join(marked)}.")
                progress.note("The other routes that write text are closed, and no log-probabilities are given.")
                return
        if ProofOutcome.OTHER_TOKENIZER in seen:
            raise InputError(
                f"The server at {address} has another tokenizer than {self._mark.model}, for which the mark was made",
                "Run `holdback mark --text` on the model that it serves.",
            )
        raise InputError(
            f"The server at {address} applies logit_bias on no open route, so its answers cannot be marked",
            f"Serve the model with {_SERVERS_THAT_CAN}. Ollama and TGI cannot.",
        )

    async def _models_once_ready(self, scope: Scope, address: str, progress: Progress) -> list[str]:
        """The server may have been started a moment ago. llama.cpp answers 503 while it loads."""
        began, announced = time.monotonic(), False
        while True:
            try:
                async with asyncio.timeout(self._timeout):
                    return [model["id"] for model in (await self._upstream.listing(scope)).models]
            except TimeoutError:
                raise _not_answering(address, "It took too long.") from None
            except Refusal as refusal:
                patience = {"upstream_unreachable": _CONNECT_SECONDS}.get(refusal.code, 0)
                if refusal.status == 503:
                    patience = int(self._timeout)
                if time.monotonic() - began >= min(patience, self._timeout):
                    raise _not_answering(address, str(refusal)) from None
            if not announced:
                progress.note(f"Waiting for the server at {address}")
                announced = True
            await asyncio.sleep(0.25)

    async def _try_at_start(self, scope: Scope, route: str, model: str | None, address: str) -> ProofOutcome:
        try:
            async with asyncio.timeout(self._timeout):
                return await self._try_route(scope, route, model)
        except UpstreamError:
            return ProofOutcome.NOT_APPLIED
        except TimeoutError:
            raise _not_answering(address, "It took too long.") from None
        except Refusal as refusal:
            raise _not_answering(address, str(refusal)) from None

    async def _try_route(self, scope: Scope, route: str, model: str | None) -> ProofOutcome:
        if route not in _TRIED_ROUTES:
            return ProofOutcome.NOT_APPLIED
        for token, (temperature, stream) in zip(self._forced, _SETTINGS, strict=True):
            text = await self._forced_text(scope, route, model, token, temperature, stream)
            if text is None:
                return ProofOutcome.NOT_APPLIED
            if _without_spaces(token.text) * _REPEATS not in _without_spaces(text):
                return await self._cause_of_failure(scope, route, model)
        return ProofOutcome.APPLIED

    async def _cause_of_failure(self, scope: Scope, route: str, model: str | None) -> ProofOutcome:
        """With another tokenizer the bias still works: each forced id gives a text of its own, repeated."""
        wrong = set()
        for token in self._forced:
            text = _without_spaces(await self._forced_text(scope, route, model, token, 0, False) or "")
            piece = text[: len(text) // _REPEATS]
            if piece and text == piece * _REPEATS and piece != _without_spaces(token.text):
                wrong.add(piece)
        return ProofOutcome.OTHER_TOKENIZER if len(wrong) > 1 else ProofOutcome.NOT_APPLIED

    async def _forced_text(
        self, scope: Scope, path: str, model: str | None, token: MarkedToken, temperature: float, stream: bool
    ) -> str | None:
        """None if the server does not take the request. The bias has a pattern's size, and nothing of its values."""
        route = ROUTES[path]
        bias = {str(each.id): _FORCING if each is token else _SLIGHT for each in self._mark.tokens}
        body = trial_body(route, model, "Begin a story.")
        body |= {"logit_bias": bias, "temperature": temperature, "stream": stream, route.length_fields[0]: _REPEATS}
        status, content = await self._upstream.fetch(scope, path, body)
        items = _objects_in(content)
        if status in _NOT_TAKEN:
            return None
        if status >= 400:
            raise UpstreamError(status, items[0] if items else None)
        for item in items:
            if item.get("error"):
                raise UpstreamError.in_stream(item)
        return "".join(counting.text_of({name: item.get(name) for name in _ANSWERS}, "chat") for item in items)


def _tokens_to_force(mark: TextMark) -> list[MarkedToken]:
    """Spread over the vocabulary. Words, where there are any, since a server may take a sign for markup."""
    words = [token for token in mark.tokens if token.text.strip().isalpha()]
    visible = [token for token in mark.tokens if token.text.strip()]
    tokens = sorted(words or visible, key=lambda token: token.id)
    if not tokens:
        raise InputError("The text mark has no token but spaces", "Run `holdback mark --text` again.")
    steps = len(_SETTINGS) - 1
    return [tokens[step * (len(tokens) - 1) // steps] for step in range(steps + 1)]


def _objects_in(content: bytes) -> list[Json]:
    """A reply's one object, or a stream's events."""
    events = [line.removeprefix(b"data:") for line in content.splitlines() if line.startswith(b"data:")]
    items: list[Any] = []
    for text in events or [content]:
        with contextlib.suppress(ValueError, RecursionError):
            items.append(json.loads(text))
    return [item for item in items if isinstance(item, dict)]


def _without_spaces(text: str) -> str:
    """Servers and tokenizers differ on the space before an answer."""
    return "".join(text.split())


def _not_answering(address: str, cause: str) -> RunError:
    return RunError(
        f"The server at {address} could not be tried with the mark. {cause}",
        "Start the server before the guard. If it has a key, give it the guard's, or set HOLDBACK_UPSTREAM_KEY.",
    )
