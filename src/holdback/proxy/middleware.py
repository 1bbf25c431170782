"""The guard as ASGI middleware."""

import functools
import hashlib
import os
import secrets
from urllib.parse import quote

from holdback.proxy import replies
from holdback.proxy.logprobs import LogprobFilter
from holdback.proxy.policy import GuardPolicy
from holdback.proxy.requests import admit
from holdback.web import asgi
from holdback.web.asgi import App, Header, Receive, Refusal, Scope, Send

CHAT_ROUTE, COMPLETION_ROUTE, MODELS_ROUTE = "/v1/chat/completions", "/v1/completions", "/v1/models"
HEALTH_ROUTE = "/health"
LARGEST_BODY_BYTES = 16 * 2**20
_READ_ONLY: dict[str, replies.Clean] = {MODELS_ROUTE: replies.clean_models, HEALTH_ROUTE: replies.clean_health}
_ABOUT_THE_BODY = (b"content-", b"transfer-encoding", b"accept-encoding", b"expect")


class GuardMiddleware:
    """Wraps an OpenAI-style ASGI app, so that it gives out only what `policy` allows."""

    def __init__(self, app: App, policy: GuardPolicy | None = None) -> None:
        self._app, self._policy = app, policy or GuardPolicy()
        secret = os.fsencode(os.environ.get("HOLDBACK_NOISE_KEY", "")) or secrets.token_bytes(32)
        self._noise_key = hashlib.sha256(secret).digest()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self._app(scope, receive, send)
        if scope["type"] != "http":
            return await send({"type": "websocket.close"})
        try:
            body, clean, headers = await self._admit(scope, receive)
        except Refusal as refusal:
            return await asgi.send_json(send, refusal.status, refusal.content)
        reply = replies.ReplyFilter(send, clean, headers)
        try:
            await self._app(_with_body(scope, body), asgi.replaying(body, receive), reply)
        except Refusal as refusal:
            await reply.fail(refusal)

    async def _admit(self, scope: Scope, receive: Receive) -> tuple[bytes, replies.Clean, list[Header]]:
        route = scope["path"].removeprefix(scope.get("root_path", ""))
        if scope["method"] == "GET" and route in _READ_ONLY:
            return b"", _READ_ONLY[route], []
        if scope["method"] != "POST" or route not in (CHAT_ROUTE, COMPLETION_ROUTE):
            raise Refusal(404, "unknown_route", f"There is no such route. Post to {CHAT_ROUTE} or {COMPLETION_ROUTE}.")
        asked = asgi.parse_object(await asgi.read_body(scope, receive, LARGEST_BODY_BYTES))
        admitted = admit(asked, self._policy, chat=route == CHAT_ROUTE)
        logprobs = LogprobFilter(self._policy, admitted.grant, self._noise_key)
        dropped = ", ".join(quote(name[:40], safe="", errors="replace") for name in admitted.dropped[:16])
        headers = [(b"x-holdback-dropped", dropped.encode())] if dropped else []
        return asgi.encode(admitted.body), functools.partial(replies.clean_completion, logprobs=logprobs), headers


def _with_body(scope: Scope, body: bytes) -> Scope:
    headers = [(name, value) for name, value in scope["headers"] if not name.lower().startswith(_ABOUT_THE_BODY)]
    if body:
        headers += [asgi.JSON_TYPE, (b"content-length", b"%d" % len(body))]
    # Extensions let an app answer by other means than body messages, such as naming a file.
    return {**scope, "headers": headers, "query_string": b"", "extensions": {}}
