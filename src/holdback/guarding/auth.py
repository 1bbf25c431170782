"""What every request passes first: its key, that key's rate and queue, and the size of its body."""

import collections
import time
from collections.abc import Callable
from urllib.parse import urlsplit

from holdback.core.errors import InputError
from holdback.guarding import asgi, monitoring
from holdback.guarding.addresses import names_loopback
from holdback.guarding.alerts import Watch
from holdback.guarding.asgi import App, BodyReader, Message, Receive, Refusal, Scope, Send
from holdback.guarding.keys import ANYONE, Customer, Keys
from holdback.guarding.usage import Usage

CUSTOMER = "holdback.customer"
"""Where in a request's scope its `Customer` is put."""
KEY_HEADERS = (b"authorization", b"x-api-key")
MAX_IN_FLIGHT = 128
"""Requests of one key."""
_REFRESH_SECONDS = 0.5
"""How often a reply that is being sent looks for a change of the keys. A new request always does."""


class AuthMiddleware:
    """Without `keys` it answers only requests addressed to loopback. The inner app never sees the caller's key.

    `rate` is the requests a minute of a key that states none. Requests for which `is_public` is true reach the app
    without a key; if it is not given, `GET /health` is answered here. A key raises an alert once it has spent `price`
    tokens.
    """

    def __init__(
        self,
        app: App,
        keys: Keys | None,
        usage: Usage,
        body_bytes: int,
        *,
        rate: int | None = None,
        is_public: Callable[[Scope], bool] | None = None,
        price: int | None = None,
    ) -> None:
        self._app, self._keys, self._usage, self._rate, self._is_public = app, keys, usage, rate, is_public
        self._bodies = BodyReader(body_bytes)
        self._in_flight: collections.Counter[str] = collections.Counter()
        self._buckets: dict[str, tuple[float, float]] = {}
        self._watch = Watch(usage, price) if keys else None
        self._refreshed = 0.0
        if keys:
            usage.note_grants(keys.grants)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        self._refresh_keys(scope)
        inner = {**scope, "headers": [(name, value) for name, value in scope["headers"] if name not in KEY_HEADERS]}
        asked = scope["method"], asgi.route_of(scope)
        if self._is_public and self._is_public(scope):
            return await self._app(inner, receive, send)
        if asked == ("GET", "/health"):
            return await asgi.send_json(send, 200, {"status": "ok"})
        try:
            customer = inner[CUSTOMER] = self._customer(scope)
            asgi.visit_of(inner).customer = customer.name or None
            if asked == ("GET", "/v1/usage"):
                return await asgi.send_json(send, 200, self._usage_of(customer))
            await self._admit(customer, inner, receive, send)
        except Refusal as refusal:
            await asgi.refuse(inner, send, refusal)

    async def _admit(self, customer: Customer, scope: Scope, receive: Receive, send: Send) -> None:
        if self._in_flight[customer.name] >= MAX_IN_FLIGHT:
            message = f"This key has {MAX_IN_FLIGHT} requests waiting. Try again shortly."
            raise Refusal(503, "busy", message, retry_after=1)
        self._count_request(customer)

        async def send_and_refresh(message: Message) -> None:
            if time.monotonic() > self._refreshed + _REFRESH_SECONDS:
                self._refresh_keys(scope)
            await send(message)

        if self._watch:
            self._watch.before(customer.name, alone=not self._in_flight[customer.name])
        self._in_flight[customer.name] += 1
        try:
            async with self._bodies.reading(scope, receive, customer.name) as body:
                await self._app(scope, asgi.replaying(body, receive), send_and_refresh)
        finally:
            self._in_flight[customer.name] -= 1
        if self._watch:
            for alert in self._watch.after(customer.name, scope):
                monitoring.announce(scope, {"event": monitoring.ALERT, "key": customer.name, **alert})

    def _refresh_keys(self, scope: Scope) -> None:
        self._refreshed = time.monotonic()
        if self._keys is None:
            return
        try:
            if not self._keys.refresh():
                return
        except InputError as error:
            monitoring.announce(scope, {"event": monitoring.KEYS_DAMAGED, "error": str(error)})
            return
        active = {customer.name for customer in self._keys.customers}
        self._usage.stopped = set(self._in_flight) - active
        monitoring.announce(scope, {"event": monitoring.KEYS_RELOADED, "keys": len(active)})
        self._usage.note_grants(self._keys.grants)

    def _count_request(self, customer: Customer) -> None:
        """A token bucket that holds one minute's requests."""
        if not (rate := customer.requests_per_minute or self._rate):
            return
        now = time.monotonic()
        level, then = self._buckets.get(customer.name, (rate, now))
        level = min(rate, level + (now - then) * rate / 60)
        if level < 1:
            message = f"This key may send {rate:,} requests a minute. Slow down."
            raise Refusal(429, "rate_limit_exceeded", message, retry_after=(1 - level) * 60 / rate)
        self._buckets[customer.name] = level - 1, now

    def _customer(self, scope: Scope) -> Customer:
        if self._keys is None:
            # A web page can reach loopback through a name of its own, and so can anyone through a proxy.
            if not _addressed_to_loopback(scope):
                raise Refusal(403, "keys_needed", "This server has no keys, so it answers only to a loopback address.")
            return ANYONE
        scheme, _, bearer = asgi.header(scope["headers"], b"authorization").partition(b" ")
        for key in (bearer if scheme.lower() == b"bearer" else b"", asgi.header(scope["headers"], b"x-api-key")):
            if customer := self._keys.owner_of(key.strip()):
                return customer
        raise Refusal(401, "wrong_key", "The API key is missing or wrong. Send it as a bearer token.")

    def _usage_of(self, customer: Customer) -> asgi.Json:
        return {
            "name": customer.name,
            "quota": customer.quota,
            "spent": self._usage.spent(customer.name),
            "monthly_quota": customer.monthly_quota,
            "spent_this_month": self._usage.spent_in_month(customer.name),
            "left": self._usage.left(customer),
            "requests_per_minute": customer.requests_per_minute or self._rate,
        }


def _addressed_to_loopback(scope: Scope) -> bool:
    try:
        return names_loopback(urlsplit("//" + asgi.header(scope["headers"], b"host").decode()).hostname or "")
    except ValueError:
        return False
