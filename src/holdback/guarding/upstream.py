"""The guard's own questions to the server. Nothing of an answer reaches a caller."""

import asyncio
import json
import time
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlencode

from holdback.guarding import asgi, counting
from holdback.guarding.asgi import App, Json, Message, Refusal, Scope
from holdback.guarding.replies import UpstreamError
from holdback.guarding.routes import MODELS, GuardedRoute

_ABOUT_THE_BODY = (b"content-", b"transfer-encoding", b"accept-encoding", b"expect")
_LISTING_SECONDS = 1
_NO_SUCH_ROUTE = (400, 404, 405, 501)
_NEW_IN_EACH_LISTING = ("created", "permission")


@dataclass(frozen=True)
class Listing:
    """The server's list of models, which is empty if it has none."""

    models: list[Json]

    def is_from(self, *owners: str) -> bool:
        """Servers give their own name as the owner of their models."""
        return any(model.get("owned_by") in owners for model in self.models)

    @property
    def context(self) -> int | None:
        """The longest, on a server that ends each answer there and refuses a limit past it."""
        lengths = [model["max_model_len"] for model in self.models if type(model.get("max_model_len")) is int]
        return max(lengths, default=None)


@dataclass(frozen=True)
class LoadedAdapter:
    """A LoRA that llama.cpp has loaded. `scale` applies to a request that names none."""

    id: int
    path: str
    scale: float


class Upstream:
    """Each question goes out with the headers of the request that raised it, whose key the server may need."""

    def __init__(self, app: App) -> None:
        self._app = app
        self._listing = Listing([])
        self._listing_expires = 0.0
        self._outages = 0

    async def listing(self, scope: Scope) -> Listing:
        if time.monotonic() >= self._listing_expires:
            try:
                reply = await self._look_up(scope, MODELS)
            except Refusal:
                self.note_outage()
                raise
            models = reply.get("data") if isinstance(reply, dict) else None
            models = models if isinstance(models, list) else []
            self._listing = Listing([each for each in models if isinstance(each, dict) and type(each.get("id")) is str])
            self._listing_expires = time.monotonic() + _LISTING_SECONDS
        return self._listing

    def note_outage(self) -> None:
        self._outages += 1
        self._listing_expires = 0.0

    async def identity(self, scope: Scope) -> list[Any]:
        """JSON that changes once the server was seen to be down, or describes its models otherwise."""
        models = (await self.listing(scope)).models
        lasting = [{name: model[name] for name in model if name not in _NEW_IN_EACH_LISTING} for model in models]
        return [self._outages, lasting]

    async def loaded_adapters(self, scope: Scope, model: str | None) -> list[LoadedAdapter] | None:
        """None if the server does not say. It is asked each time, since a restart may number them anew."""
        reply = await self._look_up(scope, "/lora-adapters", {"model": model} if model else {})
        if not isinstance(reply, list):
            return None
        try:
            return [LoadedAdapter(int(each["id"]), str(each["path"]), float(each["scale"])) for each in reply]
        except (TypeError, KeyError, ValueError):
            return None

    async def prompt_tokens(self, scope: Scope, route: GuardedRoute, body: Json) -> int | None:
        """The server's count of a prompt, from an answer of one token. Not every server has a route that counts."""
        body = {name: value for name, value in body.items() if name not in ("n", "stream_options", "min_tokens")}
        body["stream"] = False
        if route.api == "ollama":
            body["options"] = body["options"] | {"num_predict": 1}
        else:
            body |= {name: 1 for name in route.length_fields if name in body or name == route.length_fields[0]}
        status, reply = await self.ask(scope, asgi.route_of(scope), body)
        if status != 200 or not isinstance(reply, dict):
            return None
        return counting.tokens_read(counting.usage_in(reply, route.api)) or None

    async def _look_up(self, scope: Scope, route: str, query: dict[str, str] | None = None) -> Any:
        status, reply = await self.ask(scope, route, query=query)
        if status >= 400 and status not in _NO_SUCH_ROUTE:
            raise UpstreamError(status, reply)
        return reply if status == 200 else None

    async def ask(
        self, scope: Scope, route: str, body: Json | None = None, query: dict[str, str] | None = None
    ) -> tuple[int, Any]:
        """The status and the JSON, or None, of the reply."""
        status, content = await self.fetch(scope, route, body, query)
        try:
            return status, json.loads(content)
        except (ValueError, RecursionError):
            return status, None

    async def fetch(
        self, scope: Scope, route: str, body: Json | None = None, query: dict[str, str] | None = None
    ) -> tuple[int, bytes]:
        """Without a body it is a GET."""
        content = b"" if body is None else asgi.encode(body)
        scope = with_body(at_route(scope, route), content)
        scope["method"] = "GET" if body is None else "POST"
        scope["query_string"] = urlencode(query or {}, errors="replace").encode()
        scope[asgi.VISIT] = asgi.Visit()
        status, received = 502, bytearray()

        async def wait_forever() -> Message:
            return await asyncio.Future[Message]()

        async def note(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            received.extend(message.get("body", b""))

        await self._app(scope, asgi.replaying(content, wait_forever), note)
        return status, bytes(received)


def at_route(scope: Scope, route: str) -> Scope:
    path = scope["path"].removesuffix(asgi.route_of(scope)) + route
    return {**scope, "path": path, "raw_path": path.encode()}


def with_body(scope: Scope, body: bytes) -> Scope:
    headers = [(name, value) for name, value in scope["headers"] if not name.lower().startswith(_ABOUT_THE_BODY)]
    if body:
        headers += [asgi.JSON_TYPE, (b"content-length", b"%d" % len(body))]
    # Extensions let an app answer by other means than body messages, such as naming a file.
    return {**scope, "headers": headers, "query_string": b"", "extensions": {}}
