"""What every request passes first: its key, the length of the queue, and the size of its body."""

import asyncio
import collections
import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar
from urllib.parse import urlsplit

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse
from starlette.routing import Route

from holdback.web import asgi
from holdback.web.addresses import names_loopback
from holdback.web.asgi import App, Receive, Refusal, Scope, Send
from holdback.web.keys import ANYONE, Customer, Keys

Outcome = TypeVar("Outcome")
CUSTOMER = "holdback.customer"
"""Where in a request's scope the gate puts its `Customer`."""

_MOST_WAITING = 128
"""Requests of one key."""
_BODY_SECONDS = 60


class Gate:
    def __init__(self, app: App, keys: Keys | None, body_bytes: int) -> None:
        self._app, self._keys, self._body_bytes = app, keys, body_bytes
        self._waiting: collections.Counter[str] = collections.Counter()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        if (scope["method"], scope["path"]) == ("GET", "/health"):
            return await asgi.send_json(send, 200, {"status": "ok"})
        try:
            await self._admit(self._customer(scope), scope, receive, send)
        except Refusal as refusal:
            await asgi.send_json(send, refusal.status, refusal.content, _headers_of(refusal))

    async def _admit(self, customer: Customer, scope: Scope, receive: Receive, send: Send) -> None:
        if self._waiting[customer.name] >= _MOST_WAITING:
            raise Refusal(503, "busy", f"This key has {_MOST_WAITING} requests waiting. Try again shortly.")
        self._waiting[customer.name] += 1
        try:
            try:
                async with asyncio.timeout(_BODY_SECONDS):
                    body = await asgi.read_body(scope, receive, self._body_bytes)
            except TimeoutError:
                raise Refusal(408, "body_too_slow", f"The body took over {_BODY_SECONDS} s. Send it again.") from None
            await self._app({**scope, CUSTOMER: customer}, asgi.replaying(body, receive), send)
        finally:
            self._waiting[customer.name] -= 1

    def _customer(self, scope: Scope) -> Customer:
        if self._keys is None:
            # A web page can reach loopback through a name of its own, and so can anyone through a proxy.
            if not _addressed_to_loopback(scope):
                raise Refusal(403, "keys_needed", "This server has no keys, so it answers only to a loopback address.")
            return ANYONE
        scheme, _, key = asgi.header(scope["headers"], b"authorization").partition(b" ")
        if scheme.lower() != b"bearer" or not (customer := self._keys.owner_of(key.strip())):
            raise Refusal(401, "wrong_key", "The API key is missing or wrong. Send it as a bearer token.")
        return customer


class Worker:
    """The one thread that runs the model, so that the event loop stays free to refuse and to report health."""

    def __init__(self) -> None:
        self._pool = ThreadPoolExecutor(1, "holdback-model")

    def submit(self, job: Callable[..., Outcome], *args: Any) -> asyncio.Future[Outcome]:
        return asyncio.wrap_future(self._pool.submit(_without_details, job, *args))

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)


def new_app(routes: list[Route], **options: Any) -> Starlette:
    """With every refusal in one shape."""

    async def refuse(_request: Request, error: Any) -> JSONResponse:
        if isinstance(error, HTTPException):
            error = Refusal(error.status_code, "unknown_route", "There is no such route.")
        return JSONResponse(error.content, error.status)

    return Starlette(routes=routes, exception_handlers={Refusal: refuse, HTTPException: refuse}, **options)


def _without_details(job: Callable[..., Outcome], *args: Any) -> Outcome:
    try:
        return job(*args)
    except Refusal:
        raise
    except Exception as error:  # Its text may quote a prompt or a tensor's shape, so only its type is kept.
        logging.getLogger("holdback").error("A request failed with %s", type(error).__name__)
        raise Refusal(500, "model_failed", "The server could not run this request. Tell its owner.") from None


def _addressed_to_loopback(scope: Scope) -> bool:
    try:
        return names_loopback(urlsplit("//" + asgi.header(scope["headers"], b"host").decode()).hostname or "")
    except ValueError:
        return False


def _headers_of(refusal: Refusal) -> list[asgi.Header]:
    return {401: [(b"www-authenticate", b"Bearer")], 503: [(b"retry-after", b"1")]}.get(refusal.status, [])
