"""What the guard and the servers share of HTTP: refusals, JSON in and out, and reading bodies within a deadline and
a cap.
"""

import asyncio
import contextlib
import io
import itertools
import json
import math
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, MutableMapping
from dataclasses import dataclass, field
from typing import Any

Scope = MutableMapping[str, Any]
Message = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]
App = Callable[[Scope, Receive, Send], Awaitable[None]]
Header = tuple[bytes, bytes]
Json = dict[str, Any]

JSON_TYPE: Header = (b"content-type", b"application/json")
STREAM_END = b"data: [DONE]\n\n"
VISIT = "holdback.visit"
"""Where in a request's scope its `Visit` is put."""

MAX_DEPTH, MAX_CONTAINERS, MAX_VALUES = 64, 2**16, 2**19
_NOT_BRACKETS = bytes(set(range(256)) - set(b"[]{}"))


class Refusal(Exception):
    """An error reply. `code` is for programs, and the message gives the cause and the fix."""

    def __init__(
        self, status: int, code: str, message: str, param: str | None = None, *, retry_after: float | None = None
    ) -> None:
        super().__init__(message)
        self.status, self.code, self.param, self.retry_after = status, code, param, retry_after

    @property
    def content(self) -> Json:
        """In OpenAI's shape."""
        kind = "invalid_request_error" if self.status < 500 else "server_error"
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}

    def content_for(self, route: str) -> Json:
        """In the shape that the route's clients read."""
        if route.startswith("/api/") and self.code != "unknown_route":
            return {"error": str(self), "param": self.param, "code": self.code}
        return {"type": "error", **self.content} if route.startswith("/v1/messages") else self.content

    @property
    def headers(self) -> list[Header]:
        if self.retry_after is not None:
            return [(b"retry-after", b"%d" % math.ceil(self.retry_after))]
        return {401: [(b"www-authenticate", b"Bearer")], 408: [(b"connection", b"close")]}.get(self.status, [])


@dataclass
class Visit:
    """What the layers of an app tell the log and the metrics about one request."""

    customer: str | None = None
    refusal: str | None = None
    refusal_status: int | None = None
    param: str | None = None
    tokens: int = 0


def visit_of(scope: Scope) -> Visit:
    """Copies of the scope share it."""
    visit: Visit = scope.setdefault(VISIT, Visit())
    return visit


def bad_field(name: str, wanted: str) -> Refusal:
    return Refusal(400, "invalid_value", f"{name} must be {wanted}.", name)


def header(headers: Iterable[Header], name: bytes) -> bytes:
    return next((value for key, value in headers if key.lower() == name), b"")


def route_of(scope: Scope) -> str:
    route: str = scope["path"].removeprefix(scope.get("root_path", ""))
    return route


def replaying(body: bytes, receive: Receive) -> Receive:
    """Lets an inner app receive a body that has been read."""
    waiting: list[Message] = [{"type": "http.request", "body": body}]

    async def replay() -> Message:
        return waiting.pop() if waiting else await receive()

    return replay


async def until_disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


def parse_object(body: bytes) -> Json:
    """Parsers disagree on which of two equal keys counts, so none may repeat."""

    def unique(pairs: list[tuple[str, Any]]) -> Json:
        if len(content := dict(pairs)) != len(pairs):
            raise ValueError("a key repeats")
        return content

    def finite(text: str) -> float:
        if not math.isfinite(number := float(text)):
            raise ValueError("not finite")
        return number

    _check_structure(body)
    try:
        content = json.loads(
            body.decode("utf-8-sig"), object_pairs_hook=unique, parse_float=finite, parse_constant=finite
        )
    except ValueError:
        content = None
    if not isinstance(content, dict):
        message = "The body must be one JSON object in UTF-8, with finite numbers and no key twice."
        raise Refusal(400, "malformed_body", message)
    return content


def _check_structure(body: bytes) -> None:
    """Counted on the bytes, since parsing millions of values would hold up every other caller."""
    too_many = Refusal(
        413,
        "body_too_large",
        f"The body has over {MAX_VALUES:,} values, or over {MAX_CONTAINERS:,} lists and objects. Send less at a time.",
    )
    unescaped = body.replace(b"\\\\", b"").replace(b'\\"', b"")
    if unescaped.count(b'"') > 2 * MAX_VALUES:
        raise too_many
    outside_strings = b"".join(unescaped.split(b'"')[::2])
    brackets = outside_strings.translate(None, _NOT_BRACKETS)
    depths = itertools.accumulate(1 if bracket in b"[{" else -1 for bracket in brackets[: 2 * MAX_CONTAINERS])
    if max(depths, default=0) > MAX_DEPTH:
        raise Refusal(400, "malformed_body", f"The body is nested over {MAX_DEPTH} deep. Flatten it.")
    if len(brackets) > 2 * MAX_CONTAINERS or outside_strings.count(b",") > MAX_VALUES:
        raise too_many


_ENCODER = json.JSONEncoder(separators=(",", ":"), allow_nan=False)


def encode(content: Any) -> bytes:
    return _ENCODER.encode(content).encode()


def event(content: Json) -> bytes:
    return b"data: " + encode(content) + b"\n\n"


async def send_json(send: Send, status: int, content: Json, headers: Iterable[Header] = ()) -> None:
    body = encode(content)
    length = (b"content-length", b"%d" % len(body))
    await send({"type": "http.response.start", "status": status, "headers": [*headers, JSON_TYPE, length]})
    await send({"type": "http.response.body", "body": body})


def note_refusal(scope: Scope, refusal: Refusal) -> None:
    """For the log and the metrics. The message is left out, as it may quote the request."""
    visit = visit_of(scope)
    visit.refusal = refusal.code
    visit.refusal_status = refusal.status
    visit.param = refusal.param


async def refuse(scope: Scope, send: Send, refusal: Refusal, headers: Iterable[Header] = ()) -> None:
    note_refusal(scope, refusal)
    await send_json(send, refusal.status, refusal.content_for(route_of(scope)), [*headers, *refusal.headers])


BODY_SECONDS, SILENT_SECONDS = 60.0, 15.0
_HELD_BYTES = 64 * 2**20
_SMALL_BYTES = 2**16
"""A body up to this size is not counted, so that large ones never shut out an ordinary request."""


@dataclass(eq=False)
class _Upload:
    owner: str
    timer: asyncio.Timeout
    content: io.BytesIO = field(default_factory=io.BytesIO)
    counted: int = 0


class BodyReader:
    def __init__(self, max_bytes: int, max_held_bytes: int | None = None) -> None:
        self._max_bytes, self._max_held = max_bytes, max_held_bytes or max(_HELD_BYTES, 4 * max_bytes)
        self._counted: dict[_Upload, bool] = {}
        """Whether each is still arriving, with the longest silent first."""
        self.held_bytes = 0

    @contextlib.asynccontextmanager
    async def reading(self, scope: Scope, receive: Receive, owner: str = "") -> AsyncIterator[bytes]:
        """The body counts as held until the block ends. One named owner may hold half of the cap."""
        stated = header(scope["headers"], b"content-length")
        if stated.isdigit() and int(stated) > self._max_bytes:
            raise self._too_large()
        upload = _Upload(owner, asyncio.timeout(None))
        try:
            yield await self._read(upload, receive)
        finally:
            self._release(upload)

    async def _read(self, upload: _Upload, receive: Receive) -> bytes:
        now = asyncio.get_running_loop().time
        deadline = now() + BODY_SECONDS
        try:
            async with upload.timer:
                while True:
                    upload.timer.reschedule(min(deadline, now() + SILENT_SECONDS))
                    if not self._take(upload, await receive()):
                        return upload.content.getvalue()
        except TimeoutError:
            if upload.content.closed:
                raise _busy() from None
            message = f"The body took over {BODY_SECONDS:g} s, or stalled for {SILENT_SECONDS:g} s. Send it again."
            raise Refusal(408, "body_too_slow", message) from None

    def _take(self, upload: _Upload, message: Scope) -> bool:
        """Whether more is to come."""
        if upload.content.closed:
            raise _busy()
        if message["type"] == "http.disconnect":
            raise Refusal(400, "malformed_body", "The body was cut off. Send it again.")
        chunk, more = message.get("body", b""), bool(message.get("more_body"))
        if (size := upload.content.tell() + len(chunk)) > self._max_bytes:
            raise self._too_large()
        if size > _SMALL_BYTES:
            self._counted.pop(upload, None)
            self._make_room(upload, size - upload.counted)
            self.held_bytes += size - upload.counted
            upload.counted, self._counted[upload] = size, more
        upload.content.write(chunk)
        return more

    def _make_room(self, upload: _Upload, needed: int) -> None:
        """Stalled uploads give way to one that moves."""
        if upload.owner:
            own = sum(other.counted for other in self._counted if other.owner == upload.owner)
            if own + upload.counted + needed > self._max_held // 2:
                raise _busy()
        while self.held_bytes + needed > self._max_held:
            if not (stalled := next((other for other, arriving in self._counted.items() if arriving), None)):
                raise _busy()
            self._release(stalled)
            with contextlib.suppress(RuntimeError):  # Its own deadline has just passed.
                stalled.timer.reschedule(0)

    def _release(self, upload: _Upload) -> None:
        self._counted.pop(upload, None)
        self.held_bytes -= upload.counted
        upload.counted = 0
        upload.content.close()

    def _too_large(self) -> Refusal:
        return Refusal(413, "body_too_large", f"The body is over {self._max_bytes:,} bytes. Send less at a time.")


def _busy() -> Refusal:
    return Refusal(503, "busy", "The server holds too many large requests. Try again shortly.", retry_after=1)
