"""The guard as ASGI middleware."""

import asyncio
import contextlib
import hashlib
import os
import secrets
from collections.abc import AsyncIterator, Callable, Iterator
from urllib.parse import quote

from holdback.guarding import alerts, asgi, replies
from holdback.guarding.asgi import App, BodyReader, Header, Json, Message, Receive, Refusal, Scope, Send
from holdback.guarding.logprobs import LogprobFilter
from holdback.guarding.marking import Marker, narrow_penalties, without_unmarked_targets
from holdback.guarding.options import GuardPolicy
from holdback.guarding.replies import GuardedReply, ReplyReader
from holdback.guarding.requests import Admitted, Part, admit
from holdback.guarding.routes import CHAT, MESSAGES, MODELS, ROUTES, GuardedRoute
from holdback.guarding.translation import MessagesReply, as_chat
from holdback.guarding.trials import Trials
from holdback.guarding.upstream import Upstream, at_route, with_body

HEALTH, LIVENESS = "/health", ("/health/live", "/")
"""Ollama's command line asks for the root before anything else."""
_THREADED_BYTES = 2**16
_PARTS_AT_ONCE = 16
_HEALTH_SECONDS = 10


class GuardMiddleware:
    """Wraps the ASGI app of an inference server, so that it gives out only what `policy` allows."""

    def __init__(
        self, app: App, policy: GuardPolicy | None = None, *, secret: str = "", marker: Marker | None = None
    ) -> None:
        """`secret` is behind seeds and noise, unless the environment gives one."""
        self._app, self._policy, self._marker = app, policy or GuardPolicy(), marker
        if marker:
            self._policy = without_unmarked_targets(self._policy)
        secret = os.environ.get("HOLDBACK_NOISE_KEY") or secret or secrets.token_hex(32)
        self._key = hashlib.sha256(os.fsencode(secret)).digest()
        self._bodies = BodyReader(self._policy.max_body_mib * 2**20)
        self._upstream = Upstream(app)
        self._trials = Trials(self._upstream, self._policy)
        self._keyless = asyncio.Semaphore(2)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self._app(scope, receive, send)
        if scope["type"] != "http":
            return await send({"type": "websocket.close"})
        method, path = scope["method"], asgi.route_of(scope)
        try:
            if method in ("GET", "HEAD") and path in (HEALTH, *LIVENESS):
                if path == HEALTH:
                    await self._check_health(scope, receive)
                return await asgi.send_json(send, 200, {"status": "ok"})
            route = self._route(method, path)
            if method == "OPTIONS":
                status, headers = await self._ask_for_headers(scope, receive)
                await send({"type": "http.response.start", "status": status, "headers": headers})
                await send({"type": "http.response.body"})
            elif route.request:
                async with self._bodies.reading(scope, receive) as body:
                    await self._post(scope, receive, send, await self._admit(body, route))
            else:
                await self._get(scope, receive, send, route)
        except Refusal as refusal:
            await asgi.refuse(scope, send, refusal)

    def _route(self, method: str, path: str) -> GuardedRoute:
        path = MODELS if path.startswith(MODELS + "/") else path
        route = None if path in self._policy.close_route else ROUTES.get(path)
        if not route or method not in ("OPTIONS", "POST" if route.request else "GET"):
            raise Refusal(404, "unknown_route", "There is no such route here. Its owner's guard passes only a few.")
        if route.embeds and not self._policy.allow_embeddings:
            raise Refusal(404, "unknown_route", "This server gives out no embeddings.")
        return route

    async def _admit(self, body: bytes, route: GuardedRoute) -> Admitted:
        def read() -> Admitted:
            return admit(asgi.parse_object(body), route, self._policy, self._key)

        return await asyncio.to_thread(read) if len(body) > _THREADED_BYTES else read()

    async def _get(self, scope: Scope, receive: Receive, send: Send, route: GuardedRoute) -> None:
        # One model comes from the list: llama.cpp has no route for it, and a caller's text stays out of the path.
        name = asgi.route_of(scope).removeprefix(MODELS).removeprefix("/")
        reply = GuardedReply(scope, send, route.api)
        reader = ReplyReader(reply, route, LogprobFilter(self._policy, self._key), Part({}))
        async with self._answering(reply, receive) as listen:
            shown = await self._model_filter(scope, route)
            if route is ROUTES[MODELS]:
                scope = at_route(scope, MODELS)
                reply.finish = lambda listing: _models(name, shown(listing["data"] or []))
            elif route.required == "models":
                reply.finish = lambda listing: {"models": shown(listing["models"] or [])}
            await self._app(with_body(scope, b""), asgi.replaying(b"", listen), reader)

    async def _model_filter(self, scope: Scope, route: GuardedRoute) -> Callable[[list[Json]], list[Json]]:
        return list

    async def _post(self, scope: Scope, receive: Receive, send: Send, request: Admitted) -> None:
        reply = GuardedReply(scope, send, request.route.api)
        if self._marker and request.route is ROUTES[MESSAGES]:
            # That API has no bias, and servers drop one there.
            reply = MessagesReply(scope, send)
            request = await asyncio.to_thread(as_chat, request, self._policy, self._key)
            scope = at_route(scope, CHAT)
        if self._marker and request.route.length_fields:
            narrow_penalties(request)
        async with self._answering(reply, receive) as listen:
            await self._serve(scope, listen, reply, request)
        # An inner app that counts for itself is not counted twice.
        visit = asgi.visit_of(scope)
        if request.route.runs_model and not visit.tokens:
            visit.tokens = _tokens_used(reply)
        if visit.customer:
            alerts.note_answers(scope, request, reply)

    async def _serve(self, scope: Scope, listen: Receive, reply: GuardedReply, request: Admitted) -> None:
        if request.route.length_fields:
            await self._trials.adapt(scope, request)
        await self._relay(scope, listen, reply, request, request.parts(self._key, one_choice_each=False))

    async def _relay(
        self, scope: Scope, listen: Receive, reply: GuardedReply, request: Admitted, parts: list[Part]
    ) -> None:
        reply.headers.update(_notices(request))
        # Every request that writes text for a caller passes here.
        marker = self._marker if request.route.length_fields else None
        if marker:
            reply.hides_bias = True
            parts = marker.marked(scope, parts, self._key)
        logprobs = LogprobFilter(self._policy, self._key, request.grant)
        readers = iter([ReplyReader(reply, request.route, logprobs, part, request.max_tokens) for part in parts])

        async def send_parts() -> None:
            for reader in readers:
                async with self._turn(scope):
                    if reply.ended:
                        return
                    try:
                        if marker:
                            # In the key's turn: the server may change while a request waits, and a trial takes a slot.
                            await marker.require_proof(scope, request, self._upstream)
                        body = asgi.encode(reader.part.body)
                        reader.sent = True
                        await self._app(with_body(scope, body), asgi.replaying(body, listen), reader)
                    except Refusal as refusal:
                        if refusal.code == "upstream_unreachable":
                            self._upstream.note_outage()
                        reader.status = reader.status or refusal.status
                        await reply.fail(refusal)

        if len(parts) == 1:
            await send_parts()
        else:
            await asyncio.gather(*(send_parts() for _ in range(min(len(parts), _PARTS_AT_ONCE))))

    def _turn(self, scope: Scope) -> contextlib.AbstractAsyncContextManager[None]:
        return contextlib.nullcontext()

    @contextlib.asynccontextmanager
    async def _answering(self, reply: GuardedReply, receive: Receive) -> AsyncIterator[Receive]:
        """Sees that the reply ends, in time, and that nothing more is done for a caller who has hung up."""

        async def listen() -> Message:
            message = await receive()
            reply.ended |= message["type"] == "http.disconnect"
            return message

        try:
            async with asyncio.timeout(self._policy.timeout):
                yield listen
            await reply.fail(replies.cut_short())
        except TimeoutError:
            message = f"The reply took over {self._policy.timeout:g} s. Ask for less, or try again."
            await reply.fail(Refusal(504, "reply_too_slow", message))
        except Refusal as refusal:
            await reply.fail(refusal)

    async def _check_health(self, scope: Scope, receive: Receive) -> None:
        """Ollama has no such route, so any answer but a failure will do."""
        status, _ = await self._ask_for_headers({**scope, "method": "GET"}, receive)
        if status >= 500:
            raise Refusal(503, "upstream_unhealthy", f"The server behind the guard answered with status {status}.")

    async def _ask_for_headers(self, scope: Scope, receive: Receive) -> tuple[int, list[Header]]:
        """Health checks and preflights need no key, so few may reach the server at once."""
        start: Message = {"status": 502}

        async def note(message: Message) -> None:
            if message["type"] == "http.response.start":
                start.update(message)

        try:
            async with asyncio.timeout(_HEALTH_SECONDS), self._keyless:
                await self._app(with_body(scope, b""), asgi.replaying(b"", receive), note)
        except TimeoutError:
            raise Refusal(504, "reply_too_slow", "The server behind the guard does not answer. Try again.") from None
        return start["status"], replies.passed_headers(start)


def _tokens_used(reply: GuardedReply) -> int:
    return sum((0 if each.part.repeats_prompt else each.tally.read or 0) + each.tally.written() for each in reply.parts)


def _models(name: str, models: list[Json]) -> Json:
    models = [{field: value for field, value in model.items() if value != {}} for model in models]
    if not name:
        return {"object": "list", "data": models}
    for model in models:
        if model.get("id") in (name, f"{name}:latest"):
            return model
    raise Refusal(404, "model_not_found", f"There is no such model. See {MODELS}.", "model")


def _notices(request: Admitted) -> Iterator[Header]:
    for header, names in {b"x-holdback-dropped": request.dropped, b"x-holdback-changed": request.changed}.items():
        if names:
            yield header, ", ".join(quote(name[:60], safe="", errors="replace") for name in names).encode()
