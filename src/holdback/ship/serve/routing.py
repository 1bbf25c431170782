"""What both servers share of HTTP: one shape for refusals, and the pace at which replies go out."""

import asyncio
import collections
import contextlib
import time
from collections.abc import AsyncGenerator
from typing import Any

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from holdback.guarding import asgi
from holdback.guarding.asgi import App, Header, Receive, Refusal, Scope, Send

_CHUNK_BYTES, _STALL_SECONDS = 2**16, 60
_SECONDS_BETWEEN_REFUSALS, _BURST_SECONDS, _MAX_DELAY_SECONDS = 0.02, 1, 20


class PacedResponse(Response):
    """Sends no faster than the caller reads, so that what is unread stays counted against its key.

    Nothing is sent before the first part is there, so a refusal until then keeps its status. Unless `streams`, that
    part is the whole body.
    """

    def __init__(self, parts: AsyncGenerator[bytes, None], media_type: str, *, streams: bool = False) -> None:
        self._parts, self._type, self._streams = parts, media_type.encode(), streams

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with contextlib.aclosing(self._parts) as parts:
            part: bytes | None = await anext(parts)
            headers: list[Header] = [(b"content-type", self._type)]
            headers += [] if self._streams else [(b"content-length", b"%d" % len(part or b""))]
            with contextlib.suppress(TimeoutError):
                await _send(send, {"type": "http.response.start", "status": 200, "headers": headers})
                while part is not None:
                    for at in range(0, len(part), _CHUNK_BYTES):
                        more = self._streams or at + _CHUNK_BYTES < len(part)
                        await _send(send, _body(part[at : at + _CHUNK_BYTES], more))
                    part = await anext(parts, None) if self._streams else None
                if self._streams:
                    await _send(send, _body(b"", False))


class PacedRefusals:
    """Spaces out a key's refusals and look-ups. They skip the scheduler, so a flood would fill the event loop."""

    def __init__(self, app: App) -> None:
        self._app = app
        self._due: dict[str | None, float] = collections.defaultdict(float)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        visit = asgi.visit_of(scope)

        async def paced(message: asgi.Message) -> None:
            status = message.get("status")
            if status and status != 499 and (status >= 400 or (visit.customer and scope["method"] == "GET")):
                now = time.monotonic()
                delay = min(max(self._due[visit.customer] - now, -_BURST_SECONDS), _MAX_DELAY_SECONDS)
                self._due[visit.customer] = now + delay + _SECONDS_BETWEEN_REFUSALS
                await asyncio.sleep(max(delay, 0))
            await send(message)

        await self._app(scope, receive, paced)


def new_app(routes: list[Route], **options: Any) -> Starlette:
    async def refuse(request: Request, error: Any) -> Response:
        if isinstance(error, HTTPException):
            error = Refusal(error.status_code, "unknown_route", "There is no such route.")
        asgi.note_refusal(request.scope, error)
        headers = {name.decode(): value.decode() for name, value in error.headers}
        return Response(asgi.encode(error.content), error.status, headers, "application/json")

    return Starlette(routes=routes, exception_handlers={Refusal: refuse, HTTPException: refuse}, **options)


def _body(content: bytes, more: bool) -> asgi.Message:
    return {"type": "http.response.body", "body": content, "more_body": more}


async def _send(send: Send, message: asgi.Message) -> None:
    async with asyncio.timeout(_STALL_SECONDS):
        await send(message)
