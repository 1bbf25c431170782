"""The guard as ASGI middleware."""

import asyncio
import contextlib
import functools
import hashlib
import os
import secrets
from collections.abc import AsyncIterator, Iterator
from urllib.parse import quote

from holdback.proxy import replies
from holdback.proxy.accounts import Accounts
from holdback.proxy.logprobs import LogprobFilter
from holdback.proxy.policy import GuardPolicy
from holdback.proxy.replies import Reply, ReplyReader
from holdback.proxy.requests import USUAL_TOKENS, Admitted, admit
from holdback.proxy.routes import MODELS, ROUTES, Route
from holdback.web import asgi
from holdback.web.asgi import App, Header, Json, Message, Receive, Refusal, Scope, Send
from holdback.web.auth import CUSTOMER
from holdback.web.bodies import BodyReader

HEALTH, LIVENESS = "/health", ("/health/live", "/")
"""Ollama's command line asks for the root before anything else."""
_ABOUT_THE_BODY = (b"content-", b"transfer-encoding", b"accept-encoding", b"expect")
_THREADED_BYTES, _PARTS_AT_ONCE, _HEALTH_SECONDS, _BYTES_PER_TOKEN = 2**16, 16, 10, 4


class GuardMiddleware:
    """Wraps the ASGI app of an inference server, so that it gives out only what `policy` allows."""

    def __init__(self, app: App, policy: GuardPolicy | None = None) -> None:
        self._app, self._policy = app, policy or GuardPolicy()
        secret = os.fsencode(os.environ.get("HOLDBACK_NOISE_KEY", "")) or secrets.token_bytes(32)
        self._key = hashlib.sha256(secret).digest()
        self._bodies = BodyReader(self._policy.max_body_mib * 2**20)
        self._accounts: Accounts | None = None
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

    def _route(self, method: str, path: str) -> Route:
        path = MODELS if path.startswith(MODELS + "/") else path
        route = None if path in self._policy.close_route else ROUTES.get(path)
        if not route or method not in ("OPTIONS", "POST" if route.request else "GET"):
            raise Refusal(404, "unknown_route", "There is no such route here. Its owner's guard passes only a few.")
        if route.embeds and not self._policy.allow_embeddings:
            raise Refusal(404, "unknown_route", "This server gives out no embeddings.")
        return route

    async def _admit(self, body: bytes, route: Route) -> Admitted:
        def read() -> Admitted:
            return admit(asgi.parse_object(body), route, self._policy, self._key)

        return await asyncio.to_thread(read) if len(body) > _THREADED_BYTES else read()

    async def _get(self, scope: Scope, receive: Receive, send: Send, route: Route) -> None:
        if route is ROUTES[MODELS]:
            # One model comes from the list: llama.cpp has no route for it, and a caller's text stays out of the path.
            name = asgi.route_of(scope).removeprefix(MODELS).removeprefix("/")
            reply = Reply(scope, send, route.api, functools.partial(_models, name))
            path = scope["path"].removesuffix(asgi.route_of(scope)) + MODELS
            scope = {**scope, "path": path, "raw_path": path.encode()}
        else:
            reply = Reply(scope, send, route.api)
        reader = ReplyReader(reply, route, LogprobFilter(self._policy, self._key))
        async with self._answering(reply, receive) as listen:
            await self._app(_with_body(scope, b""), asgi.replaying(b"", listen), reader)

    async def _post(self, scope: Scope, receive: Receive, send: Send, request: Admitted) -> None:
        route, body, accounts = request.route, request.body, self._accounts
        reply, logprobs = Reply(scope, send, route.api), LogprobFilter(self._policy, self._key, request.grant)
        if accounts and body.get("stream") and route.api in ("chat", "completions"):
            reply.shows_usage = bool(body.get("stream_options", {}).get("include_usage"))
            body["stream_options"] = {"include_usage": True}
        choices_each, sent = int(body.get("n", 1)), dict[ReplyReader, int]()

        def used() -> int:
            output = choices_each * (request.max_tokens or USUAL_TOKENS) if route.length_fields else 0
            return sum(reader.tokens_used(prompt, output) for reader, prompt in sent.items())

        async def send_parts(waiting: Iterator[tuple[bytes, ReplyReader]], listen: Receive) -> None:
            for part, reader in waiting:
                async with accounts.turn(scope[CUSTOMER], choices_each) if accounts else contextlib.nullcontext():
                    if reply.ended:
                        return
                    sent[reader] = min(len(part) // _BYTES_PER_TOKEN, USUAL_TOKENS)
                    try:
                        await self._app(_with_body(scope, part), asgi.replaying(part, listen), reader)
                    except Refusal as refusal:
                        reader.status = reader.status or refusal.status
                        await reply.fail(refusal)

        async with (
            self._answering(reply, receive) as listen,
            accounts.reserving(scope[CUSTOMER], request, used) if accounts else contextlib.nullcontext(),
        ):
            reply.headers.update(_notices(request))
            # With keys, each prompt of a list waits for a slot of its own.
            parts = request.parts(self._key, split=accounts is not None)
            readers = [ReplyReader(reply, route, logprobs, index * choices_each) for index in range(len(parts))]
            waiting = iter(zip(parts, readers, strict=True))
            if len(parts) == 1:
                await send_parts(waiting, listen)
            else:
                await asyncio.gather(*(send_parts(waiting, listen) for _ in range(_PARTS_AT_ONCE)))
        # An inner app that counts for itself is not counted twice.
        asgi.visit_of(scope).tokens = asgi.visit_of(scope).tokens or used()

    @contextlib.asynccontextmanager
    async def _answering(self, reply: Reply, receive: Receive) -> AsyncIterator[Receive]:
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
                await self._app(_with_body(scope, b""), asgi.replaying(b"", receive), note)
        except TimeoutError:
            raise Refusal(504, "reply_too_slow", "The server behind the guard does not answer. Try again.") from None
        return start["status"], replies.passed_headers(start)


class KeyedGuard(GuardMiddleware):
    """Sits inside `AuthMiddleware`, and holds each key to its quota and its share of the server."""

    def __init__(self, app: App, policy: GuardPolicy, accounts: Accounts) -> None:
        super().__init__(app, policy)
        self._accounts = accounts


def _models(name: str, listing: Json) -> Json:
    models = listing["data"] or []
    if not name:
        return {"object": "list", "data": models}
    for model in models:
        if model.get("id") in (name, f"{name}:latest"):
            found: Json = model
            return found
    raise Refusal(404, "model_not_found", f"There is no such model. See {MODELS}.", "model")


def _notices(request: Admitted) -> Iterator[Header]:
    for header, names in {b"x-holdback-dropped": request.dropped, b"x-holdback-changed": request.changed}.items():
        if names:
            yield header, ", ".join(quote(name[:60], safe="", errors="replace") for name in names).encode()


def _with_body(scope: Scope, body: bytes) -> Scope:
    headers = [(name, value) for name, value in scope["headers"] if not name.lower().startswith(_ABOUT_THE_BODY)]
    if body:
        headers += [asgi.JSON_TYPE, (b"content-length", b"%d" % len(body))]
    # Extensions let an app answer by other means than body messages, such as naming a file.
    return {**scope, "headers": headers, "query_string": b"", "extensions": {}}
