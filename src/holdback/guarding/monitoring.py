"""Prometheus metrics and the log of requests. Neither holds a prompt, a key or any other text of a caller's."""

import collections
import functools
import json
import re
import time
from collections.abc import Callable, Collection, Mapping
from datetime import UTC, datetime

from holdback.guarding import alerts, asgi
from holdback.guarding.asgi import App, Json, Message, Receive, Scope, Send, Visit

_SECONDS = (0.005, 0.025, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)
_METRICS_TYPE = (b"content-type", b"text/plain; version=0.0.4; charset=utf-8")
_METHODS = ("GET", "HEAD", "POST", "OPTIONS", "PUT", "PATCH", "DELETE")
_CALLER_LEFT = 499
"""nginx's status for a caller who left before the reply."""
_LINES_A_MINUTE = 120
"""Of refusals, and as many of failures, so that a flood fills no disk and hides no outage. The metrics count all."""
_ANNOUNCE = "holdback.announce"

ALERT = "alert"
KEYS_RELOADED = "keys_reloaded"
KEYS_DAMAGED = "keys_damaged"


def announce(scope: Scope, event: Json) -> None:
    """Gives the log and the metrics something that the owner should know. Its field `event` is one of the above."""
    if listener := scope.get(_ANNOUNCE):
        listener(event)


def count_tokens(scope: Scope, tokens: int) -> None:
    asgi.visit_of(scope).tokens += tokens


class MonitorMiddleware:
    """Answers `GET /metrics`, and gives `log` a line of JSON for each refusal and each failure.

    With `log_all`, each request gets one. A path that is not in `routes` is recorded as "other". `gauges` maps a name
    to its help and its reader.
    """

    def __init__(
        self,
        app: App,
        routes: Collection[str],
        *,
        gauges: Mapping[str, tuple[str, Callable[[], float]]] | None = None,
        log: Callable[[str], None] | None = None,
        log_all: bool = False,
    ) -> None:
        import prometheus_client as prometheus

        self._app, self._routes, self._log, self._log_all = app, {*routes, "/health", "/v1/usage"}, log, log_all
        self._minute = 0
        self._lines: collections.Counter[str] = collections.Counter()
        self._skipped: collections.Counter[str] = collections.Counter()
        registry = prometheus.CollectorRegistry()
        prometheus.ProcessCollector(registry=registry)
        self._exposition = functools.partial(prometheus.generate_latest, registry)
        counter, gauge = prometheus.Counter, prometheus.Gauge
        self._requests = counter("holdback_requests", "Requests answered.", ["route", "status"], registry=registry)
        self._refusals = counter("holdback_refusals", "Refusals and errors, by code.", ["code"], registry=registry)
        self._tokens = counter("holdback_tokens", "Tokens read and written.", registry=registry)
        self._in_flight = gauge("holdback_requests_in_flight", "Requests being answered.", registry=registry)
        self._seconds = prometheus.Histogram(
            "holdback_request_seconds", "Time to the reply's end.", ["route"], buckets=_SECONDS, registry=registry
        )
        self._alerts = counter("holdback_alerts", "Signs that a key copies the model.", ["code"], registry=registry)
        for code in alerts.CODES:
            # Prometheus sees no increase in a series that starts at 1.
            self._alerts.labels(code)
        self._keys_damaged = gauge("holdback_keys_damaged", "1 while the keys file is unusable.", registry=registry)
        for name, (help_text, read) in (gauges or {}).items():
            gauge(f"holdback_{name}", help_text, registry=registry).set_function(read)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        if (scope["method"], asgi.route_of(scope)) == ("GET", "/metrics"):
            await send({"type": "http.response.start", "status": 200, "headers": [_METRICS_TYPE]})
            return await send({"type": "http.response.body", "body": self._exposition()})
        status, visit, began = _CALLER_LEFT, asgi.visit_of(scope), time.monotonic()
        scope[_ANNOUNCE] = self._announce

        async def noting(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            with self._in_flight.track_inprogress():
                await self._app(scope, receive, noting)
        except Exception:
            status = 500
            raise
        finally:
            self._record(scope, visit, status, time.monotonic() - began)

    def _announce(self, event: Json) -> None:
        if event["event"] == ALERT:
            self._alerts.labels(event["code"]).inc()
        else:
            self._keys_damaged.set(event["event"] == KEYS_DAMAGED)
        if self._log:
            self._log(json.dumps({"time": _now(), **event}))

    def _record(self, scope: Scope, visit: Visit, status: int, seconds: float) -> None:
        route = asgi.route_of(scope) if asgi.route_of(scope) in self._routes else "other"
        self._requests.labels(route, status).inc()
        self._seconds.labels(route).observe(seconds)
        self._tokens.inc(visit.tokens)
        if visit.refusal:
            self._refusals.labels(visit.refusal).inc()
        trouble = _trouble(visit, status)
        if not self._log or not (self._has_room(trouble) if trouble else self._log_all):
            return
        line = {
            "time": _now(),
            "client": (scope.get("client") or [None])[0],
            "key": visit.customer,
            "method": scope["method"] if scope["method"] in _METHODS else "other",
            "route": route,
            "status": status,
            "stream_status": visit.refusal_status if status == 200 else None,
            "code": visit.refusal,
            "field": visit.param if re.fullmatch(r"[a-z_.]{1,60}", visit.param or "") else None,
            "tokens": visit.tokens or None,
            "seconds": round(seconds, 3),
            "refusals_not_logged": self._skipped["refusal"] or None,
            "failures_not_logged": self._skipped["failure"] or None,
        }
        self._skipped.clear()
        self._log(json.dumps({name: value for name, value in line.items() if value is not None}))

    def _has_room(self, trouble: str) -> bool:
        if (minute := int(time.monotonic() // 60)) != self._minute:
            self._minute = minute
            self._lines.clear()
        self._lines[trouble] += 1
        if self._lines[trouble] > _LINES_A_MINUTE:
            self._skipped[trouble] += 1
            return False
        return True


def _now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


def _trouble(visit: Visit, status: int) -> str | None:
    """A stream that fails has begun with 200, so the status of its error counts."""
    status = visit.refusal_status or status
    if status < 400 or status == _CALLER_LEFT:
        return None
    return "refusal" if status < 500 or visit.refusal == "busy" else "failure"
